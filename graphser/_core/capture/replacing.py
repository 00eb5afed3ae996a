"""A walk that stores other tensors in place of some that the object holds."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from graphser._core.capture.walker import Walker
from graphser.graph import Term


class ReplacingWalker(Walker):
    """`replace(walker, tensor)` returns the values to store for a tensor, or None to store its own."""

    def __init__(self, replace: Callable[[Walker, Tensor], Tensor | None], *, skip: Any = ()) -> None:
        super().__init__(skip=skip)
        self._replace = replace

    def tensor(self, value: Any, key: str) -> Term:
        return self.encode(value, key)  # without the short cut past `special`

    def special(self, value: Any) -> Term | None:
        other = self._replace(self, value) if isinstance(value, Tensor) else None
        if other is None:
            return super().special(value)
        cls = nn.Parameter if isinstance(value, nn.Parameter) else Tensor
        twin = Tensor._make_subclass(cls, other, value.requires_grad)
        vars(twin).update(vars(other))
        return self.remember(value, self.encode(twin))
