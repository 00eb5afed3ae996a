"""`graphser describe`: prints a file's GP as a formula with its hyperparameters."""

import argparse
from typing import Any


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("describe", help="show a GP's kernel, mean, noise, priors and transforms")
    parser.add_argument("file")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from graphser.views.describing import describe

    print(describe(args.file))
