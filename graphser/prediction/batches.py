"""`predict`: runs a model over many rows, a batch at a time, and joins the results.

`predict` chooses a function that computes the wanted output for one batch. `_run_in_batches` calls that on
each batch, converts the tensors in its result to arrays, and concatenates them along the axis of the rows.
Only a GP's samples and covariance go another way: they relate the rows to each other, so all are one batch.
"""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, overload

import numpy as np
import torch

from graphser._core import Undo, interruptible
from graphser._recursion import explains_recursion_error
from graphser._terminal import progress
from graphser.errors import GraphserError, suggest
from graphser.prediction import gaussian_processes
from graphser.prediction.arrays import Interval, Moments, map_leaves, to_numpy
from graphser.prediction.caches import refresh_gp_caches
from graphser.prediction.classification import Classifier
from graphser.prediction.gaussian_processes import Prediction
from graphser.prediction.inputs import Batcher, Input
from graphser.prediction.labels import Labels, decode_labels
from graphser.prediction.running import eval_mode, require_count, require_module

_CLASS_OUTPUTS = ("probabilities", "labels")
_JOINT_OUTPUTS = ("samples", "covariance")
_OUTPUTS = ("raw", *_CLASS_OUTPUTS, "interval", *_JOINT_OUTPUTS)


class _BatchResult(NamedTuple):
    value: Any  # tensors, nested in any way
    row_axis: int = 0  # a batch of GPs puts its own axes before the rows


class _GPOutput(NamedTuple):
    """What `predict` is asked to give of a GP's distribution."""

    kind: str  # "raw", "interval", "samples" or "covariance"
    observation_noise: bool
    level: float
    sample_count: int

    def of(self, prediction: Prediction) -> Any:
        """Compute it for one GP. If that has a single output, the result has no axis for outputs."""
        distribution = prediction.distribution
        if self.kind == "interval":
            lower = distribution.quantile((1 - self.level) / 2)
            upper = distribution.quantile((1 + self.level) / 2)
            return Interval(prediction.squeezed(lower), prediction.squeezed(upper))
        if self.kind == "samples":
            return prediction.squeezed(distribution.samples(self.sample_count))
        if self.kind == "covariance":
            covariance = distribution.covariance()
            return covariance[..., 0, :, 0] if prediction.has_one_output else covariance
        mean, variance = distribution.moments()
        return Moments(prediction.squeezed(mean), prediction.squeezed(variance))


@overload
def predict(
    model: torch.nn.Module,
    *inputs: Input,
    batch_size: int = 128,
    output: Literal["probabilities", "labels"],
    labels: Labels | None = None,
    observation_noise: bool = False,
    level: float = 0.95,
    number: int = 1,
    seed: int | None = None,
) -> np.ndarray: ...


@overload
def predict(
    model: torch.nn.Module,
    *inputs: Input,
    batch_size: int = 128,
    output: str = "raw",
    labels: Labels | None = None,
    observation_noise: bool = False,
    level: float = 0.95,
    number: int = 1,
    seed: int | None = None,
) -> Any: ...


