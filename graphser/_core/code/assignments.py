"""Finds the names that a constructor sets on its instance, without running it.

It sees `self.name = …`, and a literal name given to `setattr`, `register_buffer` and their like. It
follows `self.method()`, `super().method()` and `function(self)`. A computed name is not seen.
"""

import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphser._core.code.bytecode import (
    Op,
    Step,
    closure_of,
    definitions,
    dotted_names,
    functions_behind,
    look_up,
    steps_of,
)
from graphser._core.code.packages import OwnCode
from graphser._core.state import is_property

# The methods of torch and GPyTorch whose first argument names a new member.
_REGISTERING = {"add_module", "register_buffer", "register_module", "register_parameter", "register_prior"}


@dataclass
class Assignments:
    possible: set[str] = field(default_factory=set)  # what the class's own code may set
    certain: set[str] = field(default_factory=set)  # what it sets whatever the arguments are
    by_stock_code: set[str] = field(default_factory=set)  # what the default table's code sets, or names
    has_computed_names: bool = False  # then `possible` is not all


def assignments_of(cls: type) -> Assignments:
    own = OwnCode(cls)
    found = Assignments()
    deleted = set()
    pending = [(constructor, True) for constructor in definitions(cls.__mro__, "__init__")[:1]]
    seen = set()
    while pending:
        method, is_reached_for_certain = pending.pop()
        for function in functions_behind(method):
            if (function, is_reached_for_certain) in seen or not function.__code__.co_argcount:
                continue
            seen.add((function, is_reached_for_certain))
            steps = steps_of(function.__code__)
            uses = _uses_of_self(function)
            is_own = own.has_function(function)
            for index in uses:
                name = _assigned_name(steps, index)
                if not is_own and name is not None:
                    found.by_stock_code.add(name)
                elif not is_own and steps[index + 1].op is Op.ATTRIBUTE:
                    found.by_stock_code.add(steps[index + 1].value)  # it may be registered as a hook
                elif name is not None and not is_property(cls, name):
                    found.possible.add(name)
                    if is_reached_for_certain and steps[index].certain:
                        found.certain.add(name)
                elif name is None and _sets_by_name(steps, index):
                    found.has_computed_names = True
                if steps[index + 1].op is Op.DELETE_ATTRIBUTE:
                    deleted.add(steps[index + 1].value)
            for callee, step in _calls_on_self(cls, function):
                pending.append((callee, is_reached_for_certain and step.certain))
    found.certain -= deleted
    return found


def _uses_of_self(function: types.FunctionType) -> list[int]:
    """List the steps that fetch a function's first parameter."""
    own_name = function.__code__.co_varnames[0]
    steps = steps_of(function.__code__)
    return [index for index, step in enumerate(steps) if step.op is Op.VARIABLE and step.value == own_name]


def _assigned_name(steps: Sequence[Step], index: int) -> str | None:
    """Return the name that is set on `self`, which this step fetches, if any is."""
    if steps[index + 1].op is Op.SET_ATTRIBUTE:
        return steps[index + 1].value
    name_at = _sets_by_name(steps, index)
    return _literal_argument(steps, name_at) if name_at else None


def _sets_by_name(steps: Sequence[Step], index: int) -> int | None:
    """If this step fetches `self` for `setattr` or its like, return the step at which the name starts."""
    before, after = steps[index - 1], steps[index + 1]
    if after.op is Op.ATTRIBUTE:
        return index + 2 if after.value in _REGISTERING else None
    return index + 1 if before.op is Op.GLOBAL and before.value == "setattr" else None


def _literal_argument(steps: Sequence[Step], index: int) -> str | None:
    """Return the string at this step if it is a whole argument, and not the start of `f"layer{i}"`."""
    literal = steps[index]
    if literal.op is not Op.CONSTANT or type(literal.value) is not str or steps[index + 1].op is Op.ATTRIBUTE:
        return None
    # The step that takes it off the stack is the call itself, unless something computes with it first.
    consumer = next((step for step in steps[index + 1 :] if step.depth <= literal.depth), literal)
    is_whole = "CALL" in str(consumer.op) or "JUMP" in str(consumer.op)  # the latter: `x if c else y` follows
    return literal.value if is_whole else None


def _calls_on_self(cls: type, function: types.FunctionType) -> Iterator[tuple[Any, Step]]:
    """Yield what a function calls with its own first parameter as the first argument."""
    steps = steps_of(function.__code__)
    uses = set(_uses_of_self(function))
    for index, step in enumerate(steps):
        callees: list[Any] = []
        if index in uses and steps[index + 1].called:
            callees = definitions(cls.__mro__, steps[index + 1].value)
        elif step.op is Op.GLOBAL and step.value == "super":
            callees = _inherited(cls, function, steps[index:])
        elif step.op is Op.GLOBAL:
            names = dotted_names(steps, index)
            if index + len(names) in uses:
                callees = look_up(function, names)[len(names) - 1 :]
        if callees:
            yield callees[0], step


def _inherited(cls: type, function: types.FunctionType, steps: Sequence[Step]) -> list[Any]:
    """List the definitions of the method that these steps fetch from `super()`."""
    definer = closure_of(function).get("__class__")
    names = (step.value for step in steps if step.op in (Op.ATTRIBUTE, Op.SUPER_ATTRIBUTE))
    if definer not in cls.__mro__:
        return []
    return definitions(cls.__mro__[cls.__mro__.index(definer) + 1 :], next(names, ""))
