"""Streams a graph into a binary file."""

import contextlib
import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from xxhash import xxh3_64_digest

from graphser._core.storage import header
from graphser._core.storage.wire import pack_graph
from graphser._terminal import progress
from graphser.graph import CHUNK, Graph
from graphser.graph.blocks import Buffer

_WORTH_A_THREAD = 1 << 20  # bytes in a chunk


def write(graph: Graph, file: IO[bytes], *, rewritable: bool) -> None:
    """Write the whole file. Into a `rewritable` one the checksums are patched; any other is hashed first."""
    order = header.layout(graph.blocks)
    packed, table = pack_graph(graph), header.table(graph.blocks, order)
    put = _insisting(file) if isinstance(file, io.RawIOBase) else file.write
    if rewritable:
        start = file.tell()
        put(header.render(packed, table, bytes(header.SUM * sum(map(header.chunk_count, graph.blocks)))))
        checksums = _copy(graph, order, put)
        end = file.tell()
        file.seek(start)
        put(header.render(packed, table, checksums))
        file.seek(end)
    else:
        put(header.render(packed, table, _copy(graph, order, len)))
        _copy(graph, order, put)


def _copy(graph: Graph, order: list[int], put: Callable[[Buffer], Any]) -> bytes:
    """Hand every chunk to `put`, and return the checksums. A large chunk is hashed meanwhile."""
    sums = [b""] * len(order)
    total = sum(block.nbytes for block in graph.blocks)
    chunks = graph.source.chunks
    with contextlib.ExitStack() as stack:
        advance = stack.enter_context(progress("Saving", total))
        pool = stack.enter_context(ThreadPoolExecutor(1)) if total > 4 * CHUNK else None
        for index in order:
            for chunk in chunks(index):
                if pool and len(chunk) >= _WORTH_A_THREAD:
                    sums[index] += _hash_while(pool, chunk, put)
                else:
                    sums[index] += xxh3_64_digest(chunk)
                    put(chunk)
                advance(len(chunk))
    return b"".join(sums)


def _hash_while(pool: ThreadPoolExecutor, chunk: Buffer, put: Callable[[Buffer], Any]) -> bytes:
    try:
        digest = pool.submit(xxh3_64_digest, chunk).result
    except RuntimeError:  # the interpreter is exiting, and starts no more work on threads
        put(chunk)
        return xxh3_64_digest(chunk)
    put(chunk)
    return digest()


def _insisting(file: Any) -> Callable[[Buffer], None]:
    """An unbuffered file may take less than it is given."""

    def put(data: Buffer) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[file.write(rest) :]

    return put
