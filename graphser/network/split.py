"""The layer behind `Network.split` and `GraphManager.register_split`: a node with several outputs."""

from collections.abc import Callable
from typing import Any

from torch import nn

from graphser.rules import Call, infers


class Split(nn.Module):
    """Returns the parts `function(x, *args, **kwargs)` of its input, or of what `source` makes of it."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        source: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.function = function
        self.args = tuple(args)
        self.kwargs = dict(kwargs or {})
        self.source = source

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        if self.source is not None:
            inputs = (self.source(*inputs),)
        return tuple(self.function(*inputs, *self.args, **self.kwargs))

    def extra_repr(self) -> str:
        name = getattr(self.function, "__name__", repr(self.function))
        keywords = [f"{key}={value!r}" for key, value in self.kwargs.items()]
        return ", ".join([name, *map(repr, self.args), *keywords])


@infers(Split)
def _split_call(split: Split) -> Call:
    source = {} if split.source is None else {"source": split.source}
    return Call((split.function, split.args, split.kwargs), source)
