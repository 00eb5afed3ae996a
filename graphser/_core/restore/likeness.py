"""Tells whether two runs of a constructor made the same thing."""

import functools
import types
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphser._core.state import RECORDING, members


class Likeness:
    """Compares by structure. Unless it is `exact`, parameters are alike if their shapes are."""

    def __init__(self, *twins: tuple[Any, Any], unique: set[int] | None = None, exact: bool = False) -> None:
        self._exact = exact
        self._assumed = {(id(a), id(b)) for a, b in twins}
        self._unique = unique or set()  # objects that are like nothing else

    def __call__(self, a: Any, b: Any) -> bool:
        return self._same(a, b, set(self._assumed))

    def _same(self, a: Any, b: Any, assumed: set[tuple[int, int]]) -> bool:
        if a is b or (id(a), id(b)) in assumed:
            return True
        if id(b) in self._unique or type(a).__qualname__ != type(b).__qualname__:
            return False
        if isinstance(a, Tensor):
            return _same_tensor(a, b, by_shape=isinstance(a, nn.Parameter) and not self._exact)
        if isinstance(a, np.ndarray):
            return a.shape == b.shape and a.tobytes() == b.tobytes()
        parts_a, parts_b = _parts(a), _parts(b)
        if parts_a is None or parts_b is None:
            return type(a).__eq__ is object.__eq__ or repr(a) == repr(b) or (a == b) is True
        if not isinstance(a, tuple):  # a tuple may be short-lived, and its id used again
            assumed.add((id(a), id(b)))
        return len(parts_a) == len(parts_b) and all(
            self._same(x, y, assumed) for x, y in zip(parts_a, parts_b)
        )


def _same_tensor(a: Tensor, b: Tensor, *, by_shape: bool) -> bool:
    if nn.parameter.is_lazy(a):
        return True
    if a.shape != b.shape or by_shape or a.is_meta:
        return a.shape == b.shape
    return a.dtype == b.dtype and torch.equal(a.to_dense().nan_to_num(), b.to_dense().nan_to_num())


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, nn.Module):
        return [x for name, place in members(vars(value)).items() for x in (name, place.get(vars(value)))]
    if isinstance(value, dict):
        return [x for key, item in value.items() if key != RECORDING for x in (key, item)]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, types.FunctionType):
        return [value.__code__, value.__defaults__, *[cell.cell_contents for cell in value.__closure__ or ()]]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, type):
        return [id(value)]
    return [vars(value)] if getattr(value, "__dict__", None) else None
