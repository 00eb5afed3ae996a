"""For the text of a diff: the hyperparameters whose constrained values differ between two graphs."""

from typing import NamedTuple

from torch import Tensor

from graphser._core import join_path
from graphser.description.hyperparameters import constrained_value
from graphser.description.nodes import Node
from graphser.description.value_text import DIGITS, MOST_LISTED, values_text
from graphser.graph import Graph, ParamPointer
from graphser.views.changes import Change

_ALL_DIGITS = 17  # which tell any two numbers of double precision apart


class Moved(NamedTuple):
    """The line for one hyperparameter."""

    path: str  # without "raw_"
    text: str


def moved_hyperparameters(old: Graph, new: Graph, tensors: dict[str, Change]) -> dict[str, Moved]:
    """Write a line for each hyperparameter that differs, by the path of its raw parameter.

    One may differ though its raw parameter does not, if the constraint has changed. One whose value
    cannot be told gets no line here, so the diff shows its raw parameter.
    """
    lines = {}
    for name, node in old.nodes.items():
        if not (node.held and name in new.nodes):
            continue
        before, after = Node(old, name), Node(new, name)
        if not (before.is_gpytorch_module and after.is_gpytorch_module):
            continue
        for key, term in node.parameters.items():
            is_listed_with_its_owner = type(term) is ParamPointer
            if is_listed_with_its_owner or not key.startswith("raw_"):
                continue
            path = join_path(name, key)
            a, b = constrained_value(before, key), constrained_value(after, key)
            if a is None or b is None:
                continue
            if path in tensors or not _are_equal(a, b):
                text = _change_text(a, b, tensors.get(path))
                lines[path] = Moved(join_path(name, key.removeprefix("raw_")), text)
    return lines


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and not _differing(a, b).any()


def _differing(a: Tensor, b: Tensor) -> Tensor:
    return (a != b) & ~(a.isnan() & b.isnan())


def _change_text(a: Tensor, b: Tensor, raw_change: Change | None) -> str:
    if _are_equal(a, b):
        text = f"{values_text(a)} in both, but stored differently"
    elif a.shape == b.shape and a.numel() > MOST_LISTED:
        gaps = (b.double() - a.double())[_differing(a, b)].abs()
        text = f"{values_text(a)} -> {values_text(b)}, {len(gaps):,} differ, by up to {gaps.max():.3g}"
    else:
        telling = (n for n in range(DIGITS, _ALL_DIGITS + 1) if values_text(a, n) != values_text(b, n))
        digits = next(telling, DIGITS)
        text = f"{values_text(a, digits)} -> {values_text(b, digits)}"
    if raw_change is not None and raw_change.old != raw_change.new:  # these texts give the shape and dtype
        text += f" ({raw_change.old} -> {raw_change.new})"
    return text
