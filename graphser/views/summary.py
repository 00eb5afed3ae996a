"""Says what the header alone tells of a node or a term: its call, its value in short, and its size."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from graphser.description.value_text import counted
from graphser.graph import Graph, Name, NodeDescriptor, NodePointer, ParamPointer, TensorRef, Term, ValueRef
from graphser.graph.blocks import STAND_IN
from graphser.graph.entries import MAPPING_KINDS, Entry, MappingEntry, entry_of
from graphser.graph.graph import owned, tensor_info, within
from graphser.graph.parts import entries_in
from graphser.graph.terms import ATOMS

_MODES = {"graphser.transforms.modes.predict": "predict", "graphser.transforms.modes.const": "const"}
_MOST_ITEMS = 6  # that are written of a container
_MOST_LEVELS = 3  # of containers within containers
_MOST_CHARACTERS = 60  # of an atom
_MOST_BITS = 1000  # of an integer that is turned into digits


class Counts(NamedTuple):
    """Numbers of elements in parameters."""

    parameters: int
    frozen: int


def own_counts(graph: Graph, node: NodeDescriptor) -> Counts:
    """Count a node's own parameters, those that it shares included."""
    return _count(graph, node.parameters.values())


def total_counts(graph: Graph) -> Counts:
    """Count every parameter of the model once."""
    return joint_counts(graph, [node for node in graph.nodes.values() if node.held])


def joint_counts(graph: Graph, nodes: Iterable[NodeDescriptor]) -> Counts:
    """Count the parameters of some nodes, and one that several of them share only once."""
    terms = [owned(graph, term) for node in nodes for term in node.parameters.values()]
    # A `TensorRef` and a `ValueRef` with one index are equal, so the type is part of the key.
    distinct = {(type(term), term): term for term in terms}
    return _count(graph, distinct.values())


def _count(graph: Graph, terms: Iterable[Term]) -> Counts:
    tensors = [info for term in terms if (info := tensor_info(graph, term))]
    return Counts(
        parameters=sum(math.prod(info.shape) for info in tensors),
        frozen=sum(math.prod(info.shape) for info in tensors if not info.requires_grad),
    )


def batchnorm_mode(graph: Graph, node: NodeDescriptor) -> str | None:
    """Return "predict" or "const" for a batch norm that is in one of these modes."""
    hooks = within(graph, node.attributes.get("_forward_pre_hooks"))
    return next((_MODES[term] for term in hooks if type(term) is Name and term in _MODES), None)


def short(name: str) -> str:
    """Return the last part of a dotted name."""
    return name.rpartition(".")[2]


def call_text(graph: Graph, node: NodeDescriptor, *, relative_to: str = "") -> str:
    """Write a node's call in short. An assembled node has none, and gives its class.

    A pointer to something below the node named `relative_to` leaves that name out, as in `@.0`. So does
    one to a child that is named after another of its parents.
    """
    children = node.children.items() if relative_to else ()
    child_keys = {child.target_id: key for key, child in reversed(children) if child is not None}
    return _Writer(graph, relative_to, child_keys).call(node)


def is_stateless(node: NodeDescriptor) -> bool:
    """Tell whether a node has nothing but plain settings, as an activation. Sharing it matters little."""
    has_members = node.parameters or node.buffers or node.children
    return not has_members and ATOMS.issuperset(map(type, node.attributes.values()))


def term_text(graph: Graph, term: Term, depth: int = _MOST_LEVELS) -> str:
    """Write a term in short, with `@` before a pointer, and at most `depth` levels of containers."""
    return _Writer(graph).term(term, depth)


def value_text(graph: Graph, term: Term, depth: int = _MOST_LEVELS) -> str:
    """Write a stored dict in short, with braces, and any other value as `term_text` does at this depth."""
    entry = entry_of(graph, term)
    if entry[0] not in MAPPING_KINDS:
        return term_text(graph, term, depth)
    items = entries_in(graph, term)
    length = len(MappingEntry.of(entry).pairs) // 2
    if len(items) < length:  # some keys are no atoms, as in an optimizer's state
        return f"<dict of {counted(length, 'item')}>"
    return term_text(graph, items, depth=2)


@dataclass(frozen=True)
class _Writer:
    """Writes calls and terms in short."""

    graph: Graph
    relative_to: str = ""
    child_keys: dict[str, str] = field(default_factory=dict)  # of that node's children, by their names

    def call(self, node: NodeDescriptor) -> str:
        if node.origin == "assembled":
            return short(node.cls)
        arguments = self._items(node.args, _MOST_LEVELS)
        arguments += [f"{key}={self.term(term, _MOST_LEVELS)}" for key, term in node.kwargs.items()]
        return f"{short(node.cls)}({', '.join(arguments)})"

    def term(self, term: Term, depth: int) -> str:
        kind = type(term)
        if kind is NodePointer:
            if term.target_id in self.child_keys:
                return f"@.{self.child_keys[term.target_id]}"
            return self._pointer(term.target_id or "(root)")
        if kind is ParamPointer:
            return self._pointer(f"{term.target_id}.{term.param_name}".removeprefix("."))
        if info := tensor_info(self.graph, term):
            is_stand_in = kind is TensorRef and self.graph.tensors[term].block == STAND_IN
            return f"<{info.dtype}{list(info.shape)}{', not stored' if is_stand_in else ''}>"
        if kind is Name:
            return short(term)
        if kind not in (tuple, list, dict, OrderedDict, ValueRef):
            return _atom_text(term)
        if depth <= 0:
            return "…"
        if kind is ValueRef:
            return self._entry(self.graph.values[term], depth - 1)
        if isinstance(term, dict):
            return self._dict(term, depth - 1)
        items = ", ".join(self._items(term, depth - 1))
        if kind is list:
            return f"[{items}]"
        return f"({items},)" if len(term) == 1 else f"({items})"

    def _pointer(self, path: str) -> str:
        if path.startswith((f"{self.relative_to}.", f"{self.relative_to}#")):
            path = path.removeprefix(self.relative_to)
        return f"@{path}"

    def _items(self, terms: Sequence[Term], depth: int) -> list[str]:
        texts = [self.term(term, depth) for term in terms[:_MOST_ITEMS]]
        return [*texts, "…"] if len(terms) > _MOST_ITEMS else texts

    def _dict(self, terms: dict[Any, Term], depth: int) -> str:
        pairs = [f"{key!r}: {self.term(term, depth)}" for key, term in islice(terms.items(), _MOST_ITEMS)]
        if len(terms) > _MOST_ITEMS:
            pairs.append("…")
        return f"{{{', '.join(pairs)}}}"

    def _entry(self, entry: Entry, depth: int) -> str:
        match entry:
            case ("list" | "size" | "tuple", *items):
                return self.term(items, depth + 1)
            case ("torch", name, *_):
                return f"torch.{name}"
            case ("enum", cls, member):
                return f"{self.term(cls, _MOST_LEVELS)}.{member}"
            case ("partial", function, *_):
                return f"<partial {self.term(function, depth)}>"
            case ("object" | "new" | "call" | "inner" | "method", name, *_):
                return f"<{self.term(name, depth)}>"
        kind, *fields = entry
        return f"{kind}({', '.join(self._items(fields, depth))})"


def _atom_text(atom: Term) -> str:
    if type(atom) is int and atom.bit_length() >= _MOST_BITS:
        return "<a long integer>"
    return cut(repr(atom), _MOST_CHARACTERS)


def cut(text: str, length: int) -> str:
    """Shorten a text to at most this length, and end it with an ellipsis if it was longer."""
    return text if len(text) <= length else f"{text[: length - 1]}…"
