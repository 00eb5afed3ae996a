"""`evaluate`: computes a model's mean loss over many rows, a batch at a time.

Each batch gives its mean loss and a weight, so that the weighted mean is what one large batch would give.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from graphser._core import interruptible
from graphser._recursion import explains_recursion_error
from graphser._terminal import progress
from graphser.errors import GraphserError
from graphser.prediction import gaussian_processes
from graphser.prediction.arrays import as_array, to_tensor
from graphser.prediction.caches import refresh_gp_caches
from graphser.prediction.gaussian_processes import NotAGaussianProcess, Prediction
from graphser.prediction.inputs import Batcher, Input
from graphser.prediction.running import eval_mode, require_count, require_module

Loss = Callable[[Any, Tensor], Tensor | float]
"""Takes what the model returns for a batch, and that batch's targets."""

_DEFAULT_IGNORE_INDEX = -100  # of torch's cross-entropy


class _BatchLoss(NamedTuple):
    mean: float
    weight: float  # how much of the data the mean was taken over


@interruptible
@explains_recursion_error
def evaluate(
    model: nn.Module,
    *inputs: Input,
    targets: ArrayLike | Tensor,
    loss: Loss | None = None,
    batch_size: int = 128,
) -> float:
    """Compute a model's mean loss over many rows, a batch at a time.

    The model runs as for `predict`. Each batch counts by its size, so a short last one weighs less.

    Args:
        model: The module to run.
        *inputs: Its arguments, as for `predict`.
        targets: The true values, with one row for each sample. Floats take the model's dtype.
        loss: A function of the model's result and the targets of one batch, which returns their mean loss.
            For a BoTorch model, the result is its posterior. torch's own losses get a GP's mean. The default
            needs a GP: it is the negative log predictive density of each target by itself, with observation
            noise, in the data's units.
        batch_size: The most rows in one call of the model.

    Returns:
        The mean loss.

    Raises:
        GraphserError: An argument is invalid, there are no rows, the targets do not fit the inputs or a
            GP's outputs, or `loss` is missing for a model that is no GP.

    Example:
        >>> graphser.evaluate(gp, x_test, targets=y_test)
        0.412
        >>> graphser.evaluate(net, images, targets=labels, loss=nn.CrossEntropyLoss())
        0.0871
    """
    require_module(model, "evaluate")
    require_count("batch_size", batch_size)
    if loss is not None and (isinstance(loss, type) or not callable(loss)):
        raise GraphserError(
            f"loss must be a function of the model's result and the targets, not {loss!r}. "
            "Pass one such as torch.nn.MSELoss()."
        )
    batcher = Batcher(model, inputs, "evaluate")
    all_targets = as_array(targets, "targets")
    if not batcher.row_count or all_targets.shape[:1] != (batcher.row_count,):
        raise GraphserError(
            "evaluate needs at least one row, and a target for each. The inputs have "
            f"{batcher.row_count} rows, and targets has the shape {tuple(all_targets.shape)}."
        )
    losses = []
    with eval_mode(model), progress("Evaluating", batcher.row_count) as advance:
        refresh_gp_caches(model)
        for rows in batcher.batches(batch_size):
            batch_targets = to_tensor(all_targets[rows.start : rows.stop], "targets")
            batch_targets = batcher.placement.move(batch_targets)
            if loss is None:
                losses.append(_negative_log_density(model, batcher, rows, batch_targets))
            else:
                losses.append(_apply_loss(loss, model, batcher, rows, batch_targets))
            advance(len(rows))
    return _weighted_mean(losses)


def _weighted_mean(losses: list[_BatchLoss]) -> float:
    counted = [batch for batch in losses if batch.weight]  # the mean of a wholly ignored batch is NaN
    if not counted:
        raise GraphserError("The loss ignores every target, so it has no mean. Check its ignore_index.")
    total_weight = sum(batch.weight for batch in counted)
    return sum(batch.mean * batch.weight for batch in counted) / total_weight


# A loss that the user gives.


def _apply_loss(loss: Loss, model: nn.Module, batcher: Batcher, rows: range, targets: Tensor) -> _BatchLoss:
    """Run the model on one batch, and call the loss on its result."""
    output = batcher.call(functools.partial(gaussian_processes.model_output, model), rows)
    targets = _shaped_like_mean(targets, output, model)
    is_distribution = isinstance(getattr(output, "mean", None), Tensor)  # a tensor's `mean` is a method
    if is_distribution and _is_from_torch(loss):
        output = output.mean
    has_class_numbers = _is_cross_entropy(loss) and not targets.is_floating_point()
    if has_class_numbers:
        targets = targets.long()

    value = _as_number(loss(output, targets))
    reduction = _option_of(loss, "reduction", "mean")
    if reduction == "sum":
        return _BatchLoss(value / len(rows), len(rows))
    if has_class_numbers and reduction == "mean":
        return _BatchLoss(value, _cross_entropy_weight(loss, targets))
    return _BatchLoss(value, len(rows))


