"""The command line.

`main` lets each module of `graphser.cli.commands` add its parser, runs the command that was chosen, and turns
warnings and errors into one message each. There, `_options.py` has the flags that several commands share, and
`_output.py` deals with the encoding of standard output.
"""

import argparse
import ast
import importlib
import os
import pkgutil
import shlex
import sys
import warnings
from collections.abc import Sequence

from graphser import __version__
from graphser._terminal import printable
from graphser.cli import commands
from graphser.cli.commands import _output
from graphser.errors import GraphserError

# The statuses that a shell gives a process which SIGINT or SIGPIPE has ended.
_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. The status is 0 for success, 1 for a finding (diff, verify) and 2 for an error."""
    _output.escape_what_cannot_be_encoded()
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *rest, **more: _report("warning", message)
            return args.run(args) or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return _BROKEN_PIPE
    except (GraphserError, OSError) as error:
        _report("error", _as_flags(str(error)))
        return 2
    except KeyboardInterrupt:
        return _INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    """Build the parser of all commands."""
    parser = argparse.ArgumentParser(prog="graphser", description="Look at, check and convert model files.")
    parser.add_argument("--version", action="version", version=f"graphser {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        if not found.name.startswith("_"):
            importlib.import_module(f"graphser.cli.commands.{found.name}").add_parser(subparsers)
    return parser


def _as_flags(message: str) -> str:
    """Spell the `trust=[…]` that ends a message as the command line takes it."""
    head, found, names = message.rpartition(" pass trust=[")
    if not found:
        return message
    try:
        return f"{head} pass --trust {shlex.join(ast.literal_eval('[' + names))}"
    except (ValueError, SyntaxError, TypeError):  # the list is not the end of the message
        return message


def _report(kind: str, message: object) -> None:
    """Print a warning or an error to standard error."""
    print(f"graphser: {kind}:", "\n".join(map(printable, str(message).split("\n"))), file=sys.stderr)
