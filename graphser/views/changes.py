"""Compares the terms of two graphs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from graphser._core import read_tensor
from graphser.graph import Graph, ParamPointer, Term, ValueRef
from graphser.graph.entries import (
    MAPPING_KINDS,
    OBJECT_KINDS,
    HooksEntry,
    MappingEntry,
    TensorEntry,
    entry_of,
    pairs_of,
)
from graphser.graph.graph import tensor_info
from graphser.views import summary

ABSENT: Any = object()
_CHUNK = 1 << 20  # elements that are widened at a time


class Change(NamedTuple):
    """`old` and `new` are short texts. The figures are there for tensors of one shape whose values differ."""

    old: str
    new: str
    is_tensor: bool = False
    count: int | None = None  # type: ignore[assignment]
    max_abs: float | None = None
    relative: float | None = None  # the norm of the difference over the norm of the old values

    def __str__(self) -> str:
        text = self.old if self.old == self.new and self.count else f"{self.old} -> {self.new}"
        if not self.count:
            return text
        return f"{text}, {self.count:,} differ, by up to {self.max_abs:.3g} (relative {self.relative:.3g})"


class _Pair(NamedTuple):
    """Two terms that are still to be compared."""

    path: str
    old: Term
    new: Term
    # Where these are parts without a name of their own: the outermost values that hold them, to be shown.
    wholes: tuple[Term, Term] | None = None


class Comparison:
    def __init__(self, old: Graph, new: Graph) -> None:
        self.old = old
        self.new = new
        self._seen: set[tuple[int, int]] = set()  # pairs of values, so that a cycle ends

    def changes(self, path: str, a: Term, b: Term) -> Iterator[tuple[str, Change]]:
        """Yield the innermost places that have a name and differ."""
        pending = [_Pair(path, a, b)]
        while pending:
            pair = pending.pop()
            path, a, b, _ = pair
            are_values = type(a) is ValueRef and type(b) is ValueRef
            are_tensors = [_is_tensor(self.old, a), _is_tensor(self.new, b)]
            if any(are_tensors):
                yield from self._tensor_changes(path, a, b)
                if are_values and all(are_tensors):
                    pending.append(_Pair(f"{path} (extras)", _extras(self.old, a), _extras(self.new, b)))
                continue
            if are_values:
                if (a, b) in self._seen:
                    continue
                self._seen.add((a, b))
            kind, old_parts = _parts(self.old, a)
            new_kind, new_parts = _parts(self.new, b)
            if old_parts is None:
                if not _are_equal_atoms(a, b):
                    yield path, self._change(pair)
            elif (
                new_parts is not None
                and kind == new_kind
                and (kind == "items" or len(old_parts) == len(new_parts))
            ):
                pending += reversed(_inner_pairs(pair, kind, old_parts, new_parts))
            else:
                yield path, self._change(pair)

    def _change(self, pair: _Pair) -> Change:
        """Show the values that hold the two terms, unless their short texts hide the difference."""
        old, new = pair.wholes or (pair.old, pair.new)
        change = Change(_text(self.old, old), _text(self.new, new))
        if change.old == change.new:
            return Change(_text(self.old, pair.old), _text(self.new, pair.new))
        return change

    def _tensor_changes(self, path: str, a: Term, b: Term) -> Iterator[tuple[str, Change]]:
        old, new = tensor_info(self.old, a), tensor_info(self.new, b)
        change = Change(_text(self.old, a), _text(self.new, b), True)
        if old and new and old.requires_grad != new.requires_grad:
            yield f"{path}.requires_grad", Change(str(old.requires_grad), str(new.requires_grad))
        are_comparable = _has_comparable_values(self.old, a) and _has_comparable_values(self.new, b)
        if old and new and old.shape == new.shape and are_comparable:
            x, y = read_tensor(self.old, a), read_tensor(self.new, b)
            if x.is_meta != y.is_meta:
                change = change._replace(**{"old" if x.is_meta else "new": "no values"})  # type: ignore[arg-type]
            elif not x.is_meta:
                change = change._replace(**_figures(x, y))
        if change.count or change.old != change.new or not (old and new):
            yield path, change


def _is_tensor(graph: Graph, term: Term) -> bool:
    """A pointer to a parameter is compared as a pointer, and the parameter where it is owned."""
    return type(term) is not ParamPointer and tensor_info(graph, term) is not None


def _extras(graph: Graph, ref: ValueRef) -> Term:
    """Return what an unusual tensor has besides its values."""
    tensor = TensorEntry(*graph.values[ref])
    parts = () if _has_comparable_values(graph, ref) else tensor.data
    hooks = tensor.backward_hooks, tensor.accumulate_hooks
    return tensor.cls, tensor.attributes, tensor.state, parts, *hooks


def _has_comparable_values(graph: Graph, term: Term) -> bool:
    """A nested tensor, or a wrapper around others, is compared by its parts instead."""
    entry = entry_of(graph, term)
    return entry[0] != "tensor" or TensorEntry(*entry).data[0] not in ("nested", "jagged", "wrapper")


def _are_equal_atoms(a: Term, b: Term) -> bool:
    both_nan = a != a and b != b
    return type(a) is type(b) and (a == b or both_nan)


def _inner_pairs(pair: _Pair, kind: Any, old: dict[Any, Term], new: dict[Any, Term]) -> list[_Pair]:
    """Pair up the parts of two values of one kind."""
    is_sequence = kind in ("list", "tuple")
    has_named_parts = kind == "items" or (is_sequence and (type(pair.old) is ValueRef or not pair.path))
    wholes = None
    if not has_named_parts and kind not in OBJECT_KINDS:
        wholes = pair.wholes or (pair.old, pair.new)
    pairs = []
    for key in old | new:
        path = f"{pair.path}.{key}" if has_named_parts else pair.path
        pairs.append(_Pair(path, old.get(key, ABSENT), new.get(key, ABSENT), wholes))
    return pairs


def _text(graph: Graph, term: Term) -> str:
    return "(absent)" if term is ABSENT else summary.term_text(graph, term)


def _parts(graph: Graph, term: Term) -> tuple[Any, dict[Any, Term] | None]:
    """Return a term's kind and what it holds, by key or by position. An atom holds None."""
    if isinstance(term, dict):
        return "items", term
    if type(term) in (tuple, list):
        return type(term).__name__, dict(enumerate(term))
    if type(term) is not ValueRef:
        return None, None
    entry = graph.values[term]
    kind, *fields = entry
    if kind in MAPPING_KINDS:
        stored = MappingEntry.of(entry)
        items = list(pairs_of(stored.pairs))
        if all(type(key) in (str, int) for key, _ in items):
            extras = {f"({kind})": extra for extra in stored.extras}
            return "items", extras | dict(items)
    if kind == "hooks":  # without their numbers, which count through the whole file
        return kind, dict(enumerate(HooksEntry.of(entry).hooks))
    if kind == "handle":
        return kind, {}
    return kind, dict(enumerate(fields))


def _figures(old: torch.Tensor, new: torch.Tensor) -> dict[str, Any]:
    """NaN equals NaN here. Equality is told before widening, which would round large integers."""
    flat = [(t.dequantize() if t.is_quantized else t.to_dense()).reshape(-1) for t in (old, new)]
    wide = torch.complex128 if old.is_complex() or new.is_complex() else torch.float64
    count, squares, size = 0, 0.0, 0.0
    largest = torch.zeros((), dtype=torch.float64)
    for x, y in zip(flat[0].split(_CHUNK), flat[1].split(_CHUNK)):
        exact = x.dtype == y.dtype and not x.is_floating_point()
        a, b = x.to(wide), y.to(wide)
        differs = (x != y if exact else a != b) & ~(a.isnan() & b.isnan())
        size += float(a[a.isfinite()].abs().square().sum())
        if differs.any():
            gap = (b[differs] - a[differs]).abs()
            count, squares = count + len(gap), squares + float(gap.square().sum())
            largest = torch.maximum(largest, gap.max())
    relative = (squares / size) ** 0.5 if size else float("inf")
    return {"count": count, "max_abs": float(largest), "relative": relative} if count else {}
