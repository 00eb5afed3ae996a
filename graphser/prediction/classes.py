"""From what a classifier returns to probabilities and labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.distributions import Bernoulli, Categorical, Distribution
from torch.overrides import TorchFunctionMode

from graphser.errors import GraphserError


class _Head(TorchFunctionMode):
    """Watches one forward pass to learn how the model ends, be it in a layer or in a function call."""

    def __init__(self) -> None:
        super().__init__()
        self.axis, self.width = -1, 0  # of the last linear layer or convolution
        self.layer: torch.Tensor | None = None  # and its output
        self.sigmoid: torch.Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").partition(".")[0]
        if name == "linear" or name.startswith(("conv1d", "conv2d", "conv3d", "conv_transpose")):
            self.axis = -1 if name == "linear" else 1
            self.width, self.layer = result.shape[self.axis], result
        elif name in ("sigmoid", "sigmoid_", "special_expit"):
            self.sigmoid = result
        return result

    def class_axis(self, scores: torch.Tensor) -> int:
        if scores.ndim == 2:
            return 1
        for axis in (self.axis, -self.axis):
            if scores.shape[axis] == self.width:
                return axis
        raise GraphserError(
            f"It is unclear which axis of a result of shape {tuple(scores.shape)} holds the classes. "
            'Use output="raw".'
        )

    def gave_probabilities(self, scores: torch.Tensor, axis: int, dtype: torch.dtype) -> bool:
        if self.sigmoid is not None and self.sigmoid.numel() == scores.numel():
            ours, theirs = (
                each.flatten().float().nan_to_num().sort().values for each in (self.sigmoid, scores)
            )
            if ours.equal(theirs):
                return True
        if self.layer is not None and self.layer.shape == scores.shape and bool((self.layer == scores).all()):
            return False
        off = (scores.sum(axis) - 1).abs() > max(4 * torch.finfo(dtype).eps, 1e-5)
        return scores.shape[axis] > 1 and not (off.any() or (scores < 0).any() or scores.isnan().all())


class Classifier:
    """Called with rows of the feed, it returns their probabilities or the numbers of their classes."""

    def __init__(self, model: torch.nn.Module, feed: Any, output: str, labels: Any) -> None:
        self.model, self.feed, self.output, self.labels = model, feed, output, labels
        self.axis, self.logits = 1, True

    def __call__(self, rows: range) -> torch.Tensor:
        if rows.start == 0:
            with _Head() as head:
                result = self.feed.raw(rows)
        else:
            result = self.feed.raw(rows)
        result = _first(result)
        scores = self._probabilities(result) if isinstance(result, Distribution) else result
        if not scores.is_floating_point():
            if self.output == "labels":
                return scores.long()
            raise GraphserError('The model returns whole numbers, not scores. Use output="labels" or "raw".')
        if len(rows) <= 1 and scores.shape[:1] != (1,):
            scores = scores[None]
        flat, dtype = scores.ndim == 1, scores.dtype
        scores = (scores[:, None] if flat else scores).to(torch.promote_types(scores.dtype, torch.float32))
        if rows.start == 0:
            self.axis = head.class_axis(scores)
            self.logits = not (
                isinstance(result, Distribution) or head.gave_probabilities(scores, self.axis, dtype)
            )
        binary = scores.shape[self.axis] == 1
        if self.output == "probabilities":
            if self.logits:
                scores = scores.sigmoid() if binary else scores.softmax(self.axis)
            return scores[:, 0] if flat else scores
        _check_count(self.labels, 2 if binary else scores.shape[self.axis])
        if rows and scores.isnan().any():
            row = rows[int(scores.isnan().nonzero()[0, 0])]
            raise GraphserError(f"Row {row} has no label, as its scores are NaN. Look for missing values.")
        if binary:
            return (scores.squeeze(self.axis) > (0 if self.logits else 0.5)).long()
        return scores.argmax(self.axis)

    def _probabilities(self, result: Distribution) -> torch.Tensor:
        if not isinstance(result, Bernoulli | Categorical) and hasattr(self.model, "likelihood"):
            result = self.model.likelihood(result)  # type: ignore[operator]
        if isinstance(result, Bernoulli):
            return result.probs
        if isinstance(result, Categorical):  # a GP's likelihood puts samples first
            return result.probs.mean(0) if hasattr(self.model, "likelihood") else result.probs
        raise GraphserError(
            f"The model gives a {type(result).__name__}, which has no classes. "
            'Use output="raw" for its mean and variance, or give it a classifying `likelihood` attribute.'
        )


def _first(result: Any) -> torch.Tensor | Distribution:
    """Pick the scores out of a result: its `logits`, or else its first item."""
    if isinstance(result, torch.Tensor | Distribution):
        return result
    if hasattr(result, "logits"):
        return _first(result.logits)
    if isinstance(result, Mapping) and result:
        return _first(result.get("logits", next(iter(result.values()))))
    if isinstance(result, list | tuple) and result:
        return _first(result[0])
    raise GraphserError(f"The model returns a {type(result).__name__}, which holds no scores of classes.")


def _check_count(labels: Any, count: int) -> None:
    names = getattr(labels, "classes_", labels)
    if isinstance(names, list | tuple | dict | np.ndarray) and len(names) != count:
        raise GraphserError(
            f"The model scores {count} classes, but there are {len(names)} labels. "
            "Pass the labels that it was trained with."
        )


def decode(numbers: np.ndarray, labels: Any) -> np.ndarray:
    """Replace the numbers of classes by their labels."""
    if labels is None:
        return numbers
    found, places = np.unique(numbers, return_inverse=True)
    if hasattr(labels, "inverse_transform"):
        names = labels.inverse_transform(found)
    elif hasattr(labels, "decode") and not isinstance(labels, bytes):
        names = [labels.decode(number) for number in found.tolist()]
    else:
        table = _table(labels)
        if missing := [number for number in found.tolist() if number not in table]:
            raise GraphserError(f"There is no label for class {missing[0]}. Give one for every class.")
        mixed = len(set(map(type, table.values()))) > 1  # which NumPy would turn all into text
        names = np.array([table[number] for number in found.tolist()], dtype=object if mixed else None)
    return np.asarray(names)[places.reshape(numbers.shape)]


def _table(labels: Any) -> Mapping[int, Any]:
    if isinstance(labels, Mapping):
        by_name = all(isinstance(key, str) for key in labels)
        return {number: name for name, number in labels.items()} if by_name else labels
    if isinstance(labels, str | bytes | set | frozenset) or not hasattr(labels, "__getitem__"):
        raise GraphserError(
            "labels must be a list, a dict, or an encoder with `inverse_transform(numbers)` or "
            f"`decode(number)`, not a {type(labels).__name__}."
        )
    return dict(enumerate(labels))
