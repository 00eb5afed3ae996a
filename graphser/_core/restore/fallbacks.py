"""Decodes a value that names a function which is gone, such as a lambda whose source has changed."""

from collections import OrderedDict
from typing import Any

from torch import nn

from graphser._core.values.decoder import Decoder
from graphser._core.values.hooks import fresh_id
from graphser.errors import Unresolved
from graphser.graph import Term
from graphser.graph.entries import HooksEntry, entry_of


def decode_with_fallback(decoder: Decoder, term: Term, made: Any) -> Any:
    """Decode a term. For a function in it that is gone, take what lies in the same place of `made`."""
    try:
        return decoder.decode(term)
    except Unresolved:
        entry = ("tuple", *term) if type(term) is tuple else entry_of(decoder.graph, term)
        kind, *items = entry
        if kind in ("tuple", "list") and isinstance(made, tuple | list) and len(made) == len(items):
            return type(made)(
                decode_with_fallback(decoder, item, theirs) for item, theirs in zip(items, made)
            )
        if kind in ("dict", "ordered") and isinstance(made, dict):
            pairs = zip(decoder.each(items[::2]), items[1::2])
            return type(made)(
                (key, decode_with_fallback(decoder, item, made.get(key))) for key, item in pairs
            )
        if kind == "hooks" and isinstance(made, list):
            return _decode_hooks(decoder, HooksEntry.of(entry), made)
        if callable(made) and not isinstance(made, nn.Module):
            return made
        raise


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
