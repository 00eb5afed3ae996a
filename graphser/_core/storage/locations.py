"""The places that a graph is written to and read from: paths, URLs and binary files."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import IO, Any

from graphser._core.storage import reader, remote, writer
from graphser._core.storage.atomic import replacing_file
from graphser.errors import FormatError, SaveError
from graphser.graph import Graph

Location = str | os.PathLike[str] | IO[bytes]


def store_graph(
    graph: Graph, target: Location, *, durable: bool, storage_options: dict[str, Any] | None
) -> None:
    """Write a graph. A path is replaced in one step."""
    target = remote.local_path(target)
    try:
        if remote.is_url(target):
            with remote.uploading(target, storage_options) as file:
                writer.write(graph, file, rewritable=False)
        elif isinstance(target, str | os.PathLike):
            _store_at_path(graph, os.path.expanduser(target), durable)
        elif hasattr(target, "write") and not isinstance(target, io.TextIOBase):
            # Other files may claim to seek and yet only append, as gzip's and those opened with "a" do.
            writer.write(graph, target, rewritable=type(target) is io.BytesIO)
        else:
            raise SaveError(
                f"Cannot save to a {type(target).__name__}. Call save(model, target) with a path, "
                'a URL or a file opened with "wb".'
            )
    except OSError as error:
        raise SaveError(f"Cannot write {_label(target)}: {error.strerror or error}.") from error


def _store_at_path(graph: Graph, path: str, durable: bool) -> None:
    if os.path.isdir(path) or not os.path.basename(path):
        raise SaveError(f"{path!r} is a folder. Give the name of a file, such as model.gser.")
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device cannot be replaced
        with open(path, "wb") as stream:
            writer.write(graph, stream, rewritable=False)
        return
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder):
        raise SaveError(f"Cannot write {path!r}: the folder {folder!r} does not exist. Create it first.")
    data_size = sum(block.nbytes for block in graph.blocks)
    with replacing_file(path, durable=durable, at_least=data_size) as file:
        writer.write(graph, file, rewritable=True)


@contextlib.contextmanager
def open_graph(source: Location, storage_options: dict[str, Any] | None = None) -> Iterator[Graph]:
    """Yield the graph of a source.

    Inside the block its values come from the file that was opened, even if the path is replaced.
    Afterwards the path is opened again when they are wanted.
    """
    if not isinstance(source, str | os.PathLike):
        yield _from_stream(source)
        return
    location = remote.local_path(source)
    label = _label(location)
    local = not remote.is_url(location)
    if local:
        location = os.path.abspath(os.path.expanduser(location))  # the working directory may change meanwhile

    def open_again() -> Any:
        return _open_path(location, label) if local else remote.RemoteFile(location, storage_options)

    with open_again() as file:
        if not file.seekable():  # a pipe
            yield graph_from_bytes(file.read(), label)
            return

        def opener() -> contextlib.AbstractContextManager[IO[bytes]]:
            return open_again() if file.closed else contextlib.nullcontext(file)

        yield reader.read(file, label, opener, local=local)


def graph_to_bytes(graph: Graph) -> bytes:
    file = io.BytesIO()
    writer.write(graph, file, rewritable=True)
    return file.getvalue()


def graph_from_bytes(data: bytes | bytearray | memoryview, label: str = "The data") -> Graph:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise FormatError(f"loads takes the bytes that dumps returned, not a {type(data).__name__}.")
    file = io.BytesIO(data)
    return reader.read(file, label, lambda: contextlib.nullcontext(file), local=False)


def _from_stream(file: Any) -> Graph:
    """Read a graph from the position of a file that the caller has opened, and will close."""
    if not hasattr(file, "read") or isinstance(file, io.TextIOBase):
        raise FormatError(
            f"Cannot load from a {type(file).__name__}. "
            'Pass a path, a URL or a file opened with "rb"; for bytes, use loads.'
        )
    label = _label(file)
    if not (hasattr(file, "seekable") and file.seekable()):
        return graph_from_bytes(file.read(), label)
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

    return reader.read(file, label, opener, local=False, alone=False)


def _open_path(path: str, label: str) -> IO[bytes]:
    if os.path.isdir(path):
        raise FormatError(
            f"{label} is a folder. Give the path of a file that graphser.save wrote. "
            "For a sharded checkpoint, use graphser.distributed.load, or inspect the graph.gser in it."
        )
    try:
        return open(path, "rb")
    except OSError as error:
        raise FormatError(f"Cannot read {label}: {error.strerror}. Check the path.") from error


def _label(location: Any) -> str:
    """Return what error messages call a location."""
    name = location if isinstance(location, str | os.PathLike) else getattr(location, "name", None)
    if not isinstance(name, str | os.PathLike):
        return "the stream"
    return repr(remote.without_credentials(os.fsdecode(name)))
