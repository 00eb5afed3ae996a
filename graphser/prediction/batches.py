"""`predict`: run a model over many rows, a batch at a time."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator
from typing import Any, Literal, overload

import numpy as np
import torch

from graphser._core import Undo, interruptible
from graphser._terminal import progress
from graphser.errors import GraphserError, suggest
from graphser.prediction import classes, gaussian_processes
from graphser.prediction.arrays import Interval, Moments, map_leaves, to_numpy
from graphser.prediction.feed import Feed, Input, predicting, require_count, require_module
from graphser.prediction.gaussian_processes import Prediction

_CLASS_OUTPUTS = ("probabilities", "labels")
_JOINT_OUTPUTS = ("samples", "covariance")  # they relate the rows to each other, so all go in one batch
_OUTPUTS = ("raw", *_CLASS_OUTPUTS, "interval", *_JOINT_OUTPUTS)

_Run = Callable[[range], tuple[Any, int]]  # gives the result for some rows, and the axis on which they lie


@overload
def predict(
    model: torch.nn.Module,
    *inputs: Input,
    batch_size: int = 128,
    output: Literal["probabilities", "labels"],
    labels: classes.Labels | None = None,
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
    labels: classes.Labels | None = None,
    observation_noise: bool = False,
    level: float = 0.95,
    number: int = 1,
    seed: int | None = None,
) -> Any: ...


@interruptible
def predict(
    model: torch.nn.Module,
    *inputs: Input,
    batch_size: int = 128,
    output: str = "raw",
    labels: classes.Labels | None = None,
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
    feed = Feed(model, inputs, "predict")
    with predicting(model), _seeded(seed, feed.placement.device):
        if output in _JOINT_OUTPUTS:
            return _joint_result(model, feed, output, bool(observation_noise), int(number))
        if output in _CLASS_OUTPUTS:
            classifier = classes.Classifier(model, feed, output, labels)
            result = _in_batches(lambda rows: (classifier(rows), 0), feed, batch_size)
            return classes.decode(result, labels) if output == "labels" else result
        if output == "raw" and not observation_noise and not gaussian_processes.needs_posterior(model):
            return _in_batches(functools.partial(_model_result, model, feed), feed, batch_size)
        interval_level = float(level) if output == "interval" else None
        run = functools.partial(_marginal_result, model, feed, bool(observation_noise), interval_level)
        return _in_batches(run, feed, batch_size)


def _check_options(output: str, observation_noise: Any, level: Any, number: Any, seed: Any) -> None:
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
    """Draw from this seed meanwhile, and leave the caller's random numbers as they were."""
    if seed is None:
        yield
        return
    accelerators = [device] if device is not None and device.type != "cpu" else []
    with Undo() as undo:
        undo.add(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(int(seed))  # `torch.manual_seed` would reset other devices too
        for accelerator in accelerators:
            backend = torch.get_device_module(accelerator)
            undo.add(backend.set_rng_state, backend.get_rng_state(accelerator), accelerator)
            seeded = torch.Generator(accelerator).manual_seed(int(seed))
            backend.set_rng_state(seeded.get_state(), accelerator)
        yield


def _in_batches(run: _Run, feed: Feed, batch_size: int) -> Any:
    if not feed.rows and feed.shapeless:
        return np.empty(0)
    parts = []
    with progress("Predicting", feed.rows) as advance:
        for rows in feed.batches(batch_size):
            result, axis = run(rows)
            parts.append(map_leaves(functools.partial(_by_row, len(rows), axis), result))
            advance(len(rows))
    return _joined(parts, axis)


def _model_result(model: torch.nn.Module, feed: Feed, rows: range) -> tuple[Any, int]:
    """Give what the model returns. Rows come first, but a batch of GPs puts its own axes before them."""
    result = feed.call(functools.partial(gaussian_processes.model_output, model), rows)
    first = next(iter(result), None) if isinstance(result, list | tuple) else result
    return result, gaussian_processes.row_axis(first, feed, rows)


def _marginal_result(
    model: torch.nn.Module, feed: Feed, noisy: bool, level: float | None, rows: range
) -> tuple[Any, int]:
    """Give a GP's interval at this level for each row, or else its mean and variance."""

    def summary(prediction: Prediction) -> Interval | Moments:
        distribution = prediction.distribution
        if level is None:
            return Moments(*map(prediction.squeezed, distribution.moments()))
        ends = distribution.quantile((1 - level) / 2), distribution.quantile((1 + level) / 2)
        return Interval(*map(prediction.squeezed, ends))

    found = gaussian_processes.predictions(model, feed, rows, noisy)
    if isinstance(found, Prediction):
        return summary(found), found.row_axis
    return list(map(summary, found)), found[0].row_axis


def _joint_result(model: torch.nn.Module, feed: Feed, output: str, noisy: bool, number: int) -> Any:
    """Give a GP's samples or covariance over all rows."""

    def result(prediction: Prediction) -> np.ndarray:
        if output == "samples":
            return to_numpy(prediction.squeezed(prediction.distribution.samples(number)))
        covariance = prediction.distribution.covariance()
        return to_numpy(covariance[..., 0, :, 0] if prediction.has_one_output else covariance)

    if not feed.rows:
        raise GraphserError(f"output={output!r} needs at least one row, and the inputs have none.")
    found = gaussian_processes.predictions(model, feed, range(feed.rows), noisy)
    return result(found) if isinstance(found, Prediction) else list(map(result, found))


def _by_row(rows: int, axis: int, leaf: Any) -> np.ndarray | None:
    if not isinstance(leaf, torch.Tensor | np.ndarray):
        return None
    array = to_numpy(leaf) if isinstance(leaf, torch.Tensor) else leaf
    if rows <= 1 and array.shape[axis : axis + 1] != (1,):  # the model squeezed its batch of one
        array = np.expand_dims(array, axis)
    if array.shape[axis : axis + 1] != (rows or 1,):
        raise GraphserError(
            f"The model turned {rows} rows into a result of shape {array.shape}, so batches cannot be "
            "joined. Wrap it in a module whose results have one row for each input row."
        )
    return array if rows else array.take([], axis)


def _joined(parts: list[Any], axis: int) -> Any:
    found = []

    def join(*arrays: Any) -> np.ndarray | None:
        if arrays[0] is None:
            return None
        found.append(np.concatenate(arrays, axis))
        return found[-1]

    remedy = "Wrap it in a module that returns tensors with one row for each input row."
    try:
        joined = map_leaves(join, *parts)
    except (ValueError, KeyError) as error:
        raise GraphserError(f"The model's results differ in form from batch to batch. {remedy}") from error
    if not found:
        raise GraphserError(f"The model's result holds no tensor in a list, dict or dataclass. {remedy}")
    return joined
