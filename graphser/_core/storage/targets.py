"""The places that a graph is written to: paths, URLs and binary files."""

import io
import os
from typing import Any

from graphser._core.storage import remote, writer
from graphser._core.storage.addresses import (
    InvalidTargetError,
    absolute_location,
    file_name,
    is_same_file,
    require_valid_path,
)
from graphser._core.storage.atomic import replacing_file
from graphser._core.storage.bases import bases_of, choose_loans
from graphser._core.storage.header import Loans, is_plain_name
from graphser._core.storage.locations import Location, label_of, open_base_file
from graphser._terminal import warn
from graphser.errors import FormatError, SaveError
from graphser.graph import Graph
from graphser.graph.limits import MAX_BASES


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
        raise SaveError(f"Cannot write {label_of(target)}: {error.strerror or error}.") from error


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
        opened = open_base_file(base, storage_options, ())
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
            f"Cannot write {label_of(target)}: it is the base of what is being saved. Give another name."
        )


def graph_to_bytes(graph: Graph) -> bytes:
    file = io.BytesIO()
    writer.write(graph, file, rewritable=True)
    return file.getvalue()
