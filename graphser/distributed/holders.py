"""Finds the places in an object that hold tensors, so that others can be put there."""

import collections
import operator
import types
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from graphser.graph.terms import ATOMS

_CLOSED = type, types.ModuleType, types.FunctionType, types.MethodType


class Holders:
    """All that can be reached through containers and attributes."""

    def __init__(self, root: Any) -> None:
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.optimizers: list[Optimizer] = []
        self._containers: list[Any] = []
        pending, seen = [root], set()
        while pending:
            value = pending.pop()
            if type(value) not in ATOMS and id(value) not in seen and not isinstance(value, _CLOSED):
                seen.add(id(value))
                pending += self._note(value)

    def _note(self, value: Any) -> list[Any]:
        """Return what lies in a value."""
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return []
        if isinstance(value, tuple):
            return list(value)
        if isinstance(value, dict | list | collections.deque):
            self._containers.append(value)
            return [*value, *value.values()] if isinstance(value, dict) else list(value)
        if isinstance(value, nn.Module):
            self.modules.append(value)
        elif isinstance(value, Optimizer):
            self.optimizers.append(value)
        return [vars(value)] if hasattr(value, "__dict__") else []

    def replace(self, new: dict[int, Tensor]) -> None:
        """Put these tensors in the places of those with these ids."""

        def renewed(value: Any) -> Any:
            if not isinstance(value, tuple):
                return new.get(id(value), value)
            items = [renewed(item) for item in value]
            return value if all(map(operator.is_, items, value)) else getattr(value, "_make", tuple)(items)

        for container in self._containers:
            old = tuple(container.items() if isinstance(container, dict) else container)
            if (items := renewed(old)) is not old:
                container.clear()
                container.update(items) if isinstance(container, dict) else container.extend(items)
