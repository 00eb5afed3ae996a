"""The part of a graph that one load needs."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from graphser.errors import RestoreError, suggest
from graphser.graph.graph import Graph, called_names, owned, within
from graphser.graph.terms import ATOMS, Name, NodePointer, ParamPointer, TensorRef, Term, ValueRef


class Part(NamedTuple):
    """A root term, and all that can be reached from it."""

    root: Term
    nodes: list[str]
    names: set[Name]
    called: set[Name]
    blocks: Iterable[int]


def whole(graph: Graph) -> Part:
    called = called_names(graph, range(len(graph.values)))
    return Part(graph.root, list(graph.nodes), graph.names, called, range(len(graph.blocks)))


def reachable(graph: Graph, root: Term) -> Part:
    nodes, names, blocks = set(), set(), set()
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
    if type(graph.root) is tuple:
        return dict(enumerate(graph.root))
    kind, *fields = graph.values[graph.root] if type(graph.root) is ValueRef else [None]
    if kind in ("dict", "ordered", "attributed", "defaultdict"):
        fields = fields[len(fields) % 2 :]
        return {key: term for key, term in zip(fields[::2], fields[1::2]) if type(key) in ATOMS}
    return dict(enumerate(fields)) if kind == "list" else {}


def select(graph: Graph, only: Hashable | list[Hashable] | None) -> Part:
    """Return the part for `only`: everything, one entry, or a dict of several."""
    if only is None:
        return whole(graph)
    known = entries(graph)
    if not known:
        raise RestoreError("only= picks entries of a saved dict or list, and this file holds neither.")
    several = isinstance(only, list | tuple)
    keys = only if isinstance(only, list | tuple) else [only]
    for key in keys:
        if key not in known:
            raise RestoreError(f"The file has no entry {key!r}. {suggest(str(key), map(str, known))}")
    return reachable(graph, {key: known[key] for key in keys} if several else known[only])
