"""Finds where a file's bytes are: in which entry of a checkpoint, and in which large values.

What several places hold counts for the first to claim it. Parameters claim first, then the other members of
nodes, and then the entries. So an optimizer's size is its state, and a scheduler's does not include that.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graphser._core import join_path
from graphser.graph import Graph, NodeDescriptor, NodePointer, TensorRef, Term, ValueRef
from graphser.graph.graph import tensor_info, within
from graphser.graph.parts import attributes_of, entries, entries_in
from graphser.views.overview.layout import Line, Span
from graphser.views.summary import cut, value_text

# A value is large if it takes a hundredth of the file or 10 MB, but never below 10 kB.
_LARGE_SHARE = 0.01
_ALWAYS_LARGE = 10_000_000
_NEVER_LARGE = 10_000

# A large value is named by its parts if a few of them hold nearly all of it.
_MOST_PARTS = 4
_NEARLY_ALL = 0.9
_MOST_SPLITS = 5  # one within the other
_LONGEST_SPLIT = 1000  # the items of a container that is still searched for such parts

_MOST_ROWS = 12  # of a table, unless all are asked for
_LONGEST_TEXT = 50


class Size(NamedTuple):
    """The bytes at one place."""

    path: str
    nbytes: int
    text: str = ""  # what lies there


def size_lines(graph: Graph, *, folds: bool) -> list[Line]:
    """Write a table of a checkpoint's entries, and one of the large values. Either may be left out."""
    ledger = _Ledger(graph)
    large = list(ledger.large_values())
    return [
        *table_lines("Bytes by entry:", ledger.entry_sizes, ledger.total, folds=folds),
        *table_lines("Large values that are not parameters:", large, ledger.total, folds=folds),
    ]


def table_lines(heading: str, sizes: list[Size], total: int, *, folds: bool) -> list[Line]:
    """Write sizes with their share of the total, the largest first."""
    if not sizes:
        return []
    sizes = sorted(sizes, key=lambda size: -size.nbytes)
    if folds and len(sizes) > _MOST_ROWS:
        others = sizes[_MOST_ROWS - 1 :]
        sizes[_MOST_ROWS - 1 :] = [Size(f"({len(others):,} more)", sum(size.nbytes for size in others))]
    lines = [Line([Span(heading, "bold")])]
    for size in sizes:
        spans = [Span(f"{_bytes_text(size.nbytes):>10}{size.nbytes / (total or 1):6.0%}  "), Span(size.path)]
        if size.text:
            spans.append(Span(f"  {cut(size.text, _LONGEST_TEXT)}", "dim"))
        lines.append(Line(spans, hanging=" " * 20))
    return lines


def _bytes_text(nbytes: int) -> str:
    for unit, factor in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if nbytes >= factor:
            return f"{nbytes / factor:.1f} {unit}"
    return f"{nbytes} B "


@dataclass
class _Claim:
    """Some of a graph's values and blocks, by index."""

    graph: Graph
    values: set[int] = field(default_factory=set)
    blocks: set[int] = field(default_factory=set)
    nbytes: int = 0

    def take(self, term: Term) -> "_Claim":
        """Move all that a term holds from this claim to a new one. Pointers are not followed."""
        taken = _Claim(self.graph)
        pending = [term]
        while pending:
            term = pending.pop()
            if type(term) is ValueRef:
                if term in self.values:
                    self.values.remove(term)
                    taken.values.add(term)
                    pending.append(self.graph.values[term])
            elif type(term) is TensorRef:
                block = self.graph.tensors[term].block
                if block in self.blocks:
                    self.blocks.remove(block)
                    taken.blocks.add(block)
                    taken.nbytes += self.graph.blocks[block].nbytes
            elif isinstance(term, dict):
                pending += term.items()
            elif isinstance(term, tuple | list):
                pending += term
            else:
                taken.nbytes += _header_bytes(term)
        return taken


def _header_bytes(atom: Term) -> int:
    """Estimate what an atom takes in the header, where a data set of plain lists ends up."""
    if isinstance(atom, str | bytes):
        return 1 + len(atom)
    if type(atom) is int:
        return 1 + (atom.bit_length() + 7) // 8
    return 9 if type(atom) is float else 1


class _Place(NamedTuple):
    """A value, and what it has claimed."""

    path: str
    term: Term
    claim: _Claim


