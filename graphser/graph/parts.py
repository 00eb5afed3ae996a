"""The part of a graph that one load needs."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from graphser.errors import RestoreError, suggest
from graphser.graph.entries import (
    MAPPING_KINDS,
    OBJECT_KINDS,
    MappingEntry,
    entry_of,
    entry_or_tuple,
    object_fields,
    pairs_of,
)
from graphser.graph.graph import Graph, called_names, owned, within
from graphser.graph.terms import ATOMS, Name, NodePointer, ParamPointer, TensorRef, Term


class Part(NamedTuple):
    """A root term, and all that can be reached from it."""

    root: Term
    nodes: list[str]
    names: set[Name]
    called: set[Name]  # those of the names that are called to rebuild a value
    blocks: Iterable[int]


def whole(graph: Graph) -> Part:
    called = called_names(graph, range(len(graph.values)))
    return Part(graph.root, list(graph.nodes), graph.names, called, range(len(graph.blocks)))


def reachable(graph: Graph, root: Term) -> Part:
    """Return the part that a term leads to, through values and pointers."""
    nodes: set[str] = set()
    names: set[Name] = set()
    blocks: set[int] = set()
    values: set[int] = set()
    pending = [root]
    while pending:
        for term in within(graph, pending.pop(), values):
            if type(term) is Name:
                names.add(term)
            elif type(term) is TensorRef and graph.tensors[term].block >= 0:
                blocks.add(graph.tensors[term].block)
            elif type(term) is ParamPointer:
                pending.append(owned(graph, term))
            elif type(term) is NodePointer and term.target_id not in nodes:
                nodes.add(term.target_id)
                pending.append(graph.nodes[term.target_id].terms())
    in_order = [name for name in graph.nodes if name in nodes]
    return Part(root, in_order, names, called_names(graph, values), sorted(blocks))


def entries(graph: Graph) -> dict[Any, Term]:
    """Return the terms of a saved dict, list or tuple by key, and nothing for another object."""
    return entries_in(graph, graph.root)


def entries_in(graph: Graph, term: Term) -> dict[Any, Term]:
    """As `entries`, for any term of the graph."""
    entry = entry_or_tuple(graph, term)
    kind, *fields = entry
    if kind in MAPPING_KINDS:
        pairs = pairs_of(MappingEntry.of(entry).pairs)
        return {key: term for key, term in pairs if type(key) in ATOMS}
    if kind in ("list", "tuple"):
        return dict(enumerate(fields))
    return {}


def attributes_of(graph: Graph, term: Term) -> dict[Any, Term]:
    """Return the attributes of a stored object that is no node, and nothing for any other term."""
    entry = entry_of(graph, term)
    if entry[0] not in OBJECT_KINDS:
        return {}
    return entries_in(graph, object_fields(entry).get("state"))


def find_node(graph: Graph, path: object) -> str | None:
    """Return the name of the held node at a path. A shared module has a path through each of its parents."""
    if not isinstance(path, str):
        return None
    steps = path.split(".")
    for known_count in range(len(steps), -1, -1):  # from the longest start of the path that is a node's name
        name = ".".join(steps[:known_count])
        if name in graph.nodes:
            break
    else:
        return None
    for step in steps[known_count:]:
        child = graph.nodes[name].children.get(step)
        if child is None:
            return None
        name = child.target_id
    return name if graph.nodes[name].held else None


def select(graph: Graph, only: Hashable | list[Hashable] | None) -> Part:
    """Return the part for `only`: everything, one entry or node, or a dict of several."""
    if only is None:
        return whole(graph)
    known = entries(graph)

    def term_for(key: Any) -> Term:
        if key in known:
            return known[key]
        if (name := find_node(graph, key)) is not None:
            return NodePointer(name)
        held = [name for name, node in graph.nodes.items() if node.held]
        choices = [*map(str, known), *sorted(held, key=lambda name: name.count("."))]  # the outermost first
        raise RestoreError(
            f"The file has no entry {key!r}. only= takes the key of a saved dict or list, or the name of a "
            f"module. {suggest(str(key), choices)}"
        )

    if isinstance(only, list | tuple):
        return reachable(graph, {key: term_for(key) for key in only})
    return reachable(graph, term_for(only))
