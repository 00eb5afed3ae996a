"""A Network's wiring, as plain data. Files store `Value`, `Step` and `ConditionalStep`, with their fields.

A *nest* is one item, or tuples, lists, dicts and slices of items at any depth. A step's arguments and a
Network's result are nests, in which a `Value` stands for what a node computes.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NoReturn

from graphser.errors import GraphserError

StepKind = Literal["input", "fixed", "module", "function", "tensor", "training"]


@dataclass(frozen=True)
class Value:
    """Stands for the value of the node with this name or, given an index, for one of its several outputs."""

    node: str
    index: int | None = None

    def __getitem__(self, key: Any) -> NoReturn:
        raise GraphserError(
            f"The node {self.node!r} has no value yet to index or unpack. "
            "Make that a node too: net.add(name, operator.getitem, value, 0)."
        )


class Conditions(NamedTuple):
    """Says whether a step runs, and how. Either field may be the `Value` of a node that tells."""

    when: Any  # if this is false the step is skipped, and its value is None
    grad: Any  # whether it runs with gradients, or None for the caller's grad mode


_ALWAYS = Conditions(when=True, grad=None)
_WITHOUT_GRAD = Conditions(when=True, grad=False)


@dataclass(frozen=True)
class Step:
    """Says how one node gets its value. `args` and `kwargs` may hold a `Value` at any depth.

    | kind     | target                                                     |
    |----------|------------------------------------------------------------|
    | input    | none: the caller gives the value                           |
    | fixed    | the only value that the caller may give for this input     |
    | module   | the path of the module to call                             |
    | function | the function to call                                       |
    | tensor   | the path of a parameter or buffer                          |
    | training | the path of the module whose `training` flag is the value  |
    """

    kind: StepKind
    target: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    no_grad: bool = False

    def is_argument(self) -> bool:
        """Tell whether the node is an argument of `forward`."""
        return self.kind in ("input", "fixed")

    def is_call(self) -> bool:
        """Tell whether the node calls a module or a function."""
        return self.kind in ("module", "function")

    def conditions(self) -> Conditions:
        """Return whether the step runs, and in which grad mode."""
        return _WITHOUT_GRAD if self.no_grad else _ALWAYS

    def reads(self) -> list[str]:
        """List the nodes whose values the step uses, in its arguments and in its conditions."""
        return nodes_in((self.args, self.kwargs, *self.conditions()))


@dataclass(frozen=True)
class ConditionalStep(Step):
    """Adds the fields of `Conditions` to a step.

    It is a class apart, since a repository's keys hash the fields of each `Step`.
    """

    when: Any = True
    grad: Any = None

    def conditions(self) -> Conditions:
        return Conditions(self.when, self.grad)


class Wiring(NamedTuple):
    """Holds all that a Network computes."""

    steps: dict[str, Step]  # by the name of the node, in the order in which they run
    result: Any  # the nest that `forward` returns


def make_step(
    kind: StepKind,
    target: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    when: Any = True,
    grad: Any = None,
) -> Step:
    """Make a step with the conditions `when` and `grad`. It is a plain `Step` if that can express them."""
    if Conditions(when, grad) in (_ALWAYS, _WITHOUT_GRAD):
        return Step(kind, target, args, kwargs, no_grad=grad is False)
    return ConditionalStep(kind, target, args, kwargs, when=when, grad=grad)


def steps_of(module: object) -> dict[str, Step]:
    """Return the steps of a Network. Any other module has none, whatever it keeps under their name."""
    steps = vars(module).get("_steps")
    if isinstance(steps, dict) and all(isinstance(step, Step) for step in steps.values()):
        return steps
    return {}


def called_modules(steps: dict[str, Step]) -> set[str]:
    """Return the paths of the modules that the steps call."""
    return {step.target for step in steps.values() if step.kind == "module"}


def substitute(nest: Any, replace: Callable[[Any], Any], kind: type = Value) -> Any:
    """Copy a nest, with `replace` applied to each item of the class `kind`."""
    if isinstance(nest, kind):
        return replace(nest)
    if type(nest) is tuple:
        return tuple([substitute(item, replace, kind) for item in nest])
    if isinstance(nest, list):
        return [substitute(item, replace, kind) for item in nest]
    if isinstance(nest, dict):
        return {key: substitute(item, replace, kind) for key, item in nest.items()}
    if isinstance(nest, slice):
        return slice(*substitute((nest.start, nest.stop, nest.step), replace, kind))
    return nest


def items_in(nest: Any, kind: type) -> list[Any]:
    """List the items of the class `kind` in a nest."""
    found: list[Any] = []
    substitute(nest, lambda item: found.append(item), kind)
    return found


def nodes_in(nest: Any) -> list[str]:
    """List the names of the nodes that a nest refers to."""
    return [value.node for value in items_in(nest, Value)]


def unused_name(name: str, taken: Container[str]) -> str:
    """Return the name itself if it is free, and otherwise the first free one of name_1, name_2, ..."""
    candidate = name
    count = 0
    while candidate in taken:
        count += 1
        candidate = f"{name}_{count}"
    return candidate
