"""Lists a file of another tool's, which has no nodes: its values, under the keys that they have there."""

import math

from graphser.graph import Graph
from graphser.transfer.finding import flatten
from graphser.transfer.sources import Contents
from graphser.transfer.stored import Stored
from graphser.views.overview.layout import Line, Span
from graphser.views.overview.sizes import Size, table_lines
from graphser.views.overview.values import value_lines


def foreign_lines(contents: Contents, *, folds: bool) -> list[Line]:
    """Write each value, the totals and the size of each entry."""
    values = flatten(contents)
    tensors = [info for stored in values.values() if (info := stored.tensor)]
    elements = sum(math.prod(info.shape) for info in tensors)
    totals = (
        f"{len(tensors):,} tensors, {elements:,} elements. It is not a graphser file, and holds no model."
    )
    return [
        *value_lines(values, folds=folds),
        Line([]),
        Line([Span(totals)]),
        *_size_lines(contents.entries, folds),
    ]


def _size_lines(entries: dict[object, Stored], folds: bool) -> list[Line]:
    """Write the bytes of the tensors in each entry, unless the file is a bare state dict."""
    if all(stored.tensor for stored in entries.values()):
        return []
    sizes = []
    counted: set[tuple[Graph, int]] = set()  # blocks, each with the graph of its shard
    for key, stored in entries.items():
        blocks = {(stored.graph, block) for block in stored.blocks() if block >= 0} - counted
        counted |= blocks
        sizes.append(Size(str(key), sum(graph.blocks[block].nbytes for graph, block in blocks)))
    return table_lines("Bytes of tensors by entry:", sizes, sum(size.nbytes for size in sizes), folds=folds)
