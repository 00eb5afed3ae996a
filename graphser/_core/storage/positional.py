"""Reading an open file by position, which several threads may do at once."""

import abc
import contextlib
import os
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import IO, TypeVar

from graphser._core.storage.threads import map_on_threads, thread_count
from graphser.errors import FormatError
from graphser.graph import CHUNK

Job = TypeVar("Job")
Result = TypeVar("Result")

_BYTES_PER_THREAD = 2 * CHUNK  # less is not worth starting one for a local file


class PositionalFile(abc.ABC):
    """A file that is read by position. Each kind knows how many reads are best made side by side."""

    read_ahead = 1  # how many chunks are worth reading at once for a caller who takes them one by one

    @abc.abstractmethod
    def read_at(self, position: int, buffers: Sequence[memoryview]) -> int:
        """Fill the buffers in turn. Return the count of bytes, which is short only if the file ends."""

    def map_reads(
        self, read: Callable[[Job], Result], jobs: Sequence[Job], nbytes: int
    ) -> Generator[Result, None, None]:
        """As `map`, on as many threads as suit this file, for jobs that read `nbytes` of it in all."""
        yield from map(read, jobs)

    def readers(self, nbytes: int) -> int:
        """Return how many threads suit a read of `nbytes` in all, for a caller who runs them itself."""
        return self.read_ahead

    def giving_up(self) -> contextlib.AbstractContextManager[None]:
        """Return a context within which the reads of other threads end as soon as they can."""
        return contextlib.nullcontext()

    def require_unchanged(self) -> None:  # noqa: B027
        """Raise a `FormatError` if the file's storage tells that it is no longer the one first opened."""


class DescriptorFile(PositionalFile):
    """A local file, which threads read side by side, straight into their buffers."""

    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor = file.fileno()

    def readers(self, nbytes: int) -> int:
        return thread_count(nbytes // _BYTES_PER_THREAD)

    def read_at(self, position: int, buffers: Sequence[memoryview]) -> int:
        count = os.preadv(self._descriptor, buffers, position)
        if count in (0, sum(map(len, buffers))):
            return count
        # A read may stop early without being at the end, as on some network file systems.
        return count + self.read_at(position + count, _unfilled(buffers, count))

    def map_reads(
        self, read: Callable[[Job], Result], jobs: Sequence[Job], nbytes: int
    ) -> Generator[Result, None, None]:
        yield from map_on_threads(read, jobs, nbytes // _BYTES_PER_THREAD)


class SeekingFile(PositionalFile):
    """Any seekable stream. It has one position, so its reads take turns."""

    def __init__(self, file: IO[bytes], lock: threading.Lock) -> None:
        self._file = file
        self._lock = lock

    def read_at(self, position: int, buffers: Sequence[memoryview]) -> int:
        with self._lock:
            before = self._file.tell()  # the stream may be the caller's, who reads on from there
            self._file.seek(position)
            data = read_exactly(self._file, sum(map(len, buffers)))
            self._file.seek(before)
        return scatter([data], buffers)


def by_position(file: IO[bytes], *, local: bool, lock: threading.Lock) -> PositionalFile:
    """Return the best way to read a file by position. All who share a stream must pass the same `lock`."""
    if isinstance(file, PositionalFile):
        return file
    if local and hasattr(os, "preadv"):
        return DescriptorFile(file)
    return SeekingFile(file, lock)


def read_exactly(file: IO[bytes], size: int) -> bytes:
    """Read `size` bytes, or fewer only if the file ends."""
    data = file.read(size)
    while len(data) < size and (more := file.read(size - len(data))):
        data += more
    return data


def scatter(pieces: Iterable[bytes], buffers: Iterable[memoryview]) -> int:
    """Copy consecutive pieces into consecutive buffers, until either run out. Return the count of bytes."""
    remaining = iter(pieces)
    piece = memoryview(b"")
    count = 0
    for buffer in buffers:
        while buffer:
            piece = piece or memoryview(next(remaining, b""))
            if not piece:
                return count
            size = min(len(piece), len(buffer))
            buffer[:size] = piece[:size]
            buffer = buffer[size:]
            piece = piece[size:]
            count += size
    return count


def replaced(label: str) -> FormatError:
    return FormatError(f"{label} has been replaced since its header was read. Load it again.")


def _unfilled(buffers: Sequence[memoryview], filled: int) -> list[memoryview]:
    """Return what is left of consecutive buffers after their first `filled` bytes."""
    rest = []
    for buffer in buffers:
        if filled < len(buffer):
            rest.append(buffer[filled:])
        filled = max(0, filled - len(buffer))
    return rest
