"""Defines `Predictive`, the one interface to what a GP predicts, and implements it for GPyTorch.

What a distribution cannot give exactly, it refuses. `botorch_posteriors.py` has the other implementations.
"""

import abc
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Normal

from graphser._terminal import warn
from graphser.errors import GraphserError
from graphser.prediction.arrays import Moments

USE_SAMPLES = 'Estimate it from output="samples".'


class Predictive(abc.ABC):
    """A distribution over the outputs at some points.

    A value of it has the shape `(*batch, points, outputs)`, also if there is only one output.
    """

    shape: torch.Size

    @abc.abstractmethod
    def moments(self) -> Moments:
        """Give the mean and the variance of each element."""

    @abc.abstractmethod
    def quantile(self, probability: float) -> Tensor:
        """Give the value that each element stays below with this probability."""

    @abc.abstractmethod
    def samples(self, number: int) -> Tensor:
        """Draw values that are joint over points and outputs, and stack them along a new first axis."""

    @abc.abstractmethod
    def covariance(self) -> Tensor:
        """Give the covariance in the shape `(*batch, points, outputs, points, outputs)`."""

    @abc.abstractmethod
    def log_density(self, values: Tensor) -> Tensor:
        """Give the log density of each element by itself."""


class GaussianMarginals(Predictive):
    """A distribution of which each element is Gaussian."""

    def __init__(self, mean: Tensor, variance: Tensor) -> None:
        self.mean = mean
        self.variance = variance
        self.shape = mean.shape

    def moments(self) -> Moments:
        return Moments(self.mean, self.variance)

    def quantile(self, probability: float) -> Tensor:
        return self.mean + NormalDist().inv_cdf(probability) * self.variance.sqrt()

    def log_density(self, values: Tensor) -> Tensor:
        return Normal(self.mean, self.variance.sqrt(), validate_args=False).log_prob(values)


class Gaussian(GaussianMarginals):
    """GPyTorch's `MultivariateNormal`, or its `MultitaskMultivariateNormal`."""

    def __init__(self, normal: Any) -> None:
        self.normal = normal
        self.is_multitask = len(normal.event_shape) == 2
        super().__init__(self._with_output_axis(normal.mean), self._with_output_axis(normal.variance))

    def _with_output_axis(self, values: Tensor) -> Tensor:
        return values if self.is_multitask else values.unsqueeze(-1)

    def samples(self, number: int) -> Tensor:
        from gpytorch.settings import fast_computations

        # Beyond 800 points GPyTorch's fast way takes a root of low rank, whose samples vary too little.
        with fast_computations.covar_root_decomposition(False):
            return self._with_output_axis(self.normal.rsample(torch.Size([number])))

    def covariance(self) -> Tensor:
        *batch, points, outputs = self.shape
        matrix = self.normal.covariance_matrix.expand(*batch, points * outputs, points * outputs)
        if self.is_multitask and not self.normal._interleaved:  # one output's points lie together
            by_output = matrix.reshape(*batch, outputs, points, outputs, points)
            return by_output.transpose(-4, -3).transpose(-2, -1)
        return matrix.reshape(*batch, points, outputs, points, outputs)


class Observations(Predictive):
    """A Gaussian latent function as seen through a likelihood that is not Gaussian."""

    def __init__(self, latent: Gaussian, likelihood: Any) -> None:
        self.latent = latent
        self.likelihood = likelihood
        self._name = type(likelihood).__name__
        # A softmax makes one class of all latent functions. Other likelihoods take each by itself.
        is_softmax = hasattr(likelihood, "num_classes")
        self._has_output_axis = latent.is_multitask and not is_softmax  # in the likelihood's own values
        self.shape = torch.Size([*latent.shape[:-1], 1]) if is_softmax else latent.shape

    def moments(self) -> Moments:
        from gpytorch.likelihoods import BernoulliLikelihood

        normal = self.latent.normal
        if isinstance(self.likelihood, BernoulliLikelihood):  # which has a closed form
            marginal = self.likelihood(normal)
            return Moments(self._with_output_axis(marginal.mean), self._with_output_axis(marginal.variance))
        if not hasattr(self.likelihood, "quadrature"):
            raise GraphserError(f"Observations through a {self._name} have no known mean. {USE_SAMPLES}")
        # Integrate over the latent function: the mean first, and then the squared deviation from it.
        mean = self.likelihood.quadrature(lambda latent: self.likelihood(latent).mean, normal)

        def squared_deviation(latent: Tensor) -> Tensor:
            given = self.likelihood(latent)
            return given.variance + (given.mean - mean).square()

        variance = self.likelihood.quadrature(squared_deviation, normal)
        return Moments(self._with_output_axis(mean), self._with_output_axis(variance))

    def quantile(self, probability: float) -> Tensor:
        raise GraphserError(f"Observations through a {self._name} have no exact interval. {USE_SAMPLES}")

    def samples(self, number: int) -> Tensor:
        latent = self.latent.samples(number)
        if not self.latent.is_multitask:
            latent = latent[..., 0]
        return self._with_output_axis(self.likelihood(latent).sample())

    def covariance(self) -> Tensor:
        raise GraphserError(f"Observations through a {self._name} have no exact covariance. {USE_SAMPLES}")

    def log_density(self, values: Tensor) -> Tensor:
        observed = values if self._has_output_axis else values[..., 0]
        return self._with_output_axis(self.likelihood.log_marginal(observed, self.latent.normal))

    def _with_output_axis(self, values: Tensor) -> Tensor:
        return values if self._has_output_axis else values.unsqueeze(-1)


def through_likelihood(normal: Any, likelihood: Any, inputs: list[Tensor]) -> Predictive:
    """Give the distribution of observations at these inputs, from that of a GPyTorch model's function."""
    from gpytorch import likelihoods

    if isinstance(likelihood, likelihoods.FixedNoiseGaussianLikelihood):
        # Left to itself it adds no noise, or that of the training points if a batch has as many rows.
        warn("The GP has a fixed noise for each training point, and none for new ones. Its mean is used.")
        noise = likelihood.noise.mean(-1, keepdim=True).expand_as(normal.mean)
        covariance = normal.lazy_covariance_matrix.add_diagonal(noise)
        return Gaussian(type(normal)(normal.mean, covariance))
    if not isinstance(likelihood, likelihoods._GaussianLikelihoodBase):
        return Observations(Gaussian(normal), likelihood)
    # The noise may depend on the inputs, as a task's does. They are passed as an exact GP passes its own.
    columns = [points.unsqueeze(-1) if points.ndim == 1 else points for points in inputs]
    return Gaussian(likelihood(normal, columns))
