"""What `autoflow(compile=True)` gains over eager autoflow and over torch code with its own conversions."""

import statistics
import time

import gpytorch
import numpy as np
import torch
from torch import nn

import graphser


class Flows:
    eager = graphser.autoflow(lambda self, x: self.outputs(x))
    compiled = graphser.autoflow(compile=True)(lambda self, x: self.outputs(x))

    @torch.no_grad()
    def by_hand(self, x):
        return [tensor.numpy() for tensor in self.outputs(torch.from_numpy(x))]


class MLP(Flows, nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))

    def outputs(self, x):
        return [self(x)]


class GP(Flows, gpytorch.models.ExactGP):
    def __init__(self, points):
        x = torch.rand(points, 2)
        super().__init__(x, x.sum(1).sin(), gpytorch.likelihoods.GaussianLikelihood())
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    def outputs(self, x):
        posterior = self(x)
        return [posterior.mean, posterior.variance]


def seconds(method, x):
    start = time.perf_counter()
    method(x)
    return time.perf_counter() - start


def main():
    print(
        "| model, 16 rows a call | by hand | eager | compiled | gain over eager | over by hand | to compile |"
    )
    print("|---|---|---|---|---|---|---|")
    x = np.random.default_rng(0).random((16, 2))
    MLP().double().compiled(x)  # torch's own imports on first use
    for name, model in {"small MLP": MLP(), "GP, 50 points": GP(50), "GP, 500 points": GP(500)}.items():
        model.double().eval()
        first = seconds(model.compiled, x)
        for found, expected in zip(model.compiled(x + 1), model.by_hand(x + 1), strict=True):
            np.testing.assert_allclose(found, expected)
        rounds = [
            [seconds(each, x) for each in (model.by_hand, model.eager, model.compiled)] for _ in range(200)
        ]
        by_hand, eager, compiled = map(statistics.median, zip(*rounds))
        times = " | ".join(f"{each * 1e3:.2f} ms" for each in (by_hand, eager, compiled))
        print(f"| {name} | {times} | {eager / compiled:.1f}× | {by_hand / compiled:.1f}× | {first:.2f} s |")


if __name__ == "__main__":
    main()
