"""Checks the user's data, and copies it into double precision on the CPU."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from graphser.errors import GraphserError

_FEWEST_POINTS = 4


@dataclass(frozen=True)
class Data:
    """Inputs and outputs in double precision on the CPU."""

    x: torch.Tensor  # (points, columns)
    y: torch.Tensor  # (points,)
    dtype: torch.dtype  # in which the fitted kernels go back: single precision only if x came so
    device: torch.device  # where x came from, and where they go back to

    def digest(self) -> str:
        """Hash the data. Repositories store the hash, so a change here makes their searches start again."""
        table = np.from_dlpack(torch.column_stack([self.x, self.y]))
        return xxhash.xxh3_64_hexdigest(f"{table.shape} {self.dtype}".encode() + table.tobytes())


def as_training_data(x: Any, y: Any) -> Data:
    """Convert inputs and outputs, and check that kernels can be compared on them."""
    data = as_data(x, y)
    if len(data.y) < _FEWEST_POINTS:
        raise GraphserError(
            f"There are {len(data.y)} points. Comparing kernels takes at least {_FEWEST_POINTS}."
        )
    for name, values in (("x", data.x), ("y", data.y)):
        if (values == values[0]).all():
            raise GraphserError(f"{name} is constant, so no kernel explains the data better than another.")
    return data


def as_data(x: Any, y: Any) -> Data:
    """Convert inputs and outputs, and check that they match each other and are finite."""
    x = _as_tensor("x", x)
    y = _as_tensor("y", y)
    if x.ndim not in (1, 2) or 0 in x.shape[1:]:
        raise GraphserError(f"x has shape {tuple(x.shape)}. Give it as (points,) or (points, columns).")
    if y.ndim == 0 or y.shape[1:] not in ((), (1,)):
        raise GraphserError(f"y has shape {tuple(y.shape)}. Give one output, as (points,) or (points, 1).")
    if len(x) != len(y):
        raise GraphserError(f"x has {len(x)} rows and y has {len(y)}. Give one row of x for each y.")
    return Data(
        x=_as_finite_matrix("x", x),
        y=_as_finite_matrix("y", y)[:, 0],
        dtype=torch.float32 if x.dtype == torch.float32 else torch.float64,
        device=x.device,
    )


def _as_tensor(name: str, values: Any) -> torch.Tensor:
    if not isinstance(values, torch.Tensor):
        values = torch.from_numpy(_as_array(name, values))
    if values.is_complex():
        raise GraphserError(f"{name} is complex. Give real numbers.")
    return values.detach()


def _as_array(name: str, values: Any) -> np.ndarray:
    """Copy a list, array or pandas object into an array of floats. Masked values become NaN."""
    try:
        array = np.asarray(values)
        if array.dtype.kind not in "biufO":  # booleans, integers, floats, and objects that may be numbers
            raise TypeError(f"its type is {array.dtype}")
        array = array.astype(np.float32 if array.dtype == np.float32 else np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise GraphserError(
            f"{name} is not an array of real numbers ({error}). Convert dates and text to numbers first."
        ) from None
    if np.ma.isMaskedArray(values):
        array[np.ma.getmaskarray(values)] = np.nan
    return array


def _as_finite_matrix(name: str, values: torch.Tensor) -> torch.Tensor:
    """Copy a vector or matrix into a matrix of doubles on the CPU, and refuse NaN and infinity."""
    if values.ndim == 1:
        values = values[:, None]
    matrix = values.to("cpu", torch.float64, copy=True)
    is_bad_row = ~matrix.isfinite().all(1)
    if bad_rows := is_bad_row.nonzero().flatten().tolist():
        raise GraphserError(
            f"{name} has NaN or infinite values in {len(bad_rows)} of its rows, first in row {bad_rows[0]}. "
            "Drop or fill those rows."
        )
    return matrix