def _as_number(value: Any) -> float:
    """Return what a loss gave as one number: the mean, if it gave several."""
    try:
        return torch.as_tensor(value).to("cpu", torch.float64).mean().item()
    except (TypeError, RuntimeError) as error:
        raise GraphserError(f"loss returned a {type(value).__name__}. It must return a number.") from error


def _shaped_like_mean(targets: Tensor, output: Any, model: nn.Module) -> Tensor:
    """Give a GP's targets the shape of its mean. A column and a vector would broadcast to a matrix."""
    if gaussian_processes.is_botorch_model(model):
        return targets.unsqueeze(-1) if targets.ndim == 1 else targets
    has_no_output_axis = gaussian_processes.is_gpytorch_normal(output) and len(output.event_shape) == 1
    if has_no_output_axis and targets.shape == (*output.event_shape, 1):
        return targets.squeeze(-1)
    return targets


def _is_from_torch(loss: Loss) -> bool:
    """Tell whether a loss is one of torch's, which take a tensor and not a distribution."""
    return str(getattr(_without_partial(loss), "__module__", "")).startswith("torch.nn.")


def _is_cross_entropy(loss: Loss) -> bool:
    """Tell whether a loss is torch's cross-entropy, of logits or of log-probabilities."""
    function = _without_partial(loss)
    is_module = isinstance(function, nn.CrossEntropyLoss | nn.NLLLoss)
    return is_module or function in (functional.cross_entropy, functional.nll_loss)


def _cross_entropy_weight(loss: Loss, classes: Tensor) -> float:
    """Return what torch's cross-entropy divides by: the weights of the targets that it does not ignore."""
    counted = classes[classes != _option_of(loss, "ignore_index", _DEFAULT_IGNORE_INDEX)]
    class_weights = _option_of(loss, "weight", None)
    return len(counted) if class_weights is None else class_weights[counted].sum().item()


def _without_partial(loss: Loss) -> Callable[..., Any]:
    return loss.func if isinstance(loss, functools.partial) else loss


def _option_of(loss: Loss, name: str, default: Any) -> Any:
    """Read an option of one of torch's losses, be it a module or a partial function."""
    if isinstance(loss, functools.partial):
        return loss.keywords.get(name, default)
    return getattr(loss, name, default)


# A GP's default loss.


def _negative_log_density(model: nn.Module, batcher: Batcher, rows: range, targets: Tensor) -> _BatchLoss:
    """Compute a GP's negative log predictive density, as the mean over these rows and all outputs."""
    if targets.isnan().any():
        row = rows[int(targets.isnan().nonzero()[0, 0])]
        raise GraphserError(f"The target of row {row} is NaN. Drop the rows with missing values.")
    targets = targets.to(batcher.placement.float_dtype)
    try:
        predicted = gaussian_processes.predict_rows(model, batcher, rows, observation_noise=True)
    except NotAGaussianProcess:
        raise GraphserError(
            "Only a GP has a default loss. Pass one for this model, such as loss=torch.nn.MSELoss()."
        ) from None
    if isinstance(predicted, Prediction):
        mean = _log_densities(model, predicted, targets).mean().item()
    else:
        mean = _mean_log_density_of_list(model, predicted, targets)
    return _BatchLoss(-mean, len(rows))


def _mean_log_density_of_list(model: nn.Module, predictions: list[Prediction], targets: Tensor) -> float:
    """Score each GP of a list on its own columns of the targets, and average over all columns."""
    widths = [prediction.distribution.shape[-1] for prediction in predictions]
    columns = targets.unsqueeze(-1) if targets.ndim == 1 else targets
    if columns.shape[-1] != sum(widths):
        raise GraphserError(
            f"The list of GPs has {sum(widths)} outputs, but targets has {columns.shape[-1]} columns. "
            "Pass one column for each output."
        )
    total = 0.0
    for prediction, own_columns, width in zip(predictions, columns.split(widths, -1), widths):
        total += _log_densities(model, prediction, own_columns).mean().item() * width
    return total / sum(widths)


def _log_densities(model: Any, prediction: Prediction, targets: Tensor) -> Tensor:
    """Return the log density of each target by itself."""
    expected = prediction.distribution.shape[prediction.row_axis :]
    if targets.shape != expected and (*targets.shape, 1) != expected:
        raise GraphserError(
            f"The GP predicts values of shape {tuple(expected)} for a batch whose targets have the shape "
            f"{tuple(targets.shape)}. Pass one column for each output."
        )
    densities = prediction.distribution.log_density(targets.reshape(expected))
    if not gaussian_processes.is_deep_gp(model) or prediction.row_axis == 0:
        return densities
    # A deep GP predicts a mixture, whose members lie along the first axis. A DSPP learns their weights.
    if hasattr(model, "quad_weights"):
        return (densities.movedim(0, -1) + model.quad_weights).logsumexp(-1)
    return densities.logsumexp(0) - math.log(len(densities))
