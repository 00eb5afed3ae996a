"""Decides what is stored for a module or an optimizer whose class has its own way to be pickled.

| the class's methods give | the node's `state_kind` | and it has |
|---|---|---|
| a dict with the module's tables | "own_members" | those members, and any call that makes the instance |
| any other state | "opaque" | a reduction that makes the instance with that state, and its tensors |
| an error, or a pickle | "attributes" | the instance's attributes; no such method is called at load |
"""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from graphser._core.capture.recording import recording_of
from graphser._core.registry import rules_for
from graphser._core.state import RECORDING, TABLES, State, objects_in, stored_state
from graphser._core.values.edits import Edits
from graphser._core.values.reducing import (
    WITH_ITEMS,
    Reduction,
    creation_of,
    own_pickle_methods,
    reduction_of,
)
from graphser.errors import Unstorable
from graphser.graph.descriptors import StateKind
from graphser.graph.terms import is_settable

_MEMBER_CLASSES = dict(zip(TABLES, (Tensor, Tensor, nn.Module)))


class NodeState(NamedTuple):
    kind: StateKind
    members: State  # after the `on_save` rules
    reduction: Reduction | None  # None if a blank instance will do


def gives_own_state(cls: type) -> bool:
    """Tell whether pickle would store anything else for an instance than its attributes."""
    return bool(own_pickle_methods(cls) - {"__setstate__"})


def node_state(obj: Any, edits: Edits) -> NodeState:
    """Ask a node for its state, as pickle would."""
    cls = type(obj)
    rules = rules_for(cls)
    if not gives_own_state(cls):
        return NodeState("members", stored_state(obj), None)
    recording = recording_of(obj)
    reduction = _usable_reduction(obj, edits)
    if reduction is None:
        return NodeState("attributes", stored_state(obj), None)

    if reduction.state_setter is None and _has_tables(obj, reduction.state):
        members = dict(reduction.state)
        for rule in rules.on_save:
            rule(obj, members)
        if all(type(key) is str and is_settable(key) for key in members):
            if recording:
                members[RECORDING] = recording
            without_state = None if _makes_blank(obj, reduction) else reduction._replace(state=None)
            return NodeState("own_members", members, without_state)
    if rules.needs_attributes:
        return NodeState("attributes", stored_state(obj), None)
    return NodeState("opaque", {}, reduction)


def _makes_blank(obj: Any, reduction: Reduction) -> bool:
    """Tell whether a reduction starts from an empty instance of the node's class, as any load does."""
    creation = creation_of(reduction)
    return creation.kind == "object" and creation.builder is type(obj) and not isinstance(obj, WITH_ITEMS)


def _usable_reduction(obj: Any, edits: Edits) -> Reduction | None:
    """Return a node's reduction, unless there is none that a load could turn into a node again."""
    try:
        reduction = reduction_of(obj, edits)
    except Unstorable:
        return None
    if isinstance(reduction, str):
        return None
    builder = creation_of(reduction).builder
    makes_something_else = isinstance(builder, type) and not issubclass(builder, nn.Module | Optimizer)
    takes_itself = any(each is obj for each in objects_in(reduction.args))
    return None if makes_something_else or takes_itself else reduction


def _has_tables(obj: Any, state: Any) -> bool:
    """Tell whether a state is a dict in which a module's members lie as they do in the module."""
    if type(state) is not dict:
        return False
    if not isinstance(obj, nn.Module):
        return state.keys().isdisjoint(TABLES)
    for key, cls in _MEMBER_CLASSES.items():
        table = state.get(key)
        if not isinstance(table, dict) or not all(isinstance(each, cls | None) for each in table.values()):
            return False
    # Copies would not be the ones that an optimizer in the same file holds.
    return not any(_has_copies(state[key], vars(obj).get(key, {})) for key in ("_parameters", "_modules"))


def _has_copies(table: dict[str, Any], live: dict[str, Any]) -> bool:
    pairs = [(table[name], live[name]) for name in table.keys() & live.keys()]
    return any(given is not own and type(given) is type(own) for given, own in pairs)
