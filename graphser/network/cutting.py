"""The steps that some nodes depend on, counting those that change a value in place."""

import operator
from typing import Any

from torch import nn

from graphser.network import ops
from graphser.network.scope import module_at
from graphser.network.steps import Step, Value, nodes_in, substitute, unused_name

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
IN_PLACE_OPERATORS = [getattr(operator, f"i{name}") for name in _ARITHMETIC.split()]


def cut_steps(root: nn.Module, steps: dict[str, Step], result: Any) -> tuple[dict[str, Step], Any]:
    """Return the steps that `result` needs, and the result in their terms.

    Each node yields the value that it had when it ran, even if a later step overwrites that.
    """
    wanted = set(nodes_in(result))
    names = list(steps)
    names = names[: max(map(names.index, wanted)) + 1]
    writers = {name: _aliases(root, steps, name) for name in names if _overwrites(root, steps[name])}
    needed: set[str] = set()
    pending = list(wanted)
    while pending:
        while pending:
            if (name := pending.pop()) not in needed:
                needed.add(name)
                pending += steps[name].reads()
        pending = [name for name, written in writers.items() if name not in needed and written & needed]

    kept: dict[str, Step] = {}
    copies: dict[str, str] = {}
    for position, name in enumerate(names):
        if name in needed or steps[name].kind == "fixed":
            kept[name] = steps[name]
        if name in wanted and needed & writers.keys() & set(names[position + 1 :]):
            copies[name] = unused_name(f"{name}.snapshot", steps)
            kept[copies[name]] = Step("function", ops.snapshot, (Value(name),))
    return kept, substitute(result, lambda value: Value(copies.get(value.node, value.node), value.index))


def _overwrites(root: nn.Module, step: Step) -> bool:
    if step.kind == "module":
        return any(vars(layer).get("inplace") for layer in module_at(root, step.target).modules())
    return step.kind == "function" and bool(
        step.target in (*IN_PLACE_OPERATORS, ops.set_item)
        or getattr(step.target, "__name__", "").endswith("_")
        or step.kwargs.get("inplace")
        or step.kwargs.get("out")
    )


def _aliases(root: nn.Module, steps: dict[str, Step], name: str) -> set[str]:
    """The nodes whose memory this one may share. Only a layer with a weight surely makes a new tensor."""
    found: set[str] = set()
    pending = [name]
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            step = steps[name]
            if step.kind != "module" or "weight" not in module_at(root, step.target)._parameters:
                pending += step.reads()
    return found
