"""The places that a graph is written to and read from: paths, URLs and binary files."""

import contextlib
import dataclasses
import io
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

from graphser._core.storage import reader, remote, writer
from graphser._core.storage.addresses import (
    InvalidSourceError,
    InvalidTargetError,
    absolute_location,
    beside,
    file_name,
    is_same_file,
    require_valid_path,
)
from graphser._core.storage.atomic import replacing_file
from graphser._core.storage.bases import Base, BorrowingSource, bases_of, choose_loans
from graphser._core.storage.header import Loans, is_plain_name
from graphser._core.storage.reader import OpenFile
from graphser._terminal import warn
from graphser.errors import FormatError, SaveError
from graphser.graph import Graph
from graphser.graph.limits import MAX_BASES

Location = str | os.PathLike[str] | IO[bytes]


def store_graph(
    graph: Graph,
    target: Location,
    *,
    durable: bool,
    storage_options: dict[str, Any] | None,
    base: str | os.PathLike[str] | None = None,
) -> None:
    """Write a graph, without the blocks that a `base` has. A path is replaced in one step."""
    require_valid_path(target, InvalidTargetError)
    require_valid_path(base, InvalidTargetError)
    target = remote.local_path(target)
    for present_base in bases_of(graph):
        _refuse_to_overwrite(present_base.location, target)
    loans = None if base is None else _borrow_from_base(graph, target, base, storage_options)
    try:
        if remote.is_url(target):
            with remote.uploading(target, storage_options) as file:
                writer.write(graph, file, rewritable=False, loans=loans)
        elif isinstance(target, str | os.PathLike):
            _store_at_path(graph, os.path.expanduser(target), durable, loans)
        elif hasattr(target, "write") and not isinstance(target, io.TextIOBase):
            # Other files may claim to seek and yet only append, as gzip's and those opened with "a" do.
            writer.write(graph, target, rewritable=type(target) is io.BytesIO, loans=loans)
        else:
            raise SaveError(
                f"Cannot save to a {type(target).__name__}. Call save(model, target) with a path, "
                'a URL or a file opened with "wb".'
            )
    except OSError as error:
        raise SaveError(f"Cannot write {_label(target)}: {error.strerror or error}.") from error


def _store_at_path(graph: Graph, path: str, durable: bool, loans: Loans | None) -> None:
    if os.path.isdir(path) or not os.path.basename(path):
        raise SaveError(f"{path!r} is a folder. Give the name of a file, such as model.gser.")
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device cannot be replaced
        with open(path, "wb") as stream:
            writer.write(graph, stream, rewritable=False, loans=loans)
        return
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder):
        raise SaveError(f"Cannot write {path!r}: the folder {folder!r} does not exist. Create it first.")
    data_size = sum(block.nbytes for block in graph.blocks) - (loans.nbytes if loans else 0)
    with replacing_file(path, durable=durable, at_least=data_size) as file:
        writer.write(graph, file, rewritable=True, loans=loans)


def _borrow_from_base(
    graph: Graph, target: Any, base: Any, storage_options: dict[str, Any] | None
) -> Loans | None:
    """Choose what a file that is about to be written leaves to its base."""
    if not isinstance(base, str | os.PathLike):
        raise SaveError(f"base= takes the path or URL of a graphser file, not a {type(base).__name__}.")
    name = file_name(absolute_location(base))
    if not is_plain_name(name):
        raise SaveError(f"A file cannot refer to a base named {name!r}. Give the base a plainer name.")
    _refuse_to_overwrite(absolute_location(base), target)
    try:
        opened = _open_base(base, storage_options, ())
        further = bases_of(opened.graph)
        loans = choose_loans(graph, opened.graph)
    except FormatError as error:
        raise SaveError(f"Cannot save against this base. {error}") from error
    for each in further:
        _refuse_to_overwrite(each.location, target)
    if len(further) >= MAX_BASES:
        raise SaveError(
            f"{opened.label} rests on {MAX_BASES} bases already. Make it whole with graphser convert."
        )
    if not loans:
        warn(f"The base {opened.label} has none of these tensors, so the file is whole.")
        return None
    if isinstance(target, str | os.PathLike) and file_name(absolute_location(target)) == name:
        warn(f"The file and its base are both named {name!r}, so a load will always need base=.")
    return Loans(name, loans)


def _refuse_to_overwrite(base: str | None, target: Any) -> None:
    path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
    if isinstance(path, str | os.PathLike) and is_same_file(base, absolute_location(path)):
        raise SaveError(
            f"Cannot write {_label(target)}: it is the base of what is being saved. Give another name."
        )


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
    label = _label(remote.local_path(source))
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
        return _open_base(beside(opened.location, name), storage_options, (*borrowers, opened.location))

    return reader.read(opened, open_base)


def with_base(graph: Graph, base: Location | None, storage_options: dict[str, Any] | None) -> Graph:
    """Return a graph that takes what it borrows from a given base, and not from the one beside its file."""
    if base is None:
        return graph
    if not isinstance(graph.source, BorrowingSource):
        warn("This file is whole and needs no base, so base= had no effect.")
        return graph
    source = graph.source.with_base(lambda: _open_base(base, storage_options, ()))
    return dataclasses.replace(graph, source=source)


def _open_base(
    base: Location, storage_options: dict[str, Any] | None, borrowers: tuple[str | None, ...]
) -> Base:
    with open_file(base, storage_options) as opened:
        if any(is_same_file(opened.location, borrower) for borrower in borrowers):
            raise FormatError(f"{opened.label} cannot be its own base.")
        if len(borrowers) > MAX_BASES:
            raise FormatError(f"It rests on more than {MAX_BASES} bases.")
        return Base(read_graph(opened, storage_options, borrowers), opened.location, opened.label)


def graph_to_bytes(graph: Graph) -> bytes:
    file = io.BytesIO()
    writer.write(graph, file, rewritable=True)
    return file.getvalue()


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
    label = _label(file)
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


def _label(location: Any) -> str:
    """Return what error messages call a location."""
    name = location if isinstance(location, str | os.PathLike) else getattr(location, "name", None)
    if not isinstance(name, str | os.PathLike):
        return "the stream"
    return repr(remote.without_credentials(os.fsdecode(name)))
