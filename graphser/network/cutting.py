"""Finds the steps that some nodes depend on, for `Network.cut` and `Network.value`.

A node depends on the nodes that it reads. Writes in place add two things to that. A step that nobody reads is
still needed if it may overwrite a needed value. And a node that is asked for must be copied if a later step
may overwrite it. Whether a step writes is told by torch's conventions. If it does, it is taken to overwrite
every value that may share memory with one of its arguments.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from graphser._core import signature_of
from graphser.network import ops
from graphser.network.scope import module_at
from graphser.network.steps import Step, Value, Wiring, nodes_in, steps_of, substitute, unused_name

_WRITING_OPERATORS = (*ops.IN_PLACE_OPERATORS, ops.set_item, operator.setitem)


def cut_wiring(net: nn.Module, wiring: Wiring) -> Wiring:
    """Return the wiring without the steps that its result does not need.

    Each node of the result yields the value that it had when it ran, even if a later step overwrites that.
    """
    steps = wiring.steps
    wanted = set(nodes_in(wiring.result))
    names = list(steps)
    names = names[: max(map(names.index, wanted)) + 1]  # nothing after the last wanted node can matter
    writers = [name for name in names if _writes_in_place(net, steps[name])]
    needed = _needed_nodes(net, steps, wanted, writers)
    needed_writers = needed.intersection(writers)

    kept: dict[str, Step] = {}
    copies: dict[str, str] = {}  # for a wanted node, the node that copies it
    for position, name in enumerate(names):
        if name in needed or steps[name].kind == "fixed":  # a fixed input goes on refusing other values
            kept[name] = steps[name]
        if name in wanted and needed_writers.intersection(names[position + 1 :]):
            copies[name] = unused_name(f"{name}.snapshot", steps)
            kept[copies[name]] = Step("function", ops.snapshot, (Value(name),))

    def copy_or_itself(value: Value) -> Value:
        return Value(copies.get(value.node, value.node), value.index)

    return Wiring(kept, substitute(wiring.result, copy_or_itself))


def _needed_nodes(net: nn.Module, steps: dict[str, Step], wanted: set[str], writers: list[str]) -> set[str]:
    """Return the wanted nodes, the writers that may overwrite a needed node, and all that those read."""
    written_by = {writer: _possible_aliases(net, steps, writer) for writer in writers}
    needed: set[str] = set()
    added = wanted
    while added:
        needed = _reachable(needed | added, lambda name: steps[name].reads())
        added = {writer for writer in writers if written_by[writer] & needed} - needed
    return needed


def _writes_in_place(net: nn.Module, step: Step) -> bool:
    """Tell whether a step may overwrite one of its arguments, going by torch's conventions."""
    if step.kind == "module":
        return any(map(_layer_writes_in_place, module_at(net, step.target).modules()))
    return step.kind == "function" and _call_writes_in_place(step.target, step.args, step.kwargs)


def _layer_writes_in_place(layer: nn.Module) -> bool:
    """Tell whether a layer has `inplace=True`, or is a Network with a step that writes."""
    if vars(layer).get("inplace"):
        return True
    return any(_writes_in_place(layer, step) for step in steps_of(layer).values())


def _call_writes_in_place(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Tell whether a function is one like `+=` or `relu_`, or gets an `inplace` or an `out`."""
    if isinstance(function, functools.partial):
        return _call_writes_in_place(function.func, function.args + args, function.keywords | kwargs)
    name = getattr(function, "__name__", "").partition(".")[0]  # an overload is named like "add_.Tensor"
    if function in _WRITING_OPERATORS or name.endswith("_") or kwargs.get("out") is not None:
        return True
    return bool(_arguments_by_name(function, args, kwargs).get("inplace"))


def _arguments_by_name(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments and defaults by name. Without a signature that fits, only its keywords."""
    try:
        bound = signature_of(function).bind(*args, **kwargs)
    except (TypeError, ValueError):  # torch's functions in C++ have none
        return kwargs
    bound.apply_defaults()
    return bound.arguments | kwargs


def _possible_aliases(net: nn.Module, steps: dict[str, Step], node: str) -> set[str]:
    """Return the nodes whose memory this one may share. Only a layer with a weight surely has its own."""

    def may_be_view_of(name: str) -> list[str]:
        step = steps[name]
        has_weight = step.kind == "module" and "weight" in module_at(net, step.target)._parameters
        return [] if has_weight else step.reads()

    return _reachable([node], may_be_view_of)


def _reachable(starts: Iterable[str], neighbours: Callable[[str], list[str]]) -> set[str]:
    """Return these nodes, their neighbours, the neighbours of those, and so on."""
    found: set[str] = set()
    pending = list(starts)
    while pending:
        name = pending.pop()
        if name not in found:
            found.add(name)
            pending += neighbours(name)
    return found
