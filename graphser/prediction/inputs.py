"""Cuts a model's inputs into batches, and calls the model on one batch. A batch is a `range` of rows."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from graphser.errors import GraphserError
from graphser.prediction.arrays import ModelPlacement, as_array, holds_only_text, to_tensor

Input = ArrayLike | torch.Tensor | Mapping[str, ArrayLike | torch.Tensor]
"""One row for each sample, or a dict of such inputs to pass by keyword."""

_TEXT_KINDS = "OUT"  # NumPy's codes for objects, and for strings of fixed and of variable width


class Batcher:
    """Holds all rows of a model's inputs, and converts one batch of them at a time.

    Args:
        model: Decides the device and the dtype of a batch.
        inputs: Its positional arguments, or a single dict of keyword arguments, as a tokenizer returns.
        caller: The public function that an error names.
    """

    def __init__(self, model: torch.nn.Module, inputs: tuple[Any, ...], caller: str) -> None:
        self.placement = ModelPlacement.of(model)
        self._by_keyword = len(inputs) == 1 and isinstance(inputs[0], Mapping)
        named = inputs[0].items() if self._by_keyword else enumerate(inputs, 1)
        self.arrays: dict[Any, Any] = {name: as_array(value, f"Input {name}") for name, value in named}
        self.row_count = _common_row_count([tuple(array.shape) for array in self.arrays.values()], caller)
        # Unlike an empty array, an empty list does not tell the shape of a row.
        self.has_empty_list = any(isinstance(value, list | tuple) and not value for value in inputs)
        self._casts_to_floats = False

    def batches(self, size: int) -> list[range]:
        """Divide the rows into batches of at most this size. No rows at all make one empty batch."""
        if not self.row_count:
            return [range(0)]
        return [range(start, min(start + size, self.row_count)) for start in range(0, self.row_count, size)]

    def call(self, function: Callable[..., Any], rows: range) -> Any:
        """Call the model, or a function that takes the same inputs, on these rows.

        Only the model knows whether integers are indices or features. So if it fails on the first batch,
        that is tried again as floats, and then all later batches are cast too.
        """
        batch = {name: self._take(name, rows) for name in self.arrays}
        try:
            return function(**batch) if self._by_keyword else function(*batch.values())
        except RuntimeError as error:
            is_first_try = rows.start == 0 and not self._casts_to_floats
            if not (is_first_try and any(map(self._may_need_cast, batch.values()))):
                raise
            self._casts_to_floats = True
            try:
                return self.call(function, rows)
            except (RuntimeError, IndexError) as error_with_floats:
                error.add_note(f"With the inputs cast to floating-point numbers: {error_with_floats}")
                raise error from None

    def _take(self, name: Any, rows: range) -> torch.Tensor | list[Any]:
        """Return some rows of one input as the model takes them: a tensor, or a list of strings.

        Few models take an empty batch. It becomes one dummy row, from which the result gets its shape.
        """
        array = self.arrays[name][rows.start : rows.stop]
        if isinstance(array, np.ndarray) and array.dtype.kind in _TEXT_KINDS and holds_only_text(array):
            return array.tolist() if rows else [""]
        tensor = to_tensor(array, f"Input {name}")
        if not rows:
            tensor = tensor.new_zeros(1, *tensor.shape[1:])
        if self._casts_to_floats and self._may_need_cast(tensor):
            tensor = tensor.to(self.placement.float_dtype)
        return self.placement.move(tensor)

    def _may_need_cast(self, value: Any) -> bool:
        """Tell whether the model might refuse a value because of its dtype."""
        if not isinstance(value, torch.Tensor) or value.is_complex():
            return False
        if not value.is_floating_point():
            return True
        # A quantized model, or frozen TorchScript, has no tensor that shows which floats it takes.
        return self.placement.dtype is None and value.dtype != torch.get_default_dtype()


def _common_row_count(shapes: list[tuple[int, ...]], caller: str) -> int:
    """Return the number of rows, having checked that there are inputs, and that they agree in it."""
    if shapes and () not in shapes and len({shape[0] for shape in shapes}) == 1:
        return shapes[0][0]
    found = f"the shapes {', '.join(map(str, shapes))}" if shapes else "none"
    raise GraphserError(
        f"{caller} needs inputs with one row for each sample, equally many in each, but got {found}."
    )
