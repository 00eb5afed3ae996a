"""Arithmetic on shapes and strides."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
from torch import Tensor

Sizes = tuple[int, ...]

_FAKE_BASE = 4096  # any address but 0, which NumPy takes for no memory


@functools.lru_cache(maxsize=1024)
def row_major(shape: Sizes) -> Sizes:
    """Return the strides of a contiguous tensor of this shape."""
    strides = []
    step = 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def extent(shape: Sequence[int], stride: Sequence[int]) -> int:
    """Count the elements from a tensor's first to its last, gaps included."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride))


def unexpanded(shape: Sequence[int], stride: Sequence[int]) -> Sizes:
    """Return the shape before `expand`: a dimension that only repeats one element has the size 1."""
    return tuple(1 if size and step == 0 else size for size, step in zip(shape, stride))


def without_gaps(shape: Sequence[int], stride: Sequence[int]) -> Sizes:
    """Return strides in the same order, and expanded in the same places, that leave no gaps."""
    innermost_first = sorted(range(len(shape)), key=lambda dim: (stride[dim], -dim))
    packed = list(stride)
    step = 1
    for dim in innermost_first:
        if shape[dim] > 1 and stride[dim]:
            packed[dim] = step
            step *= shape[dim]
    return tuple(packed)


def interleave_only(members: Sequence[tuple[int, Tensor]]) -> bool:
    """Tell whether tensors at these byte addresses certainly share no element, as two columns do not."""
    lowest = min(start for start, _ in members)
    arrays = [_FakeArray(_FAKE_BASE + start - lowest, tensor) for start, tensor in members]
    try:
        pairs = itertools.combinations(map(np.asarray, arrays), 2)
        return not any(np.shares_memory(a, b, max_work=10_000) for a, b in pairs)  # type: ignore[arg-type]
    except RuntimeError:  # too hard to tell
        return False


class _FakeArray:
    """An array with a tensor's geometry at a made-up address. NumPy compares these, and never reads them."""

    def __init__(self, address: int, tensor: Tensor) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "typestr": f"|V{tensor.itemsize}",
            "shape": tuple(tensor.shape),
            "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
        }
