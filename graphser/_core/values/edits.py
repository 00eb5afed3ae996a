"""Undoes what pickle methods do to live objects, as a `__getstate__` that deletes from `self.__dict__` does.

The edits stay in force while values are being encoded, since they are part of what the method means to
have stored. `undo` comes after that.
"""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from graphser._core.state import Contents, descendants, items_of, own_tensors
from graphser.errors import Unstorable
from graphser.graph.terms import ATOMS

# How many items are watched beyond the attributes of an object and its layers, and the containers among
# those. Without a bound, objects that all refer to each other would cost the square of their number.
_ITEMS_FURTHER_AWAY = 2000


class Edits:
    """What the containers held that pickle methods have changed."""

    def __init__(self) -> None:
        self._changed: list[Contents] = []

    @contextlib.contextmanager
    def watching(self, obj: Any) -> Iterator[None]:
        """Note what the block does to an object. If it raises or converts weights, undo that at once."""
        modules = list(descendants(obj)) if isinstance(obj, nn.Module) else []
        before = list(map(Contents, _containers_near(modules or [obj])))
        tensors = [tensor for module in modules for tensor in own_tensors(module)]
        weights = [(tensor, tensor.data) for tensor in tensors if type(tensor) is nn.Parameter]
        try:
            yield
            if any(_is_converted(*weight) for weight in weights):
                raise Unstorable("it converts the weights of the live model")
            self._changed += [contents for contents in before if contents.has_changed()]
        except BaseException:
            for tensor, data in weights:
                if _is_converted(tensor, data):
                    tensor.data = data
            for contents in before:
                contents.restore()
            raise

    def undo(self) -> None:
        while self._changed:
            self._changed[-1].restore()
            self._changed.pop()  # only now, so that another call finishes an interrupted one


def _is_converted(tensor: Tensor, data: Tensor) -> bool:
    return tensor.dtype != data.dtype or tensor.device != data.device


def _containers_near(owners: list[Any]) -> list[Any]:
    """List the dicts of these objects, the containers in those, and then others as far as the bound goes."""
    found = {}
    for owner in owners:
        attributes = getattr(owner, "__dict__", {})
        for each in [attributes, *attributes.values()]:
            if isinstance(each, Contents.CONTAINERS):
                found[id(each)] = each

    allowance = _ITEMS_FURTHER_AWAY
    pending = deque(found.values())
    while pending and allowance > 0:
        for item in items_of(pending.popleft())[:allowance]:
            allowance -= 1
            if type(item) in ATOMS or isinstance(item, Tensor) or callable(item):
                continue
            inner = item if isinstance(item, Contents.CONTAINERS) else getattr(item, "__dict__", None)
            if isinstance(inner, Contents.CONTAINERS) and id(inner) not in found and len(inner) <= allowance:
                found[id(inner)] = inner
                pending.append(inner)
    return list(found.values())
