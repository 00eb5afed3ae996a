"""The `state_dict()` of a saved module, worked out from its graph."""

from typing import Any, NamedTuple, Protocol

from graphser.errors import FormatError
from graphser.graph.descriptors import NodeDescriptor
from graphser.graph.entries import Entry, entry_of
from graphser.graph.limits import MAX_HEADER
from graphser.graph.terms import Term


class StateDict(NamedTuple):
    """A module's `state_dict()`. A graph stores one only for a node whose members do not tell it."""

    terms: dict[str, Term]
    unstored: tuple[str, ...]  # the keys whose values could not be stored, and whose terms are None
    metadata: dict[str, Any]  # torch's `_metadata`, which tells the versions of modules by their path


class _HasNodes(Protocol):
    """A `Graph`, or the walker that is making one."""

    nodes: dict[str, NodeDescriptor]
    values: list[Entry]
    state_dicts: dict[str, StateDict]


def state_dict_of(graph: _HasNodes, name: str) -> StateDict:
    """Collect the parameters and persistent buffers under a node, with torch's keys and in its order."""
    terms: dict[str, Term] = {}
    unstored: list[str] = []
    metadata: dict[str, Any] = {}
    characters = 0
    ancestors: dict[str, None] = {}  # of the node in hand, from the top down
    pending = [(name, "", 0)]
    while pending:
        name, prefix, depth = pending.pop()
        while len(ancestors) > depth:
            ancestors.popitem()
        if name in ancestors:  # a module that holds its own parent
            continue
        ancestors[name] = None

        node = graph.nodes[name]
        if name in graph.state_dicts:
            own = _checked(graph.state_dicts[name])
        else:
            own = StateDict(_own_tensors(graph, node), (), {})
            children = [(key, child) for key, child in node.children.items() if child is not None]
            pending += [(child.target_id, f"{prefix}{key}.", depth + 1) for key, child in reversed(children)]
        # A shared module counts under each of its names, and sharing may double at every level.
        characters += sum(len(prefix) + len(key) for key in (*node.children, *own.terms, *own.metadata))
        if characters > MAX_HEADER:
            raise FormatError(f"The keys of this state dict take more than {MAX_HEADER:,} characters.")
        terms.update({prefix + key: term for key, term in own.terms.items()})
        unstored += [prefix + key for key in own.unstored]
        metadata.update({(prefix + path).removesuffix("."): each for path, each in own.metadata.items()})
    return StateDict(terms, tuple(unstored), metadata)


def _own_tensors(graph: _HasNodes, node: NodeDescriptor) -> dict[str, Term]:
    _kind, *non_persistent = entry_of(graph, node.attributes.get("_non_persistent_buffers_set"))
    buffers = {key: term for key, term in node.buffers.items() if key not in non_persistent}
    return {key: term for key, term in (node.parameters | buffers).items() if term is not None}


def _checked(stored: StateDict) -> StateDict:
    """Check a stored state dict here, since no load reads it."""
    has_right_types = tuple(map(type, stored)) == (dict, tuple, dict)
    is_well_formed = (
        has_right_types
        and all(type(key) is str for field in stored for key in field)
        and stored.terms.keys() >= set(stored.unstored)
    )
    if not is_well_formed:
        raise FormatError("The file holds a malformed state dict. Get an undamaged copy of it.")
    return stored
