"""Reads an object through its fsspec driver, which brings its own retries and timeouts."""

import os
import threading
from functools import partial
from typing import Any

from graphser._core.storage.pacing import Pacer
from graphser._core.storage.positional import read_exactly
from graphser._core.storage.remote import Options, explained, file_system, web_protocol
from graphser._core.storage.remote_file import RemoteFile
from graphser.errors import FormatError

# What drivers call the details that tell one version of an object from the next.
_VERSION_DETAILS = ("ETag", "etag", "generation", "blob_id")


class DriverFile(RemoteFile):
    """An object of any file system. A driver's file has one position, so each thread borrows its own."""

    def _open(self, options: Options) -> None:
        self._pacer = Pacer(lambda error: None)
        if protocol := web_protocol(self._url):  # as in simplecache::https://, whose driver brings neither
            from graphser._core.storage import web

            options = web.with_defaults(options, protocol)
            self._pacer = Pacer(web.setback_of)
        self._system, self._path = file_system(self._url, options)
        if not self._allows_threads():
            self.read_ahead = 1
        self._turns = threading.Semaphore(self.read_ahead)
        self._idle_files = [self._open_present_version()]

    def _find_size(self) -> int:
        return self._idle_files[0].seek(0, os.SEEK_END)

    def require_unchanged(self) -> None:
        with explained(FormatError, "read", self._url):
            self._open_present_version().close()
        super().require_unchanged()

    def _allows_threads(self) -> bool:
        """Tell whether several files may be read at once. Some drivers, as FTP's, have one connection."""
        is_chained = "::" in self._url.partition("/")[0]
        return not is_chained and (self._system.async_impl or self._url.startswith("hf://"))

    def _open_present_version(self) -> Any:
        self._system.invalidate_cache(self._path)  # another process may have replaced the object
        return self._open_file()

    def _open_file(self) -> Any:
        file = self._pacer.run(partial(self._system.open, self._path, "rb", cache_type="none"))
        self._resources.enter_context(file)
        details = getattr(file, "details", {})
        self._version.observe({name: details.get(name) for name in _VERSION_DETAILS})
        self._version.observe({"size": file.seek(0, os.SEEK_END)})
        return file

    def _fetch(self, start: int, end: int) -> list[bytes]:
        with self._turns:
            try:
                file = self._idle_files.pop()
            except IndexError:
                file = self._open_file()
            try:
                data = self._pacer.run(partial(_read_range, file, start, end))
            except (ConnectionError, TimeoutError):
                raise
            except OSError:  # as s3fs raises when the ETag is no longer the one that it opened
                self.require_unchanged()
                raise
            self._idle_files.append(file)
        return [data] if data else []


def _read_range(file: Any, start: int, end: int) -> bytes:
    size = min(end, file.seek(0, os.SEEK_END)) - start
    if size <= 0:
        return b""
    file.seek(start)
    return read_exactly(file, size)
