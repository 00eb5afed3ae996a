"""Refuses values that cost a file nothing, where load would have to go through them item by item.

`range(10**12)`, an expanded array, and a tuple that holds another twice, a hundred levels deep, are all
fine as attributes. Hashing, printing or copying one never ends.
"""

import functools
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphser.errors import FormatError
from graphser.graph.limits import MAX_NESTING, MAX_UNSTORED
from graphser.graph.terms import ATOMS

_MOST_LEVELS = 4 * MAX_NESTING  # as deep as the decoder goes


def check_expansion_limit(value: Any, use: str) -> None:
    """Check a value that is handed to other code. `use` says as what, for the error.

    Modules count as one item each.
    """
    _check(value, use, _parts, _unstored_items)


def is_flat(value: Any) -> bool:
    """Tell at a glance that a value needs no check."""
    if type(value) is dict:
        if not value:
            return True
        return ATOMS.issuperset(map(type, value)) and all(
            isinstance(item, nn.Module) for item in value.values()
        )
    return type(value) in ATOMS or type(value) in (torch.Size, types.FunctionType, types.BuiltinFunctionType)


def hashable(keys: list[Any]) -> list[Any]:
    """Return the keys of a dict or the members of a set, having checked that hashing them will end."""
    for key in keys:
        if type(key) is str:  # nearly all are
            continue
        if isinstance(key, tuple | frozenset) and not ATOMS.issuperset(map(type, key)):
            _check(key, "a key", _hashed_parts, lambda value: 0)
    return keys


def check_fully_stored(tensor: Tensor, use: str) -> None:
    """Check a tensor whose every element will be read."""
    if _beyond_storage(tensor, tensor.numel()) > MAX_UNSTORED:
        raise _refusal(use)


@dataclass(slots=True, eq=False, repr=False)
class _Visit:
    """A value that is being measured, or has been."""

    value: Any
    parts_left: Iterator[Any]
    items: int  # under it, counting a shared part as often as it occurs
    levels: int = 0  # under it


def _check(
    root: Any, use: str, parts_of: Callable[[Any], Collection[Any]], unstored_in: Callable[[Any], int]
) -> None:
    """Refuse a value that unfolds to too many items that the file does not store, or is too deep.

    A file stores a shared part once, so every further occurrence is unstored. The walk is depth first and
    enters each part once: after that, it adds up the size that it found.
    """
    measured: dict[int, tuple[int, int]] = {}  # by id: a part's items and levels
    unstored = 0
    stack = [_Visit(None, iter([root]), 0)]
    while True:
        visit = stack[-1]
        for part in visit.parts_left:
            if type(part) in ATOMS:
                continue
            if id(part) in measured:
                items, levels = measured[id(part)]
                visit.items += items
                visit.levels = max(visit.levels, levels)
                unstored += items
                continue
            free_items = unstored_in(part)
            inner_parts = parts_of(part)
            unstored += free_items
            measured[id(part)] = 0, 0  # for now, so that a part that holds itself ends there
            stack.append(_Visit(part, iter(inner_parts), free_items + len(inner_parts)))
            break
        else:  # it has no parts left
            stack.pop()
            if unstored > MAX_UNSTORED or visit.levels > _MOST_LEVELS:
                raise _refusal(use)
            if not stack:
                return
            measured[id(visit.value)] = visit.items, visit.levels + 1
            holder = stack[-1]
            holder.items += visit.items
            holder.levels = max(holder.levels, visit.levels + 1)


def _hashed_parts(value: Any) -> Collection[Any]:
    if isinstance(value, tuple):
        return list(tuple.__iter__(value))  # a subclass may have no length, as e3nn's `Irrep` has none
    return value if isinstance(value, frozenset) else ()


def _parts(value: Any) -> Collection[Any]:
    """Return what code that prints or copies a value would go on to."""
    if isinstance(value, Tensor | nn.Module | torch.optim.Optimizer | type):
        return ()
    if isinstance(value, tuple):
        return _hashed_parts(value)
    if isinstance(value, list | set | frozenset | deque):
        return value
    if isinstance(value, types.GenericAlias | types.UnionType):
        return value.__args__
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
    """Count the items that a range, or an expanded array or tensor, gives without storing them."""
    if type(value) is range:
        return max(0, (value.stop - value.start) // value.step)
    if isinstance(value, np.ndarray):
        spanned_bytes = sum((size - 1) * abs(step) for size, step in zip(value.shape, value.strides))
        return max(0, value.size - spanned_bytes)
    if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and value.ndim:
        rows = _beyond_storage(value, value.shape[0])  # what a loop over it sees
        return rows if rows > MAX_UNSTORED else 0
    return 0


def _beyond_storage(tensor: Tensor, count: int) -> int:
    """Return by how much `count` exceeds the elements in a tensor's storage. A small one is not compared."""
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
