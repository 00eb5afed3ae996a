"""Streams a graph into a binary file."""

import contextlib
import dataclasses
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from xxhash import xxh3_64_digest

from graphser._core.storage import header
from graphser._core.storage.threads import try_submit
from graphser._core.storage.wire import pack_graph
from graphser._terminal import progress
from graphser.graph import CHUNK, Graph, Source
from graphser.graph.blocks import Buffer

# Hashing goes to a second thread only for large chunks of a large file. Handing over others costs more.
_LARGE_FILE = 4 * CHUNK
_LARGE_CHUNK = 1 << 20

Put = Callable[[Buffer], Any]


def write(graph: Graph, file: IO[bytes], *, rewritable: bool, loans: header.Loans | None = None) -> None:
    """Write the whole file, without the blocks that `loans` leaves to a base.

    The header precedes the data, but holds its checksums. In a `rewritable` file, zeros hold its place
    until the end. For any other, the data is gone through twice.
    """
    packed = pack_graph(graph)
    if loans is not None:
        graph = _without_borrowed(graph, loans)
    order = header.layout(graph.blocks)
    table = header.table(graph.blocks, order, loans)
    put = _write_all(file) if isinstance(file, io.RawIOBase) else file.write
    if rewritable:
        start = file.tell()
        put(bytes(header.rendered_size(packed, table, graph.blocks)))
        checksums = _copy_blocks(graph, order, put)
        end = file.tell()
        file.seek(start)
        put(header.render(packed, table, checksums))
        file.seek(end)
    else:
        checksums = _copy_blocks(graph, order, lambda chunk: None)
        put(header.render(packed, table, checksums))
        _copy_blocks(graph, order, put)


class _SomeBlocks(Source):
    """Some blocks of another source, numbered anew."""

    def __init__(self, source: Source, indices: list[int]) -> None:
        self._source = source
        self._indices = indices

    def chunks(self, index: int) -> Iterable[Buffer]:
        return self._source.chunks(self._indices[index])

    def stream(self, indices: Sequence[int]) -> Iterator[Iterable[Buffer]]:
        return self._source.stream([self._indices[index] for index in indices])


def _without_borrowed(graph: Graph, loans: header.Loans) -> Graph:
    borrowed = {loan.number for loan in loans.blocks}
    stored = [index for index in range(len(graph.blocks)) if index not in borrowed]
    blocks = [graph.blocks[index] for index in stored]
    return dataclasses.replace(graph, blocks=blocks, source=_SomeBlocks(graph.source, stored))


def _copy_blocks(graph: Graph, order: list[int], put: Put) -> bytes:
    """Hand every chunk to `put`, in the order of the data. Return the checksums, in that of the blocks."""
    checksums = [b""] * len(order)
    total = sum(block.nbytes for block in graph.blocks)
    pool_if_large = ThreadPoolExecutor(1) if total > _LARGE_FILE else contextlib.nullcontext()
    with progress("Saving", total) as advance, pool_if_large as pool:
        for index, chunks in zip(order, graph.source.stream(order)):
            for chunk in chunks:
                size = len(chunk)
                if size >= _LARGE_CHUNK and pool and (hashing := try_submit(pool, xxh3_64_digest, chunk)):
                    put(chunk)
                    checksums[index] += hashing.result()
                else:
                    checksums[index] += xxh3_64_digest(chunk)
                    put(chunk)
                advance(size)
    return b"".join(checksums)


def _write_all(file: Any) -> Put:
    """Return a function that writes all of its data to an unbuffered file, which may take less at a time."""

    def put(data: Buffer) -> None:
        rest = memoryview(data)
        while rest:
            written = file.write(rest)
            rest = rest[written:]

    return put
