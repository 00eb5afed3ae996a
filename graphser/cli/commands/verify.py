"""`graphser verify`: checks every byte of some files or repositories, without torch."""

import argparse
import sys
from pathlib import Path
from typing import Any

from graphser import api
from graphser._core import (
    FileKind,
    is_url,
    kind_of_file,
    open_file,
    read_graph,
    verify_blocks,
    without_credentials,
)
from graphser._terminal import printable
from graphser.cli.commands._options import add_base
from graphser.errors import GraphserError


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("verify", help="check files or repositories against their checksums")
    parser.add_argument("files", nargs="+", metavar="FILE")
    add_base(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    """Check each file. The status is 1 if any has a fault."""
    status = 0
    for file in args.files:
        faults = _faults(file, args.base)
        for fault in faults:
            print(printable(fault), file=sys.stderr)
        if faults:
            status = 1
        else:
            print(f"{printable(without_credentials(file))}: ok")
    return status


def _faults(file: str, base: str | None) -> list[str]:
    """Check a model file or a repository, and return a message for each fault."""
    try:
        with open_file(file) as opened:
            if kind_of_file(opened.peek()) is not FileKind.SQLITE:
                verify_blocks(api.inspect(read_graph(opened), base=base))
                return []
    except GraphserError as error:
        return [str(error)]
    if opened.location is None or is_url(opened.location):
        return [f"{opened.label} is an SQLite file. To verify a repository, copy it to a local disk."]
    if base is not None:
        return [f"{opened.label} is a repository, which has no base. Leave out --base."]
    from graphser.repository import verifying  # late, since every command imports this module to start

    return verifying.faults(Path(opened.location).resolve())
