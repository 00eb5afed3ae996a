"""Writes the lines for the hyperparameters of a GP whose constrained values differ between two graphs."""

from torch import Tensor

from graphser._core import join_path
from graphser.description.hyperparameters import constrained_value
from graphser.description.nodes import Node
from graphser.description.value_text import DIGITS, MOST_LISTED, values_text
from graphser.graph import Graph, ParamPointer
from graphser.views.changes import Change, differing
from graphser.views.difference.folding import Line

_ALL_DIGITS = 17  # which tell any two numbers of double precision apart


def hyperparameter_lines(old: Graph, new: Graph, tensors: dict[str, Change]) -> dict[str, Line]:
    """Write a line for each hyperparameter that differs, by the path of its raw parameter.

    One may differ though its raw parameter does not, if the constraint has changed. One whose value
    cannot be told gets no line here, so the diff shows its raw parameter.
    """
    lines = {}
    for name, node in old.nodes.items():
        if not (node.held and name in new.nodes):
            continue
        before = Node(old, name)
        after = Node(new, name)
        if not (before.is_gpytorch_module and after.is_gpytorch_module):
            continue
        for key, term in node.parameters.items():
            is_listed_with_its_owner = type(term) is ParamPointer
            if is_listed_with_its_owner or not key.startswith("raw_"):
                continue
            path = join_path(name, key)
            old_value = constrained_value(before, key)
            new_value = constrained_value(after, key)
            if old_value is None or new_value is None:
                continue
            if path in tensors or not _are_equal(old_value, new_value):
                text = _change_text(old_value, new_value, tensors.get(path))
                lines[path] = Line("~", join_path(name, key.removeprefix("raw_")), text, gist=text)
    return lines


def _are_equal(old: Tensor, new: Tensor) -> bool:
    return old.shape == new.shape and not differing(old, new).any()


def _change_text(old: Tensor, new: Tensor, raw_change: Change | None) -> str:
    if _are_equal(old, new):
        text = f"{values_text(old)} in both, but stored differently"
    elif old.shape == new.shape and old.numel() > MOST_LISTED:
        gaps = (new.double() - old.double())[differing(old, new)].abs()
        text = f"{values_text(old)} -> {values_text(new)}, {len(gaps):,} differ, by up to {gaps.max():.3g}"
    else:
        digits = _digits_that_tell_apart(old, new)
        text = f"{values_text(old, digits)} -> {values_text(new, digits)}"
    if raw_change is not None and raw_change.old != raw_change.new:  # these texts give the shape and dtype
        text += f" ({raw_change.old} -> {raw_change.new})"
    return text


def _digits_that_tell_apart(old: Tensor, new: Tensor) -> int:
    for digits in range(DIGITS, _ALL_DIGITS + 1):
        if values_text(old, digits) != values_text(new, digits):
            return digits
    return DIGITS
