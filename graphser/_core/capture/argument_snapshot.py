"""Arguments as they were at a call. A constructor, or its caller, may edit a configuration afterwards."""

import types
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

_MOST_ITEMS = 2000  # what lies beyond, such as a vocabulary, is taken to stay as it is
_DEEPEST = 8


@dataclass
class _Allowance:
    items: int = _MOST_ITEMS


class ArgumentSnapshot:
    """A value, with what its lists, dicts and plain objects hold now. Nothing is copied until it changes."""

    def __init__(self, value: Any, depth: int = 0, allowance: _Allowance | None = None) -> None:
        self.value = value
        self.parts: dict[Any, ArgumentSnapshot] | None = None
        allowance = allowance or _Allowance()
        contents = _contents(value)
        if contents is not None and depth < _DEEPEST and len(contents) <= allowance.items:
            allowance.items -= len(contents)
            items = _by_key(contents).items()
            self.parts = {key: ArgumentSnapshot(item, depth + 1, allowance) for key, item in items}

    def has_objects(self) -> bool:
        """Tell whether the value holds a plain object, which a copy of its containers would not protect."""
        if not self.parts:
            return False
        return is_plain_object(self.value) or any(part.has_objects() for part in self.parts.values())

    def recall(self) -> Any:
        """Return the value itself if it is unchanged, and else a copy of it as it was."""
        if self.parts is None:
            return self.value
        then = {key: part.recall() for key, part in self.parts.items()}
        now = _by_key(_contents(self.value))
        if list(then) == list(now) and all(then[key] is now[key] for key in then):
            return self.value
        cls = type(self.value)
        if not is_plain_object(self.value):
            return then if cls is dict else cls(then.values())
        copy = cls() if cls is types.SimpleNamespace else object.__new__(cls)
        vars(copy).update(then)
        return copy


def _contents(value: Any) -> Any:
    """Return the container that holds a value's parts, or None if it is not looked into."""
    if type(value) in (list, tuple, dict):
        return value
    return vars(value) if is_plain_object(value) else None


def _by_key(contents: Any) -> dict[Any, Any]:
    return dict(contents if isinstance(contents, dict) else enumerate(contents))


def is_plain_object(value: Any) -> bool:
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
