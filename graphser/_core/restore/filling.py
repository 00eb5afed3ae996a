"""Gives one instance the state of its node. `assemble.py` decides in which order."""

from collections.abc import Collection
from typing import Any

from torch import nn
from torch.optim import Optimizer

from graphser._core.registry import rules_for
from graphser._core.state import State, blank_state, set_state, state_with_slots
from graphser._core.values.decoder import Decoder
from graphser._core.values.reducing import own_pickle_methods
from graphser.errors import FormatError, RestoreError, Unresolved
from graphser.graph import NodeDescriptor
from graphser.graph.terms import ATOMS


class UnresolvedAttribute(Unresolved):
    """Internal: the value of a node's attribute names code that is gone."""

    key = ""


def fill(obj: Any, cls: type, node: NodeDescriptor, decoder: Decoder) -> None:
    """Give an instance its saved state in one go, as is enough for a constructor's argument."""
    from_reduction = apply_reduction(obj, node, decoder)
    set_members(obj, cls, node, decoder)
    call_setstate(obj, node, from_reduction)
    run_on_fill_rules(obj, node)


def reduced_instance(node: NodeDescriptor, decoder: Decoder) -> Any:
    """Return the instance that a node's reduction makes: the same one each time."""
    obj = decoder.decode(node.reduction)
    if not isinstance(obj, nn.Module | Optimizer):
        raise RestoreError(f"The __reduce__ of {node.cls} makes a {type(obj).__name__}, which is no module.")
    return obj


def apply_reduction(obj: Any, node: NodeDescriptor, decoder: Decoder) -> State:
    """Run a node's reduction, if it has one, and return the attributes that this has given the instance."""
    if node.reduction is None:
        return {}
    reduced = reduced_instance(node, decoder)
    if reduced is not obj:  # something refers to `obj` already, so that takes the other's place
        set_state(obj, type(reduced), state_with_slots(reduced))
        object.__setattr__(reduced, "__dict__", vars(obj))  # for any closure that has captured the other
    return vars(obj)


def set_members(
    obj: Any, cls: type, node: NodeDescriptor, decoder: Decoder, later: Collection[str] = ()
) -> None:
    """Give an instance the members of its node and nothing else, but for the attributes that come `later`."""
    if node.state_kind == "opaque":
        return
    state = _tables(node, cls, decoder)
    for key, term in node.attributes.items():
        if type(term) in ATOMS:
            state[key] = term
        elif key not in later:
            try:
                state[key] = decoder.decode(term)
            except Unresolved as error:
                failure = UnresolvedAttribute(*error.args)
                failure.key = key
                raise failure from error.__cause__
    set_state(obj, cls if node.reduction is None else type(obj), state)


def _tables(node: NodeDescriptor, cls: type, decoder: Decoder) -> State:
    """Return a new state with a node's parameters, buffers and children."""
    if not issubclass(cls, nn.Module):  # an optimizer
        return {}
    state = blank_state()
    decode = decoder.decode
    if node.parameters:
        state["_parameters"] = {key: decode(term) for key, term in node.parameters.items()}
    if node.buffers:
        state["_buffers"] = {key: decode(term) for key, term in node.buffers.items()}
    if node.children:
        state["_modules"] = {key: decode(term) for key, term in node.children.items()}
    for key, term in node.shared_tables.items():
        shared = decode(term)
        if not isinstance(shared, dict):
            raise FormatError(f"The file gives a module a {type(shared).__name__} as its {key}.")
        shared.clear()  # only the node's own members have been checked
        shared.update(state[key])
        state[key] = shared
    return state


def call_setstate(obj: Any, node: NodeDescriptor, from_reduction: State) -> None:
    """Take an instance's members off it again and pass them to its `__setstate__`, if that is due.

    `from_reduction` is what the instance had before it got its members.
    """
    if node.state_kind in ("attributes", "opaque"):
        return
    if node.reduction is None and not own_pickle_methods(type(obj)):
        return
    # Slots are among the state only where the class's own methods have put them.
    state = state_with_slots(obj) if node.state_kind == "own_members" else vars(obj)
    object.__setattr__(obj, "__dict__", from_reduction)
    obj.__setstate__(state)


def run_on_fill_rules(obj: Any, node: NodeDescriptor) -> None:
    if node.state_kind != "opaque":  # whose state the `on_save` rules have not edited either
        for rule in rules_for(type(obj)).on_fill:
            rule(obj)
