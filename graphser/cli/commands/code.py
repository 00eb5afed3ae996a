"""`graphser code`: a file's model as Python source."""

import argparse
from typing import Any

from graphser import api
from graphser.cli.commands import _options, _output


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "code", aliases=["to-python"], help="print source that constructs the model"
    )
    parser.add_argument("file")
    _options.add_trust(parser)
    parser.add_argument("--only", metavar="KEY", help="one entry or node, which is then loaded")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from graphser.views.source import to_python

    loads = args.trust or args.only is not None
    source = api.load(args.file, trust=_options.trusted(args), only=args.only) if loads else args.file
    _output.print_data(to_python(source))
