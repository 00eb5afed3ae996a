"""Wraps each kind of BoTorch's posteriors as a `Predictive`.

This module imports BoTorch, so it is itself imported only once a BoTorch model is met.
"""

import math
from typing import Any

import torch
from botorch import posteriors
from botorch.models import PairwiseGP
from botorch.models.transforms import ChainedOutcomeTransform
from botorch.posteriors.fully_bayesian import GaussianMixturePosterior
from torch import Tensor

from graphser.errors import GraphserError
from graphser.prediction.arrays import Moments
from graphser.prediction.distributions import (
    USE_SAMPLES,
    Gaussian,
    GaussianMarginals,
    Observations,
    Predictive,
)

_MEMBER_AXIS = -3  # of a mixture's values: its members come just before the points and the outputs
_PROBE_COUNT = 33  # at how many values an outcome transform is tried, to see that it keeps their order


def predictive_of(model: Any, points: Tensor, observation_noise: bool) -> Predictive:
    """Give what a BoTorch model predicts at these points, in the units of the user's data."""
    if observation_noise and any(isinstance(module, PairwiseGP) for module in model.modules()):
        raise GraphserError(
            "A PairwiseGP observes comparisons, so its values have no observation noise and no predictive "
            "density. Drop observation_noise, or give evaluate a loss."
        )
    return _wrap(model.posterior(points, observation_noise=observation_noise), model, points)


def _wrap(posterior: Any, model: Any, points: Tensor) -> Predictive:
    """Choose the wrapper for a posterior. Only `GPyTorchPosterior` itself is taken for a plain Gaussian."""
    if type(posterior) is posteriors.GPyTorchPosterior:
        return Gaussian(posterior.distribution)
    if isinstance(posterior, GaussianMixturePosterior):
        return _Mixture(posterior)
    if type(posterior).__name__ == "LatentKroneckerGPPosterior" and hasattr(model, "outcome_transform"):
        return _OnlySamples(posterior)  # it takes its samples to the data's units, but not its moments
    if isinstance(posterior, posteriors.GPyTorchPosterior):
        return _WithoutCovariance(posterior)
    if isinstance(posterior, posteriors.TransformedPosterior):
        return _Transformed(posterior, model, points)
    if isinstance(posterior, posteriors.PosteriorList):
        members = zip(posterior.posteriors, model.models, strict=True)
        return _SideBySide([_wrap(own_posterior, member, points) for own_posterior, member in members])
    if type(posterior) is posteriors.TorchPosterior and hasattr(model, "likelihood"):
        # For a likelihood that is not Gaussian, BoTorch gives a batch of a few random draws.
        latent = model.posterior(points)
        if type(latent) is not posteriors.GPyTorchPosterior or hasattr(model, "outcome_transform"):
            raise GraphserError(
                "Observations cannot be predicted through both an outcome transform and a "
                f"{type(model.likelihood).__name__}. Drop observation_noise, or give evaluate a loss."
            )
        return Observations(Gaussian(latent.distribution), model.likelihood)
    return _OnlyMoments(posterior)


class _OnlySamples(Predictive):
    """A posterior of which only the samples can be used."""

    def __init__(self, posterior: Any) -> None:
        self.posterior = posterior
        self.shape = posterior._extended_shape()
        self._name = type(posterior).__name__

    def moments(self) -> Moments:
        raise GraphserError(f"The model's {self._name} has no mean in the data's units. {USE_SAMPLES}")

    def quantile(self, probability: float) -> Tensor:
        raise GraphserError(f"The model's {self._name} has no exact interval. {USE_SAMPLES}")

    def samples(self, number: int) -> Tensor:
        return self.posterior.rsample(torch.Size([number]))

    def covariance(self) -> Tensor:
        raise GraphserError(f"The model's {self._name} has no exact covariance. {USE_SAMPLES}")

    def log_density(self, values: Tensor) -> Tensor:
        raise GraphserError(f"The model's {self._name} has no density. Give evaluate a loss.")


