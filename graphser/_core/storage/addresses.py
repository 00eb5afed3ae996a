"""Paths and URLs alike: their names, their neighbours, and whether two mean one file."""

import os

from graphser._core.storage import remote
from graphser.errors import FormatError, InvalidValueError, SaveError


class InvalidTargetError(SaveError, InvalidValueError):
    """No file can have the path that is to be written. It is a `ValueError` too, as `open` would raise."""


class InvalidSourceError(FormatError, InvalidValueError):
    """The same for a path that is to be read."""


def require_valid_path(location: object, kind: type[InvalidValueError]) -> None:
    """Refuse a path with a NUL. URLs and open files pass."""
    path = remote.local_path(location)
    if isinstance(path, str | os.PathLike) and not remote.is_url(path) and "\0" in os.fsdecode(path):
        raise kind(f"The path {os.fsdecode(path)!r} has a NUL character, which no file's can. Remove it.")


def is_same_file(first: str | None, second: str | None) -> bool:
    if first is None or second is None:
        return False
    if remote.is_url(first) or remote.is_url(second):
        return remote.is_same_object(first, second)
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)


def absolute_location(source: str | os.PathLike[str]) -> str:
    """Return a URL as it is, and a path as one that holds even if the working directory changes."""
    location = remote.local_path(source)
    return location if remote.is_url(location) else os.path.abspath(os.path.expanduser(location))


def file_name(location: str) -> str:
    return remote.file_name(location) if remote.is_url(location) else os.path.basename(location)


def beside(location: str, name: str) -> str:
    """Return the path or URL of the file with this plain name in the folder of another."""
    if remote.is_url(location):
        return remote.with_file_name(location, name)
    return os.path.join(os.path.dirname(location), name)
