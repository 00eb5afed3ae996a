"""The models that the benchmarks save and load."""

from torch import nn


def large(layers: int = 12, words: int = 50257) -> nn.Module:
    """495 MB in 145 tensors."""
    blocks = [nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(layers)]
    return nn.Sequential(nn.Embedding(words, 768), *blocks)


def wide(blocks: int = 2500) -> nn.Module:
    """10,001 modules and 17,500 tiny tensors."""
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()) for _ in range(blocks))
    )


def squares(layers: int) -> nn.Module:
    """16.8 MB for each layer."""
    return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(layers)))


def small() -> nn.Module:
    from gpytorch import kernels

    product = kernels.RBFKernel() * kernels.PolynomialKernel(power=2)
    return product + kernels.ScaleKernel(kernels.LinearKernel())


class Large(nn.Module):
    """The large model behind a constructor of the user's, which has to run at load once it is recorded."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = large()
