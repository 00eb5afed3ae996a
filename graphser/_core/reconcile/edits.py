"""Tells how a saved node differs from what its constructor makes: the edits that the user made since."""

from typing import Any

from torch import Tensor, nn

from graphser._core.capture.describing import same_value
from graphser._core.names import MISSING
from graphser._core.restore.plan import Plan
from graphser._core.state import Place
from graphser.graph import NodeDescriptor, Term
from graphser.graph.graph import tensor_info
from graphser.graph.terms import ATOMS


def saved_term(node: NodeDescriptor, member: str) -> Term:
    """Return the term of a member that is not a hook, or `MISSING`."""
    tables = node.parameters, node.buffers, node.children, node.attributes
    return next((table[member] for table in tables if member in table), MISSING)


def was_removed(node: NodeDescriptor, member: str, place: Place, constructed: Any) -> bool:
    """Tell whether the saved node lacks a member that its constructor makes, or has None for that layer."""
    if place.is_hook:
        return member in node.deleted
    term = saved_term(node, member)
    return term is MISSING or (term is None and isinstance(constructed, nn.Module | Tensor))


def is_edited(plan: Plan, node: NodeDescriptor, member: str, constructed: Any) -> bool:
    """Tell whether a saved member has another plain value, shape or class than its constructor gives it."""
    term = saved_term(node, member)
    if type(term) in ATOMS or (type(term) is tuple and ATOMS.issuperset(map(type, term))):
        return not same_value(term, constructed)
    if member in node.children:
        return not plan.is_of_class(term.target_id, constructed)
    saved = tensor_info(plan.graph, term)
    return saved is not None and saved.shape != shape_of(constructed, saved.shape)


def undoes_resizing(plan: Plan, node: NodeDescriptor, member: str, old: Any, new: Any) -> bool:
    """Tell whether an override resizes a tensor that the user had resized along another axis."""
    saved = tensor_info(plan.graph, saved_term(node, member))
    if saved is None or shape_of(old, None) == shape_of(new, None):
        return False
    axes = zip(saved.shape, shape_of(old, ()), shape_of(new, ()))
    return any(saved_size != old_size == new_size for saved_size, old_size, new_size in axes)


def shape_of(value: Any, otherwise: Any) -> Any:
    is_sized = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    return tuple(value.shape) if is_sized else otherwise
