"""The layers of a dense model that torch.nn lacks."""

import torch
from torch import nn

from graphser.rules import Call, infers


class DilatedAvgPool(nn.Module):
    """Average pooling at stride 1 over positions that lie `dilation` apart."""

    def __init__(self, kernel_size: tuple[int, ...], dilation: tuple[int, ...], divisor: int) -> None:
        super().__init__()
        self.kernel_size, self.dilation, self.divisor = kernel_size, dilation, divisor

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for dim, (size, gap) in enumerate(zip(self.kernel_size, self.dilation), start=2):
            x = x.unfold(dim, gap * (size - 1) + 1, 1)[..., ::gap].sum(-1)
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
