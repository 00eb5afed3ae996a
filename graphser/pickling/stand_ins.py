"""Stand-ins for the values that pickle refuses. Pickles name the public functions here."""

import importlib
import operator
import sys
import types
import weakref
from typing import Any

import numpy as np
from torch import Tensor, nn

from graphser._core import (
    FoundCode,
    bytecode_hashes,
    enclosing_parts,
    find_code,
    follow_name,
    identify_inner_function,
    name_of,
)
from graphser.errors import Unresolved, Unstorable
from graphser.graph import Name
from graphser.graph.terms import ATOMS

Parts = tuple[Any, ...]  # what `__reduce__` returns, with lists in place of its iterators
_LEFT_ALONE = nn.Module, np.ndarray, type, types.ModuleType, types.BuiltinFunctionType, bytes, bytearray
_OF_A_FUNCTION = "__defaults__", "__kwdefaults__", "__name__", "__qualname__", "__module__", "__doc__"


class StandIn:
    """Arrives as the object that its parts describe."""

    parts: Parts

    def __reduce__(self) -> Parts:
        padded: Parts = (*self.parts, None, None, None)
        build, args, state, items, pairs = padded[:5]
        # Through `call`, since pickle compares the class that `__newobj__` is given with this one.
        return (
            operator.call,
            (build, *args),
            state,
            iter(items) if items else None,
            iter(pairs) if pairs else None,
        )


class Substitution:
    """Replaces such values at any depth. What holds none stays the same object, and so stays shared."""

    def __init__(self) -> None:
        self._done: dict[int, tuple[Any, Any]] = {}  # with the value itself, so that its id is not used again

    def of(self, value: Any) -> Any:
        if type(value) in ATOMS or isinstance(value, _LEFT_ALONE):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, value
            self._done[id(value)] = value, self._substitute(value)
        return self._done[id(value)][1]

    def _substitute(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value if value.is_leaf else value.detach().requires_grad_()
        if type(value) in (tuple, list, dict):
            old = [*value, *value.values()] if type(value) is dict else value
            new = [self.of(item) for item in old]
            if all(map(operator.is_, new, old)):
                return value
            return dict(zip(new, new[len(value) :])) if type(value) is dict else type(value)(new)
        stand_in = StandIn()
        if parts := _refused_parts(value):
            self._done[id(value)] = value, stand_in  # a function may hold itself
            stand_in.parts = self.of(parts)
            return stand_in
        parts = _own_parts(value)
        stand_in.parts = self.of(parts)
        return value if stand_in.parts is parts else stand_in


def _refused_parts(value: Any) -> Parts | None:
    if isinstance(value, types.FunctionType) and not name_of(value):
        return _function_parts(value)
    if isinstance(value, types.CellType):
        try:
            return cell, (), (None, {"cell_contents": value.cell_contents})
        except ValueError:
            return cell, ()
    if isinstance(value, types.MethodType) and not isinstance(value.__self__, type):
        on_class = getattr(type(value.__self__), getattr(value, "__name__", ""), None)  # where pickle looks
        return None if on_class is value.__func__ else (method, (value.__func__, value.__self__))
    if type(value) is weakref.ref:
        return reference, (value(),)
    return None


def _function_parts(value: types.FunctionType) -> Parts | None:
    """A worker of joblib's has neither a script nor its source, so the script's class is sent along."""
    try:
        if value.__globals__.get("__name__") in ("__main__", "__mp_main__"):
            name, digest = (
                Name("__main__", value.__code__.co_qualname),
                bytecode_hashes(value.__code__, {})[0],
            )
            home = vars(sys.modules["__main__"]).get(name.qualname.partition(".")[0])
            _find(name, digest, home)
        else:
            (name, digest), home = identify_inner_function(value), None
    except (Unstorable, Unresolved):
        return None  # cloudpickle and `copy` can cope, and pickle says that it cannot
    attributes = vars(value), {key: getattr(value, key) for key in _OF_A_FUNCTION}
    return function, (name.module, name.qualname, digest, home, value.__closure__), attributes


def _own_parts(value: Any) -> Parts:
    try:
        parts = value.__reduce_ex__(4)
        return (
            ()
            if isinstance(parts, str) or any(parts[5:])
            else (*parts[:3], *[[*(i or ())] for i in parts[3:5]])
        )
    except Exception:  # the caller's pickler may know a way, and otherwise reports it
        return ()


def _find(name: Name, digest: str, home: Any) -> FoundCode:
    parts = enclosing_parts(name.qualname)
    if name.module == "__main__":
        return find_code(follow_name(home, parts[1:]), name, digest, None, bytecode_hashes)
    return find_code(follow_name(importlib.import_module(name.module), parts), name, digest, None)


def function(module: str, qualname: str, digest: str, home: Any, closure: Any) -> types.FunctionType:
    code, namespace = _find(Name(module, qualname), digest, home)
    return types.FunctionType(code, namespace, closure=closure)


def cell() -> types.CellType:
    return types.CellType()


def method(function: Any, owner: Any) -> types.MethodType:
    return types.MethodType(function, owner)


def reference(target: Any) -> weakref.ref[Any]:
    return weakref.ref(set() if target is None else target)
