"""The restore options as flags, for every command that loads a model."""

import argparse
import ast
import os
import sys
from typing import Any

from graphser.errors import RestoreError


def add_trust(parser: Any) -> None:
    parser.add_argument(
        "--trust", nargs="+", action="extend", default=[], metavar="NAME", help="a class, function or package"
    )


def add_base(parser: Any) -> None:
    parser.add_argument("--base", metavar="FILE", help="the base of the file, if it does not lie beside it")


def trusted(args: argparse.Namespace) -> list[str]:
    if args.trust:
        import_from_working_directory()
    return args.trust


def import_from_working_directory() -> None:
    """Let modules that the user names lie in the working directory, as they may for `python -m`."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def add_restore_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("restore options")
    add_trust(group)
    for flag, does in (("--freeze", "stop training"), ("--unlock", "train again")):
        group.add_argument(
            flag, nargs="*", action="append", metavar="PATTERN", help=f"{does}: these, or else all"
        )
    group.add_argument(
        "--freeze-first", type=int, metavar="N", help="freeze the first N layers with parameters"
    )
    repeated: dict[str, Any] = {"action": "append", "default": []}
    group.add_argument(
        "--batchnorm", metavar="[PATTERN=]MODE", help="train, predict, const, remove or fold", **repeated
    )
    group.add_argument(
        "--override", metavar="NODE.ARGUMENT=VALUE", help="such as fc.out_features=3", **repeated
    )
    group.add_argument(
        "--rename", metavar="OLD=NEW", help="a class, function or module that has moved", **repeated
    )
    group.add_argument("--only", metavar="KEY", help="one entry of a saved dict, or one node")
    add_base(group)
    group.add_argument("--dtype", help="such as float16")
    group.add_argument("--device", help="such as cuda")


def restore_options(args: argparse.Namespace) -> dict[str, Any]:
    first = [] if args.freeze_first is None else [args.freeze_first]
    modes = dict(text.rpartition("=")[::2] for text in args.batchnorm)
    override: dict[str, dict[str, Any]] = {}
    for target, value in _pairs("--override", args.override):
        node, _, argument = target.rpartition(".")
        override.setdefault(node, {})[argument] = _literal(value)
    return {
        "trust": trusted(args),
        "freeze": _patterns(args.freeze) + first or None,
        "unlock": _patterns(args.unlock) or None,
        "batchnorm": modes[""]
        if modes.keys() == {""}
        else {key or "*": mode for key, mode in modes.items()} or None,
        "override": override or None,
        "rename": dict(_pairs("--rename", args.rename)) or None,
        "only": args.only,
        "base": args.base,
        "dtype": args.dtype,
        "device": args.device,
    }


def _patterns(uses: list[list[str]] | None) -> list[Any]:
    everything: list[Any] = [True]
    return [pattern for use in uses or () for pattern in use or everything]


def _pairs(flag: str, texts: list[str]) -> list[tuple[str, str]]:
    for text in texts:
        if "=" not in text:
            raise RestoreError(f"{flag} takes NAME=VALUE, not {text!r}.")
    return [text.partition("=")[::2] for text in texts]


def _literal(text: str) -> Any:
    """Read a Python literal. Anything else is text, but for the ways other languages spell constants."""
    try:
        return ast.literal_eval(
            {"true": "True", "false": "False", "none": "None", "null": "None"}.get(text.lower(), text)
        )
    except (ValueError, SyntaxError):
        return text
