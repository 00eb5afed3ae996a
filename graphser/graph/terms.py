"""Terms: the stored form of a value.

A term is one of these:

- an atom: None, a bool, an int, a float or a str; or short bytes
- a tuple of terms
- a reference: a `Name`, `NodePointer`, `ParamPointer`, `TensorRef` or `ValueRef`
- only in constructor arguments and metadata: a list or dict of terms, held in place

`Name` is a subclass of str, and the two refs are subclasses of int. So tell terms apart with
`type(term) is ...`, never with `isinstance`.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Self

# Not a union: which term a field holds follows from its place in a file, which a type checker cannot see.
Term = Any
ATOMS = frozenset({type(None), bool, int, float, str})


class Name(str):
    """The dotted name of a class or function, which also knows where its module ends."""

    module: str
    qualname: str

    def __new__(cls, module: str, qualname: str) -> Self:
        self = super().__new__(cls, f"{module}.{qualname}")
        self.module = module
        self.qualname = qualname
        return self

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.module, self.qualname

    @property
    def package(self) -> str:
        return self.partition(".")[0]


@dataclass(frozen=True, slots=True)
class NodePointer:
    """Refers to the module of another node, as an argument or a member of a node.

    Attributes:
        target_id: The name of that node, which is its key in `Graph.nodes`.

    Example:
        >>> graph = graphser.inspect("sequential.gser")
        >>> pointer = graph.nodes[""].args[0]
        >>> pointer
        NodePointer(target_id='0')
        >>> graph.nodes[pointer.target_id].cls
        'torch.nn.modules.linear.Linear'
    """

    target_id: str


@dataclass(frozen=True, slots=True)
class ParamPointer:
    """Refers to a parameter that a node owns. The first node that registers a parameter owns it.

    Attributes:
        target_id: The name of the owner, which is its key in `Graph.nodes`.
        param_name: The name of the parameter in the owner.

    Example:
        >>> pointer = graph.nodes["decoder"].args[0]  # it was built as Decoder(encoder.weight)
        >>> pointer
        ParamPointer(target_id='encoder', param_name='weight')
        >>> weight = graph.param_values()[pointer.target_id][pointer.param_name]
    """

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


def is_settable(attribute: str) -> bool:
    """Tell whether a file may set an attribute. A dunder, such as `__class__`, changes what an object is.

    The exception only notes the arguments with which a generic class was called, as in `Box[int]()`.
    """
    return not is_dunder(attribute) or attribute == "__orig_class__"


def are_settable(attributes: Collection[Any]) -> bool:
    """As `is_settable`, for the names of all the members of a node."""
    if not {str}.issuperset(map(type, attributes)):
        return False
    may_hold_dunder = " __" in " ".join(["", *attributes])  # one search spares most nodes a call for each
    return not may_hold_dunder or all(map(is_settable, attributes))


def references(term: Term) -> Iterator[Term]:
    """Yield the references that a term holds in place, in order. None of them is followed."""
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
