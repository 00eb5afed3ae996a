"""Reads a graph's header at once, and its blocks on demand, verified."""

import itertools
import mmap
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import IO

from xxhash import xxh3_64_digest

from graphser._core.storage import header
from graphser._core.storage.foreign import explain_foreign
from graphser._core.storage.header import CHECKSUM_SIZE, LENGTH_SIZE, OPENING, Header, damaged
from graphser._core.storage.threads import map_on_threads
from graphser._core.storage.wire import unpack_graph
from graphser._terminal import progress
from graphser.errors import FormatError
from graphser.graph import CHUNK, Block, Graph, Source
from graphser.graph.blocks import Target
from graphser.graph.limits import MAX_HEADER

Opener = Callable[[], AbstractContextManager[IO[bytes]]]
# One chunk: its block's index, its offset in that block, and its size. It is a plain tuple, and always
# unpacked, because a load makes one for every tensor.
Piece = tuple[int, int, int]
Run = list[Piece]  # chunks that follow each other in the file, and are fetched with one read

_MOST_BUFFERS = 1024  # that one call of preadv takes
_BYTES_PER_THREAD = 2 * CHUNK  # less is not worth starting one
_SNIFFED_BYTES = 512  # that are read of a foreign file, to tell what it is


def read(file: IO[bytes], label: str, opener: Opener, *, local: bool, alone: bool = True) -> Graph:
    """Read the header that starts at the file's position, and leave the position after the data.

    `opener` gives the file again when values are wanted. A `local` file has a descriptor to read and
    map directly. Unless the graph is `alone` in its file, other data may follow it.
    """
    start = file.tell()
    available = file.seek(0, os.SEEK_END) - start
    file.seek(start)
    parsed, data_offset = _read_header(file, label, available)
    expected = data_offset + sum(block.nbytes for block in parsed.blocks)
    if available < expected:
        key = _first_incomplete_block(parsed, available - data_offset).key
        raise damaged(label, f"it is cut short in the tensor {key!r} ({available:,} of {expected:,} bytes)")
    if available > expected and alone:
        raise damaged(label, f"{available - expected:,} stray bytes follow its last tensor")
    file.seek(start + expected)
    source = FileSource(opener, label, parsed, start + data_offset, local)
    try:
        return unpack_graph(parsed.graph, parsed.blocks, source)
    except FormatError as error:
        raise FormatError(f"{label}: {error}") from error.__cause__


def _read_header(file: IO[bytes], label: str, available: int) -> tuple[Header, int]:
    """Return the header at the file's position, and how many bytes precede the data."""
    first_bytes = read_exactly(file, min(available, LENGTH_SIZE + len(OPENING)))
    if first_bytes[LENGTH_SIZE:] != OPENING:
        first_bytes += read_exactly(file, min(available - len(first_bytes), _SNIFFED_BYTES))
        raise explain_foreign(first_bytes, label)
    size = int.from_bytes(first_bytes[:LENGTH_SIZE], "little")
    if not len(OPENING) < size <= min(MAX_HEADER, available - LENGTH_SIZE):
        raise damaged(label, f"it is cut short, or its header's length ({size:,} bytes) is wrong")
    text = OPENING + read_exactly(file, size - len(OPENING))
    return header.parse(text, label), LENGTH_SIZE + size


def _first_incomplete_block(parsed: Header, data_size: int) -> Block:
    in_order = sorted(zip(parsed.offsets, parsed.blocks))
    return next(block for offset, block in in_order if offset + block.nbytes > data_size)


def read_exactly(file: IO[bytes], size: int) -> bytes:
    """Read `size` bytes, or fewer only if the file ends."""
    data = file.read(size)
    while len(data) < size and (more := file.read(size - len(data))):
        data += more
    return data