class _OnlyMoments(_OnlySamples):
    """A posterior of an unknown family, such as an ensemble's, which has moments beside its samples."""

    def moments(self) -> Moments:
        return Moments(self.posterior.mean, self.posterior.variance)


class _WithoutCovariance(GaussianMarginals):
    """The posterior of a Kronecker model. Its matrix holds only the variances, but its samples are joint."""

    def __init__(self, posterior: Any) -> None:
        shape = posterior._extended_shape()  # that of a sample; a `LatentKroneckerGP` has flat moments
        super().__init__(posterior.mean.reshape(shape), posterior.variance.reshape(shape))
        self.posterior = posterior

    def samples(self, number: int) -> Tensor:
        return self.posterior.rsample(torch.Size([number])).reshape(number, *self.shape)

    def covariance(self) -> Tensor:
        raise GraphserError(f"A {type(self.posterior).__name__} has no full covariance. {USE_SAMPLES}")


class _Mixture(Predictive):
    """The posterior of a fully Bayesian model: one Gaussian for each draw of the hyperparameters."""

    def __init__(self, posterior: Any) -> None:
        self.posterior = posterior
        self.members = Gaussian(posterior.distribution)
        *batch, self._member_count, points, outputs = self.members.shape
        self.shape = torch.Size([*batch, points, outputs])

    def moments(self) -> Moments:
        means, variances = self.members.moments()
        within = variances.mean(_MEMBER_AXIS)
        between = means.var(_MEMBER_AXIS, correction=0)
        return Moments(means.mean(_MEMBER_AXIS), within + between)

    def quantile(self, probability: float) -> Tensor:
        return self.posterior.quantile(self.members.mean.new_tensor(probability))

    def samples(self, number: int) -> Tensor:
        from_each = self.members.samples(number).movedim(_MEMBER_AXIS, 1)
        chosen_members = torch.randint(self._member_count, (number,))
        return from_each[torch.arange(number), chosen_members]

    def covariance(self) -> Tensor:
        deviations = self.members.mean - self.members.mean.mean(_MEMBER_AXIS, keepdim=True)
        between = torch.einsum("...mab,...mcd->...abcd", deviations, deviations) / self._member_count
        within = self.members.covariance().mean(_MEMBER_AXIS - 2)  # it has points and outputs twice
        return within + between

    def log_density(self, values: Tensor) -> Tensor:
        by_member = self.members.log_density(values.unsqueeze(_MEMBER_AXIS))
        return by_member.logsumexp(_MEMBER_AXIS) - math.log(self._member_count)


