"""Converts between NumPy arrays and a model's tensors.

Both directions copy, so that neither side can alter the other. A parameter `what` is how an error names
the value, such as "Input 1".
"""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.distributions import Distribution

from graphser.errors import GraphserError

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
_NUMERIC_KINDS = "biufc"  # NumPy's codes for bool, signed, unsigned, float and complex


class Moments(NamedTuple):
    """The mean and variance that stand for a distribution, such as a GP's posterior."""

    mean: Any
    variance: Any


class Interval(NamedTuple):
    """The ends of a central interval of a GP's posterior."""

    lower: Any
    upper: Any


class ModelPlacement(NamedTuple):
    """Where a model computes, and in which precision. Either is None if its tensors do not tell."""

    device: torch.device | None
    dtype: torch.dtype | None

    @classmethod
    def of(cls, model: object) -> Self:
        """Read both from the model's first floating-point tensor, or the device alone from any other."""
        device = None
        if isinstance(model, torch.nn.Module):
            for tensor in itertools.chain(model.parameters(), model.buffers()):
                if tensor.is_floating_point() or tensor.is_complex():
                    return cls(tensor.device, tensor.dtype)
                device = device or tensor.device
        return cls(device, None)

    @property
    def float_dtype(self) -> torch.dtype:
        """The dtype for integers that have to become floats."""
        return self.dtype or torch.get_default_dtype()

    def move(self, tensor: torch.Tensor) -> torch.Tensor:
        """Give a tensor the model's device and precision. Integers stay integers: they may be indices."""
        if self.dtype is not None and tensor.is_complex():
            return tensor.to(self.device, torch.promote_types(self.dtype, torch.complex32))
        if self.dtype is not None and tensor.is_floating_point():
            return tensor.to(self.device, self.dtype)
        return tensor.to(self.device)


def as_array(value: Any, what: str) -> np.ndarray | torch.Tensor:
    """Read a list, a data frame or a sparse matrix as an array of numbers or of text. A tensor stays one."""
    if isinstance(value, torch.Tensor):
        return value
    if np.ma.is_masked(value):
        raise GraphserError(f"{what} has masked values, which a model cannot take. Fill or drop them.")
    try:
        array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
        if array.dtype == object and not holds_only_text(array):
            array = np.array(array.tolist())  # NumPy now picks the dtype by the items
    except ValueError as error:
        raise GraphserError(f"{what} has rows of different lengths. Pad them to one length.") from error
    return array


def holds_only_text(array: np.ndarray) -> bool:
    return all(isinstance(item, str) for item in array.flat)


def to_tensor(array: np.ndarray | torch.Tensor, what: str) -> torch.Tensor:
    """Copy an array of numbers into a tensor of the same dtype."""
    if isinstance(array, torch.Tensor):
        return array.detach().clone()
    if array.dtype.kind not in _NUMERIC_KINDS:
        raise GraphserError(f"{what} holds values of type {array.dtype}, not numbers. Encode them first.")
    native_dtype = array.dtype.newbyteorder("=")  # torch takes no other byte order
    return torch.from_numpy(np.array(array, dtype=native_dtype, order="C"))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Copy a tensor into an array. A float type that NumPy lacks, such as bfloat16, becomes float32."""
    dtype = tensor.dtype
    if tensor.is_floating_point() and dtype not in _NUMPY_FLOATS:
        dtype = torch.float32
    return tensor.detach().to_dense().to("cpu", dtype, copy=True).numpy(force=True)


def map_leaves(function: Callable[..., Any], *results: Any) -> Any:
    """Call a function on the matching leaves of results that are nested alike, and nest its values so too.

    It looks into mappings, lists, tuples and dataclasses. A distribution counts as its `Moments`.
    """
    first = results[0]
    if isinstance(first, Distribution):
        return map_leaves(function, *(Moments(result.mean, result.variance) for result in results))
    if isinstance(first, Mapping):
        return {key: map_leaves(function, *(result[key] for result in results)) for key in first}
    if isinstance(first, list | tuple):
        items = [map_leaves(function, *matching) for matching in zip(*results, strict=True)]
        if hasattr(first, "_make"):  # a named tuple
            return first._make(items)
        return items if isinstance(first, list) else tuple(items)
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        mapped = copy.copy(first)
        for field in dataclasses.fields(first):
            value = map_leaves(function, *(getattr(result, field.name) for result in results))
            object.__setattr__(mapped, field.name, value)  # the dataclass may be frozen
        return mapped
    return function(*results)


def map_tensors(function: Callable[[torch.Tensor], Any], result: Any) -> Any:
    """Call a function on each tensor in a nested result, and keep the other leaves."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, result)
