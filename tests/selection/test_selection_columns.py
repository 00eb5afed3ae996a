"""The columns that a search takes each part of a kernel to see, against those that GPyTorch hands it."""

import pytest
import torch
from gpytorch import kernels as K

from graphser.selection.space import modules_with_inputs

X = torch.arange(12.0).view(4, 3)


class Spy(K.RBFKernel):
    def forward(self, x1, x2, **params):
        self.seen = x1
        return super().forward(x1, x2, **params)


class Wrapper(K.Kernel):
    """Takes over its base's choice of columns, as a `ScaleKernel` does."""

    def __init__(self, base):
        super().__init__(active_dims=base.active_dims)
        self.base = base

    def forward(self, x1, x2, **params):
        return self.base.forward(x1, x2, **params)


def choosing(active_dims, kernel):
    kernel.active_dims = torch.tensor(active_dims)
    return kernel


@pytest.mark.parametrize("active_dims", [(2, 0, 1), (1, 1, 0), (2, 0), (1,), 1])
@pytest.mark.parametrize(
    "around",
    [
        lambda spy: spy,
        K.ScaleKernel,
        Wrapper,
        lambda spy: K.ScaleKernel(K.ScaleKernel(spy)),
        lambda spy: K.ScaleKernel(spy * K.LinearKernel()) + K.LinearKernel(),
        lambda spy: choosing((2, 0, 1), spy + K.LinearKernel()),
        lambda spy: choosing((0, 1), K.ScaleKernel(spy)),
    ],
)
def test_each_part_gets_the_columns_that_gpytorch_gives_it(around, active_dims):
    spy = Spy(active_dims=active_dims)
    kernel = around(spy)
    kernel(X).to_dense()
    assert torch.equal(dict(modules_with_inputs(kernel, X))[spy], spy.seen)
