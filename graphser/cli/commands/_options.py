"""Offers the restore options as flags, for every command that loads a model."""

import argparse
import ast
import os
import sys
from typing import Any

from graphser.errors import RestoreError

_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}  # in any case of letters


def add_trust(parser: Any) -> None:
    """Add `--trust`, whose names `trusted` returns."""
    parser.add_argument(
        "--trust", nargs="+", action="extend", default=[], metavar="NAME", help="a class, function or package"
    )


def add_base(parser: Any) -> None:
    """Add `--base`."""
    parser.add_argument("--base", metavar="FILE", help="the base of the file, if it does not lie beside it")


def trusted(args: argparse.Namespace) -> list[str]:
    """Return the names given to `--trust`, and let them be imported from the working directory."""
    if args.trust:
        import_from_working_directory()
    return args.trust


def import_from_working_directory() -> None:
    """Let modules that the user names lie in the working directory, as they may for `python -m`."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def add_restore_options(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each option of `load`. `restore_options` reads them."""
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
    """Turn the flags into keyword arguments for `load`."""
    freeze = _patterns(args.freeze)
    if args.freeze_first is not None:
        freeze.append(args.freeze_first)
    return {
        "trust": trusted(args),
        "freeze": freeze or None,
        "unlock": _patterns(args.unlock) or None,
        "batchnorm": _batchnorm_modes(args.batchnorm) or None,
        "override": _overrides(args.override) or None,
        "rename": _assignments("--rename", args.rename) or None,
        "only": args.only,
        "base": args.base,
        "dtype": args.dtype,
        "device": args.device,
    }


def _patterns(uses: list[list[str]] | None) -> list[Any]:
    """Join the patterns from all uses of a flag. A use without any means everything."""
    patterns: list[Any] = []
    for use in uses or ():
        patterns += use or [True]
    return patterns


def _batchnorm_modes(texts: list[str]) -> str | dict[str, str]:
    """Read `[PATTERN=]MODE`. Return the mode alone if no pattern is given, and else the modes by pattern."""
    modes = {}
    for text in texts:
        pattern, _, mode = text.rpartition("=")
        modes[pattern] = mode
    if modes.keys() == {""}:
        return modes[""]
    return {pattern or "*": mode for pattern, mode in modes.items()}


def _overrides(texts: list[str]) -> dict[str, dict[str, Any]]:
    """Read `NODE.ARGUMENT=VALUE` into the new arguments by node."""
    overrides: dict[str, dict[str, Any]] = {}
    for target, value in _assignments("--override", texts).items():
        node, _, argument = target.rpartition(".")
        overrides.setdefault(node, {})[argument] = _literal(value)
    return overrides


def _assignments(flag: str, texts: list[str]) -> dict[str, str]:
    """Read `NAME=VALUE` into the values by name."""
    values = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals:
            raise RestoreError(f"{flag} takes NAME=VALUE, not {text!r}.")
        values[name] = value
    return values


def _literal(text: str) -> Any:
    """Read a Python literal, or a constant as other languages spell it. Anything else stays text."""
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
