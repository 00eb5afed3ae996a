"""`predict`: run a model over many rows, a batch at a time."""

import contextlib
import functools
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, Literal, overload

import numpy as np
import torch
from numpy.typing import ArrayLike

from graphser._terminal import progress
from graphser.errors import GraphserError, suggest
from graphser.prediction import classes, compiling, snapshots
from graphser.prediction.arrays import Placement, as_array, map_leaves, to_numpy, to_tensor

_OUTPUTS = ("raw", "probabilities", "labels")

Input = ArrayLike | torch.Tensor | Mapping[str, ArrayLike | torch.Tensor]
"""One row for each sample, or a dict of such inputs to pass by keyword."""


@overload
def predict(
    model: torch.nn.Module,
    *inputs: Input,
    batch_size: int = 128,
    output: Literal["probabilities", "labels"],
    labels: classes.Labels | None = None,
) -> np.ndarray: ...


@overload
def predict(
    model: torch.nn.Module,
    *inputs: Input,
    batch_size: int = 128,
    output: str = "raw",
    labels: classes.Labels | None = None,
) -> Any: ...


def predict(
    model: torch.nn.Module,
    *inputs: Input,
    batch_size: int = 128,
    output: str = "raw",
    labels: classes.Labels | None = None,
) -> Any:
    """Run a model over many rows, a batch at a time, with NumPy arrays in and out.

    The model runs in eval mode and without gradients. Each module's mode is put back afterwards.

    Args:
        model: The module to run.
        *inputs: Its arguments: arrays, lists, data frames or tensors, with one row for each sample. A
            single dict, such as a tokenizer's output, is passed as keyword arguments. Inputs go to the
            model's device, and floats take its dtype.
        batch_size: The most rows in one call of the model.
        output: "raw" for what the model returns, "probabilities" for the softmax or sigmoid of its scores,
            or "labels" for the most probable class.
        labels: For `output="labels"`, the names of the classes: a list, a dict between numbers and names,
            or an encoder with `inverse_transform(numbers)` or `decode(number)`. Without it, classes are
            given by number.

    Returns:
        An array with one row for each sample. For "raw", the model's result with arrays in place of its
        tensors, nested alike. A distribution, such as a GP's, gives `(mean, variance)`.

    Raises:
        GraphserError: An argument is invalid, the inputs differ in their number of rows, the results of
            the batches cannot be joined, or `labels` does not fit the classes.

    Example:
        >>> graphser.predict(model, images, output="labels", labels=["cat", "dog"])
        array(['dog', 'dog', 'cat'], dtype='<U3')
    """
    if not isinstance(model, torch.nn.Module):
        raise GraphserError(
            f"predict needs a module, not a {type(model).__name__}. From a checkpoint, pass its model entry."
        )
    if output not in _OUTPUTS:
        raise GraphserError(f"output={output!r} is unknown. {suggest(str(output), _OUTPUTS)}")
    if not isinstance(batch_size, numbers.Integral) or batch_size < 1:
        raise GraphserError(f"batch_size must be a whole number of at least 1, not {batch_size!r}.")
    feed = _Feed(model, inputs)
    run = feed.raw if output == "raw" else classes.Classifier(model, feed, output, labels)
    with _evaluating(model), torch.no_grad(), progress("Predicting", feed.rows) as advance:
        compiling.refresh(model)
        parts = []
        for start in range(0, feed.rows or 1, batch_size):
            rows = range(start, min(start + batch_size, feed.rows))
            if not rows and feed.shapeless:
                return np.empty(0)
            result = run(rows)
            axis = feed.row_axis(result, rows)
            parts.append(map_leaves(functools.partial(_by_row, len(rows), axis), result))
            advance(len(rows))
    joined = _joined(parts, axis)
    return classes.decode(joined, labels) if output == "labels" else joined


class _Feed:
    """The inputs, and the call of the model on some of their rows."""

    def __init__(self, model: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        self.model, self.placement = model, Placement.of(model)
        self.by_keyword = len(inputs) == 1 and isinstance(inputs[0], Mapping)  # as a tokenizer returns them
        self.arrays: dict[Any, Any] = {
            key: value if isinstance(value, torch.Tensor) else as_array(value, f"Input {key}")
            for key, value in (inputs[0].items() if self.by_keyword else enumerate(inputs, 1))
        }
        shapes = [tuple(array.shape) for array in self.arrays.values()]
        if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) > 1:
            raise GraphserError(
                f"predict needs inputs with one row for each sample, equally many in each, but got "
                f"{'the shapes ' + ', '.join(map(str, shapes)) if shapes else 'none'}."
            )
        self.rows = shapes[0][0]
        self.shapeless = any(isinstance(value, list | tuple) and not value for value in inputs)
        self.as_floats = False

    def raw(self, rows: range) -> Any:
        batch = {key: self._take(key, rows) for key in self.arrays}
        try:
            return self.model(**batch) if self.by_keyword else self.model(*batch.values())
        except RuntimeError as error:
            if rows.start or self.as_floats or not any(map(self._may_be_cast, batch.values())):
                raise
            self.as_floats = True
            try:
                return self.raw(rows)
            except (RuntimeError, IndexError) as second:
                error.add_note(f"With the inputs cast to floating-point numbers: {second}")
                raise error from None

    def _take(self, key: Any, rows: range) -> Any:
        array = self.arrays[key][rows.start : rows.stop]
        if isinstance(array, np.ndarray) and array.dtype.kind in "OUT":
            texts = array.tolist()
            if all(isinstance(text, str) for text in array.flat):
                return texts or [""]
        tensor = to_tensor(array, f"Input {key}")
        if not rows:  # few models take an empty batch, so a row of zeros finds the result's shape
            tensor = tensor.new_zeros(1, *tensor.shape[1:])
        if self.as_floats and self._may_be_cast(tensor):
            tensor = tensor.to(self.placement.dtype or torch.get_default_dtype())
        return self.placement.put(tensor)

    def _may_be_cast(self, value: Any) -> bool:
        """Whole numbers may be no indices, and a quantized or frozen model does not show its dtype."""
        if not isinstance(value, torch.Tensor) or value.is_complex():
            return False
        hidden = self.placement.dtype is None and value.dtype != torch.get_default_dtype()
        return hidden or not value.is_floating_point()

    def row_axis(self, result: Any, rows: range) -> int:
        """Rows come first, except that a batch of GPs puts its own dimensions before them."""
        first = next(iter(result), None) if isinstance(result, list | tuple) else result
        if not hasattr(first, "lazy_covariance_matrix"):
            return 0
        shape = first.batch_shape  # type: ignore[union-attr]
        sets_of_points = next(iter(self.arrays.values())).ndim > 2 and shape[:1] == (len(rows) or 1,)
        return 0 if sets_of_points else len(shape)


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


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    # Frozen TorchScript has no mode.
    modes = [(module, module.training) for module in model.modules() if hasattr(module, "training")]
    try:
        model.eval()
        yield
    finally:
        with snapshots.sparing_gps(module for module, training in modes if not training):
            for module, training in modes:  # through `train`, where classes clear caches or unmerge weights
                if module.training != training:
                    module.train(training)
        for module, training in modes:  # a shared module may have been switched again by a later parent
            module.training = training
