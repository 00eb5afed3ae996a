"""`graphser code`: prints a file's model as Python source."""

import argparse
import dataclasses
from typing import Any

from graphser import api
from graphser.cli.commands import _options, _output
from graphser.graph.parts import select


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "code", aliases=["to-python"], help="print source that constructs the model"
    )
    parser.add_argument("file")
    _options.add_trust(parser)
    parser.add_argument("--only", metavar="KEY", help="one entry of a saved dict, or one node")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from graphser.views.source import to_python

    if args.trust:  # only a loaded model's own constructors can be run
        model = api.load(args.file, trust=_options.trusted(args), only=args.only)
    else:
        graph = api.inspect(args.file)
        model = dataclasses.replace(graph, root=select(graph, args.only).root)
    _output.print_data(to_python(model))
