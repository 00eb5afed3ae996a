"""Tells whether a script's constructor has made a value as it was saved.

It errs towards difference, which at worst costs the script a needless statement.
"""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import _WrappedHook
from torch.utils.hooks import RemovableHandle

from graphser._core import RECORDING, members

_MAY_BE_CHANCE = 64  # elements of an integer tensor; a small random mask can equal the saved one by luck


def is_alike(made: Any, saved: Any, unique: set[int], before_reading: Callable[[Tensor], None]) -> bool:
    """Compare by structure. The objects whose ids are in `unique` are like no other."""
    assumed: set[tuple[int, int]] = set()  # the pairs under comparison, so that cycles end

    def alike(a: Any, b: Any) -> bool:
        if a is b or (id(a), id(b)) in assumed:
            return True
        if type(a) is not type(b) or id(a) in unique or id(b) in unique:
            return False
        if isinstance(a, RemovableHandle):
            return True
        if isinstance(a, weakref.ref):
            return a() is b()
        if isinstance(a, Tensor):
            before_reading(a)
            return _same_tensor(a, b)
        if getattr(a, "dtype", None) != getattr(b, "dtype", None):
            return False
        if isinstance(a, np.ndarray):
            return a.shape == b.shape and a.tobytes() == b.tobytes()
        parts_a, parts_b = _parts(a), _parts(b)
        if parts_a is None or parts_b is None:
            if type(a).__eq__ is object.__eq__:
                return parts_a is parts_b and hasattr(a, "__dict__")  # two instances without attributes
            return not isinstance(a, torch.ScriptObject) and (repr(a) == repr(b) or (a == b) is True)
        if not isinstance(a, tuple):  # a tuple may be short-lived, and its id used again
            assumed.add((id(a), id(b)))
        return len(parts_a) == len(parts_b) and all(map(alike, parts_a, parts_b))

    return alike(made, saved)


def _same_tensor(a: Tensor, b: Tensor) -> bool:
    if a.requires_grad != b.requires_grad or (not a.is_floating_point() and a.numel() <= _MAY_BE_CHANCE):
        return False
    if nn.parameter.is_lazy(a):
        return True
    if a.shape != b.shape or a.is_meta:
        return a.shape == b.shape
    return a.dtype == b.dtype and torch.equal(a.to_dense().nan_to_num(), b.to_dense().nan_to_num())


def _parts(value: Any) -> list[Any] | None:
    """List what a value consists of, or return None if it is compared as a whole."""
    if isinstance(value, nn.Module):
        state = vars(value)
        return [part for name, place in members(state).items() for part in (name, place.get(state))]
    if isinstance(value, dict):
        return [part for key, item in value.items() if key != RECORDING for part in (key, item)]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, types.FunctionType):
        return [value.__code__, value.__defaults__, *[cell.cell_contents for cell in value.__closure__ or ()]]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    # It also copies the function's name and docstring, but not when it is loaded.
    if isinstance(value, _WrappedHook):
        return [value.hook, value.with_module]
    if isinstance(value, type):
        return [id(value)]
    return [vars(value)] if getattr(value, "__dict__", None) else None
