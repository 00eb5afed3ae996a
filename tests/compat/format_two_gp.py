"""What fixtures/format-2/conditioned_gp.gser holds. The file names this class, so do not edit it.

The file was written once, by running this module, and is never written again.
"""

import pathlib

import gpytorch
import torch

import graphser

FILE = pathlib.Path(__file__).parent / "fixtures" / "format-2" / "conditioned_gp.gser"
POINT = torch.tensor([[0.55]], dtype=torch.double)


class Regression(gpytorch.models.ExactGP):
    def __init__(self, inputs, targets):
        super().__init__(inputs, targets, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel())

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def conditioned():
    inputs = torch.linspace(0, 1, 6, dtype=torch.double)
    model = Regression(inputs, (5 * inputs).sin()).double().eval()
    model(POINT)
    return model.get_fantasy_model(POINT, torch.ones(1).double(), noise=torch.tensor([1e-4]).double())


if __name__ == "__main__":
    import format_two_gp as saved  # so that the file does not name __main__

    with open(FILE, "xb") as file:
        graphser.save(saved.conditioned(), file)