class _Transformed(Predictive):
    """A posterior whose values go through outcome transforms, such as `Log`, to reach the data's units."""

    def __init__(self, posterior: Any, model: Any, points: Tensor) -> None:
        self.posterior = posterior
        self._model = model
        self._points = points
        self._layers = []  # one for each transform that BoTorch could not fold into a Gaussian
        while isinstance(posterior, posteriors.TransformedPosterior):
            self._layers.append(posterior)
            posterior = posterior._posterior
        self.base = _wrap(posterior, model, points)
        self.shape = self.base.shape

    def moments(self) -> Moments:
        try:
            return Moments(self.posterior.mean, self.posterior.variance)
        except NotImplementedError as error:
            raise GraphserError(
                "The model's outcome transform gives no mean and variance in the data's units. "
                'Use output="interval" or "samples".'
            ) from error

    def quantile(self, probability: float) -> Tensor:
        """Transform the base's quantile: the same one where the transform rises, else the opposite one."""
        rises = self._where_transform_rises(tail=min(probability, 1 - probability) / 10)
        if_rising = self._in_data_units(self.base.quantile(probability))
        if_falling = self._in_data_units(self.base.quantile(1 - probability))
        return torch.where(rises, if_rising, if_falling)

    def _where_transform_rises(self, tail: float) -> Tensor:
        """Tell for each element whether the transform rises between the base's tails. Else it must fall."""
        probabilities = torch.linspace(tail, 1 - tail, _PROBE_COUNT, dtype=torch.float64).tolist()
        probes = torch.stack([self.base.quantile(probability) for probability in probabilities])
        differences = self._in_data_units(probes).diff(dim=0)
        rises = (differences >= 0).all(0)
        falls = (differences <= 0).all(0)
        if not (rises | falls).all():
            raise GraphserError(
                "The model's outcome transform is undefined or not monotonic over its posterior, so there "
                f"is no exact interval. {USE_SAMPLES}"
            )
        return rises

    def samples(self, number: int) -> Tensor:
        return self._in_data_units(self.base.samples(number))

    def covariance(self) -> Tensor:
        raise GraphserError(
            f"The model's posterior has no exact covariance in the data's units. {USE_SAMPLES}"
        )

    def log_density(self, values: Tensor) -> Tensor:
        """Change variables: take the values to the base's units, and add the log of that step's slope."""
        # Undoing a chain starts at its end, and folds linear steps into the Gaussian until the first that
        # is not linear. So the layers stand for the steps at the chain's start.
        steps = _steps_of(getattr(self._model, "outcome_transform", None))[: len(self._layers)]
        if len(steps) < len(self._layers):
            raise GraphserError("The model transforms its posterior in its own way. Give evaluate a loss.")
        with torch.inference_mode(False), torch.enable_grad():
            original = values.expand(self.shape).clone().requires_grad_()
            transformed = original
            for step in steps:
                transformed, _ = step(transformed, X=self._points)
            (slope,) = torch.autograd.grad(transformed.sum(), original)
        return self.base.log_density(transformed.detach()) + slope.abs().log()

    def _in_data_units(self, values: Tensor) -> Tensor:
        for layer in reversed(self._layers):
            values = layer._sample_transform(values)
        return values


def _steps_of(transform: Any) -> list[Any]:
    """List the single transforms in an outcome transform, in the order in which data passes them."""
    if isinstance(transform, ChainedOutcomeTransform):
        return [step for inner in transform.values() for step in _steps_of(inner)]
    return [] if transform is None else [transform]


class _SideBySide(Predictive):
    """The posteriors of independent models, whose outputs follow each other."""

    def __init__(self, members: list[Predictive]) -> None:
        self.members = members
        self._widths = [member.shape[-1] for member in members]
        self._leading_shape = torch.broadcast_shapes(*(member.shape[:-1] for member in members))
        self.shape = torch.Size([*self._leading_shape, sum(self._widths)])

    def moments(self) -> Moments:
        means, variances = zip(*(member.moments() for member in self.members))
        return Moments(self._joined(means), self._joined(variances))

    def quantile(self, probability: float) -> Tensor:
        return self._joined([member.quantile(probability) for member in self.members])

    def samples(self, number: int) -> Tensor:
        by_member = [member.samples(number) for member in self.members]
        return torch.stack([self._joined(draw) for draw in zip(*by_member)])

    def covariance(self) -> Tensor:
        """Put the members' covariances on the diagonal. Between members, all is zero."""
        blocks = [member.covariance() for member in self.members]
        whole = blocks[0].new_zeros(*self.shape, *self.shape[-2:])
        start = 0
        for block, width in zip(blocks, self._widths):
            outputs = slice(start, start + width)
            whole[..., outputs, :, outputs] = block
            start += width
        return whole

    def log_density(self, values: Tensor) -> Tensor:
        columns = values.split(self._widths, -1)
        return self._joined([member.log_density(own) for member, own in zip(self.members, columns)])

    def _joined(self, by_member: Any) -> Tensor:
        """Concatenate the members' values along the axis of the outputs."""
        return torch.cat([values.expand(*self._leading_shape, -1) for values in by_member], -1)