@interruptible
@explains_recursion_error
def predict(
    model: torch.nn.Module,
    *inputs: Input,
    batch_size: int = 128,
    output: str = "raw",
    labels: Labels | None = None,
    observation_noise: bool = False,
    level: float = 0.95,
    number: int = 1,
    seed: int | None = None,
) -> Any:
    """Run a model over many rows, a batch at a time, with NumPy arrays in and out.

    The model runs in eval mode and without gradients. Each module's mode is put back afterwards.
    A BoTorch model predicts through its `posterior`, so its input and outcome transforms apply.

    Args:
        model: The module to run.
        *inputs: Its arguments: arrays, lists, data frames or tensors, with one row for each sample. A
            single dict, such as a tokenizer's output, is passed as keyword arguments. Inputs go to the
            model's device, and floats take its dtype.
        batch_size: The most rows in one call of the model.
        output: "raw" for what the model returns, "probabilities" for the softmax or sigmoid of its scores,
            or "labels" for the most probable class. A GP also has "interval", "samples" and "covariance".
            The last two are joint over all rows, which go through the model at once.
        labels: For `output="labels"`, the names of the classes: a list, a dict between numbers and names,
            or an encoder with `inverse_transform(numbers)` or `decode(number)`. Without it, classes are
            given by number.
        observation_noise: For a GP, whether to predict observations, by way of its likelihood. The default
            is the latent function.
        level: For "interval", the probability that lies inside it. Both tails are equal.
        number: For "samples", how many to draw.
        seed: Makes random results, such as samples, repeatable, and leaves torch's global generator as it
            was. Without it, they come from that generator.

    Returns:
        An array with one row for each sample. For "raw", the model's result with arrays in place of its
        tensors, nested alike. A distribution, such as a GP's, gives `(mean, variance)`.
        "interval" gives `(lower, upper)`, and "samples" has a first axis of length `number`. "covariance"
        has the shape `(rows, rows)`, or `(rows, outputs, rows, outputs)` for several outputs.

    Raises:
        GraphserError: An argument is invalid, the inputs differ in their number of rows, the results of
            the batches cannot be joined, `labels` does not fit the classes, or the model has no such output.

    Example:
        >>> graphser.predict(model, images, output="labels", labels=["cat", "dog"])
        array(['dog', 'dog', 'cat'], dtype='<U3')
        >>> lower, upper = graphser.predict(gp, x, output="interval", level=0.9, observation_noise=True)
    """
    require_module(model, "predict")
    require_count("batch_size", batch_size)
    _check_options(output, observation_noise, level, number, seed)
    batcher = Batcher(model, inputs, "predict")
    with eval_mode(model), _seeded(seed, batcher.placement.device):
        refresh_gp_caches(model)
        if output in _CLASS_OUTPUTS:
            return _classify(model, batcher, batch_size, output, labels)
        if output == "raw" and not observation_noise and not gaussian_processes.needs_posterior(model):
            return _run_in_batches(functools.partial(_raw_batch, model, batcher), batcher, batch_size)

        gp_output = _GPOutput(output, bool(observation_noise), float(level), int(number))
        run_batch = functools.partial(_gp_batch, model, batcher, gp_output)
        if output not in _JOINT_OUTPUTS:
            return _run_in_batches(run_batch, batcher, batch_size)
        if not batcher.row_count:
            raise GraphserError(f"output={output!r} needs at least one row, and the inputs have none.")
        return map_leaves(to_numpy, run_batch(range(batcher.row_count)).value)


def _check_options(output: str, observation_noise: Any, level: Any, number: Any, seed: Any) -> None:
    """Refuse an invalid option, and one that would have no effect on this output."""
    if output not in _OUTPUTS:
        raise GraphserError(f"output={output!r} is unknown. {suggest(str(output), _OUTPUTS)}")
    if not isinstance(observation_noise, bool | np.bool_):
        raise GraphserError(
            f"observation_noise must be True or False, not a {type(observation_noise).__name__}. "
            "To use a noise of your own, add it to the variance."
        )
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise GraphserError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    require_count("number", number)
    if seed is not None and not (isinstance(seed, numbers.Integral) and 0 <= int(seed) < 2**64):
        raise GraphserError(f"seed must be None or a whole number from 0 to 2**64 - 1, not {seed!r}.")
    if level != 0.95 and output != "interval":
        raise GraphserError('level= is the probability of an interval. Pass output="interval" too.')
    if number != 1 and output != "samples":
        raise GraphserError('number= is the number of samples. Pass output="samples" too.')
    if observation_noise and output in _CLASS_OUTPUTS:
        raise GraphserError(f"output={output!r} always goes through the likelihood. Drop observation_noise.")


