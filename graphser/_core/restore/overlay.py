"""Lays a node's saved state over its instance."""

from collections.abc import Callable
from typing import Any

from torch import nn

from graphser._core.state import blank_state
from graphser._core.values.decoder import Decoder
from graphser._core.values.hooks import fresh_id
from graphser.errors import Unresolved
from graphser.graph import NodeDescriptor, Term, ValueRef
from graphser.graph.terms import ATOMS

Rescue = Callable[[str, Term, Unresolved], Any]


def saved_state(
    node: NodeDescriptor, cls: type, decoder: Decoder, rescue: Rescue | None = None
) -> dict[str, Any]:
    """Return the instance dict that a node describes. `rescue` supplies an attribute that cannot be found."""
    decode = decoder.decode
    if issubclass(cls, nn.Module):
        state = blank_state()
        for table, terms in (
            ("_parameters", node.parameters),
            ("_buffers", node.buffers),
            ("_modules", node.children),
        ):
            if terms:
                state[table] = {key: decode(term) for key, term in terms.items()}
    else:
        state = {}
    state.update(node.attributes)
    for key, term in node.attributes.items():
        if type(term) not in ATOMS:
            try:
                state[key] = decode(term)
            except Unresolved as error:
                if rescue is None:
                    raise
                state[key] = rescue(key, term, error)
    return state


def install(obj: Any, cls: type, state: dict[str, Any]) -> None:
    if type(obj) is not cls:  # its constructor, or its parent's, has parametrized it
        object.__setattr__(obj, "__class__", cls)
    object.__setattr__(obj, "__dict__", state)


def salvage(decoder: Decoder, term: Term, made: Any) -> Any:
    """Decode a term. For a function in it that is gone, take what the constructor put in the same place."""
    try:
        return decoder.decode(term)
    except Unresolved:
        fields: Any
        kind, *fields = decoder.graph.values[term] if type(term) is ValueRef else [type(term).__name__, term]
        if kind == "tuple":
            fields = fields if type(term) is ValueRef else term
        if kind in ("tuple", "list") and isinstance(made, tuple | list) and len(made) == len(fields):
            return type(made)(salvage(decoder, *pair) for pair in zip(fields, made))
        if kind in ("dict", "ordered") and isinstance(made, dict):
            pairs = zip(decoder.each(fields[::2]), fields[1::2])
            return type(made)((key, salvage(decoder, value, made.get(key))) for key, value in pairs)
        if kind == "hooks" and isinstance(made, dict):
            ids = [fresh_id(decoder, number) for number in fields[0]]
            theirs = [*made.values(), *[None] * len(ids)]
            return type(made)(
                (i, salvage(decoder, hook, own)) for i, hook, own in zip(ids, fields[1:], theirs)
            )
        if callable(made) and not isinstance(made, nn.Module):
            return made
        raise
