"""Finds the steps that some nodes depend on, for `Network.cut` and `Network.value`.

A node depends on the nodes that it reads. Writes in place add two things to that. A step that nobody reads is
still needed if it may overwrite a needed value. And a node that is asked for must be copied if a later step
may overwrite it. Where it cannot be told whether a step does, it is taken to.
"""

from collections.abc import Callable, Iterable

from torch import nn

from graphser.network import ops
from graphser.network.scope import module_at
from graphser.network.steps import Step, Value, Wiring, nodes_in, substitute, unused_name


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
        return any(vars(layer).get("inplace") for layer in module_at(net, step.target).modules())
    if step.kind != "function":
        return False
    return bool(
        step.target in (*ops.IN_PLACE_OPERATORS, ops.set_item)
        or getattr(step.target, "__name__", "").endswith("_")
        or step.kwargs.get("inplace")
        or step.kwargs.get("out")
    )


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
