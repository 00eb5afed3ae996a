"""Compares two graphs: their nodes by name, and their terms part by part, down to the values of tensors."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from graphser._core import join_path, read_tensor
from graphser.graph import Graph, NodeDescriptor, NodePointer, ParamPointer, Term, ValueRef
from graphser.graph.entries import (
    MAPPING_KINDS,
    OBJECT_KINDS,
    HooksEntry,
    MappingEntry,
    TensorEntry,
    entry_of,
    pairs_of,
)
from graphser.graph.graph import owned, tensor_info
from graphser.views import summary
from graphser.views.reading import are_equal_atoms

ABSENT: Any = object()  # the term of a member that one of the graphs lacks
_LEGIBLE_BYTES = 32  # longer ones, such as a generator's state, are shown by their length
_CHUNK = 1 << 20  # elements that are widened at a time


class Change(NamedTuple):
    """How one value differs. The figures are there for tensors of one shape whose values differ.

    Attributes:
        old: A short text for the old value.
        new: The same for the new value.
        is_tensor: Whether either value is a tensor.
        count: The number of elements that differ.
        max_abs: The largest difference.
        relative: The norm of the difference over the norm of the old values.
    """

    old: str
    new: str
    is_tensor: bool = False
    count: int | None = None  # type: ignore[assignment]
    max_abs: float | None = None
    relative: float | None = None

    def __str__(self) -> str:
        text = self.old if self.old == self.new and self.count else f"{self.old} -> {self.new}"
        if not self.count:
            return text
        return f"{text}, {self.count:,} differ, by up to {self.max_abs:.3g} (relative {self.relative:.3g})"


class Gap(NamedTuple):
    """How far the values of two tensors lie apart. `Change` explains the figures."""

    elements: int
    max_abs: float
    relative: float


class Finding(NamedTuple):
    """A change, and where it is."""

    path: str
    change: Change
    gist: str  # what it has in common with the same change elsewhere, such as "float32 -> float16"
    gap: Gap | None = None
    is_redundant: bool = False  # another finding says the same, so the text leaves this one out


class _Values(NamedTuple):
    """What reading two tensors showed."""

    old_is_meta: bool
    new_is_meta: bool
    gap: Gap | None


class _Pair(NamedTuple):
    """Two terms that are still to be compared."""

    path: str
    old: Term
    new: Term
    # Where these are parts without a name of their own: the outermost values that hold them, to be shown.
    wholes: tuple[Term, Term] | None = None


class _Parts(NamedTuple):
    """What a term holds, by key or by position."""

    kind: str  # "items" for any mapping whose keys can be part of a path
    terms: dict[Any, Term]


class Comparison:
    """Finds the changes between two graphs, and notes what it has compared.

    Attributes:
        paths: The path of each value that was compared, whether it differed or not.
        equal_tensors: The number of tensors whose values were found to be equal.
    """

    def __init__(self, old: Graph, new: Graph) -> None:
        self.old = old
        self.new = new
        self.paths: set[str] = set()
        self.equal_tensors = 0
        self._seen: set[tuple[int, int]] = set()  # pairs of entries, so that a cycle ends
        self._values: dict[tuple[Any, ...], _Values] = {}

    def restarted(self, old: Graph, new: Graph) -> "Comparison":
        """Start anew on the same graphs, whose nodes may be renamed. No tensor is read a second time."""
        comparison = Comparison(old, new)
        comparison._values = self._values
        return comparison

    def node_changes(self, name: str) -> Iterator[Finding]:
        """Yield the changes to a node that both graphs have: to its call, and then to its members."""
        old = self.old.nodes[name]
        new = self.new.nodes[name]
        yield from self._call_changes(name, old, new)
        yield from self._parameter_and_buffer_changes(name, old, new)
        if old.cls == new.cls:  # else the attributes mean other things
            yield from self._attribute_changes(name, old, new)
            yield from self._child_changes(name, old, new)

    def _call_changes(self, name: str, old: NodeDescriptor, new: NodeDescriptor) -> Iterator[Finding]:
        old_call = summary.call_text(self.old, old)
        new_call = summary.call_text(self.new, new)
        if old_call == new_call:
            if old.cls != new.cls:
                yield _finding(name, old.cls, new.cls)
        elif old.cls != new.cls or old.origin == new.origin:  # else one call may be spelt in two ways
            # With pointers to their own children shortened, equal nodes have equal texts.
            old_gist = summary.call_text(self.old, old, relative_to=name)
            new_gist = summary.call_text(self.new, new, relative_to=name)
            gist = f"{old_gist} -> {new_gist}"
            # In the same call, only a shared child has another name, which that child's own finding tells.
            is_same_call = old_gist == new_gist and old.cls == new.cls
            yield Finding(name, Change(old_call, new_call), gist, is_redundant=is_same_call)

    def _parameter_and_buffer_changes(
        self, name: str, old: NodeDescriptor, new: NodeDescriptor
    ) -> Iterator[Finding]:
        old_terms = old.parameters | old.buffers
        new_terms = new.parameters | new.buffers
        for key in old_terms | new_terms:
            path = join_path(name, key)
            old_term = owned(self.old, old_terms.get(key, ABSENT))
            new_term = owned(self.new, new_terms.get(key, ABSENT))
            yield from self.changes(path, old_term, new_term)
            if old.parameters.get(key) is not None and new.parameters.get(key) is not None:
                self.paths.add(f"{path}.requires_grad")
            old_role = _role(self.old, old, key)
            new_role = _role(self.new, new, key)
            if key in old_terms and key in new_terms and old_role != new_role:
                yield _finding(f"{path} (role)", old_role, new_role)

    def _attribute_changes(self, name: str, old: NodeDescriptor, new: NodeDescriptor) -> Iterator[Finding]:
        if old.reduction is not None or new.reduction is not None:
            reductions = [ABSENT if node.reduction is None else node.reduction for node in (old, new)]
            yield from self.changes(f"{name} (pickle state)", *reductions)
        self.paths.add(join_path(name, "training"))  # which is stored only where it is False
        for key in old.attributes | new.attributes:
            default = True if key == "training" else ABSENT
            old_term = old.attributes.get(key, default)
            new_term = new.attributes.get(key, default)
            yield from self.changes(join_path(name, key), old_term, new_term)

    def _child_changes(self, name: str, old: NodeDescriptor, new: NodeDescriptor) -> Iterator[Finding]:
        """Compare the order of the children, and those that are None or are named after another place."""
        for key in old.children | new.children:
            path = join_path(name, key)
            terms = [node.children.get(key, ABSENT) for node in (old, new)]
            if any(_is_none_or_alias(term, path) for term in terms):
                gist = self._gist_of_sharing(*terms)
                for finding in self.changes(path, *terms):
                    yield finding._replace(gist=gist or finding.gist)
        old_order = [key for key in old.children if key in new.children]
        new_order = [key for key in new.children if key in old.children]
        if old_order != new_order:
            yield _finding(f"{name} (order)", ", ".join(old_order), ", ".join(new_order))

    def _gist_of_sharing(self, old: Term, new: Term) -> str | None:
        """Say in short that two children are equal stateless modules, which other parents share."""
        if type(old) is not NodePointer or type(new) is not NodePointer:
            return None
        old_node = self.old.nodes[old.target_id]
        new_node = self.new.nodes[new.target_id]
        are_equal = old_node.cls == new_node.cls and repr(old_node.attributes) == repr(new_node.attributes)
        if not (are_equal and summary.is_stateless(old_node) and summary.is_stateless(new_node)):
            return None
        return f"an equal {summary.short(new_node.cls)}, shared otherwise than before"

    def changes(self, path: str, old: Term, new: Term) -> Iterator[Finding]:
        """Yield the changes between two terms, at the innermost places that have a name."""
        pending = [_Pair(path, old, new)]
        while pending:
            pair = pending.pop()
            self.paths.add(pair.path.lstrip("."))
            are_entries = type(pair.old) is ValueRef and type(pair.new) is ValueRef
            are_tensors = [_is_tensor(self.old, pair.old), _is_tensor(self.new, pair.new)]
            if any(are_tensors):
                yield from self._tensor_changes(pair)
                if are_entries and all(are_tensors):
                    old_extras = _extras(self.old, pair.old)
                    new_extras = _extras(self.new, pair.new)
                    pending.append(_Pair(f"{pair.path} (extras)", old_extras, new_extras))
                continue
            if are_entries:
                if (pair.old, pair.new) in self._seen:
                    continue
                self._seen.add((pair.old, pair.new))
            old_parts = _parts(self.old, pair.old)
            new_parts = _parts(self.new, pair.new)
            if old_parts and new_parts and _can_be_paired(old_parts, new_parts):
                pending += reversed(_inner_pairs(pair, old_parts, new_parts))
            elif old_parts or not are_equal_atoms(pair.old, pair.new):
                yield self._value_change(pair)

    def _value_change(self, pair: _Pair) -> Finding:
        """Show the values that hold the two terms, unless their short texts hide the difference."""
        old, new = pair.wholes or (pair.old, pair.new)
        if _text(self.old, old) == _text(self.new, new):
            old = pair.old
            new = pair.new
        change = Change(_text(self.old, old), _text(self.new, new))
        if type(old) is bytes and type(new) is bytes and max(len(old), len(new)) > _LEGIBLE_BYTES:
            return Finding(pair.path, change, f"{len(old):,} bytes -> {len(new):,} other bytes")
        return Finding(pair.path, change, f"{_gist(self.old, old)} -> {_gist(self.new, new)}")

    def _tensor_changes(self, pair: _Pair) -> Iterator[Finding]:
        """Compare two terms, of which at least one is a tensor."""
        old = tensor_info(self.old, pair.old)
        new = tensor_info(self.new, pair.new)
        change = Change(_text(self.old, pair.old), _text(self.new, pair.new), is_tensor=True)
        if old and new and old.requires_grad != new.requires_grad:
            yield _finding(f"{pair.path}.requires_grad", str(old.requires_grad), str(new.requires_grad))
        if not (old and new) or old.shape != new.shape:
            yield Finding(pair.path, change, str(change))
            return

        values = self._read(pair.old, pair.new)
        if values and values.old_is_meta != values.new_is_meta:
            change = (
                change._replace(old="no values") if values.old_is_meta else change._replace(new="no values")
            )
            yield Finding(pair.path, change, str(change))
        elif values and values.gap:
            change = Change(change.old, change.new, True, *values.gap)
            yield Finding(pair.path, change, _arrow(old.dtype, new.dtype), values.gap)
        elif change.old != change.new:
            gist = str(change) if old.dtype == new.dtype else _arrow(old.dtype, new.dtype)
            yield Finding(pair.path, change, gist)
        elif values and not values.old_is_meta:
            self.equal_tensors += 1

    def _read(self, old: Term, new: Term) -> _Values | None:
        """Compare the values of two tensors of one shape. Return None if either has none of its own."""
        if not (_has_own_values(self.old, old) and _has_own_values(self.new, new)):
            return None
        old = owned(self.old, old)
        new = owned(self.new, new)
        key = (type(old), old, type(new), new)  # references of two kinds may be equal numbers
        if key not in self._values:
            old_tensor = read_tensor(self.old, old)
            new_tensor = read_tensor(self.new, new)
            gap = None if old_tensor.is_meta or new_tensor.is_meta else _gap(old_tensor, new_tensor)
            self._values[key] = _Values(old_tensor.is_meta, new_tensor.is_meta, gap)
        return self._values[key]


def _finding(path: str, old: str, new: str) -> Finding:
    change = Change(old, new)
    return Finding(path, change, str(change))


def _arrow(old: str, new: str) -> str:
    return old if old == new else f"{old} -> {new}"


def _text(graph: Graph, term: Term) -> str:
    return "(absent)" if term is ABSENT else summary.term_text(graph, term)


def _gist(graph: Graph, term: Term) -> str:
    """Write a term for the text of a diff. Hooks lose their numbers, which count through the whole file."""
    entry = entry_of(graph, term)
    if entry[0] == "hooks":
        return summary.term_text(graph, list(HooksEntry.of(entry).hooks))
    return "(absent)" if term is ABSENT else summary.value_text(graph, term)


def _role(graph: Graph, node: NodeDescriptor, key: str) -> str:
    term = node.parameters.get(key)
    if type(term) is ParamPointer:
        return f"tied to {summary.term_text(graph, term)}"
    return "parameter" if key in node.parameters else "buffer"


def _is_none_or_alias(child: Term, path: str) -> bool:
    return child is None or (child is not ABSENT and child.target_id != path)


def _is_tensor(graph: Graph, term: Term) -> bool:
    """Tell whether a term is a tensor. A pointer to a parameter is none: its owner compares the values."""
    return type(term) is not ParamPointer and tensor_info(graph, term) is not None


def _has_own_values(graph: Graph, term: Term) -> bool:
    """Tell an ordinary tensor from one that is nested or wraps others, and is compared by its parts."""
    entry = entry_of(graph, term)
    return entry[0] != "tensor" or TensorEntry(*entry).data[0] not in ("nested", "jagged", "wrapper")


def _extras(graph: Graph, ref: ValueRef) -> Term:
    """Return what an unusual tensor has besides its values."""
    tensor = TensorEntry(*graph.values[ref])
    parts = () if _has_own_values(graph, ref) else tensor.data
    return tensor.cls, tensor.attributes, tensor.state, parts, tensor.backward_hooks, tensor.accumulate_hooks


def _parts(graph: Graph, term: Term) -> _Parts | None:
    """Return what a term holds, or None for an atom."""
    if isinstance(term, dict):
        return _Parts("items", term)
    if type(term) in (tuple, list):
        return _Parts(type(term).__name__, dict(enumerate(term)))
    if type(term) is not ValueRef:
        return None
    entry = graph.values[term]
    kind, *fields = entry
    if kind in MAPPING_KINDS:
        stored = MappingEntry.of(entry)
        items = list(pairs_of(stored.pairs))
        if all(type(key) in (str, int) for key, _ in items):
            extras = {f"({kind})": extra for extra in stored.extras}
            return _Parts("items", extras | dict(items))
    if kind == "hooks":  # without their numbers, which count through the whole file
        return _Parts(kind, dict(enumerate(HooksEntry.of(entry).hooks)))
    if kind == "handle":
        return _Parts(kind, {})
    return _Parts(kind, dict(enumerate(fields)))


def _can_be_paired(old: _Parts, new: _Parts) -> bool:
    return old.kind == new.kind and (old.kind == "items" or len(old.terms) == len(new.terms))


def _inner_pairs(pair: _Pair, old: _Parts, new: _Parts) -> list[_Pair]:
    """Pair up the parts of two values of one kind."""
    is_sequence = old.kind in ("list", "tuple")
    has_named_parts = old.kind == "items" or (is_sequence and (type(pair.old) is ValueRef or not pair.path))
    wholes = None
    if not has_named_parts and old.kind not in OBJECT_KINDS:
        wholes = pair.wholes or (pair.old, pair.new)
    pairs = []
    for key in old.terms | new.terms:
        path = f"{pair.path}.{key}" if has_named_parts else pair.path
        pairs.append(_Pair(path, old.terms.get(key, ABSENT), new.terms.get(key, ABSENT), wholes))
    return pairs


def _gap(old: torch.Tensor, new: torch.Tensor) -> Gap | None:
    """Measure how two tensors of one shape differ, or return None if they do not. NaN equals NaN."""
    old = _flat(old)
    new = _flat(new)
    if old.dtype == new.dtype and torch.equal(old, new):
        return None
    wide = torch.complex128 if old.is_complex() or new.is_complex() else torch.float64
    compare_exactly = old.dtype == new.dtype and not old.is_floating_point()  # widening rounds large integers
    count = 0
    gap_squares = 0.0
    old_squares = 0.0
    largest = torch.zeros((), dtype=torch.float64)
    for old_chunk, new_chunk in zip(old.split(_CHUNK), new.split(_CHUNK)):
        before = old_chunk.to(wide)
        after = new_chunk.to(wide)
        differs = differing(old_chunk, new_chunk) if compare_exactly else differing(before, after)
        old_squares += float(before[before.isfinite()].abs().square().sum())
        if differs.any():
            gaps = (after[differs] - before[differs]).abs()
            count += len(gaps)
            gap_squares += float(gaps.square().sum())
            largest = torch.maximum(largest, gaps.max())
    relative = (gap_squares / old_squares) ** 0.5 if old_squares else float("inf")
    return Gap(count, float(largest), relative) if count else None


def differing(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Tell for each value whether two tensors differ in it. NaN equals NaN."""
    return (old != new) & ~(old.isnan() & new.isnan())


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return dense.reshape(-1)
