"""Where loaded tensors go, and which dtype they get."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from graphser.errors import RestoreError
from graphser.graph.blocks import PINNED

CPU = torch.device("cpu")


class Pinned:
    """For an `on_save` rule: store this tensor so that `dtype=` and `device=` leave it as it is."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


class Placement(NamedTuple):
    """The options `device`, `dtype` and `mmap` of a load. `dtype` applies only to floating-point tensors."""

    device: torch.device = CPU
    dtype: torch.dtype | None = None
    mmap: bool = False
    dtypes_by_rule: Mapping[int, torch.dtype] = {}  # by tensor, in place of `dtype`

    def device_for(self, saved: torch.device) -> torch.device:
        """Return the device that takes the place of a saved one. The meta device stays."""
        return saved if saved.type == "meta" else self.device

    def of(self, ref: int, dtype: torch.dtype, flags: int) -> tuple[torch.device, torch.dtype]:
        """Return the device and dtype for a stored tensor."""
        if flags & PINNED:
            return CPU, dtype
        if self.dtype is not None and dtype.is_floating_point:
            return self.device, self.dtypes_by_rule.get(ref, self.dtype)
        return self.device, dtype

    @property
    def moves(self) -> bool:
        """Whether any tensor may have to be converted, or leave the CPU."""
        return self.dtype is not None or self.device != CPU


def placement(device: Any, dtype: Any, mmap: bool) -> Placement:
    """Return the placement for the options as a user gives them, having checked them."""
    chosen = vars(torch).get(dtype.removeprefix("torch.")) if isinstance(dtype, str) else dtype
    if dtype is not None and not (isinstance(chosen, torch.dtype) and chosen.is_floating_point):
        raise RestoreError(f"dtype must be a floating-point type, such as torch.float16, not {dtype!r}.")
    if device is None:
        return Placement(CPU, chosen, mmap)
    try:
        probe = torch.empty(0, device=device)  # fails if the device is absent, and makes "cuda" "cuda:0"
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise RestoreError(
            f"Cannot use the device {device!r} ({reason}). Leave it out to load on the CPU."
        ) from error
    return Placement(probe.device, chosen, mmap)
