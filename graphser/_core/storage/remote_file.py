"""An object at a URL as a file, whose ranges are fetched side by side."""

import abc
import contextlib
import io
import os
from collections.abc import Callable, Generator, Mapping, Sequence

from graphser._core.storage.foreign import SNIFFED_BYTES
from graphser._core.storage.pacing import MOST_REQUESTS, Pacer
from graphser._core.storage.positional import Job, PositionalFile, Result, replaced, scatter
from graphser._core.storage.remote import Options, explained, without_credentials
from graphser._core.storage.threads import abortable_pool, can_use_threads
from graphser.errors import FormatError
from graphser.graph import CHUNK


class Version:
    """What the storage has told of an object, such as its size and ETag, over all the times it was opened.

    A change is not yet an error. Mirrors may give one object different ETags, and checksums know better.
    """

    def __init__(self) -> None:
        self.has_changed = False
        self._first_told: dict[str, object] = {}

    def observe(self, facts: Mapping[str, object]) -> None:
        """Compare facts with what was told before. None stands for one that is not told now."""
        for name, value in facts.items():
            if value is not None and self._first_told.setdefault(name, value) != value:
                self.has_changed = True


class RemoteFile(io.RawIOBase, PositionalFile):
    """A seekable file that fetches just the bytes that are read. A subclass knows how to fetch them."""

    read_ahead = MOST_REQUESTS  # and so the most threads, each of which holds one range at a time

    _pacer: Pacer

    def __init__(self, url: str, options: Options, version: Version) -> None:
        self._url = url
        self._version = version
        self._position = 0
        self._resources = contextlib.ExitStack()
        with explained(FormatError, "read", url):
            self._open(options)
            self._first_bytes = b"".join(self._fetch(0, SNIFFED_BYTES))  # they are read more than once
            self._size = self._find_size()

    @abc.abstractmethod
    def _open(self, options: Options) -> None:
        """Get ready to fetch, and set `_pacer`."""

    @abc.abstractmethod
    def _find_size(self) -> int:
        """Return the object's size. The first fetch has been made, and may have told it."""

    @abc.abstractmethod
    def _fetch(self, start: int, end: int) -> list[bytes]:
        """Return a range in pieces, none of them empty. It is short only if the object ends."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        end = self._size if size < 0 else min(self._position + size, self._size)
        pieces = [self._first_bytes[self._position : end]]
        starts = range(self._position + len(pieces[0]), end, CHUNK)

        def fetch(start: int) -> list[bytes]:
            return self._fetch(start, min(start + CHUNK, end))

        with explained(FormatError, "read", self._url):
            for fetched in self.map_reads(fetch, starts, end - self._position):
                pieces += fetched
        if size < 0:  # only another tool's file is read whole, and that has no checksums
            self.require_unchanged()
        data = b"".join(pieces)
        self._position += len(data)
        return data

    def close(self) -> None:
        super().close()
        self._resources.close()

    def read_at(self, position: int, buffers: Sequence[memoryview]) -> int:
        with explained(FormatError, "read", self._url):
            pieces = self._fetch(position, position + sum(map(len, buffers)))
        return scatter(pieces, buffers)

    def map_reads(
        self, read: Callable[[Job], Result], jobs: Sequence[Job], nbytes: int
    ) -> Generator[Result, None, None]:
        """As `map`, and always in order."""
        threads = min(len(jobs), self.read_ahead)  # they wait for the network, so cores do not count
        if threads < 2 or not can_use_threads():
            yield from map(read, jobs)
            return
        with abortable_pool(threads, self.giving_up) as pool:
            yield from pool.map(read, jobs)

    def giving_up(self) -> contextlib.AbstractContextManager[None]:
        return self._pacer.stopped()  # or an error, or Ctrl-C, would wait for the others' retries

    def require_unchanged(self) -> None:
        if self._version.has_changed:
            raise replaced(repr(without_credentials(self._url)))
