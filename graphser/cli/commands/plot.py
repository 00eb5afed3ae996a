"""`graphser plot`: a picture of a file's model, from the header alone."""

import argparse
from pathlib import PurePath
from typing import Any

from graphser._terminal import printable
from graphser.views.plotting import plot


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("plot", help="draw a file's model as SVG or PNG")
    parser.add_argument("file")
    parser.add_argument(
        "picture", nargs="?", help="ends in .svg or .png; by default NAME.svg, in this folder"
    )
    parser.add_argument("-o", "--output", metavar="PICTURE", help="the same, as an option")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    path = args.output or args.picture or f"{PurePath(args.file).stem}.svg"
    plot(args.file, path)
    print(f"Wrote {printable(path)}")
