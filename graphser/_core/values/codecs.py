"""The tables of codecs.

An encoding function returns an entry for `Graph.values`: a kind, then terms. The decoding function
of that kind takes the terms. A `direct` encoding function returns a finished term instead.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Codec(NamedTuple):
    encode: Callable[..., Any]
    direct: bool


DECODERS: dict[str, Callable[..., Any]] = {}
_EXACT: dict[type, Codec] = {}
_INHERITED: dict[type, Codec] = {}


def encodes(*classes: type, subclasses: bool = False, direct: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        (_INHERITED if subclasses else _EXACT).update(dict.fromkeys(classes, Codec(function, direct)))
        return function

    return register


def decodes(kind: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        DECODERS[kind] = function
        return function

    return register


def _find(cls: type) -> Codec:
    return _EXACT.get(cls) or next(_INHERITED[base] for base in cls.__mro__ if base in _INHERITED)


codec_for: Callable[[type], Codec] = functools.lru_cache(maxsize=4096)(_find)
