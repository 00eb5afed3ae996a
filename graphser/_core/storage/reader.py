"""Reads a graph's header at once, and its blocks on demand, verified."""

import copy
import itertools
import mmap
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from functools import lru_cache, partial
from typing import IO, NamedTuple, NoReturn

from xxhash import xxh3_64_digest

from graphser._core.backend import BACKEND
from graphser._core.storage import header
from graphser._core.storage.bases import Base, BorrowingSource, with_borrowed
from graphser._core.storage.foreign import SNIFFED_BYTES, explain_foreign
from graphser._core.storage.header import CHECKSUM_SIZE, DIGESTED_FROM, LENGTH_SIZE, OPENING, Header, damaged
from graphser._core.storage.positional import PositionalFile, by_position, read_exactly, replaced
from graphser._core.storage.threads import map_ahead, map_on_threads
from graphser._core.storage.wire import unpack_graph
from graphser._terminal import progress
from graphser.errors import FormatError
from graphser.graph import CHUNK, Block, Graph, Source, TensorRef, TensorSpec, ValueRef
from graphser.graph.blocks import Mapped, StagedTarget, Target, deliver
from graphser.graph.limits import MAX_HEADER

Opener = Callable[[], AbstractContextManager[IO[bytes]]]
# One chunk: its block's index, its offset in that block, and its size. It is a plain tuple, and always
# unpacked, because a load makes one for every tensor.
Piece = tuple[int, int, int]
Run = list[Piece]  # chunks that follow each other in the file, and are fetched with one read

_MOST_BUFFERS = 1024  # that one call of preadv takes


class OpenFile(NamedTuple):
    """A seekable file at the start of what is to be read, with where it came from."""

    file: IO[bytes]
    label: str  # what error messages call it
    opener: Opener  # gives the file again when values are wanted
    location: str | None = None  # its absolute path or its URL, if it has one
    local: bool = False  # it has a descriptor to read and map directly
    alone: bool = True  # no other data may follow

    def peek(self) -> bytes:
        """Return the first bytes, which tell what kind of file it is, and leave the position as it is."""
        start = self.file.tell()
        first_bytes = read_exactly(self.file, SNIFFED_BYTES)
        self.file.seek(start)
        return first_bytes


def read(opened: OpenFile, open_base: Callable[[str], Base]) -> Graph:
    """Read the header at a file's position, and leave the position after the data.

    `open_base` takes the name of the file's base, if it has one, and is called once that is needed.
    """
    own = _read_header(opened, OPENING, header.parse)
    blocks = own.blocks
    source: Source = own
    if loans := own.header.loans:
        blocks = with_borrowed(own.blocks, loans)
        source = BorrowingSource(own, len(blocks), loans, opened.label, partial(open_base, loans.base_name))
    try:
        return unpack_graph(own.header.graph, blocks, source)
    except FormatError as error:
        raise FormatError(f"{opened.label}: {error}") from error.__cause__


def read_safetensors(opened: OpenFile) -> Graph:
    """Read a safetensors file of another tool's as the graph of a dict of tensors."""
    source = _read_header(opened, b"{", header.parse_plain)
    pairs = [term for index, block in enumerate(source.blocks) for term in (block.key, TensorRef(index))]
    return Graph(
        nodes={},
        metadata={},
        root=ValueRef(0),
        values=[("dict", *pairs)],
        tensors=[TensorSpec(index, 0, None) for index in range(len(source.blocks))],
        blocks=source.blocks,
        pools=[],
        names=set(),
        versions={},
        fingerprints={},
        source=source,
        backend=BACKEND,
    )


def _read_header(opened: OpenFile, opening: bytes, parse: Callable[[bytes, str], Header]) -> "FileSource":
    """Read a header that starts with `opening`, check the file's size against it, and skip the data."""
    file = opened.file
    label = opened.label
    start = file.tell()
    available = file.seek(0, os.SEEK_END) - start
    file.seek(start)
    first_bytes = read_exactly(file, min(available, LENGTH_SIZE + len(opening)))
    if first_bytes[LENGTH_SIZE:] != opening:
        first_bytes += read_exactly(file, min(available - len(first_bytes), SNIFFED_BYTES))
        raise explain_foreign(first_bytes, label)
    size = int.from_bytes(first_bytes[:LENGTH_SIZE], "little")
    if not len(opening) < size <= min(MAX_HEADER, available - LENGTH_SIZE):
        raise damaged(label, f"it is cut short, or its header's length ({size:,} bytes) is wrong")
    text = opening + read_exactly(file, size - len(opening))
    try:
        parsed = parse(text, label)
    except FormatError:
        if isinstance(file, PositionalFile):  # a remote header comes in parts, perhaps of two objects
            file.require_unchanged()
        raise

    data_offset = LENGTH_SIZE + size
    expected = data_offset + sum(block.nbytes for block in parsed.blocks)
    if available < expected:
        key = _first_incomplete_block(parsed, available - data_offset).key
        raise damaged(label, f"it is cut short in the tensor {key!r} ({available:,} of {expected:,} bytes)")
    if available > expected and opened.alone:
        raise damaged(label, f"{available - expected:,} stray bytes follow its last tensor")
    file.seek(start + expected)
    return FileSource(opened, parsed, start + LENGTH_SIZE, text)


