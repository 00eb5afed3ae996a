"""fsspec URLs: ranged reads, uploads that finish or change nothing, and errors without secrets."""

import contextlib
import io
import os
import re
import tempfile
import urllib.parse
from collections.abc import Iterator
from typing import IO, Any, TypeGuard

from graphser.errors import FormatError, GraphserError, SaveError
from graphser.graph import CHUNK

Options = dict[str, Any] | None

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")  # fsspec chains protocols, as in simplecache::s3://
_LOGIN = re.compile(r"(?<=://)([^/\s]*|[^/:\s]*:(?!\d+/)\S*)@")  # a password may hold a slash
_QUERY = re.compile(r"(://[^?\s]*)\?[^\s'\"]*")
# For each protocol, the extra of graphser that installs its driver.
_EXTRAS = {"s3": "s3", "s3a": "s3", "http": "remote", "https": "remote"}


def is_url(location: object) -> TypeGuard[str]:
    return isinstance(location, str) and _URL.match(location) is not None


def without_credentials(text: str) -> str:
    """Take the user, the password and the query, which may be a signature, out of every URL in a text."""
    return _QUERY.sub(r"\1", _LOGIN.sub("", text))


def local_path(location: Any) -> Any:
    """Return the path that a `file://` URL stands for, and any other location as it is."""
    if not (isinstance(location, str) and location.startswith("file://")):
        return location
    _system, path = _file_system(location, None)
    return path


def _is_http(url: str) -> bool:
    """Tell whether a URL is one of the web, which quotes its path and may have a query. Others do neither."""
    return re.match(r"(\w+::)*https?://", url) is not None


def file_name(url: str) -> str:
    """Return the last part of a URL's path."""
    if _is_http(url):
        return urllib.parse.unquote(url.partition("?")[0].rpartition("/")[2])
    return url.rpartition("/")[2]


def with_file_name(url: str, name: str) -> str:
    """Return the URL of the file with this name in the same folder. A query may grant access, and stays."""
    if _is_http(url):
        path, mark, query = url.partition("?")
        return f"{path.rpartition('/')[0]}/{urllib.parse.quote(name)}{mark}{query}"
    return f"{url.rpartition('/')[0]}/{name}"


def is_same_object(first: str, second: str) -> bool:
    """Tell whether two locations are spellings of one URL, as `s3a://a/b` and `simplecache::s3://a/b` are."""

    def identity(location: str) -> tuple[type, str]:
        innermost = location.rpartition("::")[2]
        with _explained(FormatError, "read", location):
            from fsspec.core import get_filesystem_class, split_protocol, strip_protocol

            return get_filesystem_class(split_protocol(innermost)[0]), strip_protocol(innermost)

    return identity(first) == identity(second)


@contextlib.contextmanager
def uploading(url: str, options: Options) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of the object only if the block succeeds."""
    with _explained(SaveError, "write", url):
        if url.endswith("/"):
            raise IsADirectoryError("it names a folder; add the name of a file, such as model.gser")
        # A transaction takes in all that is written through its file system, so this one is not shared.
        system, path = _file_system(url, {**(options or {}), "skip_instance_cache": True})
        with system.transaction, system.open(path, "wb") as file:
            yield file
        shared_system, _path = _file_system(url, options)
        shared_system.invalidate_cache(path)


def remove_url(url: str, options: Options) -> None:
    with _explained(SaveError, "remove", url), contextlib.suppress(FileNotFoundError):
        system, path = _file_system(url, options)
        system.rm_file(path)


class RemoteFile(io.RawIOBase):
    """An object at a URL as a seekable file, which fetches just the bytes that are read.

    From a server without ranges, it downloads all up to those bytes into a temporary file.
    """

    def __init__(self, url: str, options: Options) -> None:
        self._url = url
        self._position = 0
        self._stack = contextlib.ExitStack()
        self._received: IO[bytes] | None = None  # that temporary file, once it is needed
        with _explained(FormatError, "read", url):
            self._system, self._path = _file_system(url, options)
            self._system.invalidate_cache(self._path)  # another process may have replaced the object
            self._file = self._stack.enter_context(self._system.open(self._path, "rb", cache_type="none"))
            try:
                self._size = self._file.seek(0, os.SEEK_END)
            except ValueError:  # the server tells no size, so only the end of the download does
                self._size = self._download(None).tell()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        end = self._size if size < 0 else min(start + size, self._size)
        with _explained(FormatError, "read", self._url):
            data = self._fetch(start, end) if start < end else b""
        self._position += len(data)
        return data

    def close(self) -> None:
        super().close()
        self._stack.close()

    def _fetch(self, start: int, end: int) -> bytes:
        if self._received is None:
            with contextlib.suppress(ValueError):  # how fsspec says that a server ignores ranges
                self._file.seek(start)
                return self._file.read(end - start)
        received = self._download(end)
        received.seek(start)
        return received.read(end - start)

    def _download(self, end: int | None) -> IO[bytes]:
        """Stream the object into a temporary file, at least up to `end`."""
        if self._received is None:
            self._file = self._stack.enter_context(self._system.open(self._path, "rb", block_size=0))
            self._received = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._received.seek(0, os.SEEK_END)
        while end is None or self._received.tell() < end:
            data = self._file.read(CHUNK)
            if not data:
                break
            self._received.write(data)
        return self._received


def _file_system(url: str, options: Options) -> tuple[Any, str]:
    """Return the file system for a URL, and the path within it."""
    from fsspec.core import url_to_fs

    return url_to_fs(url, **(options or {}))


@contextlib.contextmanager
def _explained(kind: type[GraphserError], verb: str, url: str) -> Iterator[None]:
    """Turn any error of a file system into one of graphser's, without the URL's secrets.

    The original may quote the whole URL, so it is not chained.
    """
    try:
        yield
    except GraphserError:
        raise
    except Exception as error:
        reason = without_credentials(_reason(error, url))
        for login in _LOGIN.findall(url):
            for secret in re.findall(r"[^:/@]{4,}", login):
                reason = reason.replace(secret, "***")
        raise kind(f"Cannot {verb} {without_credentials(url)!r}: {reason}") from None


def _reason(error: BaseException, url: str) -> str:
    """Say what went wrong, and what to do about it."""
    if isinstance(error, ImportError):
        protocols = re.findall(r"(\w+)(?=::|://)", url)
        for protocol in protocols:
            if protocol in _EXTRAS:
                return f"a package is missing. Install it with: pip install 'graphser[{_EXTRAS[protocol]}]'"
        return (
            f"a package is missing. Install 'graphser[remote]' and the driver that fsspec asks for: {error}"
        )
    if isinstance(error, NotImplementedError):
        return "this kind of URL does not support that. Use a path, or object storage such as s3://."
    if isinstance(error, FileNotFoundError) and error.__cause__:  # over HTTP, it stands for any failure
        error = error.__cause__
    what = "it does not exist" if isinstance(error, FileNotFoundError) else type(error).__name__
    return f"{what} ({error}). Check the URL, the connection and the credentials in storage_options."