class FileSource(Source):
    """The blocks of a file. Threads read runs of chunks straight into place, and hash them while cached."""

    def __init__(self, opener: Opener, label: str, parsed: Header, data_start: int, local: bool) -> None:
        self.opener = opener
        self.label = label
        self.local = local
        self.blocks = parsed.blocks
        self.offsets = [data_start + offset for offset in parsed.offsets]  # in the file
        self.checksums = parsed.checksums
        self.first_chunk = [0, *itertools.accumulate(map(header.chunk_count, parsed.blocks))]  # of each block
        self.lock = threading.Lock()  # over a shared file's position

    def chunks(self, index: int) -> Iterator[memoryview]:
        with self.opener() as file:
            for run in self._runs([index]):
                [(_index, _at, size)] = run  # no two chunks of one block fit in a run
                buffer = memoryview(bytearray(size))
                self._fill(file, run, [buffer])
                yield buffer

    def read(self, targets: Mapping[int, Target]) -> None:
        if not targets:
            return
        in_file_order = sorted(targets, key=self.offsets.__getitem__)
        runs = list(self._runs(in_file_order))
        total = sum(self.blocks[index].nbytes for index in targets)
        threads = total // _BYTES_PER_THREAD if self._reads_by_position else 1
        with self.opener() as file, progress("Loading", total) as advance:
            for nbytes in map_on_threads(lambda run: self._deliver(file, run, targets), runs, threads):
                advance(nbytes)

    def map(self) -> tuple[mmap.mmap, list[int]] | None:
        if not self.local:
            return None
        with self.opener() as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), self.offsets

    @property
    def _reads_by_position(self) -> bool:
        """Whether `preadv` can be used, with which threads read side by side and into many buffers."""
        return self.local and hasattr(os, "preadv")

    def _runs(self, indices: list[int]) -> Iterator[Run]:
        """Group the chunks of these blocks into runs of neighbours, of at most `CHUNK` bytes each."""
        run: Run = []
        run_start = run_end = 0
        for index in indices:
            nbytes = self.blocks[index].nbytes
            for at in range(0, nbytes, CHUNK):
                position = self.offsets[index] + at
                size = min(CHUNK, nbytes - at)
                fits = (
                    position == run_end and run_end + size - run_start <= CHUNK and len(run) < _MOST_BUFFERS
                )
                if run and not fits:
                    yield run
                    run = []
                if not run:
                    run_start = position
                run.append((index, at, size))
                run_end = position + size
        if run:
            yield run

    def _deliver(self, file: IO[bytes], run: Run, targets: Mapping[int, Target]) -> int:
        """Read a run into its targets, and return its size. A function is given only verified chunks."""
        buffers = []
        to_hand_over = []
        for index, at, size in run:
            target = targets[index]
            if isinstance(target, memoryview):
                buffers.append(target[at : at + size])
            else:
                buffer = memoryview(bytearray(size))
                buffers.append(buffer)
                to_hand_over.append((target, at, buffer))
        self._fill(file, run, buffers)
        for receive, at, buffer in to_hand_over:
            receive(at, buffer)
        return sum(map(len, buffers))

    def _fill(self, file: IO[bytes], run: Run, buffers: list[memoryview]) -> None:
        """Read each chunk of a run into its buffer, and verify it."""
        first_index, first_at, _size = run[0]
        position = self.offsets[first_index] + first_at
        size = sum(map(len, buffers))
        complete = self._reads_by_position and os.preadv(file.fileno(), buffers, position) == size
        if not complete:
            self._fill_by_seeking(file, position, size, buffers)
        for (index, at, _size), buffer in zip(run, buffers):
            start = (self.first_chunk[index] + at // CHUNK) * CHECKSUM_SIZE
            if xxh3_64_digest(buffer) != self.checksums[start : start + CHECKSUM_SIZE]:
                key = self.blocks[index].key
                raise damaged(self.label, f"the tensor {key!r} does not match its checksum")

    def _fill_by_seeking(self, file: IO[bytes], position: int, size: int, buffers: list[memoryview]) -> None:
        with self.lock:
            before = file.tell()  # the stream may be the caller's, who reads on from there
            file.seek(position)
            data = read_exactly(file, size)
            file.seek(before)
        rest = memoryview(data.ljust(size))  # if the file has shrunk since, the checksums will tell
        for buffer in buffers:
            buffer[:] = rest[: len(buffer)]
            rest = rest[len(buffer) :]


def verify_blocks(graph: Graph) -> None:
    """Read every block, for the sake of its checksums."""
    graph.source.read(dict.fromkeys(range(len(graph.blocks)), lambda at, chunk: None))