def _first_incomplete_block(parsed: Header, data_size: int) -> Block:
    in_order = sorted(zip(parsed.offsets, parsed.blocks))
    return next(block for offset, block in in_order if offset + block.nbytes > data_size)


class FileSource(Source):
    """The blocks of a file. Threads read runs of chunks straight into place, and hash them while cached."""

    def __init__(self, opened: OpenFile, parsed: Header, header_position: int, header_text: bytes) -> None:
        data_start = header_position + len(header_text)
        self.opener = opened.opener
        self.label = opened.label
        self.local = opened.local
        self.header = parsed
        self.header_position = header_position
        self.header_start = header_text[:DIGESTED_FROM]  # up to the end of its digest
        self.blocks = parsed.blocks
        self.offsets = [data_start + offset for offset in parsed.offsets]  # in the file
        self.checksums = parsed.checksums
        self.first_chunk = [0, *itertools.accumulate(map(header.chunk_count, parsed.blocks))]  # of each block
        self.lock = threading.Lock()  # over a shared file's position
        self._hashes_reads = bool(self.checksums)
        self._hashes_maps = False

    def verifying(self, verify: bool) -> Source:
        source = copy.copy(self)
        source._hashes_reads = source._hashes_maps = verify and bool(self.checksums)
        return source

    def chunks(self, index: int) -> Iterator[memoryview]:
        runs = list(self._runs([index]))
        with self._open() as file:
            for first in range(0, len(runs), file.read_ahead):
                batch = runs[first : first + file.read_ahead]
                chunks = list(file.map_reads(partial(self._read_chunk, file), batch, len(batch) * CHUNK))
                self._require_one_version(file)
                yield from chunks

    def read(self, targets: Mapping[int, Target]) -> None:
        if not targets:
            return
        in_file_order = sorted(targets, key=self.offsets.__getitem__)
        runs = list(self._runs(in_file_order))
        total = sum(self.blocks[index].nbytes for index in targets)
        with self._open() as file, progress("Loading", total) as advance:
            if StagedTarget in map(type, targets.values()):
                sizes = self._deliver_staged(file, runs, targets, file.readers(total))
            else:
                sizes = file.map_reads(lambda run: self._deliver(file, run, targets), runs, total)
            # Closing waits for the threads, which must not write into the targets after an interruption.
            with closing(sizes):
                for nbytes in sizes:
                    advance(nbytes)
            self._require_one_version(file)

    def checksums_of(self, index: int) -> bytes:
        first, end = self.first_chunk[index : index + 2]
        return self.checksums[first * CHECKSUM_SIZE : end * CHECKSUM_SIZE]

    def verify(self, indices: Iterable[int]) -> None:
        if self._hashes_reads:
            super().verify(indices)

    def map(self, indices: list[int]) -> dict[int, Mapped] | None:
        if not self.local:
            return None
        with self.opener() as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        # The path may have been opened again, and no checksum is going to tell that it is another file now.
        if memory[LENGTH_SIZE : LENGTH_SIZE + len(self.header_start)] != self.header_start:
            raise replaced(self.label)
        if self._hashes_maps:
            self._verify_mapped(memoryview(memory), indices)
        return {index: Mapped(memory, self.offsets[index]) for index in indices}

    def _verify_mapped(self, memory: memoryview, indices: list[int]) -> None:
        """Hash these blocks on threads, where they lie in the mapping of the whole file."""

        def verify_run(run: Run) -> int:
            chunks = [memory[self.offsets[index] + at :][:size] for index, at, size in run]
            if problem := self._mismatch(run, chunks):
                raise damaged(self.label, problem)
            return sum(map(len, chunks))

        runs = list(self._runs(sorted(indices, key=self.offsets.__getitem__)))
        total = sum(self.blocks[index].nbytes for index in indices)
        with progress("Verifying", total) as advance:
            for nbytes in map_on_threads(verify_run, runs, total // CHUNK):
                advance(nbytes)

    @contextmanager
    def _open(self) -> Iterator[PositionalFile]:
        with self.opener() as file:
            yield by_position(file, local=self.local, lock=self.lock)

    def _runs(self, indices: list[int]) -> Iterator[Run]:
        """Group the chunks of these blocks into runs of neighbours, of at most `CHUNK` bytes each."""
        run: Run = []
        run_end = run_limit = 0  # positions in the file
        for index in indices:
            position = self.offsets[index]
            for at, size in _chunk_spans(self.blocks[index].nbytes):
                if position != run_end or position + size > run_limit or len(run) == _MOST_BUFFERS:
                    if run:
                        yield run
                    run = []
                    run_limit = position + CHUNK
                run.append((index, at, size))
                position = run_end = position + size
        if run:
            yield run

    def _read_chunk(self, file: PositionalFile, run: Run) -> memoryview:
        [(_index, _at, size)] = run  # no two chunks of one block fit in a run
        buffer = memoryview(bytearray(size))
        self._fill(file, run, [buffer])
        return buffer

    def _deliver(self, file: PositionalFile, run: Run, targets: Mapping[int, Target]) -> int:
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

    def _deliver_staged(
        self, file: PositionalFile, runs: list[Run], targets: Mapping[int, Target], threads: int
    ) -> Generator[int, None, None]:
        """Have threads read each run into a buffer of the targets' staging, and yield its size.

        The calling thread sends a run on once it is verified, while the next ones are being read.
        """
        staging = next(target.staging for target in targets.values() if type(target) is StagedTarget)

        def fill(job: tuple[Run, memoryview]) -> tuple[Run, memoryview, list[memoryview]]:
            run, buffer = job
            bounds = itertools.accumulate((size for _index, _at, size in run), initial=0)
            chunks = [buffer[start:end] for start, end in itertools.pairwise(bounds)]
            self._fill(file, run, chunks)
            return run, buffer, chunks

        jobs = ((run, staging.take()) for run in runs)
        with closing(map_ahead(fill, jobs, threads, file.giving_up)) as filled:
            for run, buffer, chunks in filled:
                for (index, at, _size), chunk in zip(run, chunks):
                    target = targets[index]
                    deliver(target.send if type(target) is StagedTarget else target, at, chunk)
                staging.give_back(buffer)
                yield sum(map(len, chunks))

    def _fill(self, file: PositionalFile, run: Run, buffers: list[memoryview]) -> None:
        """Read each chunk of a run into its buffer, and verify it."""
        first_index, first_at, _size = run[0]
        position = self.offsets[first_index] + first_at
        if file.read_at(position, buffers) < sum(map(len, buffers)):
            self._fail(file, "it has been cut short since it was opened")
        if self._hashes_reads and (problem := self._mismatch(run, buffers)):
            self._fail(file, problem)

    def _mismatch(self, run: Run, chunks: list[memoryview]) -> str | None:
        """Compare the chunks of a run with their checksums, and describe the first that differs."""
        for (index, at, _size), chunk in zip(run, chunks):
            start = (self.first_chunk[index] + at // CHUNK) * CHECKSUM_SIZE
            if xxh3_64_digest(chunk) != self.checksums[start : start + CHECKSUM_SIZE]:
                return f"the tensor {self.blocks[index].key!r} does not match its checksum"
        return None

    def _fail(self, file: PositionalFile, problem: str) -> NoReturn:
        """Report bytes that do not fit the header: as damage, unless they are those of a newer file."""
        self._require_same_header(file)
        file.require_unchanged()
        raise damaged(self.label, problem)

    def _require_one_version(self, file: PositionalFile) -> None:
        """Make sure that what was read belongs to the header. Checksums show it, where they are compared."""
        if self._hashes_reads:
            return
        if self.checksums:  # the header then starts with a digest, which tells one file from another
            self._require_same_header(file)
        file.require_unchanged()

    def _require_same_header(self, file: PositionalFile) -> None:
        present_start = memoryview(bytearray(len(self.header_start)))
        count = file.read_at(self.header_position, [present_start])
        if present_start[:count] != self.header_start[:count]:
            raise replaced(self.label)


@lru_cache(maxsize=256)  # a model has many blocks, of few sizes
def _chunk_spans(nbytes: int) -> list[tuple[int, int]]:
    """Return the offset and the size of each chunk of a block."""
    return [(at, min(CHUNK, nbytes - at)) for at in range(0, nbytes, CHUNK)]


def verify_blocks(graph: Graph) -> None:
    """Read every block, for the sake of its checksums."""
    graph.source.verify(range(len(graph.blocks)))
