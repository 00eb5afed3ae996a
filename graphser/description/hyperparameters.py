"""Finds the values that a GP computes with, from the raw parameters that it stores.

GPyTorch stores `raw_lengthscale`, and gives `lengthscale` by passing it through a constraint. For a file,
that formula is repeated here for the constraints and transforms that are known. Any other is the user's
code, which is never run, so its value is unknown.
"""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from graphser.description.nodes import Node
from graphser.graph import Name
from graphser.graph.graph import tensor_info

if TYPE_CHECKING:
    from torch import Tensor

Transform = Callable[["Tensor"], "Tensor"]


class ParameterValue(NamedTuple):
    """One parameter of a module, by the name and with the value that its class gives it."""

    key: str  # as it is stored, such as "raw_lengthscale"
    shape: tuple[int, ...]
    value: "Tensor | None"  # None if it cannot be told

    @property
    def name(self) -> str:
        return self.key.removeprefix("raw_")


def hyperparameters(node: Node) -> list[ParameterValue]:
    """List a module's own parameters, with their constrained values."""
    found = []
    # `pyro_sample_from_prior` turns a parameter into a plain attribute.
    sampled = {key: term for key, term in node.descriptor.attributes.items() if key.startswith("raw_")}
    for key, term in (node.descriptor.parameters | sampled).items():
        if info := tensor_info(node.graph, term):
            found.append(ParameterValue(key, tuple(info.shape), constrained_value(node, key)))
    return found


def constrained_value(node: Node, key: str) -> "Tensor | None":
    """Return the value that a parameter stands for, or None if that cannot be told."""
    raw = node.tensor(key)
    if raw is None:
        return None
    if node.live is not None and (value := _live_value(node, key)) is not None:
        return value
    if node.is_library_class("SparseOutlierNoise"):  # it passes the constrained value through more steps
        return None
    if constraint := _constraint_of(node, key):
        try:
            return _constrain(raw, constraint)
        except RuntimeError:  # the bounds do not fit the parameter, so the model itself could not run
            return None
    is_plain = not key.startswith("raw_") or node.is_library_class("ConstantMean")
    return raw if is_plain else None


def _constraint_of(node: Node, key: str) -> Node | None:
    """Return the constraint on a parameter, if it has one."""
    if node.is_library_class("OrthogonalAdditiveKernel"):  # one constraint serves all its parameters
        return node.child("coeff_constraint")
    return node.child(f"{key}_constraint")


def _live_value(node: Node, key: str) -> "Tensor | None":
    """Ask the module, which also knows the user's own constraints and transforms."""
    import torch

    value = None
    constraint = _constraint_of(node, key)
    # A model that is half built may fail here, and is then described as its file would be.
    with torch.no_grad(), contextlib.suppress(AttributeError, RuntimeError):
        if key.startswith("raw_"):
            value = getattr(node.live, key.removeprefix("raw_"), None)
        if not isinstance(value, torch.Tensor) and constraint:
            value = constraint.live.transform(getattr(node.live, key))
    return value.detach().cpu() if isinstance(value, torch.Tensor) else None


def _constrain(raw: "Tensor", constraint: Node) -> "Tensor | None":
    """Do what the constraint's method `transform` does."""
    if constraint.is_library_class("NonTransformedInterval"):
        return raw
    transform = _transform_of(constraint)
    lower = constraint.tensor("lower_bound")
    upper = constraint.tensor("upper_bound")
    if not constraint.is_from_library or lower is None or upper is None:
        return None
    if constraint.member("_transform") is None and "_transform" in constraint.descriptor.attributes:
        return raw  # the constraint is not enforced: it only gives bounds to an optimizer
    if transform is None:
        return None
    match constraint.class_name:
        case "Positive" | "LogTransformedInterval":
            return transform(raw)
        case "GreaterThan":
            return transform(raw) + lower
        case "LessThan":
            return -transform(-raw) + upper
        case "Interval":
            return transform(raw) * (upper - lower) + lower
    return None


def _transform_of(constraint: Node) -> Transform | None:
    """Return what a constraint's transform computes, if it is one of torch's usual choices."""
    import torch
    from torch.nn import functional

    known: dict[str, Transform] = {
        "torch._C._nn.softplus": functional.softplus,
        "torch.nn.functional.softplus": functional.softplus,
        "torch.nn.functional.sigmoid": torch.sigmoid,
        "torch.nn.functional.relu": torch.relu,
        "torch.nn.functional.tanh": torch.tanh,
        "torch.nn.modules.activation.Sigmoid": torch.sigmoid,
        "torch.nn.modules.activation.ReLU": torch.relu,
        "torch.nn.modules.activation.Tanh": torch.tanh,
    }
    for function in (torch.abs, torch.exp, torch.relu, torch.sigmoid, torch.square, torch.tanh):
        known[f"torch.{function.__name__}"] = function
        known[f"torch._C.TensorBase.{function.__name__}"] = function

    term = constraint.member("_transform")
    module = constraint.at(term)
    if module is None:
        return known.get(term) if type(term) is Name else None
    if module.descriptor.cls != "torch.nn.modules.activation.Softplus":
        return known.get(module.descriptor.cls)
    beta = module.member("beta")
    threshold = module.member("threshold")
    if {type(beta), type(threshold)} <= {int, float}:
        return lambda raw: functional.softplus(raw, beta, threshold)
    return None
