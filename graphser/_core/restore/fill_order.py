"""The order in which nodes are filled, so that a helper object is never handed an empty module.

A *helper* is any object that is rebuilt by its own code: its `__reduce__` or its `__setstate__`.
"""

from collections.abc import Callable, Iterator

from graphser.graph import Graph, NodePointer, Term, ValueRef
from graphser.graph.entries import OBJECT_KINDS
from graphser.graph.graph import within
from graphser.graph.terms import ATOMS, references


def attributes_that_wait(graph: Graph, nodes: list[str]) -> dict[str, list[str]]:
    """List, by node, the attributes that lead both to a helper and to a node."""
    helpers = {index for index, entry in enumerate(graph.values) if entry[0] in OBJECT_KINDS}
    if not helpers:
        return {}
    for_helper = _Search(graph, lambda found: type(found) is ValueRef and found in helpers)
    for_node = _Search(graph, lambda found: type(found) is NodePointer)
    waiting: dict[str, list[str]] = {}
    for name in nodes:
        for key, term in graph.nodes[name].attributes.items():
            if type(term) not in ATOMS and for_node.succeeds(term) and for_helper.succeeds(term):
                waiting.setdefault(name, []).append(key)
    return waiting


class _Search:
    """Looks for one kind of reference within terms. A value that has none is searched only once."""

    def __init__(self, graph: Graph, is_wanted: Callable[[Term], bool]) -> None:
        self._graph = graph
        self._is_wanted = is_wanted
        self._in_vain: set[int] = set()

    def succeeds(self, term: Term) -> bool:
        searched: list[int] = []
        for found in within(self._graph, term, self._in_vain):
            if type(found) is ValueRef:
                searched.append(found)
            if self._is_wanted(found):
                self._in_vain.difference_update(searched)
                return True
        return False


def dependencies_first(graph: Graph, nodes: list[str]) -> list[str]:
    """Order nodes so that each follows its children and what its attributes lead to.

    In a circle, the node that was reached first comes last, as with pickle. Opaque nodes come as early as
    they can, since other nodes are to get the parameters that those make.
    """

    def leads_to(reference: Term) -> Iterator[Term]:
        if type(reference) is ValueRef:
            return references(graph.values[reference])
        return references(graph.nodes[reference.target_id].state_terms())

    starts = sorted(nodes, key=lambda name: graph.nodes[name].state_kind != "opaque")
    order = []
    seen = set()
    # A depth-first search with a stack of its own, since modules may be nested to any depth.
    stack: list[tuple[Term, Iterator[Term]]] = [(None, map(NodePointer, starts))]
    while stack:
        current, remaining = stack[-1]
        for reference in remaining:
            if type(reference) in (NodePointer, ValueRef) and reference not in seen:
                seen.add(reference)
                stack.append((reference, leads_to(reference)))
                break
        else:
            stack.pop()
            if type(current) is NodePointer:
                order.append(current.target_id)
    return order