@contextlib.contextmanager
def _seeded(seed: int | None, device: torch.device | None) -> Iterator[None]:
    """Draw from this seed within the block, and leave the caller's random numbers as they were."""
    with Undo() as undo:
        if seed is not None:
            undo.add(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(int(seed))  # `torch.manual_seed` would reset all devices
            if device is not None and device.type != "cpu":
                backend = torch.get_device_module(device)
                undo.add(backend.set_rng_state, backend.get_rng_state(device), device)
                generator = torch.Generator(device).manual_seed(int(seed))
                backend.set_rng_state(generator.get_state(), device)
        yield


# What is computed for a batch.


def _classify(
    model: torch.nn.Module, batcher: Batcher, batch_size: int, output: str, labels: Labels | None
) -> np.ndarray:
    """Compute the probabilities or the labels of all rows."""
    classifier = Classifier(model, batcher, labels)
    compute = classifier.class_numbers if output == "labels" else classifier.probabilities
    result = _run_in_batches(lambda rows: _BatchResult(compute(rows)), batcher, batch_size)
    return decode_labels(result, labels) if output == "labels" else result


def _raw_batch(model: torch.nn.Module, batcher: Batcher, rows: range) -> _BatchResult:
    """Compute what the model itself returns for these rows."""
    result = batcher.call(functools.partial(gaussian_processes.model_output, model), rows)
    first = result[0] if isinstance(result, list | tuple) and result else result  # of a list of GPs
    return _BatchResult(result, gaussian_processes.row_axis(first, batcher, rows))


def _gp_batch(model: torch.nn.Module, batcher: Batcher, output: _GPOutput, rows: range) -> _BatchResult:
    """Compute an output of a GP for these rows. A list of GPs gives a list."""
    predicted = gaussian_processes.predict_rows(model, batcher, rows, output.observation_noise)
    if isinstance(predicted, Prediction):
        return _BatchResult(output.of(predicted), predicted.row_axis)
    return _BatchResult([output.of(prediction) for prediction in predicted], predicted[0].row_axis)


# Joining the batches.


def _run_in_batches(run_batch: Callable[[range], _BatchResult], batcher: Batcher, batch_size: int) -> Any:
    """Run all batches, and join their results into one that is nested alike and holds arrays."""
    if not batcher.row_count and batcher.has_empty_list:
        return np.empty(0)
    parts = []
    with progress("Predicting", batcher.row_count) as advance:
        for rows in batcher.batches(batch_size):
            result = run_batch(rows)
            convert = functools.partial(_to_array, row_count=len(rows), row_axis=result.row_axis)
            parts.append(map_leaves(convert, result.value))
            advance(len(rows))
    return _concatenate(parts, result.row_axis)


def _to_array(leaf: Any, row_count: int, row_axis: int) -> np.ndarray | None:
    """Convert a leaf of a batch's result to an array with one row for each of the batch, or else to None."""
    if not isinstance(leaf, torch.Tensor | np.ndarray):
        return None
    array = to_numpy(leaf) if isinstance(leaf, torch.Tensor) else leaf
    rows_run = row_count or 1  # an empty batch was run with one dummy row
    if rows_run == 1 and not _has_rows(array, 1, row_axis):  # the model squeezed its batch of one
        array = np.expand_dims(array, row_axis)
    if not _has_rows(array, rows_run, row_axis):
        raise GraphserError(
            f"The model turned {row_count} rows into a result of shape {array.shape}, so batches cannot be "
            "joined. Wrap it in a module whose results have one row for each input row."
        )
    return array if row_count else array.take([], row_axis)


def _has_rows(array: np.ndarray, row_count: int, row_axis: int) -> bool:
    return array.ndim > row_axis and array.shape[row_axis] == row_count


def _concatenate(parts: list[Any], row_axis: int) -> Any:
    """Concatenate the matching arrays in the results of all batches."""
    has_arrays = False

    def concatenate_leaves(*arrays: Any) -> np.ndarray | None:
        nonlocal has_arrays
        if arrays[0] is None:
            return None
        has_arrays = True
        return np.concatenate(arrays, row_axis)

    remedy = "Wrap it in a module that returns tensors with one row for each input row."
    try:
        joined = map_leaves(concatenate_leaves, *parts)
    except (ValueError, KeyError) as error:
        raise GraphserError(f"The model's results differ in form from batch to batch. {remedy}") from error
    if not has_arrays:
        raise GraphserError(f"The model's result holds no tensor in a list, dict or dataclass. {remedy}")
    return joined
