"""Compares the terms of two graphs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from graphser._core import read_tensor
from graphser.graph import Graph, ParamPointer, Term, ValueRef
from graphser.graph.graph import tensor_info
from graphser.views import summary
from graphser.views.reading import entry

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


class Comparison:
    def __init__(self, old: Graph, new: Graph) -> None:
        self.old, self.new = old, new
        self._seen: set[tuple[int, int]] = set()

    def changes(self, path: str, a: Term, b: Term) -> Iterator[tuple[str, Change]]:
        """Yield the innermost places that have a name and differ."""
        pending: list[tuple[str, Term, Term, tuple[Term, Term] | None]] = [(path, a, b, None)]
        while pending:
            path, a, b, whole = pending.pop()
            infos = [
                None if type(t) is ParamPointer else tensor_info(g, t)
                for g, t in ((self.old, a), (self.new, b))
            ]
            if any(infos):
                yield from self._tensor_changes(path, a, b)
                if type(a) is ValueRef and type(b) is ValueRef and all(infos):  # class, attributes, hooks
                    extras = [(e[4], *e[6:]) for e in (self.old.values[a], self.new.values[b])]
                    pending.append((f"{path} (extras)", *extras, None))  # type: ignore[arg-type]
                continue
            if type(a) is ValueRef and type(b) is ValueRef:
                if (a, b) in self._seen:
                    continue
                self._seen.add((a, b))
            (kind, x), (other, y) = _parts(self.old, a), _parts(self.new, b)
            if kind == other and x is not None and y is not None and (kind == "items" or len(x) == len(y)):
                for key in reversed(x | y):
                    named = kind in ("items", "list", "tuple") and (
                        kind == "items" or type(a) is ValueRef or not path
                    )
                    inner = None if named or kind in ("object", "call", "new") else whole or (a, b)
                    pending.append(
                        (f"{path}.{key}" if named else path, x.get(key, ABSENT), y.get(key, ABSENT), inner)
                    )
            elif x is not None or type(a) is not type(b) or not (a == b or (a != a and b != b)):
                changes = [
                    Change(_text(self.old, p), _text(self.new, q)) for p, q in (whole or (a, b), (a, b))
                ]
                yield (
                    path,
                    changes[changes[0].old == changes[0].new],
                )  # the whole, unless its short text hides it

    def _tensor_changes(self, path: str, a: Term, b: Term) -> Iterator[tuple[str, Change]]:
        old, new = tensor_info(self.old, a), tensor_info(self.new, b)
        change = Change(_text(self.old, a), _text(self.new, b), True)
        if old and new and old.requires_grad != new.requires_grad:
            yield f"{path}.requires_grad", Change(str(old.requires_grad), str(new.requires_grad))
        if old and new and old.shape == new.shape:
            x, y = read_tensor(self.old, a), read_tensor(self.new, b)
            if x.is_meta != y.is_meta:
                change = change._replace(**{"old" if x.is_meta else "new": "no values"})  # type: ignore[arg-type]
            elif not x.is_meta:
                change = change._replace(**_figures(x, y))
        if change.count or change.old != change.new or not (old and new):
            yield path, change


def _text(graph: Graph, term: Term) -> str:
    return "(absent)" if term is ABSENT else summary.term_text(graph, term)


def _parts(graph: Graph, term: Term) -> tuple[Any, dict[Any, Term] | None]:
    """Return a term's kind and what it holds, by key or by position. An atom holds None."""
    if isinstance(term, dict):
        return "items", term
    if type(term) in (tuple, list):
        return type(term).__name__, dict(enumerate(term))
    kind, *fields = entry(graph, term)
    if kind in ("dict", "ordered", "attributed", "defaultdict"):
        items = fields[len(fields) % 2 :]  # the last two start with their attributes or their factory
        if all(type(key) in (str, int) for key in items[::2]):
            extras = {f"({kind})": fields[0]} if len(fields) % 2 else {}
            return "items", extras | dict(zip(items[::2], items[1::2]))
    if kind == "hooks":  # their numbers count through the whole file
        fields = fields[1:]
    if kind == "handle":
        fields = []
    return kind, None if type(term) is not ValueRef else dict(enumerate(fields))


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
