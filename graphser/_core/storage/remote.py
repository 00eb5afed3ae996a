"""fsspec URLs: how they are spelled, uploads that finish or change nothing, and errors without secrets."""

import contextlib
import os
import re
import urllib.parse
from collections.abc import Iterator
from typing import IO, Any, TypeGuard

from graphser.errors import FormatError, GraphserError, SaveError

Options = dict[str, Any] | None

# These are not compiled here, since a local load needs none of them.
_URL = r"(\w+::)*[A-Za-z][\w+.-]+://"  # fsspec chains protocols, as in simplecache::s3://
_LOGIN = r"(?<=://)([^/\s]*|[^/:\s]*:(?!\d+/)\S*)@"  # a password may hold a slash
_WEB = r"(?:^|::)(https?)://"
# For each protocol, the extra of graphser that installs its driver.
_EXTRAS = {"s3": "s3", "s3a": "s3", "http": "remote", "https": "remote"}


def is_url(location: object) -> TypeGuard[str]:
    return isinstance(location, str) and "://" in location and re.match(_URL, location) is not None


def without_credentials(location: str) -> str:
    """Return a URL without its user, password and query, which may be a signature, and a path as it is."""
    if "://" not in location:
        return location
    # A password may hold a question mark and a query an @, so what may be part of either is left out.
    logins = [login.span() for login in re.finditer(_LOGIN, location)]
    shown = location.partition("?")[0]
    for start, end in reversed(logins):
        shown = shown[:start] + shown[end:]
    return shown


def local_path(location: Any) -> Any:
    """Return the path that a `file://` URL stands for, and any other location as it is."""
    if not (isinstance(location, str) and location.startswith("file://")):
        return location
    from fsspec.core import strip_protocol

    url = re.sub(r"^file://localhost/", "file:///", location)
    return strip_protocol(os.fsdecode(urllib.parse.unquote_to_bytes(os.fsencode(url))))


def web_protocol(url: str) -> str | None:
    """Return "http" or "https" if a URL is read with that, perhaps through a chain of file systems."""
    found = re.search(_WEB, url)
    return found[1] if found else None


def is_plain_web_url(url: str) -> bool:
    """Tell whether a URL is one of HTTP itself. It is no chain then, even if it holds a `::`."""
    return url.startswith(("http://", "https://"))


def file_name(url: str) -> str:
    """Return the last part of a URL's path. Only over HTTP is that quoted, and followed by a query."""
    if web_protocol(url):
        return urllib.parse.unquote(url.partition("?")[0].rpartition("/")[2])
    return url.rpartition("/")[2]


def with_file_name(url: str, name: str) -> str:
    """Return the URL of the file with this name in the same folder. A query may grant access, and stays."""
    if web_protocol(url):
        path, mark, query = url.partition("?")
        return f"{path.rpartition('/')[0]}/{urllib.parse.quote(name)}{mark}{query}"
    return f"{url.rpartition('/')[0]}/{name}"


def is_same_object(first: str, second: str) -> bool:
    """Tell whether two locations are spellings of one URL, as `s3a://a/b` and `simplecache::s3://a/b` are."""

    def identity(location: str) -> tuple[type, str]:
        innermost = location if is_plain_web_url(location) else location.rpartition("::")[2]
        with explained(FormatError, "read", location):
            from fsspec.core import get_filesystem_class, split_protocol, strip_protocol

            return get_filesystem_class(split_protocol(innermost)[0]), strip_protocol(innermost)

    return identity(first) == identity(second)


@contextlib.contextmanager
def uploading(url: str, options: Options) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of the object only if the block succeeds."""
    with explained(SaveError, "write", url):
        if url.endswith("/"):
            raise IsADirectoryError("it names a folder; add the name of a file, such as model.gser")
        # A transaction takes in all that is written through its file system, so this one is not shared.
        system, path = file_system(url, {**(options or {}), "skip_instance_cache": True})
        with _open_for_upload(system, path) as file:
            yield file
        shared_system, _path = file_system(url, options)
        shared_system.invalidate_cache(path)


@contextlib.contextmanager
def _open_for_upload(system: Any, path: str) -> Iterator[IO[bytes]]:
    """Yield a file in a transaction, or one that is dropped unclosed after a failure."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(system.transaction)
            file = stack.enter_context(system.open(path, "wb"))
        except NotImplementedError:  # hf:// has no transactions, and uploads a file when it is closed
            stack.close()
            file = stack.enter_context(_closed_only_if_whole(system.open(path, "wb")))
        yield file


@contextlib.contextmanager
def _closed_only_if_whole(file: Any) -> Iterator[IO[bytes]]:
    try:
        yield file
        file.close()
    except BaseException:
        file.closed = True  # or the garbage collector would close it, and so upload a part
        file.discard()
        raise


def remove_url(url: str, options: Options) -> None:
    with explained(SaveError, "remove", url), contextlib.suppress(FileNotFoundError):
        system, path = file_system(url, options)
        system.rm_file(path)


def file_system(url: str, options: Options) -> tuple[Any, str]:
    """Return the file system for a URL, and the path within it."""
    from fsspec.core import url_to_fs

    return url_to_fs(url, **(options or {}))


@contextlib.contextmanager
def explained(kind: type[GraphserError], verb: str, url: str) -> Iterator[None]:
    """Turn any error of a file system into one of graphser's, without the URL's secrets.

    The original may quote the whole URL, so it is not chained.
    """
    try:
        yield
    except GraphserError:
        raise
    except Exception as error:
        raise kind(f"Cannot {verb} {without_credentials(url)!r}: {_reason(error, url)}") from None


def _reason(error: BaseException, url: str) -> str:
    """Say what went wrong, and what to do about it."""
    from http.client import responses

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
    notes = [_without_secrets(note, url) for note in getattr(error, "__notes__", [])]  # on the retries
    if isinstance(error, FileNotFoundError) and error.__cause__:  # over HTTP, it stands for any failure
        error = error.__cause__
    advice = "Check the URL, the connection and the credentials in storage_options."
    status = getattr(error, "status", None)
    if isinstance(status, int) and status >= 400:
        what = f"the server answered {status} {responses.get(status, '')}".rstrip()
        if status == 429 or status >= 500:
            advice = "Try again later."
    else:
        kind = "it does not exist" if isinstance(error, FileNotFoundError) else type(error).__name__
        what = f"{kind} ({_without_secrets(str(error), url)})" if str(error) else kind
    return f"{' '.join([what, *notes])}. {advice}"


def _without_secrets(message: str, url: str) -> str:
    """Take logins and queries out of a driver's message, and whatever it repeats of this URL's."""
    message = without_credentials(message).partition("?")[0]  # nothing tells where a query ends
    secrets = [word for login in re.findall(_LOGIN, url) for word in re.findall(r"[^:/@]{4,}", login)]
    secrets += re.findall(r"[^&=]{6,}", url.partition("?")[2])  # shorter ones are words such as "host"
    for secret in secrets:
        message = message.replace(secret, "***").replace(urllib.parse.unquote(secret), "***")
    return message
