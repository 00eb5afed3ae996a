"""A Network's wiring, as plain data. The names of these classes and their fields are stored in files."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NoReturn

from graphser.errors import GraphserError


@dataclass(frozen=True)
class Value:
    """The value of the node with this name or, given an index, one of its several outputs."""

    node: str
    index: int | None = None

    def __getitem__(self, key: Any) -> NoReturn:
        raise GraphserError(
            f"The node {self.node!r} has no value yet to index or unpack. "
            "Make that a node too: net.add(name, operator.getitem, value, 0)."
        )


class Conditions(NamedTuple):
    """Whether a step runs, and how. Either may be the `Value` of a node that tells."""

    when: Any  # if this is false the step is skipped, and its value is None
    grad: Any  # the grad mode that it runs in, or None for the caller's


@dataclass(frozen=True)
class Step:
    """How one node gets its value. `args` and `kwargs` may hold a `Value` at any depth.

    | kind     | target                                                     |
    |----------|------------------------------------------------------------|
    | input    | none: the caller gives the value                           |
    | fixed    | the only value that the caller may give for this input     |
    | module   | the path of the module to call                             |
    | function | the function to call                                       |
    | tensor   | the path of a parameter or buffer                          |
    | training | the path of the module whose `training` flag is the value  |
    """

    kind: Literal["input", "fixed", "module", "function", "tensor", "training"]
    target: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    no_grad: bool = False

    def conditions(self) -> Conditions:
        return _WITHOUT_GRAD if self.no_grad else _ALWAYS

    def reads(self) -> list[str]:
        return nodes_in((self.args, self.kwargs, *self.conditions()))


_ALWAYS = Conditions(when=True, grad=None)
_WITHOUT_GRAD = Conditions(when=True, grad=False)


@dataclass(frozen=True)
class ConditionalStep(Step):
    """A step with `Conditions` of its own.

    It is a class apart, since a repository's keys hash the fields of each `Step`.
    """

    when: Any = True
    grad: Any = None

    def conditions(self) -> Conditions:
        return Conditions(self.when, self.grad)


def call_step(
    kind: Any, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], when: Any = True, grad: Any = None
) -> Step:
    """Make a step with these `Conditions`: a plain `Step`, if that can express them."""
    if (when, grad) in (_ALWAYS, _WITHOUT_GRAD):
        return Step(kind, target, args, kwargs, no_grad=grad is False)
    return ConditionalStep(kind, target, args, kwargs, when=when, grad=grad)


def substitute(nest: Any, replace: Callable[[Any], Any], kind: type = Value) -> Any:
    """Copy a nest of tuples, lists, dicts and slices, with `replace` applied to each item of one kind."""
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
    found: list[Any] = []
    substitute(nest, lambda item: found.append(item), kind)
    return found


def nodes_in(nest: Any) -> list[str]:
    return [value.node for value in items_in(nest, Value)]


def unused_name(name: str, taken: Container[str]) -> str:
    """Return the name itself if it is free, and otherwise the first free one of name_1, name_2, ..."""
    candidate, count = name, 0
    while candidate in taken:
        count += 1
        candidate = f"{name}_{count}"
    return candidate
