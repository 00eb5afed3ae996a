"""`graphser verify`: checks every byte of some files, without torch."""

import argparse
import sys
from typing import Any

from graphser import api
from graphser._core import open_graph, verify_blocks, without_credentials
from graphser._terminal import printable
from graphser.cli.commands._options import add_base
from graphser.errors import GraphserError


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("verify", help="check files against their checksums")
    parser.add_argument("files", nargs="+", metavar="FILE")
    add_base(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    status = 0
    for file in args.files:
        try:
            with open_graph(file) as graph:
                verify_blocks(api.inspect(graph, base=args.base))
        except GraphserError as error:
            print(printable(str(error)), file=sys.stderr)
            status = 1
        else:
            print(f"{printable(without_credentials(file))}: ok")
    return status
