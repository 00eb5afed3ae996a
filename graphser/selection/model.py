"""Builds the Gaussian process that an entry of a ranking stands for.

Files store the name `graphser.selection.model.SelectedGP` and its attributes, so neither may change.
"""

from typing import Any

import torch
from gpytorch import settings
from gpytorch.constraints import Positive
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ConstantMean, Mean
from gpytorch.models import ExactGP
from linear_operator import to_linear_operator
from torch import Tensor

from graphser.rules import Call, infers
from graphser.selection.candidates import convert, working_copy
from graphser.selection.data import Data
from graphser.selection.space import gram_matrix


class SelectedGP(ExactGP):
    """An exact Gaussian process with one output, made of a likelihood, a mean and a kernel.

    Args:
        train_x: The inputs of the observations.
        train_y: Their outputs.
        likelihood: The Gaussian likelihood, which holds the noise.
        mean_module: The mean function.
        covar_module: The kernel.
    """

    def __init__(
        self,
        train_x: Tensor | None,
        train_y: Tensor | None,
        likelihood: GaussianLikelihood,
        mean_module: Mean,
        covar_module: Kernel,
    ) -> None:
        super().__init__(train_x, train_y, likelihood)
        self.mean_module = mean_module
        self.covar_module = covar_module

    def forward(self, x: Tensor) -> MultivariateNormal:
        """Return the prior at `x`."""
        # The matrix is dense, as in the fit. GPyTorch's lazy sum with a LinearKernel factorises the other
        # terms without their noise, and fails if they are smooth.
        covariance = to_linear_operator(gram_matrix(self.covar_module, x))
        return MultivariateNormal(self.mean_module(x), covariance)

    def __call__(self, x: Tensor, **kwargs: Any) -> MultivariateNormal:
        """Return the posterior at `x`, which may have any precision. In training mode, return the prior."""
        x = x.to(next(self.parameters()).dtype)
        if x.ndim == 1:  # ExactGP adds the column itself, but not under `settings.prior_mode`
            x = x[:, None]
        # Beyond 800 points GPyTorch solves iteratively, which goes wrong when there is little noise.
        with settings.fast_computations(covar_root_decomposition=False, log_prob=False, solves=False):
            return super().__call__(x, **kwargs)


@infers(SelectedGP)
def _constructor_call(model: SelectedGP) -> Call:
    """Infer the arguments that build this model, for `save`."""
    train_x = None if model.train_inputs is None else model.train_inputs[0]
    parts = {name: getattr(model, name) for name in ("likelihood", "mean_module", "covar_module")}
    return Call((), {"train_x": train_x, "train_y": model.train_targets, **parts})


@torch.inference_mode(False)
def fitted_model(kernel: Kernel, noise: float, mean: float, data: Data) -> SelectedGP:
    """Build the model of one fit, in evaluation mode. It shares no tensor with its arguments.

    It has double precision, as the fit had. In single precision, rounding can outweigh the fitted noise.
    """
    # The default constraint forbids a noise below 0.0001, whatever the units of y.
    likelihood = GaussianLikelihood(noise_constraint=Positive()).double()
    likelihood.noise = torch.tensor(noise, dtype=torch.float64)
    mean_module = ConstantMean().double()
    mean_module.constant = torch.tensor(mean, dtype=torch.float64)
    covar_module = convert(working_copy(kernel), data.device, torch.float64)
    model = SelectedGP(data.x.clone(), data.y.clone(), likelihood, mean_module, covar_module)
    return model.to(data.device).eval()
