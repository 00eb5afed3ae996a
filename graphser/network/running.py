"""Runs a Network's steps. `torch.compile` must be able to follow all of this without a graph break."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from graphser.errors import GraphserError
from graphser.network.ops import get_item
from graphser.network.scope import module_at, tensor_at
from graphser.network.steps import Step, Value, nodes_in, substitute


def bind_arguments(steps: dict[str, Step], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Match a call's arguments to the Network's inputs, and return them all by name."""
    names = [name for name, step in steps.items() if step.is_argument()]
    by_position = dict(zip(names, args))
    if len(args) > len(names) or any(name in by_position or name not in names for name in kwargs):
        raise GraphserError(
            f"The Network's inputs are {names}, but got {len(args)} by position and {list(kwargs)} by name."
        )
    return by_position | kwargs


def run(net: nn.Module, steps: dict[str, Step], result: Any, arguments: dict[str, Any]) -> Any:
    """Run the steps in order, and return `result` with the nodes' values filled in.

    A value is released after its last use, so that a Network needs no more memory than a `forward` would.
    """
    values: dict[str, Any] = {}

    def look_up(value: Value) -> Any:
        if value.node not in values:
            raise GraphserError(f"The Network uses the node {value.node!r} before it has a value.")
        if value.index is None:
            return values[value.node]
        return get_item(values[value.node], value.index)

    released_after = _plan_releases(steps, result)
    for name, step in steps.items():
        if step.is_argument():
            values[name] = _read_argument(name, step, arguments)
        else:
            try:
                values[name] = _compute(net, step, look_up)
            except Exception as error:
                error.add_note(f"In the Network's node {name!r}.")
                raise
        for node in released_after[name]:
            values.pop(node, None)
    return substitute(result, look_up)


def _plan_releases(steps: dict[str, Step], result: Any) -> dict[str, list[str]]:
    """List for each step the nodes whose values are of no more use once it has run."""
    last_reader = {}
    for name, step in steps.items():
        for node in (name, *step.reads()):
            last_reader[node] = name

    returned = nodes_in(result)
    released_after: dict[str, list[str]] = {name: [] for name in steps}
    for node, reader in last_reader.items():
        if node not in returned:
            released_after[reader].append(node)
    return released_after


def _read_argument(name: str, step: Step, arguments: dict[str, Any]) -> Any:
    """Return what the caller gave for an input. A fixed one may be left out, but not changed."""
    if step.kind == "input":
        if name not in arguments:
            raise GraphserError(f"The Network's input {name!r} is missing. Pass it by position or by name.")
        return arguments[name]
    value = arguments.get(name, step.target)
    if not _is_same(value, step.target):
        raise GraphserError(
            f"The Network was traced with {name}={step.target!r}, and takes no other value. "
            "Trace the model again, with the value that you need in example_inputs."
        )
    return value


def _is_same(value: Any, fixed: Any) -> bool:
    """Tell whether an argument equals its fixed value. NaN equals NaN, also in a tuple, list or dict."""
    if isinstance(value, torch.Tensor):
        return False
    for kind in (tuple, list):
        if isinstance(value, kind) and isinstance(fixed, kind):
            return len(value) == len(fixed) and all(_is_same(a, b) for a, b in zip(value, fixed))
    if isinstance(value, dict) and isinstance(fixed, dict):
        return value.keys() == fixed.keys() and all(_is_same(value[key], fixed[key]) for key in fixed)
    return value == fixed or (value != value and fixed != fixed)  # only NaN differs from itself


def _compute(net: nn.Module, step: Step, look_up: Callable[[Value], Any]) -> Any:
    """Return the value of a node that is no argument: read a tensor or a flag, or make a call."""
    if step.kind == "tensor":
        return tensor_at(net, step.target)
    if step.kind == "training":
        return module_at(net, step.target).training
    if not step.is_call():
        raise GraphserError(f"This graphser knows no step of the kind {step.kind!r}. Upgrade it.")

    conditions = step.conditions()
    if not substitute(conditions.when, look_up):
        return None
    operation = module_at(net, step.target) if step.kind == "module" else step.target
    args = substitute(step.args, look_up)
    kwargs = substitute(step.kwargs, look_up)
    grad = substitute(conditions.grad, look_up)
    if grad is None:
        return operation(*args, **kwargs)
    with torch.enable_grad() if grad else torch.no_grad():
        return operation(*args, **kwargs)
