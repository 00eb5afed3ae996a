"""`graphser convert`: loads a file with restore options, and saves the result."""

import argparse
from typing import Any

from graphser import api
from graphser.commands._options import add_restore_options, restore_options
from graphser.storage import locations


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("convert", help="load a file with restore options, and save the result")
    parser.add_argument("source", metavar="IN")
    parser.add_argument("target", metavar="OUT")
    add_restore_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    options = restore_options(args)
    with locations.opened(args.source) as graph:
        model = api.load(graph, **options)
    api.save(model, args.target, metadata=graph.metadata)
