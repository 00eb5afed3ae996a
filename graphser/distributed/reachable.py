"""Finds the tensors, modules and optimizers in an object, and replaces tensors wherever it holds them.

The core's `objects_in` looks only into containers. This also looks into attributes, since a scheduler, a
parameter's average or any object of the user's may hold a tensor that sharding replaces.
"""

import collections
import operator
import types
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from graphser.graph.terms import ATOMS

_CODE_TYPES = (type, types.ModuleType, types.FunctionType, types.MethodType)  # which are not looked into


class Reachable:
    """All that can be reached from a value through containers and attributes, each object once."""

    def __init__(self, root: Any) -> None:
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.optimizers: list[Optimizer] = []
        self._containers: list[Any] = []  # the dicts, lists and deques, with each instance's own dict
        pending = [root]
        seen = set()
        while pending:
            value = pending.pop()
            if type(value) not in ATOMS and id(value) not in seen and not isinstance(value, _CODE_TYPES):
                seen.add(id(value))
                pending += self._note(value)

    def _note(self, value: Any) -> list[Any]:
        """Put a value on the list for its kind, and return what it holds."""
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return []
        if isinstance(value, tuple):
            return list(value)
        if isinstance(value, dict):
            self._containers.append(value)
            return [*value, *value.values()]  # an optimizer's state has parameters for keys
        if isinstance(value, list | collections.deque):
            self._containers.append(value)
            return list(value)
        if isinstance(value, nn.Module):
            self.modules.append(value)
        elif isinstance(value, Optimizer):
            self.optimizers.append(value)
        return [vars(value)] if hasattr(value, "__dict__") else []

    def replace_tensors(self, new_by_id: dict[int, Tensor]) -> None:
        """Put new tensors in the places of those with these ids. Only containers that hold one change."""
        for container in self._containers:
            old_items = tuple(container.items() if isinstance(container, dict) else container)
            new_items = _replaced(old_items, new_by_id)
            if new_items is old_items:
                continue
            container.clear()
            if isinstance(container, dict):
                container.update(new_items)
            else:
                container.extend(new_items)


def _replaced(value: Any, new_by_id: dict[int, Tensor]) -> Any:
    """Return a value's replacement, or else the value. A tuple that holds an old tensor is made anew."""
    if not isinstance(value, tuple):
        return new_by_id.get(id(value), value)
    items = [_replaced(item, new_by_id) for item in value]
    if all(map(operator.is_, items, value)):
        return value
    return value._make(items) if hasattr(value, "_make") else tuple(items)
