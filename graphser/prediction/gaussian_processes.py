"""Calls a GP in the way that its library asks for: GPyTorch's directly, and BoTorch's by its posterior."""

import functools
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphser.errors import GraphserError
from graphser.prediction.arrays import Placement
from graphser.prediction.distributions import Gaussian, Predictive, observed
from graphser.prediction.feed import Feed

_LISTS = "gpytorch.models.model_list"


class NotAGaussianProcess(GraphserError):
    """Internal: something that only a GP has was asked of another model."""


class Prediction(NamedTuple):
    """What one GP predicts for some rows."""

    distribution: Predictive
    row_axis: int  # of the distribution's values

    @property
    def has_one_output(self) -> bool:
        return self.distribution.shape[-1] == 1

    def squeezed(self, values: Tensor) -> Tensor:
        """Drop the axis of the outputs if there is only one."""
        return values[..., 0] if self.has_one_output else values


def is_botorch_model(model: object) -> bool:
    return _is_instance(model, "botorch.models.model", "Model")


def is_deep_gp(model: object) -> bool:
    return _is_instance(model, "gpytorch.models.deep_gps.deep_gp", "DeepGP")


def is_normal(result: object) -> bool:
    """Tell whether a model's result is a GP's distribution."""
    return hasattr(result, "lazy_covariance_matrix")


def _is_deterministic(model: object) -> bool:
    return _is_instance(model, "botorch.models.deterministic", "DeterministicModel")


def _is_gpytorch_list(model: object) -> bool:
    """Tell whether a model only passes its inputs on to independent GPs, and lists their results.

    BoTorch's list derives from GPyTorch's, but has one posterior for all its models.
    """
    if is_botorch_model(model) or not _is_instance(model, _LISTS, "IndependentModelList"):
        return False
    return type(model).__call__ is sys.modules[_LISTS].IndependentModelList.__call__  # a subclass may differ


def _goes_by_member(model: object, inputs: tuple[Any, ...]) -> bool:
    """Tell whether each model of a list predicts by itself. BoTorch's does if each has its own input."""
    has_several_inputs = len(inputs) > 1 and _is_instance(model, _LISTS, "IndependentModelList")
    return _is_gpytorch_list(model) or (has_several_inputs and is_botorch_model(model))


def _is_instance(thing: object, module_name: str, class_name: str) -> bool:
    """A library that has not been imported can have no instances, and is slow to import."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(thing, getattr(module, class_name))


def needs_posterior(model: Any) -> bool:
    """Tell whether a model's mean and variance must come from `predictions`, and not from calling it."""
    if _is_gpytorch_list(model):
        return any(map(is_botorch_model, model.models))
    return is_botorch_model(model) and not _is_deterministic(model)


def model_output(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a model. A BoTorch model gives its posterior, or its values if it is deterministic."""
    if _goes_by_member(model, args):
        return [model_output(member, *own, **kwargs) for member, own in _with_inputs(model, args)]
    if not is_botorch_model(model):
        return model(*args, **kwargs)
    posterior = model.posterior(_points(model, [*args, *kwargs.values()]))
    return posterior.mean if _is_deterministic(model) else posterior


def latent_output(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Do what `model_output` does, but give the distribution inside a posterior, as a likelihood takes it."""
    output = model_output(model, *args, **kwargs)
    return getattr(output, "distribution", output) if is_botorch_model(model) else output


def row_axis(result: Any, feed: Feed, rows: range) -> int:
    """Tell on which axis a result has its rows. A batch of GPs puts its own axes before them."""
    if not is_normal(result):
        return 0
    first_input = next(iter(feed.arrays.values()))
    rows_are_sets_of_points = first_input.ndim > 2 and result.batch_shape[:1] == (len(rows) or 1,)
    return 0 if rows_are_sets_of_points else len(result.batch_shape)


def predictions(model: Any, feed: Feed, rows: range, noisy: bool) -> Prediction | list[Prediction]:
    """Predict these rows, with observation noise or without. A list of GPs gives a list.

    Raises:
        NotAGaussianProcess: The model returns no GP's distribution.
    """

    def predict(gp: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = [*args, *kwargs.values()]
        if _goes_by_member(gp, args):
            return [predict(member, *own, **kwargs) for member, own in _with_inputs(gp, args)]
        if is_botorch_model(gp):
            return _botorch_prediction(gp, _points(gp, inputs), noisy)
        normal = gp(*args, **kwargs)
        if not is_normal(normal):
            raise NotAGaussianProcess(
                f"The model returns a {type(normal).__name__}, not a GP's distribution. Only a GP has "
                "observation noise, intervals, samples and a covariance."
            )
        distribution = observed(normal, _likelihood_of(gp), inputs) if noisy else Gaussian(normal)
        return Prediction(distribution, row_axis(normal, feed, rows))

    return feed.call(functools.partial(predict, model), rows)


def _botorch_prediction(model: Any, points: Tensor, noisy: bool) -> Prediction:
    from graphser.prediction.posteriors import predictive_of

    distribution = predictive_of(model, points, noisy)
    output_axes = len(model.target_shape) if hasattr(model, "target_shape") else 1  # a `HigherOrderGP`'s
    input_axes = points.ndim - 1
    return Prediction(distribution, len(distribution.shape) - output_axes - input_axes)


def _points(model: Any, inputs: list[Any]) -> Tensor:
    """Return the one input of a BoTorch model as it takes it: floats, with a column for each dimension."""
    if len(inputs) != 1 or not isinstance(inputs[0], Tensor):
        raise GraphserError("A BoTorch model takes one input: numbers, with a column for each dimension.")
    points = inputs[0]
    if not points.is_floating_point():
        points = points.to(Placement.of(model).dtype or torch.get_default_dtype())
    return points.unsqueeze(-1) if points.ndim == 1 else points


def _with_inputs(model_list: Any, inputs: tuple[Any, ...]) -> list[tuple[Any, tuple[Any, ...]]]:
    """Pair each model of a list with its own input. A single input goes to all."""
    members = list(model_list.models)
    if len(inputs) not in (1, len(members)):
        raise GraphserError(
            f"A list of {len(members)} GPs got {len(inputs)} inputs. Pass one for all, or one for each."
        )
    return [(member, (inputs[number % len(inputs)],)) for number, member in enumerate(members)]


def _likelihood_of(gp: Any) -> Any:
    likelihood = getattr(gp, "likelihood", None)
    if likelihood is None:
        raise GraphserError(
            "The noise of observations comes from the GP's likelihood, but the model has no such attribute. "
            "Set model.likelihood = likelihood."
        )
    return likelihood
