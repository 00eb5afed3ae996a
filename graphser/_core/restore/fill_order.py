"""The order in which nodes are filled, so that a helper object is never handed an empty module.

A *helper* is any object that is rebuilt by its own code: its `__reduce__` or its `__setstate__`.
"""

from collections.abc import Iterable, Iterator

from graphser.graph import Graph, NodePointer, Term, ValueRef
from graphser.graph.entries import OBJECT_KINDS
from graphser.graph.graph import within
from graphser.graph.terms import ATOMS, references


def attributes_that_wait(graph: Graph, nodes: list[str]) -> dict[str, list[str]]:
    """List, by node, the attributes that lead to a node. Without any helper, none has to wait."""
    if not any(entry[0] in OBJECT_KINDS for entry in graph.values):
        return {}
    waiting: dict[str, list[str]] = {}
    without_nodes: set[int] = set()
    for name in nodes:
        for key, term in graph.nodes[name].attributes.items():
            if type(term) not in ATOMS and _leads_to_node(graph, term, without_nodes):
                waiting.setdefault(name, []).append(key)
    return waiting


def _leads_to_node(graph: Graph, term: Term, without_nodes: set[int]) -> bool:
    """`without_nodes` gathers the values that lead to none, so that a shared one is searched once."""
    searched: list[int] = []
    for found in within(graph, term, without_nodes):
        if type(found) is NodePointer:
            without_nodes.difference_update(searched)
            return True
        if type(found) is ValueRef:
            searched.append(found)
    return False


def dependencies_first(graph: Graph, nodes: list[str], waiting: dict[str, list[str]]) -> Iterable[str]:
    """Order nodes so that each follows its children and what its waiting attributes lead to.

    In a circle, the node that was reached first comes last, as with pickle.
    """
    if not waiting:
        return reversed(nodes)

    def leads_to(reference: Term) -> Iterator[Term]:
        if type(reference) is ValueRef:
            return references(graph.values[reference])
        node = graph.nodes[reference.target_id]
        attributes = [node.attributes[key] for key in waiting.get(reference.target_id, ())]
        return references([node.children, attributes])

    order = []
    seen = set()
    # A depth-first search with a stack of its own, since modules may be nested to any depth.
    stack: list[tuple[Term, Iterator[Term]]] = [(None, map(NodePointer, nodes))]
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
