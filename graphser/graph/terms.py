"""Terms: the stored form of a value.

A term is an atom, a tuple of terms, or one of the references below. Constructor arguments and
metadata may also hold lists and dicts in place.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

Term = Any
ATOMS = frozenset({type(None), bool, int, float, str})


class Name(str):
    """The dotted name of a class or function, which also knows where its module ends."""

    module: str
    qualname: str

    def __new__(cls, module: str, qualname: str) -> Self:
        self = super().__new__(cls, f"{module}.{qualname}")
        self.module, self.qualname = module, qualname
        return self

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.module, self.qualname

    @property
    def package(self) -> str:
        return self.partition(".")[0]


@dataclass(frozen=True, slots=True)
class NodePointer:
    """Stands for the module of another node."""

    target_id: str


@dataclass(frozen=True, slots=True)
class ParamPointer:
    """Stands for a parameter of a node."""

    target_id: str
    param_name: str


class TensorRef(int):
    """An index into `Graph.tensors`."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<tensor {int(self)}>"


class ValueRef(int):
    """An index into `Graph.values`, whose entries are `(kind, *terms)`. Equal indices are one object."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<value {int(self)}>"


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def references(term: Term) -> Iterator[Term]:
    """Yield the names, pointers and indices that a term holds in place."""
    pending = [term]
    while pending:
        term = pending.pop()
        kind = type(term)
        if kind is tuple or kind is list:
            pending.extend(reversed(term))
        elif kind is dict or kind is OrderedDict:
            pending.extend(reversed(term.items()))
        elif kind not in ATOMS and kind is not bytes:
            yield term
