"""Finds where `load_into` must not copy a file's tensors into a GP as they are. It changes nothing.

A GP's data stay its own. And a raw parameter means a value only together with its constraint.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from graphser._core import Walker, join_path
from graphser.graph import Graph, NodeDescriptor
from graphser.graph.graph import owned
from graphser.rules import rules_for
from graphser.transfer.stored import Stored, Unreadable


@dataclass
class Adaptation:
    """The exceptions to copying, by the model's keys."""

    left: dict[str, str] = field(default_factory=dict)  # the model keeps these; why
    converted: dict[str, Stored] = field(default_factory=dict)  # to load in place of the file's
    unfit: dict[str, str] = field(default_factory=dict)  # what the file has, which the model cannot take


def adapt(model: nn.Module, own: Mapping[str, Any], theirs: Mapping[str, Stored]) -> Adaptation:
    """Compare a model, whose state dict is `own`, with the values of a file."""
    adaptation = Adaptation()
    if "gpytorch" not in sys.modules:  # then the model holds no GP
        return adaptation
    for path, module in _modules_by_path(model):
        for rule in rules_for(type(module)).own_data:
            # What only the model has stays missing: without that transform, the file has other units.
            keys = [join_path(path, key) for key in rule(module)]
            keys = [key for key in keys if key in theirs or key not in own]
            adaptation.left.update(dict.fromkeys(keys, "it belongs to the model's own data"))
        if not isinstance(module, sys.modules["gpytorch"].Module):
            continue
        _compare_columns(join_path(path, "active_dims"), own, theirs, adaptation)
        for name, raw in module._parameters.items():
            key = join_path(path, name)
            constraint = module._modules.get(f"{name}_constraint")
            has_counterpart = key in own and key in theirs and key not in adaptation.left
            if _is_constraint(constraint) and has_counterpart and _has_shape_of(theirs[key], raw):
                _follow_constraint(key, constraint, theirs, adaptation)
    return adaptation


def _modules_by_path(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """List each module under each of its paths, as the state dict does, but enter no circle."""
    found = []
    pending: list[tuple[str, nn.Module, frozenset[int]]] = [("", model, frozenset())]
    while pending:
        path, module, ancestors = pending.pop()
        found.append((path, module))
        within = ancestors | {id(module)}
        for name, child in reversed(list(module._modules.items())):
            if child is not None and id(child) not in within:
                pending.append((join_path(path, name), child, within))
    return found


def _compare_columns(
    key: str, own: Mapping[str, Any], theirs: Mapping[str, Stored], adaptation: Adaptation
) -> None:
    """The columns that a kernel reads are a buffer, but are part of its structure."""
    if key in own and key in theirs and _has_shape_of(theirs[key], own[key]):
        columns = theirs[key].read().tolist()
        if columns != own[key].tolist():
            adaptation.unfit[key] = f"the columns {columns} in place of {own[key].tolist()}"


def _is_constraint(module: nn.Module | None) -> bool:
    return isinstance(module, sys.modules["gpytorch"].constraints.Interval)


def _has_shape_of(stored: Stored, raw: Any) -> bool:
    has_values = all(block >= 0 for block in stored.blocks())
    return raw is not None and stored.tensor is not None and stored.tensor.shape == raw.shape and has_values


def _follow_constraint(
    key: str, constraint: Any, theirs: Mapping[str, Stored], adaptation: Adaptation
) -> None:
    """Carry a hyperparameter's value over, if the file has it under a constraint of another kind.

    One of the same kind needs nothing, since its bounds are loaded with the raw value.
    """
    from graphser.libraries.gpytorch.constraints import raw_for  # late, since it imports GPyTorch

    try:
        saved = _saved_constraint(key, constraint, theirs)
    except Unreadable as reason:
        adaptation.unfit[key] = str(reason)
    else:
        if saved is None or _is_same_kind(saved, constraint):
            return
        value = saved.transform(theirs[key].read()).to(constraint.lower_bound.device)
        raw = raw_for(value, constraint)
        if raw is None:
            adaptation.unfit[key] = f"a value that the model's constraint {constraint!r} does not allow"
        else:
            graph = Walker(live=True).walk(raw)
            adaptation.converted[key] = Stored(graph, graph.root)
    for name in constraint.state_dict():
        adaptation.left[f"{key}_constraint.{name}"] = "the file has a constraint of another kind"


def _saved_constraint(key: str, constraint: Any, theirs: Mapping[str, Stored]) -> Any:
    """Return the constraint that a parameter has in the file, or None if nothing tells it from the model's.

    Raises:
        Unreadable: It is of another kind, and the file does not give it.
    """
    stored = theirs[key]
    for node, name in _holders(stored.graph, stored):
        if pointer := node.children.get(f"{name}_constraint"):
            # The model's own class needs no trust.
            trust = Walker(lenient=True).walk(constraint).untrusted
            return Stored(stored.graph, pointer).read(trust=trust)

    # A bare state dict has only the bounds, which tell `Interval`, `GreaterThan` and `LessThan` apart.
    for name in ("lower_bound", "upper_bound"):
        bound = theirs.get(f"{key}_constraint.{name}")
        if bound and bound.tensor and _is_finite(bound.read()) != _is_finite(getattr(constraint, name)):
            raise Unreadable(f"a raw value for another kind of constraint than {constraint!r}")
    return None


def _holders(graph: Graph, stored: Stored) -> list[tuple[NodeDescriptor, str]]:
    """List the nodes that have a value as a parameter, each with its name there."""
    wanted = owned(graph, stored.term)
    return [
        (node, name)
        for node in graph.nodes.values()
        for name, term in node.parameters.items()
        if type(found := owned(graph, term)) is type(wanted) and found == wanted
    ]


def _is_same_kind(first: Any, second: Any) -> bool:
    """Tell whether two constraints map raw values alike, given the same bounds."""
    if type(first).transform is not type(second).transform:
        return False
    one, other = first._transform, second._transform
    if type(one) is type(other) is nn.Softplus:  # GPyTorch's default, of which a load makes another instance
        return (one.beta, one.threshold) == (other.beta, other.threshold)
    return bool(one == other)


def _is_finite(bound: torch.Tensor) -> bool:
    return bool(bound.isfinite().all())
