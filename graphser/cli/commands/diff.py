"""`graphser diff`: what differs between two files. The status is that of diff(1)."""

import argparse
from typing import Any


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("diff", help="list what differs between two files")
    parser.add_argument("old")
    parser.add_argument("new")
    parser.add_argument("--all", action="store_true", help="one line for each difference, with none folded")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from graphser.views.comparing import diff

    found = diff(args.old, args.new)
    if not found:
        return 0
    print("\n".join(found.lines()) if args.all else found)
    return 1
