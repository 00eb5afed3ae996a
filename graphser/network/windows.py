"""The layers that `dense=True` needs and torch.nn lacks. Files store their names and attributes."""

import torch
from torch import nn

from graphser.rules import Call, infers


class DilatedAvgPool(nn.Module):
    """Averages, at stride 1, over windows whose positions lie `dilation` apart."""

    def __init__(self, kernel_size: tuple[int, ...], dilation: tuple[int, ...], divisor: int) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.dilation = dilation
        self.divisor = divisor

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for dim, (size, dilation) in enumerate(zip(self.kernel_size, self.dilation), start=2):
            windows = x.unfold(dim, size=dilation * (size - 1) + 1, step=1)
            x = windows[..., ::dilation].sum(-1)
        return x / self.divisor


class Crop(nn.Module):
    """Drops the last `amounts` positions of each spatial dimension."""

    def __init__(self, amounts: tuple[int, ...]) -> None:
        super().__init__()
        self.amounts = amounts

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for dim, amount in enumerate(self.amounts, start=2):
            x = x.narrow(dim, 0, x.shape[dim] - amount)
        return x


@infers(DilatedAvgPool)
def _pool_call(pool: DilatedAvgPool) -> Call:
    return Call((pool.kernel_size, pool.dilation, pool.divisor), {})


@infers(Crop)
def _crop_call(crop: Crop) -> Call:
    return Call((crop.amounts,), {})
