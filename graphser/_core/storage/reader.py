"""Reads a graph's header at once, and its blocks on demand, verified."""

import itertools
import mmap
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import IO, Any

from xxhash import xxh3_64_digest

from graphser._core.storage import header
from graphser._core.storage.foreign import explain_foreign
from graphser._core.storage.header import SUM, Header, damaged
from graphser._core.storage.wire import unpack_graph
from graphser._terminal import progress
from graphser.errors import FormatError
from graphser.graph import CHUNK, Graph, Source
from graphser.graph.blocks import Target
from graphser.graph.limits import MAX_HEADER

Opener = Callable[[], AbstractContextManager[IO[bytes]]]
Piece = tuple[int, int, int]  # a block's index, an offset in it, and a size: one chunk

_MOST_BUFFERS = 1024  # that one call of preadv takes
_MOST_THREADS = 8


def read(file: IO[bytes], label: str, opener: Opener, *, local: bool, alone: bool = True) -> Graph:
    """Read the header that starts at the file's position, and leave the position after the data.

    `opener` gives the file again when values are wanted. A `local` file has a descriptor to read and
    map directly. Unless the graph is `alone` in its file, other data may follow it.
    """
    start = file.tell()
    available = file.seek(0, os.SEEK_END) - start
    file.seek(start)
    opening = read_exactly(file, min(available, 8 + len(header.OPENING)))
    if opening[8:] != header.OPENING:
        raise explain_foreign(opening + read_exactly(file, min(available - len(opening), 512)), label)
    size = int.from_bytes(opening[:8], "little")
    if not len(header.OPENING) < size <= min(MAX_HEADER, available - 8):
        raise damaged(label, f"it is cut short, or its header's length ({size:,} bytes) is wrong")
    parsed = header.parse(opening[8:] + read_exactly(file, size - len(header.OPENING)), label)
    expected = 8 + size + sum(block.nbytes for block in parsed.blocks)
    if available < expected:
        spans = sorted(zip(parsed.offsets, parsed.blocks))
        first = next(block for at, block in spans if 8 + size + at + block.nbytes > available)
        raise damaged(
            label, f"it is cut short in the tensor {first.key!r} ({available:,} of {expected:,} bytes)"
        )
    if available > expected and alone:
        raise damaged(label, f"{available - expected:,} stray bytes follow its last tensor")
    file.seek(start + expected)
    try:
        return unpack_graph(
            parsed.graph, parsed.blocks, FileSource(opener, label, parsed, start + 8 + size, local)
        )
    except FormatError as error:
        raise FormatError(f"{label}: {error}") from error.__cause__


def read_exactly(file: IO[bytes], size: int) -> bytes:
    """Read `size` bytes, or fewer only if the file ends."""
    data = file.read(size)
    while len(data) < size and (more := file.read(size - len(data))):
        data += more
    return data


class FileSource(Source):
    """The blocks of a file. Threads read runs of chunks straight into place, and hash them while cached."""

    def __init__(self, opener: Opener, label: str, parsed: Header, base: int, local: bool) -> None:
        self.opener, self.label, self.blocks, self.local = opener, label, parsed.blocks, local
        self.offsets = [base + offset for offset in parsed.offsets]
        self.checksums = parsed.checksums
        self.first_chunk = [0, *itertools.accumulate(map(header.chunk_count, parsed.blocks))]
        self.lock = threading.Lock()  # over a shared file's position

    def chunks(self, index: int) -> Iterator[memoryview]:
        with self.opener() as file:
            for run in self._runs([index]):
                buffer = memoryview(bytearray(run[0][2]))
                self._fill(file, run, [buffer])
                yield buffer

    def read(self, targets: Mapping[int, Target]) -> None:
        if not targets:
            return
        runs = list(self._runs(sorted(targets, key=self.offsets.__getitem__)))
        total = sum(self.blocks[index].nbytes for index in targets)
        with self.opener() as file, progress("Loading", total) as advance:

            def deliver(run: list[Piece]) -> int:
                buffers, lent = [], []
                for index, at, size in run:
                    target = targets[index]
                    if isinstance(target, memoryview):
                        buffers.append(target[at : at + size])
                    else:
                        buffers.append(memoryview(bytearray(size)))
                        lent.append((target, at, buffers[-1]))
                self._fill(file, run, buffers)
                for receive, at, buffer in lent:
                    receive(at, buffer)
                return sum(map(len, buffers))

            threads = min(os.cpu_count() or 1, _MOST_THREADS, total // (2 * CHUNK)) if self._direct else 0
            for done in _in_parallel(deliver, runs, threads):
                advance(done)

    def map(self) -> tuple[mmap.mmap, list[int]] | None:
        if not self.local:
            return None
        with self.opener() as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), self.offsets

    @property
    def _direct(self) -> bool:
        return self.local and hasattr(os, "preadv")

    def _runs(self, indices: list[int]) -> Iterator[list[Piece]]:
        """Group the chunks of these blocks into runs of neighbours, each worth one read."""
        run: list[Piece] = []
        begin = end = 0
        for index in indices:
            nbytes, offset = self.blocks[index].nbytes, self.offsets[index]
            for at in range(0, nbytes, CHUNK):
                size = min(CHUNK, nbytes - at)
                if run and (offset + at != end or end + size - begin > CHUNK or len(run) == _MOST_BUFFERS):
                    yield run
                    run = []
                if not run:
                    begin = offset + at
                run.append((index, at, size))
                end = offset + at + size
        if run:
            yield run

    def _fill(self, file: IO[bytes], run: list[Piece], buffers: list[memoryview]) -> None:
        position = self.offsets[run[0][0]] + run[0][1]
        size = sum(map(len, buffers))
        if not self._direct or os.preadv(file.fileno(), buffers, position) != size:
            with self.lock:
                before = file.tell()
                file.seek(position)
                data = memoryview(read_exactly(file, size).ljust(size))
                file.seek(before)
            for buffer in buffers:
                buffer[:], data = data[: len(buffer)], data[len(buffer) :]
        for (index, at, _), buffer in zip(run, buffers):
            first = (self.first_chunk[index] + at // CHUNK) * SUM
            if xxh3_64_digest(buffer) != self.checksums[first : first + SUM]:
                raise damaged(
                    self.label, f"the tensor {self.blocks[index].key!r} does not match its checksum"
                )


def _in_parallel(work: Callable[[Any], int], jobs: list[Any], threads: int) -> Iterator[int]:
    if threads < 2 or not threading.main_thread().is_alive():  # at exit, pools take no more work
        yield from map(work, jobs)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(work, jobs)


def verify_blocks(graph: Graph) -> None:
    """Read every block, for the sake of its checksums."""
    graph.source.read(dict.fromkeys(range(len(graph.blocks)), lambda at, chunk: None))
