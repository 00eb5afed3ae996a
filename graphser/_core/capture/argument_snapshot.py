"""Arguments as they were at a call. A constructor, or its caller, may edit a configuration afterwards."""

import types
from typing import Any

from torch.optim import Optimizer

_MOST_ITEMS = 2000  # what lies beyond, such as a vocabulary, is taken to stay as it is
_DEEPEST = 8


class ArgumentSnapshot:
    """A value, with what its lists, dicts and plain objects hold now."""

    def __init__(self, value: Any, depth: int = 0, room: list[int] | None = None) -> None:
        self.value = value
        self.parts: dict[Any, ArgumentSnapshot] | None = None
        room = room or [_MOST_ITEMS]
        holder = _holder(value)
        if holder is not None and depth < _DEEPEST and len(holder) <= room[0]:
            room[0] -= len(holder)
            self.parts = {
                key: ArgumentSnapshot(item, depth + 1, room) for key, item in _items(holder).items()
            }

    def has_objects(self) -> bool:
        parts = self.parts or {}
        return bool(parts) and (_is_plain_object(self.value) or any(p.has_objects() for p in parts.values()))

    def recall(self) -> Any:
        """Return the value itself if it is unchanged, and else a copy of it as it was."""
        if self.parts is None:
            return self.value
        then = {key: part.recall() for key, part in self.parts.items()}
        if _is_same(then, _items(_holder(self.value))):
            return self.value
        cls = type(self.value)
        if not _is_plain_object(self.value):
            return then if cls is dict else cls(then.values())
        twin = cls() if cls is types.SimpleNamespace else object.__new__(cls)
        vars(twin).update(then)
        return twin

    def put_back(self, *, within_object: bool = False) -> None:
        """Undo the changes to plain objects, and to all within them."""
        if self.parts is None:
            return
        within_object = within_object or _is_plain_object(self.value)
        if within_object:
            refill(_holder(self.value), {key: part.value for key, part in self.parts.items()})
        for part in self.parts.values():
            part.put_back(within_object=within_object)


def refill(holder: Any, then: dict[Any, Any]) -> None:
    """Give a list or dict its earlier items. An unchanged one is not touched: another thread may share it."""
    if not _is_same(then, _items(holder)):
        holder.clear()
        holder.update(then) if isinstance(holder, dict) else holder.extend(then.values())


def _is_same(then: dict[Any, Any], now: dict[Any, Any]) -> bool:
    return list(then) == list(now) and all(then[key] is now[key] for key in then)


def _holder(value: Any) -> Any:
    return value if type(value) in (list, tuple, dict) else vars(value) if _is_plain_object(value) else None


def _items(holder: Any) -> dict[Any, Any]:
    return dict(holder if isinstance(holder, dict) else enumerate(holder))


def _is_plain_object(value: Any) -> bool:
    """Tell whether a value is data that its `__dict__` describes in full."""
    cls = type(value)
    return cls is types.SimpleNamespace or (
        cls.__new__ is object.__new__
        and cls.__reduce__ is object.__reduce__
        and cls.__reduce_ex__ is object.__reduce_ex__
        and cls.__dictoffset__ != 0
        and not (callable(value) or issubclass(cls, Optimizer) or hasattr(cls, "__del__"))
        and not any(vars(base).get("__slots__") for base in cls.__mro__)
    )
