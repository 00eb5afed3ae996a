"""The interpreter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from graphser.errors import GraphserError
from graphser.network.ops import get_item
from graphser.network.scope import module_at, tensor_at
from graphser.network.steps import Step, Value, nodes_in, substitute


def bind(steps: dict[str, Step], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Match a call's arguments to the inputs, by position or by name."""
    names = [name for name, step in steps.items() if step.kind in ("input", "fixed")]
    given = dict(zip(names, args))
    if len(args) > len(names) or any(name in given or name not in names for name in kwargs):
        raise GraphserError(
            f"The Network's inputs are {names}, but got {len(args)} by position and {list(kwargs)} by name."
        )
    return given | kwargs


def run(root: nn.Module, steps: dict[str, Step], result: Any, given: dict[str, Any]) -> Any:
    """Run the steps in order. A value is released after its last use, as a `forward` would release it."""
    values: dict[str, Any] = {}

    def look_up(value: Value) -> Any:
        if value.node not in values:
            raise GraphserError(f"The Network uses the node {value.node!r} before it has a value.")
        return values[value.node] if value.index is None else get_item(values[value.node], value.index)

    reads = {name: step.reads() for name, step in steps.items()}
    last_use: dict[str, str | None] = {node: name for name in steps for node in (name, *reads[name])}
    last_use.update({node: None for node in nodes_in(result)})  # noqa: C420
    for name, step in steps.items():
        if step.kind in ("input", "fixed"):
            values[name] = _input(name, step, given)
        else:
            try:
                values[name] = _compute(root, step, look_up)
            except Exception as error:
                error.add_note(f"In the Network's node {name!r}.")
                raise
        for node in (name, *reads[name]):
            if last_use[node] == name:
                values.pop(node, None)
    return substitute(result, look_up)


def _input(name: str, step: Step, given: dict[str, Any]) -> Any:
    if step.kind == "input":
        if name not in given:
            raise GraphserError(f"The Network's input {name!r} is missing. Pass it by position or by name.")
        return given[name]
    value = given.get(name, step.target)
    if isinstance(value, torch.Tensor) or value != step.target:
        raise GraphserError(
            f"The Network was traced with {name}={step.target!r}, and takes no other value. "
            "Trace the model again, with the value that you need in example_inputs."
        )
    return value


def _compute(root: nn.Module, step: Step, look_up: Callable[[Value], Any]) -> Any:
    if step.kind == "tensor":
        return tensor_at(root, step.target)
    if step.kind == "training":
        return module_at(root, step.target).training
    if step.kind not in ("module", "function"):
        raise GraphserError(f"This graphser knows no step of the kind {step.kind!r}. Upgrade it.")
    args, kwargs, when, grad = substitute((step.args, step.kwargs, *step.conditions()), look_up)
    if not when:
        return None
    operation = module_at(root, step.target) if step.kind == "module" else step.target
    if grad is None:
        return operation(*args, **kwargs)
    with torch.enable_grad() if grad else torch.no_grad():
        return operation(*args, **kwargs)
