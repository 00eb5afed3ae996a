"""Opens a file of weights, whichever tool wrote it: graphser, safetensors, Hugging Face or `torch.save`."""

import contextlib
import io
import json
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from graphser import _core
from graphser._core import (
    FileKind,
    Location,
    OpenFile,
    absolute_location,
    beside,
    damaged,
    is_plain_name,
    is_url,
    kind_of_file,
    open_file,
    read_graph,
    read_safetensors,
)
from graphser.errors import FormatError, SaveError
from graphser.graph import Graph
from graphser.transfer.stored import Stored

# What a Hugging Face folder calls its weights. The first of these that matches any file decides.
_FOLDER_GLOBS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "*pytorch_model.safetensors",
    "*.safetensors.index*.json",
    "*pytorch_model.bin",
    "*model.safetensors",
    "*model.bin",
    "*.bin.index*.json",
    "*.safetensors",
)


class Contents(NamedTuple):
    """What an open source holds."""

    label: str  # what error messages call it
    entries: dict[Any, Stored]  # of the saved dict, list or tuple; any other object has the key ""
    root: Stored | None  # the saved object; None if it is spread over shards
    graph: Graph | None = None  # only of a graphser file


@contextlib.contextmanager
def open_contents(source: Location | Graph) -> Iterator[Contents]:
    """Open a source of any kind, and read none of its tensors yet."""
    if isinstance(source, Graph):
        yield _contents("The graph", source, is_foreign=False)
        return
    with open_file(_file_in(source)) as opened:
        kind = kind_of_file(opened.peek())
        if kind is FileKind.JSON and opened.location is not None:
            yield _read_shards(opened, opened.location)
        elif kind in (FileKind.SAFETENSORS, FileKind.TORCH):
            yield _contents(opened.label, _read_foreign(opened), is_foreign=True)
        else:  # for anything but a graphser file, the error says what it is
            yield _contents(opened.label, read_graph(opened), is_foreign=False)


def _contents(label: str, graph: Graph, *, is_foreign: bool) -> Contents:
    root = Stored(graph, graph.root)
    return Contents(label, root.entries() or {"": root}, root, None if is_foreign else graph)


def _file_in(source: Location) -> Location:
    """Return the weights or the index of a Hugging Face folder, and any other source as it is."""
    if not isinstance(source, str | os.PathLike):
        return source
    location = absolute_location(source)
    folder = Path(location)
    if is_url(location) or not os.path.isdir(folder) or (folder / "graph.gser").exists():
        return source
    for glob in _FOLDER_GLOBS:
        files = sorted(path for path in folder.glob(glob) if not path.name.startswith("."))
        if len(files) > 1:
            names = ", ".join(path.name for path in files)
            raise FormatError(
                f"The folder {location!r} has several files of weights: {names}. Give one of them."
            )
        if files and re.search(r"-\d+-of-\d+\.", files[0].name):
            raise FormatError(
                f"The folder {location!r} has a shard, but no index of shards. Download it again."
            )
        if files:
            return files[0]
    raise FormatError(
        f"{location!r} is a folder without model.safetensors, pytorch_model.bin or an index of shards. "
        "Give the path of a file."
    )


def _read_shards(index: OpenFile, location: str) -> Contents:
    """Read an index, and the header of each shard that it names."""
    try:
        shard_names = dict(json.loads(index.file.read())["weight_map"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise FormatError(
            f"{index.label} is not an index of shards, or is damaged ({error!r}). Give the model's folder."
        ) from error
    shards: dict[str, dict[Any, Stored]] = {}
    entries = {}
    for key, name in shard_names.items():
        if not (isinstance(name, str) and is_plain_name(name)):
            raise FormatError(f"{index.label} names the shard {name!r}, which is not a file beside it.")
        if name not in shards:
            with open_file(beside(location, name)) as opened:
                shards[name] = _contents(opened.label, _read_foreign(opened), is_foreign=True).entries
        if key not in shards[name]:
            raise damaged(index.label, f"the shard {name!r} lacks {key!r}")
        entries[key] = shards[name][key]
    return Contents(index.label, entries, None)


def _read_foreign(opened: OpenFile) -> Graph:
    if kind_of_file(opened.peek()) is not FileKind.TORCH:
        return read_safetensors(opened)
    try:
        return _core.Walker(live=True).walk(_load_weights_only(opened))
    except SaveError as error:
        raise FormatError(
            f"{opened.label} holds values that graphser cannot read, at {', '.join(error.paths)}. "
            "Load it with torch.load, and save the weights alone."
        ) from error


def _load_weights_only(opened: OpenFile) -> Any:
    """Load a file of `torch.save`. A local one is mapped, unless it is too old for that."""
    import torch  # late, since a safetensors file is listed without it

    can_map = opened.local and opened.peek().startswith(b"PK")
    file = str(opened.location) if can_map else io.BytesIO(opened.file.read())
    try:
        with warnings.catch_warnings():
            # torch warns that it is going to load TorchScript, just before it refuses to.
            warnings.filterwarnings("ignore", ".*TorchScript")
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return torch.load(file, map_location="cpu", weights_only=True, mmap=can_map)
    except Exception as error:
        # torch's own message advises to switch weights_only off, so it is not chained.
        raise _explain_refusal(opened.label, error) from None


def _explain_refusal(label: str, error: Exception) -> FormatError:
    how_to_convert = (
        "If you trust the file, convert it once where its classes can be imported: "
        'graphser.save(torch.load(path, weights_only=False), "model.gser").'
    )
    text = str(error)
    if found := re.search(r"GLOBAL (\S+)", text):
        return FormatError(
            f"{label} is a pickle of more than weights, such as a whole model: it names {found[1]}. "
            f"graphser reads only what weights_only=True allows. {how_to_convert}"
        )
    if "TorchScript" in text:
        return FormatError(
            f"{label} is TorchScript, which is code. If you trust the file, convert its weights once: "
            'graphser.save(torch.jit.load(path).state_dict(), "weights.gser").'
        )
    if "Unsupported operand" in text:
        return FormatError(
            f"{label} is a pickle of a newer protocol than weights_only=True reads, or is damaged. "
            f"{how_to_convert}"
        )
    reason = text.rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
    return FormatError(
        f"{label} is damaged, or torch.load cannot read it with weights_only=True "
        f"({type(error).__name__}: {reason[:200]}). Copy or download it again. {how_to_convert}"
    )
