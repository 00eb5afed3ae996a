"""Refuses values that cost a file nothing, where load would have to go through them item by item.

`range(10**12)`, an expanded array, and a tuple that holds another twice, a hundred levels deep, are all
fine as attributes. Hashing, printing or copying one never ends.
"""

import functools
import types
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphser.errors import FormatError
from graphser.graph.limits import MAX_NESTING, MAX_UNSTORED
from graphser.graph.terms import ATOMS

Parts = Callable[[Any], Collection[Any]]


def check_expansion_limit(value: Any, use: str) -> None:
    """Check a value that is handed to other code. Modules count as one item each."""
    _require(value, use, _parts)


def is_flat(value: Any) -> bool:
    """Tell at a glance that a value needs no check."""
    if type(value) is dict:
        return not value or (
            ATOMS.issuperset(map(type, value)) and all(isinstance(v, nn.Module) for v in value.values())
        )
    return type(value) in ATOMS or type(value) in (torch.Size, types.FunctionType, types.BuiltinFunctionType)


def hashable(keys: list[Any]) -> list[Any]:
    """Return the keys of a dict or the members of a set, checked."""
    for key in keys:
        if (
            type(key) is not str
            and isinstance(key, tuple | frozenset)
            and not ATOMS.issuperset(map(type, key))
        ):
            _require(key, "a key", lambda value: value if isinstance(value, tuple | frozenset) else ())
    return keys


def check_fully_stored(tensor: Tensor, use: str) -> None:
    """Check a tensor whose every element will be read."""
    if _beyond_storage(tensor, tensor.numel()) > MAX_UNSTORED:
        raise _refusal(use)


def _require(root: Any, use: str, parts: Parts) -> None:
    """Count what each further visit to a part would take, without making it."""
    sizes: dict[int, tuple[int, int]] = {}  # by id: the items and the levels under a part
    unstored = 0
    stack: list[list[Any]] = [[None, iter([root]), 0, 0]]  # a part, what is left of it, its items and levels
    while True:
        top = stack[-1]
        for item in top[1]:
            if type(item) in ATOMS:
                continue
            if id(item) in sizes:
                size, levels = sizes[id(item)]
                top[2], top[3] = top[2] + size, max(top[3], levels)
                unstored += size
                continue
            free, inner = _unstored_items(item) if parts is _parts else 0, parts(item)
            unstored += free
            sizes[id(item)] = 0, 0  # a part that holds itself ends there
            stack.append([item, iter(inner), free + len(inner), 0])
            break
        else:
            item, _, size, levels = stack.pop()
            if unstored > MAX_UNSTORED or levels > 4 * MAX_NESTING:
                raise _refusal(use)
            if not stack:
                return
            sizes[id(item)] = size, levels + 1
            stack[-1][2:] = stack[-1][2] + size, max(stack[-1][3], levels + 1)


def _parts(value: Any) -> Collection[Any]:
    if isinstance(value, Tensor | nn.Module | torch.optim.Optimizer | type):
        return ()
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, dict):
        return [*dict.keys(value), *dict.values(value)]
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype.kind == "O" else ()
    return list(getattr(value, "__dict__", {}).values())


def _unstored_items(value: Any) -> int:
    if type(value) is range:
        return max(0, (value.stop - value.start) // value.step)
    if isinstance(value, np.ndarray):
        return max(0, value.size - sum((n - 1) * abs(step) for n, step in zip(value.shape, value.strides)))
    if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and value.ndim:
        rows = _beyond_storage(value, value.shape[0])  # what a loop over it sees
        return rows if rows > MAX_UNSTORED else 0
    return 0


def _beyond_storage(tensor: Tensor, count: int) -> int:
    if tensor.layout is not torch.strided:  # such as the momentum of a large sparse embedding
        return 0
    if count <= MAX_UNSTORED or tensor.is_meta:
        return count
    return count - tensor.untyped_storage().nbytes() // tensor.itemsize


def _refusal(use: str) -> FormatError:
    return FormatError(
        f"The file uses as {use} a value that unfolds to over {MAX_UNSTORED:,} items more than it stores, "
        "or is nested too deep. It is damaged, or made to exhaust time or memory."
    )
