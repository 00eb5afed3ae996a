"""`evaluate`: a model's mean loss over many rows."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from graphser._core import interruptible
from graphser._terminal import progress
from graphser.errors import GraphserError
from graphser.prediction import gaussian_processes
from graphser.prediction.arrays import as_array, to_tensor
from graphser.prediction.feed import Feed, Input, predicting, require_count, require_module
from graphser.prediction.gaussian_processes import NotAGaussianProcess, Prediction

Loss = Callable[[Any, Tensor], Tensor | float]
"""Takes what the model returns for a batch, and that batch's targets."""


class _BatchLoss(NamedTuple):
    mean: float
    weight: float  # how much of the data the mean was taken over


@interruptible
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
            For a BoTorch model, the result is its posterior. torch's own losses get a GP's mean.
            The default needs a GP: it is the negative log
            predictive density of each target by itself, with observation noise, in the data's units.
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
    feed = Feed(model, inputs, "evaluate")
    all_targets = targets if isinstance(targets, Tensor) else as_array(targets, "targets")
    if not feed.rows or all_targets.shape[:1] != (feed.rows,):
        raise GraphserError(
            f"evaluate needs at least one row, and a target for each. The inputs have {feed.rows} rows, and "
            f"targets has the shape {tuple(all_targets.shape)}."
        )
    batches = []
    with predicting(model), progress("Evaluating", feed.rows) as advance:
        for rows in feed.batches(batch_size):
            true = feed.placement.put(to_tensor(all_targets[rows.start : rows.stop], "targets"))
            if loss is None:
                batches.append(_BatchLoss(_negative_log_density(model, feed, rows, true), len(rows)))
            else:
                batches.append(_given_loss(loss, model, feed, rows, true))
            advance(len(rows))
    counted = [batch for batch in batches if batch.weight]  # the mean of an ignored batch is NaN
    if not counted:
        raise GraphserError("The loss ignores every target, so it has no mean. Check its ignore_index.")
    return sum(batch.mean * batch.weight for batch in counted) / sum(batch.weight for batch in counted)


def _given_loss(loss: Loss, model: nn.Module, feed: Feed, rows: range, targets: Tensor) -> _BatchLoss:
    output = feed.call(functools.partial(gaussian_processes.model_output, model), rows)
    targets = _shaped_for(output, model, targets)
    is_distribution = isinstance(getattr(output, "mean", None), Tensor)
    if is_distribution and _is_torchs(loss):
        output = output.mean
    is_class_number = _is_class_loss(loss) and not targets.is_floating_point()
    value = loss(output, targets.long() if is_class_number else targets)
    try:
        mean = torch.as_tensor(value).to("cpu", torch.float64).mean().item()
    except (TypeError, RuntimeError) as error:
        raise GraphserError(f"loss returned a {type(value).__name__}. It must return a number.") from error
    reduction = _option_of(loss, "reduction", "mean")
    if reduction == "sum":
        return _BatchLoss(mean / len(rows), len(rows))
    if is_class_number and reduction == "mean":
        return _BatchLoss(mean, _weight_of_classes(loss, targets))
    return _BatchLoss(mean, len(rows))


def _shaped_for(output: Any, model: nn.Module, targets: Tensor) -> Tensor:
    """Give a GP's targets the shape of its mean. A column and a vector would broadcast to a matrix."""
    if gaussian_processes.is_botorch_model(model):
        return targets.unsqueeze(-1) if targets.ndim == 1 else targets
    has_no_output_axis = gaussian_processes.is_normal(output) and len(output.event_shape) == 1
    if has_no_output_axis and targets.shape == (*output.event_shape, 1):
        return targets.squeeze(-1)
    return targets


def _is_torchs(loss: Loss) -> bool:
    """Tell whether a loss is one of torch's, which take a tensor and not a distribution."""
    function = loss.func if isinstance(loss, functools.partial) else loss
    return str(getattr(function, "__module__", "")).startswith("torch.nn.")


def _is_class_loss(loss: Loss) -> bool:
    function = loss.func if isinstance(loss, functools.partial) else loss
    is_module = isinstance(function, nn.CrossEntropyLoss | nn.NLLLoss)
    return is_module or function in (functional.cross_entropy, functional.nll_loss)


def _weight_of_classes(loss: Loss, classes: Tensor) -> float:
    """Return what torch's cross-entropy divides by: the weights of the targets that it does not ignore."""
    kept = classes[classes.long() != _option_of(loss, "ignore_index", -100)].long()
    weights = _option_of(loss, "weight", None)
    return len(kept) if weights is None else weights[kept].sum().item()


def _option_of(loss: Loss, name: str, default: Any) -> Any:
    """Read an option of one of torch's losses, be it a module or a partial function."""
    if isinstance(loss, functools.partial):
        return loss.keywords.get(name, default)
    return getattr(loss, name, default)


def _negative_log_density(model: nn.Module, feed: Feed, rows: range, targets: Tensor) -> float:
    """Return the mean over these rows and all outputs."""
    if targets.isnan().any():
        row = rows[int(targets.isnan().nonzero()[0, 0])]
        raise GraphserError(f"The target of row {row} is NaN. Drop the rows with missing values.")
    targets = targets.to(feed.placement.dtype or torch.get_default_dtype())
    try:
        found = gaussian_processes.predictions(model, feed, rows, noisy=True)
    except NotAGaussianProcess:
        raise GraphserError(
            "Only a GP has a default loss. Pass one for this model, such as loss=torch.nn.MSELoss()."
        ) from None
    if isinstance(found, Prediction):
        return -_log_densities(model, found, targets).mean().item()

    widths = [prediction.distribution.shape[-1] for prediction in found]
    columns = targets.unsqueeze(-1) if targets.ndim == 1 else targets
    if columns.shape[-1] != sum(widths):
        raise GraphserError(
            f"The list of GPs has {sum(widths)} outputs, but targets has {columns.shape[-1]} columns. "
            "Pass one column for each output."
        )
    total = 0.0
    for prediction, own_columns, width in zip(found, columns.split(widths, -1), widths):
        total -= _log_densities(model, prediction, own_columns).mean().item() * width
    return total / sum(widths)


def _log_densities(model: Any, prediction: Prediction, targets: Tensor) -> Tensor:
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
