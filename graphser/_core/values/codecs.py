"""The tables of codecs.

An encoding function returns an entry for `Graph.values`: a kind, then terms. The decoding function
of that kind takes the terms. A `direct` encoding function returns a finished term instead.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from graphser.errors import FormatError

F = TypeVar("F", bound=Callable[..., Any])


class Codec(NamedTuple):
    encode: Callable[..., Any]
    direct: bool


# The modules that register codecs, those that most files need first.
_FAMILIES = (
    "containers",
    "hooks",
    "scalars",
    "objects",
    "tensors",
    "functions",
    "annotations",
    "arrays",
    "generators",
)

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


def import_all_codecs() -> None:
    for family in _FAMILIES:
        importlib.import_module(f"graphser._core.values.{family}")


@functools.cache
def decoder_for(kind: str) -> Callable[..., Any]:
    """Return the function that decodes a kind of entry. Families are imported until one has it."""
    for family in _FAMILIES:
        importlib.import_module(f"graphser._core.values.{family}")
        if decode := DECODERS.get(kind):
            # Another thread may have registered it, and still be importing its module. This waits for that.
            importlib.import_module(getattr(decode, "func", decode).__module__)
            return decode
    raise FormatError(f"The file holds a value of the unknown kind {kind!r}. Upgrade graphser.")


@functools.lru_cache(maxsize=4096)
def _find_codec(cls: type) -> Codec:
    """Return the codec for a class, or else for its nearest base. That of `object` takes all the rest."""
    import_all_codecs()
    if cls in _FOR_EXACT_CLASS:
        return _FOR_EXACT_CLASS[cls]
    return next(_FOR_SUBCLASSES[base] for base in cls.__mro__ if base in _FOR_SUBCLASSES)


codec_for: Callable[[type], Codec] = _find_codec  # mypy does not take a class for hashable
