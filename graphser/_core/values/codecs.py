"""The tables of codecs.

An encoding function returns an entry for `Graph.values`: a kind, then terms. The decoding function
of that kind takes the terms. A `direct` encoding function returns a finished term instead.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Codec(NamedTuple):
    encode: Callable[..., Any]
    direct: bool


DECODERS: dict[str, Callable[..., Any]] = {}  # by kind
_FOR_EXACT_CLASS: dict[type, Codec] = {}
_FOR_SUBCLASSES: dict[type, Codec] = {}


def encodes(*classes: type, subclasses: bool = False, direct: bool = False) -> Callable[[F], F]:
    """Register the function that encodes instances of just these classes, or also of their `subclasses`."""
    table = _FOR_SUBCLASSES if subclasses else _FOR_EXACT_CLASS

    def register(function: F) -> F:
        for cls in classes:
            table[cls] = Codec(function, direct)
        return function

    return register


def decodes(kind: str) -> Callable[[F], F]:
    """Register the function that decodes entries of this kind."""

    def register(function: F) -> F:
        DECODERS[kind] = function
        return function

    return register


def import_late_codecs() -> None:
    """Register the codecs for NumPy. Few files need them, and their import takes longer than a small load."""
    for family in ("arrays", "generators"):
        importlib.import_module(f"graphser._core.values.{family}")


@functools.lru_cache(maxsize=4096)
def _find_codec(cls: type) -> Codec:
    """Return the codec for a class, or else for its nearest base. That of `object` takes all the rest."""
    import_late_codecs()
    if cls in _FOR_EXACT_CLASS:
        return _FOR_EXACT_CLASS[cls]
    return next(_FOR_SUBCLASSES[base] for base in cls.__mro__ if base in _FOR_SUBCLASSES)


codec_for: Callable[[type], Codec] = _find_codec  # mypy does not take a class for hashable
