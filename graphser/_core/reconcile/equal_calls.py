"""After an upgrade of a library, lets thousands of equal layers pay for one constructor between them."""

from collections.abc import Hashable
from typing import Any

from torch.optim import Optimizer

from graphser._core.reconcile.additions import unsaved_members
from graphser._core.restore.plan import Plan
from graphser.graph import Graph, NodePointer, ParamPointer, TensorRef, Term, ValueRef
from graphser.graph.graph import tensor_info

_DEEPEST = 4  # levels of stored values that an outline looks into


class EqualCalls:
    """What the calls of stock classes have made in one load."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._modules: dict[Hashable, Any] = {}

    def adds_nothing(self, name: str) -> bool:
        """Tell whether it is known that a node's constructor would make only what the file holds."""
        if issubclass(self._plan.class_of(name), Optimizer):  # its `__setstate__` supplies what is new
            return True
        module = self._modules.get(self._key(name))
        return module is not None and not unsaved_members(self._plan, name, module)

    def remember(self, name: str, module: Any) -> None:
        self._modules[self._key(name)] = module

    def _key(self, name: str) -> Hashable:
        node = self._plan.graph.nodes[name]
        return node.cls, _outline(self._plan.graph, (node.args, node.kwargs), _DEEPEST, {})


def _outline(graph: Graph, term: Term, depth: int, met: dict[int, int]) -> Hashable:
    """Reduce a term to what decides a module's members: of a module its class, of a tensor its shape."""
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
    if isinstance(term, dict):
        return tuple([(key, _outline(graph, item, depth, met)) for key, item in term.items()])
    if isinstance(term, tuple | list):
        return tuple([_outline(graph, item, depth, met) for item in term])
    return term
