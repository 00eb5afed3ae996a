"""Puts the overview of a graph together: the tree, the other entries, the totals and the sizes."""

import contextlib
import sys
from collections.abc import Iterator

from graphser._core import loans_of
from graphser._notebook import text_html
from graphser.description.value_text import counted
from graphser.graph import Graph, NodePointer
from graphser.graph.parts import entries
from graphser.transfer.stored import Stored
from graphser.views import summary
from graphser.views.overview.layout import Line, Span, lay_out, plain_text
from graphser.views.overview.sizes import size_lines
from graphser.views.overview.tree import tree_lines
from graphser.views.overview.values import value_lines

_MOST_BYTES = 100  # that are shown of the metadata's bytes, such as the states of random generators
_MOST_METADATA = 1000  # characters, unless all is asked for


def overview_lines(graph: Graph, *, depth: int | None = None, folds: bool = True) -> list[Line]:
    """Write the overview, with `depth` levels of the tree. Without `folds`, nothing is left out."""
    with integers_of_any_length():
        return [
            *tree_lines(graph, depth=depth, folds=folds),
            *value_lines(_other_entries(graph), folds=folds),
            Line([]),
            _totals_line(graph),
            *size_lines(graph, folds=folds),
            *_file_lines(graph, folds),
        ]


def overview_html(graph: Graph) -> str:
    """Write the overview for a notebook."""
    return text_html(plain_text(lay_out(overview_lines(graph))))


@contextlib.contextmanager
def integers_of_any_length() -> Iterator[None]:
    """Lift Python's limit on the digits of an integer's text. A file may hold a longer one anywhere."""
    limit = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)
    try:
        yield
    finally:
        sys.set_int_max_str_digits(limit)


def _other_entries(graph: Graph) -> dict[str, Stored]:
    """Return the entries of a checkpoint that the tree does not show under their key."""
    terms = {str(key): term for key, term in entries(graph).items()}
    return {key: Stored(graph, term) for key, term in terms.items() if term != NodePointer(key)}


def _totals_line(graph: Graph) -> Line:
    counts = summary.total_counts(graph)
    nbytes = sum(block.nbytes for block in graph.blocks)
    parameters = f"{counts.parameters:,} parameters ({counts.frozen:,} frozen)"
    return Line([Span(f"{counted(len(graph.nodes), 'node')}, {parameters}, {nbytes:,} bytes of values")])


def _file_lines(graph: Graph, folds: bool) -> Iterator[Line]:
    versions = ", ".join(f"{name} {version}" for name, version in graph.versions.items())
    yield Line([Span(f"Saved with {versions}", "dim")])
    if loans := loans_of(graph):
        yield Line(
            [Span("Base: ", "bold"), Span(f"{loans.base_name}, which holds {loans.nbytes:,} of those bytes")]
        )
    if graph.metadata:
        text = _metadata_text(graph)
        yield Line([Span("Metadata: ", "bold"), Span(summary.cut(text, _MOST_METADATA) if folds else text)])
    if untrusted := graph.untrusted:
        yield Line([Span("Needs trust:", "bold yellow"), *[Span(f" {name}") for name in untrusted]])
    else:
        yield Line([Span("Needs no trust")])


def _metadata_text(graph: Graph) -> str:
    shown = dict(graph.metadata)
    for key, value in shown.items():
        if type(value) is bytes and len(value) > _MOST_BYTES:
            shown[key] = f"<{len(value):,} bytes>"
    return repr(shown)
