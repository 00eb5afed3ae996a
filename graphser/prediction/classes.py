"""From what a classifier returns to probabilities and labels."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.distributions import Bernoulli, Categorical, Distribution

from graphser.errors import GraphserError
from graphser.prediction.gaussian_processes import latent_output
from graphser.prediction.heads import Head, could_be_probabilities


class _ArrayDecoder(Protocol):
    """Turns many numbers of classes into labels, as scikit-learn's `LabelEncoder` does."""

    def inverse_transform(self, numbers: np.ndarray, /) -> ArrayLike: ...


class _NumberDecoder(Protocol):
    """Turns one number of a class into its label, as a tokenizer does."""

    def decode(self, number: int, /) -> object: ...


Labels = Sequence[object] | ArrayLike | Mapping[Any, Any] | _ArrayDecoder | _NumberDecoder
"""The names of the classes: in their order, as a dict between numbers and names, or as an encoder."""


class Classifier:
    """Called with rows of the feed, it returns their probabilities or the numbers of their classes."""

    def __init__(self, model: torch.nn.Module, feed: Any, output: str, labels: Any) -> None:
        self.model, self.feed, self.output, self.labels = model, feed, output, labels
        self.axis, self.logits, self.logged = 1, True, False

    def __call__(self, rows: range) -> torch.Tensor:
        run = functools.partial(latent_output, self.model)
        if rows.start == 0:
            head = Head()
            with head.watching():
                result = self.feed.call(run, rows)
        else:
            result = self.feed.call(run, rows)
        result = _first(result)
        scores = self._probabilities(result) if isinstance(result, Distribution) else result
        if not scores.is_floating_point():
            if self.output == "labels":
                return scores.long()
            raise GraphserError('The model returns whole numbers, not scores. Use output="labels" or "raw".')
        if len(rows) <= 1 and scores.shape[:1] != (1,):
            scores = scores[None]
        flat = scores.ndim == 1
        scores = (scores[:, None] if flat else scores).to(torch.promote_types(scores.dtype, torch.float32))
        if rows.start == 0:
            self.axis = head.class_axis(scores)
            self.logged = isinstance(result, torch.Tensor) and head.gave_log_sigmoids(result)
            self.logits = not self.logged and not (
                isinstance(result, Distribution) or head.gave_probabilities(result, scores, self.axis)
            )
        scores = scores.exp() if self.logged else scores
        if not (self.logits or could_be_probabilities(scores)):
            raise GraphserError(
                "The model's first scores looked like probabilities, but later ones lie outside 0 to 1. "
                'Use output="raw".'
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
    if (isinstance(names, list | tuple | dict) or hasattr(names, "__array__")) and len(names) != count:
        raise GraphserError(
            f"The model scores {count} classes, but there are {len(names)} labels. "
            "Pass the labels that it was trained with."
        )


def decode(numbers: np.ndarray, labels: Any) -> np.ndarray:
    """Replace the numbers of classes by their labels."""
    if labels is None:
        return numbers
    found, places = np.unique(numbers, return_inverse=True)
    if hasattr(labels, "y_type_"):  # scikit-learn's LabelBinarizer, which would want rows of scores
        labels = labels.classes_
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
        if not all(isinstance(key, str) for key in labels):
            return labels
        if all(key.isdecimal() and isinstance(name, str) for key, name in labels.items()):  # as from JSON
            return {int(key): name for key, name in labels.items()}
        return {number: name for name, number in labels.items()}
    if isinstance(labels, str | bytes | set | frozenset) or not hasattr(labels, "__getitem__"):
        raise GraphserError(
            "labels must be a list, a dict, or an encoder with `inverse_transform(numbers)` or "
            f"`decode(number)`, not a {type(labels).__name__}."
        )
    return dict(enumerate(labels))
