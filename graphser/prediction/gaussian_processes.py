"""Calls a GP in the way that its library asks for: GPyTorch's directly, and BoTorch's by its `posterior`.

`model_output` gives the library's own result, for any model. `predict_rows` gives a GP's result as a
`Predictive`, which is the same for both libraries. Both call the members of a list of GPs one by one.
"""

import functools
import sys
from typing import Any, NamedTuple

from torch import Tensor

from graphser.errors import GraphserError
from graphser.prediction.arrays import ModelPlacement
from graphser.prediction.distributions import Gaussian, Predictive, through_likelihood
from graphser.prediction.inputs import Batcher

_MODEL_LISTS = "gpytorch.models.model_list"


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


class _Member(NamedTuple):
    """One model of a list, with the arguments that are meant for it."""

    model: Any
    args: tuple[Any, ...]


def model_output(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call any model. A BoTorch model gives its posterior, or its values if it is deterministic."""
    if _predicts_by_member(model, args):
        return [model_output(member.model, *member.args, **kwargs) for member in _members(model, args)]
    if not is_botorch_model(model):
        return model(*args, **kwargs)
    posterior = model.posterior(_botorch_points(model, [*args, *kwargs.values()]))
    return posterior.mean if _is_deterministic(model) else posterior


def latent_output(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call any model, and give the distribution inside a posterior, as a likelihood takes it."""
    output = model_output(model, *args, **kwargs)
    return getattr(output, "distribution", output) if is_botorch_model(model) else output


def predict_rows(
    model: Any, batcher: Batcher, rows: range, observation_noise: bool
) -> Prediction | list[Prediction]:
    """Predict these rows with a GP: its observations, or else its latent function. A list gives a list.

    Raises:
        NotAGaussianProcess: The model returns no GP's distribution.
    """

    def predict(gp: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _predicts_by_member(gp, args):
            return [predict(member.model, *member.args, **kwargs) for member in _members(gp, args)]
        inputs = [*args, *kwargs.values()]
        if is_botorch_model(gp):
            return _botorch_prediction(gp, _botorch_points(gp, inputs), observation_noise)
        normal = gp(*args, **kwargs)
        if not is_gpytorch_normal(normal):
            raise NotAGaussianProcess(
                f"The model returns a {type(normal).__name__}, not a GP's distribution. Only a GP has "
                "observation noise, intervals, samples and a covariance."
            )
        axis = row_axis(normal, batcher, rows)
        if observation_noise:
            return Prediction(through_likelihood(normal, _likelihood_of(gp), inputs), axis)
        return Prediction(Gaussian(normal), axis)

    return batcher.call(functools.partial(predict, model), rows)


def row_axis(result: Any, batcher: Batcher, rows: range) -> int:
    """Find the axis on which a model's result has its rows.

    That is the first, but a batch of GPs puts its own axes before it. A distribution also has a batch axis
    if each row of the input is a whole set of points, and then that axis is the rows.
    """
    if not is_gpytorch_normal(result):
        return 0
    first_input = next(iter(batcher.arrays.values()))
    rows_run = len(rows) or 1  # an empty batch was run with one dummy row
    rows_are_sets_of_points = first_input.ndim > 2 and result.batch_shape[:1] == (rows_run,)
    return 0 if rows_are_sets_of_points else len(result.batch_shape)


def _botorch_prediction(model: Any, points: Tensor, observation_noise: bool) -> Prediction:
    from graphser.prediction.botorch_posteriors import predictive_of

    distribution = predictive_of(model, points, observation_noise)
    # Its shape is the model's own batch axes, the input's axes but the last, and the axes of the outputs.
    input_axes = points.ndim - 1
    output_axes = len(model.target_shape) if hasattr(model, "target_shape") else 1  # a `HigherOrderGP`'s
    return Prediction(distribution, row_axis=len(distribution.shape) - input_axes - output_axes)


def _botorch_points(model: Any, inputs: list[Any]) -> Tensor:
    """Return the one input of a BoTorch model as it takes it: floats, with a column for each dimension."""
    if len(inputs) != 1 or not isinstance(inputs[0], Tensor):
        raise GraphserError("A BoTorch model takes one input: numbers, with a column for each dimension.")
    points = inputs[0]
    if not points.is_floating_point():
        points = points.to(ModelPlacement.of(model).float_dtype)
    return points.unsqueeze(-1) if points.ndim == 1 else points


def _members(model_list: Any, inputs: tuple[Any, ...]) -> list[_Member]:
    """Pair each model of a list with its own input. A single input goes to all."""
    models = list(model_list.models)
    if len(inputs) == 1:
        return [_Member(model, inputs) for model in models]
    if len(inputs) != len(models):
        raise GraphserError(
            f"A list of {len(models)} GPs got {len(inputs)} inputs. Pass one for all, or one for each."
        )
    return [_Member(model, (own_input,)) for model, own_input in zip(models, inputs)]


def _likelihood_of(gp: Any) -> Any:
    likelihood = getattr(gp, "likelihood", None)
    if likelihood is None:
        raise GraphserError(
            "The noise of observations comes from the GP's likelihood, but the model has no such attribute. "
            "Set model.likelihood = likelihood."
        )
    return likelihood


# Kinds of models and results.


def needs_posterior(model: Any) -> bool:
    """Tell whether a model's mean and variance must come from `predict_rows`, and not from calling it."""
    if _is_gpytorch_list(model):
        return any(map(is_botorch_model, model.models))
    return is_botorch_model(model) and not _is_deterministic(model)


def is_gpytorch_normal(result: object) -> bool:
    """Tell whether a model's result is a GP's distribution."""
    return hasattr(result, "lazy_covariance_matrix")


def is_botorch_model(model: object) -> bool:
    return _is_instance(model, "botorch.models.model", "Model")


def is_deep_gp(model: object) -> bool:
    return _is_instance(model, "gpytorch.models.deep_gps.deep_gp", "DeepGP")


def _is_deterministic(model: object) -> bool:
    return _is_instance(model, "botorch.models.deterministic", "DeterministicModel")


def _is_list(model: object) -> bool:
    """Tell whether a model is GPyTorch's list of GPs, or BoTorch's, which derives from it."""
    return _is_instance(model, _MODEL_LISTS, "IndependentModelList")


def _is_gpytorch_list(model: object) -> bool:
    """Tell whether a model only passes its inputs on to independent GPs, and lists their results."""
    if not _is_list(model) or is_botorch_model(model):
        return False
    original_call = sys.modules[_MODEL_LISTS].IndependentModelList.__call__
    return type(model).__call__ is original_call  # a subclass may do something else


def _predicts_by_member(model: object, inputs: tuple[Any, ...]) -> bool:
    """Tell whether each model of a list is to be called by itself.

    BoTorch's list has one posterior for all its models, unless each has its own input.
    """
    if is_botorch_model(model):
        return _is_list(model) and len(inputs) > 1
    return _is_gpytorch_list(model)


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    """Do `isinstance` without importing a slow library. Until it is imported, it has no instances."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(value, getattr(module, class_name))
