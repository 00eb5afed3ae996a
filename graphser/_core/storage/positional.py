"""Reading an open file by position, which several threads may do at once."""

import abc
import contextlib
import io
import itertools
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import IO, TypeVar

from graphser._core.storage.threads import can_use_threads, thread_count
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
        """As `map`, on as many threads as suit this file, for jobs that read `nbytes` of it in all.

        The results come in order if there are at most `read_ahead` jobs.
        """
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
    """A local file, which threads read side by side, straight into their buffers.

    The system reads ahead only for an open file that is read in order. Threads that took turns on one would
    defeat that, and be slower from the disk than one alone. So each reads one part, through a
    descriptor of its own.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor = file.fileno()
        self._this_thread = threading.local()

    def readers(self, nbytes: int) -> int:
        return thread_count(nbytes // _BYTES_PER_THREAD)

    def read_at(self, position: int, buffers: Sequence[memoryview]) -> int:
        descriptor = getattr(self._this_thread, "descriptor", self._descriptor)
        count = os.preadv(descriptor, buffers, position)
        if count in (0, sum(map(len, buffers))):
            return count
        # A read may stop early without being at the end, as on some network file systems.
        return count + self.read_at(position + count, _unfilled(buffers, count))

    def map_reads(
        self, read: Callable[[Job], Result], jobs: Sequence[Job], nbytes: int
    ) -> Generator[Result, None, None]:
        threads = self.readers(nbytes)
        if threads < 2 or not can_use_threads():
            yield from map(read, jobs)
            return
        bounds = [len(jobs) * number // threads for number in range(threads + 1)]
        with contextlib.ExitStack() as stack:
            started = []
            for start, end in itertools.pairwise(bounds):
                reader = stack.enter_context(self._reading_thread())
                started += [reader.submit(read, job) for job in jobs[start:end]]
            for done in as_completed(started):
                yield done.result()

    @contextlib.contextmanager
    def _reading_thread(self) -> Iterator[ThreadPoolExecutor]:
        """Yield one thread, which has opened the file for itself. At the end its waiting jobs are dropped."""
        with contextlib.ExitStack() as stack:
            descriptor = self._descriptor
            with contextlib.suppress(OSError):  # only Linux has this name, which holds after a rename too
                descriptor = os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY)
                stack.callback(os.close, descriptor)
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)
            thread = ThreadPoolExecutor(1, initializer=self._use_descriptor, initargs=(descriptor,))
            stack.callback(thread.shutdown, cancel_futures=True)
            yield thread

    def _use_descriptor(self, descriptor: int) -> None:
        self._this_thread.descriptor = descriptor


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
        return sum(map(io.BytesIO(data).readinto, buffers))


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