class _Ledger:
    """Hands out the bytes of a graph to the places that hold them."""

    def __init__(self, graph: Graph) -> None:
        self.total = 0
        self._graph = graph
        self._unclaimed = _Claim(graph, set(range(len(graph.values))), set(range(len(graph.blocks))))
        self._candidates: list[_Place] = []  # for large values

        by_node: Counter[str] = Counter()
        for name, node in graph.nodes.items():
            by_node[name] = self._unclaimed.take(tuple(node.parameters.values())).nbytes
        self.total += by_node.total()
        for name, node in graph.nodes.items():
            for key, term in _non_parameter_values(node):
                by_node[name] += self._claim(join_path(name, key), term)

        self.entry_sizes = []
        nodes_by_entry = _nodes_by_entry(graph)
        for key, term in entries(graph).items():
            in_nodes = sum(by_node[name] for name in nodes_by_entry[key])
            self.entry_sizes.append(Size(str(key), self._claim(str(key), term) + in_nodes))
        if not self.entry_sizes:
            self._claim("", graph.root)
        self._claim("(metadata)", graph.metadata)

    def _claim(self, path: str, term: Term) -> int:
        claim = self._unclaimed.take(term)
        self.total += claim.nbytes
        if claim.nbytes >= _NEVER_LARGE:
            self._candidates.append(_Place(path, term, claim))
        return claim.nbytes

    def large_values(self) -> Iterator[Size]:
        """Yield the large values, but for whole entries, which have their own table."""
        entry_paths = {size.path for size in self.entry_sizes}
        for candidate in filter(self._is_large, self._candidates):
            for place in self._split(candidate, _MOST_SPLITS):
                if place.path not in entry_paths:
                    yield Size(
                        place.path or "(root)", place.claim.nbytes, value_text(self._graph, place.term)
                    )

    def _is_large(self, place: _Place) -> bool:
        return place.claim.nbytes >= max(_NEVER_LARGE, min(_ALWAYS_LARGE, _LARGE_SHARE * self.total))

    def _split(self, place: _Place, splits_left: int) -> list[_Place]:
        """Return the few parts in which a value has its bytes, or else the value itself."""
        items = _items_of(self._graph, place.term)
        # Tensors alone are one thing, such as a state dict or the columns of a data set.
        is_whole = all(tensor_info(self._graph, term) for term in items.values())
        if is_whole or not splits_left or len(items) > _LONGEST_SPLIT:
            return [place]
        parts = [
            _Place(join_path(place.path, key), term, place.claim.take(term)) for key, term in items.items()
        ]
        large = list(filter(self._is_large, parts))
        if (
            len(large) > _MOST_PARTS
            or sum(part.claim.nbytes for part in large) < _NEARLY_ALL * place.claim.nbytes
        ):
            return [place]
        return [found for part in large for found in self._split(part, splits_left - 1)]


def _non_parameter_values(node: NodeDescriptor) -> Iterator[tuple[str, Term]]:
    """Name all that can take up bytes in a node, but for its parameters and children."""
    yield from node.buffers.items()
    yield from ((key, term) for key, term in node.attributes.items() if term is not None)
    yield "(state)", node.reduction
    arguments = dict(enumerate(node.args)) | node.kwargs | node.defaults
    yield from ((f"(argument {key})", term) for key, term in arguments.items())


def _items_of(graph: Graph, term: Term) -> dict[Any, Term]:
    """Return what a container holds by key, or an object's attributes."""
    return term if isinstance(term, dict) else entries_in(graph, term) or attributes_of(graph, term)


def _nodes_by_entry(graph: Graph) -> dict[Any, list[str]]:
    """Give each node to one entry: that which it is, or else the first that leads to it.

    The entries that are nodes go first, so that a scheduler or a trainer does not take what it refers to.
    """
    terms = entries(graph)
    keys = sorted(terms, key=lambda key: type(terms[key]) is not NodePointer)
    owners: dict[str, Any] = {}
    for key in keys:
        if type(terms[key]) is NodePointer:
            owners.setdefault(terms[key].target_id, key)

    visited: set[str] = set()
    seen_values: set[int] = set()
    found: dict[Any, list[str]] = {key: [] for key in keys}
    for key in keys:
        pending = [terms[key]]
        while pending:
            for term in within(graph, pending.pop(), seen_values):
                is_new_node = type(term) is NodePointer and term.target_id not in visited
                if is_new_node and owners.get(term.target_id, key) == key:
                    visited.add(term.target_id)
                    found[key].append(term.target_id)
                    pending.append(graph.nodes[term.target_id].terms())
    return found
