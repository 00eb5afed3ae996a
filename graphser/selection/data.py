"""The user's data, checked and held in double precision on the CPU."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from graphser.errors import GraphserError

_FEWEST_POINTS = 4


@dataclass(frozen=True)
class Data:
    x: torch.Tensor  # (points, columns)
    y: torch.Tensor  # (points,)
    dtype: torch.dtype  # as the user gave x, and as the fitted kernels go back
    device: torch.device

    def digest(self) -> str:
        table = np.from_dlpack(torch.column_stack([self.x, self.y]))
        return xxhash.xxh3_64_hexdigest(f"{table.shape} {self.dtype}".encode() + table.tobytes())


def checked(x: Any, y: Any) -> Data:
    """Return data on which kernels can be compared."""
    data = paired(x, y)
    if len(data.y) < _FEWEST_POINTS:
        raise GraphserError(
            f"There are {len(data.y)} points. Comparing kernels takes at least {_FEWEST_POINTS}."
        )
    for name, values in (("x", data.x), ("y", data.y)):
        if (values == values[0]).all():
            raise GraphserError(f"{name} is constant, so no kernel explains the data better than another.")
    return data


def paired(x: Any, y: Any) -> Data:
    """Return inputs and outputs that match each other and are finite."""
    x, y = _tensor("x", x), _tensor("y", y)
    if x.ndim not in (1, 2) or 0 in x.shape[1:]:
        raise GraphserError(f"x has shape {tuple(x.shape)}. Give it as (points,) or (points, columns).")
    if y.ndim == 0 or y.shape[1:] not in ((), (1,)):
        raise GraphserError(f"y has shape {tuple(y.shape)}. Give one output, as (points,) or (points, 1).")
    if len(x) != len(y):
        raise GraphserError(f"x has {len(x)} rows and y has {len(y)}. Give one row of x for each y.")
    dtype, device = x.dtype if x.dtype == torch.float32 else torch.float64, x.device
    x, y = (
        (part if part.ndim == 2 else part[:, None]).to("cpu", torch.float64, copy=True) for part in (x, y)
    )
    for name, values in (("x", x), ("y", y)):
        if bad := (~values.isfinite()).any(1).nonzero().flatten().tolist():
            raise GraphserError(
                f"{name} has NaN or infinite values in {len(bad)} of its rows, first in row {bad[0]}. "
                "Drop or fill those rows."
            )
    return Data(x, y[:, 0], dtype, device)


def _tensor(name: str, values: Any) -> torch.Tensor:
    if not isinstance(values, torch.Tensor):
        try:
            array = np.asarray(values)
            if array.dtype.kind not in "biufO":
                raise TypeError(f"its type is {array.dtype}")
            array = array.astype(np.float32 if array.dtype == np.float32 else np.float64)
        except (TypeError, ValueError, RuntimeError) as error:
            raise GraphserError(
                f"{name} is not an array of real numbers ({error}). Convert dates and text to numbers first."
            ) from None
        array[np.ma.getmaskarray(values) if np.ma.isMaskedArray(values) else False] = np.nan
        values = torch.from_numpy(array)
    if values.is_complex():
        raise GraphserError(f"{name} is complex. Give real numbers.")
    return values.detach()
