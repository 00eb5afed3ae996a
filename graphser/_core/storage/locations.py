"""The places that a graph is read from: paths, URLs and binary files."""

import contextlib
import dataclasses
import io
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

from graphser._core.storage import reader, remote
from graphser._core.storage.addresses import (
    InvalidSourceError,
    absolute_location,
    beside,
    is_same_file,
    require_valid_path,
)
from graphser._core.storage.bases import Base, BorrowingSource
from graphser._core.storage.reader import OpenFile
from graphser._terminal import warn
from graphser.errors import FormatError
from graphser.graph import Graph
from graphser.graph.limits import MAX_BASES

Location = str | os.PathLike[str] | IO[bytes]


@contextlib.contextmanager
def open_file(source: Location, storage_options: dict[str, Any] | None = None) -> Iterator[OpenFile]:
    """Open a path or URL, or take a stream.

    Inside the block, values come from the file that was opened, even if the path is replaced.
    Afterwards the path is opened again when they are wanted.
    """
    if not isinstance(source, str | os.PathLike):
        yield _from_stream(source)
        return
    require_valid_path(source, InvalidSourceError)
    label = label_of(remote.local_path(source))
    location = absolute_location(source)
    local = not remote.is_url(location)
    open_again = partial(_open_path, location, label) if local else _url_opener(location, storage_options)

    with open_again() as file:
        if not file.seekable():  # a pipe
            yield _from_bytes(file.read(), label)
            return

        def opener() -> contextlib.AbstractContextManager[IO[bytes]]:
            return open_again() if file.closed else contextlib.nullcontext(file)

        yield OpenFile(file, label, opener, location, local)


@contextlib.contextmanager
def open_graph(source: Location, storage_options: dict[str, Any] | None = None) -> Iterator[Graph]:
    """Yield the graph of a source, whose file stays open for the block."""
    with open_file(source, storage_options) as opened:
        yield read_graph(opened, storage_options)


def read_graph(
    opened: OpenFile, storage_options: dict[str, Any] | None = None, borrowers: tuple[str | None, ...] = ()
) -> Graph:
    """Read the graph of an open file. `borrowers` are the locations of the files whose base it is."""

    def open_base(name: str) -> Base:
        if opened.location is None:
            raise FormatError("It was not read from a path or URL, so it has no folder to look in.")
        return open_base_file(beside(opened.location, name), storage_options, (*borrowers, opened.location))

    return reader.read(opened, open_base)


def with_base(graph: Graph, base: Location | None, storage_options: dict[str, Any] | None) -> Graph:
    """Return a graph that takes what it borrows from a given base, and not from the one beside its file."""
    if base is None:
        return graph
    if not isinstance(graph.source, BorrowingSource):
        warn("This file is whole and needs no base, so base= had no effect.")
        return graph
    source = graph.source.with_base(lambda: open_base_file(base, storage_options, ()))
    return dataclasses.replace(graph, source=source)


def open_base_file(
    base: Location, storage_options: dict[str, Any] | None, borrowers: tuple[str | None, ...]
) -> Base:
    with open_file(base, storage_options) as opened:
        if any(is_same_file(opened.location, borrower) for borrower in borrowers):
            raise FormatError(f"{opened.label} cannot be its own base.")
        if len(borrowers) > MAX_BASES:
            raise FormatError(f"It rests on more than {MAX_BASES} bases.")
        return Base(read_graph(opened, storage_options, borrowers), opened.location, opened.label)


def graph_from_bytes(data: bytes | bytearray | memoryview) -> Graph:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise FormatError(f"loads takes the bytes that dumps returned, not a {type(data).__name__}.")
    return read_graph(_from_bytes(data, "The data"))


def _from_bytes(data: bytes | bytearray | memoryview, label: str) -> OpenFile:
    file = io.BytesIO(data)
    return OpenFile(file, label, lambda: contextlib.nullcontext(file))


def _from_stream(file: Any) -> OpenFile:
    """Take a file that the caller has opened, and will close, from its position on."""
    if not hasattr(file, "read") or isinstance(file, io.TextIOBase):
        raise FormatError(
            f"Cannot load from a {type(file).__name__}. "
            'Pass a path, a URL or a file opened with "rb"; for bytes, use loads.'
        )
    label = label_of(file)
    if not (hasattr(file, "seekable") and file.seekable()):
        return _from_bytes(file.read(), label)
    if position := file.tell():
        if not file.read(1):
            raise FormatError(f"{label} is at its end. Rewind it with seek(0).")
        file.seek(position)

    def opener() -> contextlib.AbstractContextManager[IO[bytes]]:
        if file.closed:
            raise FormatError(
                f"{label} was closed before its values were read. Keep it open, or pass a path."
            )
        return contextlib.nullcontext(file)

    return OpenFile(file, label, opener, alone=False)


def _open_path(path: str, label: str) -> IO[bytes]:
    if os.path.isdir(path):
        raise FormatError(
            f"{label} is a folder. Give the path of a file that graphser.save wrote. "
            "For a sharded checkpoint, use graphser.distributed.load, or inspect the graph.gser in it. "
            "For a Hugging Face folder, use graphser.load_into, or convert with --model."
        )
    try:
        return open(path, "rb")
    except OSError as error:
        raise FormatError(f"Cannot read {label}: {error.strerror}. Check the path.") from error


def _url_opener(url: str, options: remote.Options) -> Callable[[], Any]:
    """Return a function that opens a URL, and can tell later whether it is still the same object."""
    # These are imported late, since a local load needs none of them, and aiohttp is an extra.
    from graphser._core.storage.remote_file import Version

    if remote.is_plain_web_url(url):
        with remote.explained(FormatError, "read", url):
            from graphser._core.storage.web_file import WebFile
        return partial(WebFile, url, options, Version())
    from graphser._core.storage.driver_file import DriverFile

    return partial(DriverFile, url, options, Version())


def label_of(location: Any) -> str:
    """Return what error messages call a location."""
    name = location if isinstance(location, str | os.PathLike) else getattr(location, "name", None)
    if not isinstance(name, str | os.PathLike):
        return "the stream"
    return repr(remote.without_credentials(os.fsdecode(name)))
