"""Replaces the numbers of classes by their labels, in whichever form the user has those."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from graphser.errors import GraphserError


class _ArrayDecoder(Protocol):
    """Turns many numbers of classes into labels, as scikit-learn's `LabelEncoder` does."""

    def inverse_transform(self, numbers: np.ndarray, /) -> ArrayLike: ...


class _NumberDecoder(Protocol):
    """Turns one number of a class into its label, as a tokenizer does."""

    def decode(self, number: int, /) -> object: ...


Labels = Sequence[object] | ArrayLike | Mapping[Any, Any] | _ArrayDecoder | _NumberDecoder
"""The names of the classes: in their order, as a dict between numbers and names, or as an encoder."""


def require_label_count(labels: Any, class_count: int) -> None:
    """Check that there is one label for each class, if the labels can be counted."""
    names = getattr(labels, "classes_", labels)  # scikit-learn's encoders list them there
    is_countable = isinstance(names, list | tuple | dict) or hasattr(names, "__array__")
    if is_countable and len(names) != class_count:
        raise GraphserError(
            f"The model scores {class_count} classes, but there are {len(names)} labels. "
            "Pass the labels that it was trained with."
        )


def decode_labels(numbers: np.ndarray, labels: Any) -> np.ndarray:
    """Return the label of each number, in an array of the same shape. Without labels, return the numbers."""
    if labels is None:
        return numbers
    distinct, positions = np.unique(numbers, return_inverse=True)
    names = np.asarray(_names_of(distinct, labels))
    return names[positions.reshape(numbers.shape)]


def _names_of(numbers: np.ndarray, labels: Any) -> Any:
    """Look up the labels of a vector of numbers."""
    if hasattr(labels, "y_type_"):  # scikit-learn's LabelBinarizer, whose inverse wants rows of scores
        labels = labels.classes_
    if hasattr(labels, "inverse_transform"):
        return labels.inverse_transform(numbers)
    if hasattr(labels, "decode") and not isinstance(labels, bytes):
        return [labels.decode(number) for number in numbers.tolist()]

    by_number = _by_number(labels)
    names = []
    for number in numbers.tolist():
        if number not in by_number:
            raise GraphserError(f"There is no label for class {number}. Give one for every class.")
        names.append(by_number[number])
    has_mixed_types = len({type(name) for name in by_number.values()}) > 1  # NumPy would make all text
    return np.array(names, dtype=object if has_mixed_types else None)


def _by_number(labels: Any) -> Mapping[int, Any]:
    """Read a list of names, or a dict in either direction, as a dict from numbers to names."""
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
