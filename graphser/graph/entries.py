"""Typed views of the entries of `Graph.values`.

An entry is a plain tuple: its kind, then terms. The codec of each kind, in `graphser._core.values`, writes
and reads it. The views here name the fields of the kinds that are also read elsewhere:

>>> entry = entry_of(graph, term)
>>> if entry[0] == "tensor":
...     shape = TensorEntry(*entry).shape

A view checks only the number of fields. Their types are what `save` writes; a forged file may hold others.
Where a field is described as pairs, it is one flat tuple with keys and values in turn.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self

from graphser.graph.terms import Name, Term, ValueRef

Entry = tuple[Term, ...]

OBJECT_KINDS = frozenset({"object", "new", "call"})
MAPPING_KINDS = frozenset({"dict", "ordered", "attributed", "defaultdict"})


class _HasEntries(Protocol):
    """A `Graph`, or the encoder that is making one."""

    values: list[Entry]


def entry_of(graph: _HasEntries, term: Term) -> Entry:
    """Return the entry that a term refers to. A term that is no `ValueRef` has the kind None."""
    return graph.values[term] if type(term) is ValueRef else (None,)


def entry_or_tuple(graph: _HasEntries, term: Term) -> Entry:
    """Return what `entry_of` does, but give a tuple, which is stored in place, the kind "tuple"."""
    return ("tuple", *term) if type(term) is tuple else entry_of(graph, term)


def pairs_of(terms: Sequence[Term]) -> Iterator[tuple[Term, Term]]:
    """Pair up keys and values that are stored in turn."""
    return zip(terms[::2], terms[1::2])


def without_defaults(view: Any) -> Entry:
    """Return a view's entry, without the last fields as far as they have their defaults."""
    fields = list(view)
    for default in reversed(view._field_defaults.values()):
        if type(fields[-1]) is not type(default) or fields[-1] != default:
            break
        fields.pop()
    return tuple(fields)


class TensorEntry(NamedTuple):
    """A tensor that is sparse, quantized or nested, is of a subclass, or has attributes or hooks."""

    kind: str  # "tensor"
    dtype: str  # torch's name for it
    shape: tuple[int, ...]
    requires_grad: bool
    cls: Name | None  # None for `torch.Tensor` itself
    data: tuple[Term, ...]  # the layout, then the parts that hold the values, as in ("strided", ref)
    attributes: tuple[Term, ...]  # pairs
    backward_hooks: Term  # a `HooksEntry`, or None
    accumulate_hooks: Term
    state: tuple[Term, ...] = ()  # in place of attributes, as its one item: what `__getstate__` gave
    reduction: Term = None  # an `ObjectEntry` that makes the tensor, if its class has a `__reduce_ex__`

    @property
    def is_wrapper(self) -> bool:
        """Whether it has no values of its own, but holds other tensors, as torchao's weights do."""
        return self.data[0] == "wrapper"


class ObjectEntry(NamedTuple):
    """An object as its `__reduce__` describes it.

    The kind says how it is made: "object" by `builder.__new__(builder)`, "new" by
    `builder.__new__(builder, *args)`, and "call" by `builder(*args)`.
    """

    kind: str
    builder: Name
    args: Term
    state: Term  # its attributes, or what its `__setstate__` takes; None if there is nothing to set
    items: tuple[Term, ...]  # to add to a list
    pairs: tuple[Term, ...]  # to set by key
    keywords: tuple[Term, ...] = ()  # pairs: the call's keyword arguments
    state_setter: Term = None  # the function that takes the place of `__setstate__`, or "attributes" for none


def object_fields(entry: Entry) -> dict[str, Term]:
    """Give the fields of an `ObjectEntry` by name, also for a forged entry that has too few or too many."""
    return dict(zip(ObjectEntry._fields, entry))


class InnerFunctionEntry(NamedTuple):
    """A lambda or inner function. The file holds what finds its code again, and never the code."""

    kind: str  # "inner"
    name: Name
    digest: str | None  # of its source; None in `rebuild`, where the function stays in the process
    closure: tuple[Term, ...]  # pairs: the name of a free variable, and its cell
    defaults: Term
    keyword_defaults: Term
    wrapped: Term  # what `functools.wraps` pointed it at, or None
    attributes: tuple[Term, ...]  # pairs
    labels: tuple[Term, ...] = ()  # pairs: "name", "qualname", "module" or "doc", if it was changed


class HooksEntry(NamedTuple):
    """A table of hooks. Their ids are stored as numbers that count from zero in each file."""

    numbers: tuple[int, ...]
    hooks: tuple[Term, ...]

    @classmethod
    def of(cls, entry: Entry) -> Self:
        _kind, numbers, *hooks = entry
        return cls(numbers, tuple(hooks))


class WrappedHookEntry(NamedTuple):
    """torch's holder for a hook of `load_state_dict`."""

    kind: str  # "wrapped"
    hook: Term
    module: Term  # None unless the hook is given its module


class MappingEntry(NamedTuple):
    """A dict of any of the `MAPPING_KINDS`."""

    kind: str
    extras: tuple[Term, ...]  # the attributes of an "attributed" dict, the factory of a "defaultdict", or ()
    pairs: tuple[Term, ...]

    @classmethod
    def of(cls, entry: Entry) -> Self:
        kind, *fields = entry
        unpaired = len(fields) % 2
        return cls(kind, tuple(fields[:unpaired]), tuple(fields[unpaired:]))
