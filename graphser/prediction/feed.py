"""Feeds a model its inputs, some rows at a time."""

import contextlib
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from graphser._core import Undo
from graphser.errors import GraphserError
from graphser.prediction import compiling, snapshots
from graphser.prediction.arrays import Placement, as_array, to_tensor

Input = ArrayLike | torch.Tensor | Mapping[str, ArrayLike | torch.Tensor]
"""One row for each sample, or a dict of such inputs to pass by keyword."""


def require_module(model: object, caller: str) -> None:
    if not isinstance(model, torch.nn.Module):
        raise GraphserError(
            f"{caller} needs a module, not a {type(model).__name__}. From a checkpoint, pass its model entry."
        )


def require_count(name: str, count: Any) -> None:
    if not isinstance(count, numbers.Integral) or count < 1:
        raise GraphserError(f"{name} must be a whole number of at least 1, not {count!r}.")


class Feed:
    """The inputs, and the call of the model on some of their rows."""

    def __init__(self, model: torch.nn.Module, inputs: tuple[Any, ...], caller: str) -> None:
        self.placement = Placement.of(model)
        self.by_keyword = len(inputs) == 1 and isinstance(inputs[0], Mapping)  # as a tokenizer returns them
        self.arrays: dict[Any, Any] = {
            key: value if isinstance(value, torch.Tensor) else as_array(value, f"Input {key}")
            for key, value in (inputs[0].items() if self.by_keyword else enumerate(inputs, 1))
        }
        shapes = [tuple(array.shape) for array in self.arrays.values()]
        if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) > 1:
            raise GraphserError(
                f"{caller} needs inputs with one row for each sample, equally many in each, but got "
                f"{'the shapes ' + ', '.join(map(str, shapes)) if shapes else 'none'}."
            )
        self.rows = shapes[0][0]
        self.shapeless = any(isinstance(value, list | tuple) and not value for value in inputs)
        self.as_floats = False

    def batches(self, size: int) -> list[range]:
        """Divide the rows. No rows at all make one empty batch."""
        return [range(start, min(start + size, self.rows)) for start in range(0, self.rows or 1, size)]

    def call(self, function: Callable[..., Any], rows: range) -> Any:
        """Call the model, or a function that takes the same inputs, on these rows."""
        batch = {key: self._take(key, rows) for key in self.arrays}
        try:
            return function(**batch) if self.by_keyword else function(*batch.values())
        except RuntimeError as error:
            if rows.start or self.as_floats or not any(map(self._may_be_cast, batch.values())):
                raise
            self.as_floats = True
            try:
                return self.call(function, rows)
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


@contextlib.contextmanager
def predicting(model: torch.nn.Module) -> Iterator[None]:
    """Hold a model in eval mode, without gradients and with fresh caches. Put its modes back afterwards."""
    # Frozen TorchScript has no mode.
    modes = [(module, module.training) for module in model.modules() if hasattr(module, "training")]
    with Undo() as undo:
        undo.add(_put_modes_back, modes)
        model.eval()
        with torch.no_grad():
            compiling.refresh(model)
            yield


def _put_modes_back(modes: list[tuple[torch.nn.Module, bool]]) -> None:
    with snapshots.sparing_gps(module for module, training in modes if not training):
        for module, training in modes:  # through `train`, where classes clear caches or unmerge weights
            if module.training != training:
                module.train(training)
    for module, training in modes:  # a shared module may have been switched again by a later parent
        module.training = training
