"""Decodes a value that names a function which is gone, such as a lambda whose source has changed."""

from collections import OrderedDict
from typing import Any

from torch import nn

from graphser._core.names import MISSING
from graphser._core.values.decoder import Decoder
from graphser._core.values.hooks import fresh_id
from graphser.errors import Unresolved
from graphser.graph import Term, ValueRef
from graphser.graph.entries import HooksEntry, entry_or_tuple, pairs_of

_SEQUENCES = {"tuple": tuple, "list": list}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict}


def decode_with_fallback(decoder: Decoder, term: Term, fallback: Any) -> Any:
    """Decode a term. For a function in it that is gone, take what lies in the same place of `fallback`."""
    try:
        return decoder.decode(term)
    except Unresolved:
        value = _decode_parts(decoder, term, fallback)
        if value is MISSING:
            raise
    if type(term) is ValueRef:
        decoder.memo[term] = value  # so that whatever else holds it gets the same object
    return value


def _decode_parts(decoder: Decoder, term: Term, fallback: Any) -> Any:
    entry = entry_or_tuple(decoder.graph, term)
    kind, *items = entry
    if kind in _SEQUENCES and isinstance(fallback, tuple | list) and len(fallback) == len(items):
        return _SEQUENCES[kind](decode_with_fallback(decoder, *pair) for pair in zip(items, fallback))
    if kind in _MAPPINGS and isinstance(fallback, dict):
        pairs = [(decoder.decode(key), item) for key, item in pairs_of(items)]
        return _MAPPINGS[kind](
            (key, decode_with_fallback(decoder, item, fallback.get(key))) for key, item in pairs
        )
    if kind == "hooks" and isinstance(fallback, list):
        return _decode_hooks(decoder, HooksEntry.of(entry), fallback)
    return fallback if callable(fallback) and not isinstance(fallback, nn.Module) else MISSING


def _decode_hooks(decoder: Decoder, saved: HooksEntry, successors: list[Any]) -> OrderedDict[int, Any]:
    table = OrderedDict()
    remaining = list(successors)
    for number, term in zip(saved.numbers, saved.hooks):
        try:
            hook = decoder.decode(term)
        except Unresolved:
            if not remaining:
                raise
            hook = remaining.pop(0)
        table[fresh_id(decoder, number)] = hook
    return table
