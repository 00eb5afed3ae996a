"""The stock constructor calls that have run in this process, with the names of the members they made.

The names are all that a load needs from such a call, unless some are new. So equal layers pay for one
constructor between them, however many files they come from.
"""

from collections.abc import Hashable

from graphser._core.restore.plan import Plan
from graphser.graph import Graph, NodePointer, ParamPointer, TensorRef, Term, ValueRef
from graphser.graph.graph import tensor_info
from graphser.graph.terms import ATOMS

MADE: dict[Hashable, frozenset[str]] = {}
_MOST = 2048


def key(plan: Plan, name: str) -> Hashable:
    """Return what tells this node's call from others, or None if it must run each time."""
    node = plan.graph.nodes[name]
    if not plan.is_stock(node.cls):
        return None
    init = plan.class_of(name).__init__
    return (
        node.cls,
        init,
        _outline(plan.graph, node.args, 4, {}),
        node.kwargs and _outline(plan.graph, node.kwargs, 4, {}) or (),
    )


def remember(call: Hashable, made: frozenset[str]) -> None:
    if len(MADE) >= _MOST:
        MADE.clear()
    MADE[call] = made


def _outline(graph: Graph, term: Term, depth: int, met: dict[int, int]) -> Hashable:
    """Modules count by their class, tensors by their shape, and a value met before by its turn."""
    kind = type(term)
    if kind is NodePointer:
        return graph.nodes[term.target_id].cls
    if kind is TensorRef or kind is ParamPointer:
        return tensor_info(graph, term)
    if kind is ValueRef:
        if term in met:
            return ValueRef, met[term]
        met[term] = len(met)
        return _outline(graph, graph.values[term], depth - 1, met) if depth > 0 else object()
    if kind is tuple and ATOMS.issuperset(map(type, term)):
        return term
    if isinstance(term, dict):
        return tuple([(key, _outline(graph, item, depth, met)) for key, item in term.items()])
    if isinstance(term, tuple | list):
        return tuple([_outline(graph, item, depth, met) for item in term])
    return term
