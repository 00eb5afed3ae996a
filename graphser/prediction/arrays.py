"""From NumPy to the model's tensors, and back. Both directions copy, so neither side can alter the other."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributions import Distribution

from graphser.errors import GraphserError

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


class Moments(NamedTuple):
    """What stands for a distribution, such as a GP's posterior."""

    mean: Any
    variance: Any


class Interval(NamedTuple):
    """The ends of a central interval of a GP's posterior."""

    lower: Any
    upper: Any


class Placement(NamedTuple):
    """Where a model computes, and in which precision. Either is None if its tensors do not tell."""

    device: torch.device | None
    dtype: torch.dtype | None

    @classmethod
    def of(cls, model: object) -> "Placement":
        device = None
        if isinstance(model, torch.nn.Module):
            for tensor in itertools.chain(model.parameters(), model.buffers()):
                device = device or tensor.device
                if tensor.is_floating_point() or tensor.is_complex():
                    return cls(tensor.device, tensor.dtype)
        return cls(device, None)

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        """Move a tensor. Integers stay integers, because they may be indices."""
        if self.dtype is None or not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor.to(self.device)
        dtype = torch.promote_types(self.dtype, torch.complex32) if tensor.is_complex() else self.dtype
        return tensor.to(self.device, dtype)


def as_array(value: Any, what: str) -> np.ndarray:
    """Read a list, a data frame or an array as an array of numbers or of text."""
    if np.ma.is_masked(value):
        raise GraphserError(f"{what} has masked values, which a model cannot take. Fill or drop them.")
    try:
        array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
        if array.dtype == object and not all(isinstance(item, str) for item in array.flat):
            array = np.array(array.tolist())
    except ValueError as error:
        raise GraphserError(f"{what} has rows of different lengths. Pad them to one length.") from error
    return array


def to_tensor(array: np.ndarray | torch.Tensor, what: str) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array.detach().clone()
    if array.dtype.kind not in "biufc":
        raise GraphserError(f"{what} holds values of type {array.dtype}, not numbers. Encode them first.")
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    narrow = tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS
    dense = tensor.detach().to_dense()
    return dense.to("cpu", torch.float32 if narrow else tensor.dtype, copy=True).numpy(force=True)


def map_leaves(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply a function to the leaves of results that are nested alike. A distribution becomes `Moments`."""
    if isinstance(first, Distribution):
        first, *rest = (Moments(each.mean, each.variance) for each in (first, *others))
        others = tuple(rest)
    if isinstance(first, Mapping):
        return {key: map_leaves(function, first[key], *(each[key] for each in others)) for key in first}
    if isinstance(first, list | tuple):
        items = [map_leaves(function, *alike) for alike in zip(first, *others, strict=True)]
        return getattr(first, "_make", list if isinstance(first, list) else tuple)(items)
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        twin = copy.copy(first)
        for field in dataclasses.fields(first):
            alike = (getattr(each, field.name) for each in (first, *others))
            object.__setattr__(twin, field.name, map_leaves(function, *alike))  # it may be frozen
        return twin
    return function(first, *others)


def map_tensors(function: Callable[[torch.Tensor], Any], result: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, result)
