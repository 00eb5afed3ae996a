"""Runs the libraries' checks of what a class looks up as an attribute, in a save and in a load."""

from collections.abc import Iterable
from typing import Any

from graphser._core.registry import rules_for
from graphser.errors import FormatError, Unstorable


def check_to_save(obj: Any) -> None:
    """Raise `Unstorable` for an object that a load would refuse."""
    for check in rules_for(type(obj)).checks:
        if fault := check(obj):
            raise Unstorable(fault, skippable=False)


def check_loaded(objects: Iterable[Any]) -> None:
    """Refuse the file if any of these objects is one that a save would have refused."""
    for obj in objects:
        for check in rules_for(type(obj)).checks:
            if fault := check(obj):
                raise FormatError(f"The file holds a {type(obj).__name__} that is never allowed: {fault}.")
