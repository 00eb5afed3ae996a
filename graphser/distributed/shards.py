"""Writes, checks and reads the shards in a checkpoint's folder.

    checkpoint/
      graph.gser        the graph, with the manifest in its metadata
      shards-3f9c…/     one safetensors file for each rank

`torch.distributed.checkpoint` (DCP) does the writing and reading. It notices neither a missing shard nor a
flipped bit, so the manifest lists the files with their checksums.
"""

import contextlib
import importlib.util
import math
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import torch.distributed.checkpoint as dcp
from torch import Tensor
from xxhash import xxh3_64

from graphser._core import damaged, sync_folder
from graphser.distributed.fsdp import Unit
from graphser.distributed.ranks import Ranks
from graphser.errors import FormatError, GraphserError, SaveError
from graphser.graph import CHUNK, Graph

GRAPH_FILE = "graph.gser"
MANIFEST_KEY = "graphser.distributed"  # in that file's metadata
KEY_ATTRIBUTE = "_graphser_shard"  # of a placeholder: the key under which the shards hold its values
_FOLDER_NAME = re.compile(r"shards-[0-9a-f]{16}")


class Manifest(NamedTuple):
    """What a checkpoint's graph says of its shards. Files store the names of these fields."""

    folder: str  # the name of the shards' folder
    checksums: dict[str, str]  # by the name of the file
    dims: dict[str, int | None]  # by key: a dimension along which the tensor was sharded, if any
    units: list[Unit]

    @classmethod
    def of(cls, graph: Graph, checkpoint: Path) -> Self:
        stored = graph.metadata.get(MANIFEST_KEY)
        if not (isinstance(stored, dict) and stored.keys() >= set(cls._fields)):
            path = str(checkpoint / GRAPH_FILE)
            raise FormatError(f"{path!r} lists no shards. Load it with graphser.load.")
        return cls(*(stored[field] for field in cls._fields))


class StoredShards(NamedTuple):
    """A folder of shards that agrees with its manifest."""

    folder: Path
    manifest: Manifest


def is_placeholder(tensor: Tensor) -> bool:
    """Tell whether a tensor stands for one whose values are in the shards."""
    return KEY_ATTRIBUTE in vars(tensor)


# Writing.


def make_fresh_folder(checkpoint: Path) -> Path:
    """Make a folder for new shards, beside any that the previous checkpoint still needs."""
    folder = checkpoint / f"shards-{os.urandom(8).hex()}"
    checkpoint.mkdir(exist_ok=True)
    folder.mkdir()
    return folder


def write(tensors: dict[str, Tensor], folder: Path, ranks: Ranks) -> dict[str, str]:
    """Write every rank's shards, and return the checksums of all files. This is a collective."""
    ranks.run_on_all(lambda: _require_visible(folder))
    with _dcp_errors_as(SaveError):
        # Without save_distributed, all ranks would write to one file and report success.
        dcp.save(tensors, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True))
    files = ranks.run_on_first(lambda: _finish_folder(tensors, folder))
    own = ranks.run_on_all(lambda: {file: _checksum(folder / file) for file in ranks.own_share(files)})
    checksums: dict[str, str] = {}
    for share in ranks.gather(own):
        checksums.update(share)
    return {file: checksums[file] for file in files}


def remove_other_folders(kept: Path) -> None:
    """Remove the shards of the previous checkpoint, and of saves that were cut short."""
    for folder in kept.parent.iterdir():
        if folder != kept and _FOLDER_NAME.fullmatch(folder.name):
            shutil.rmtree(folder, ignore_errors=True)


def _require_visible(folder: Path) -> None:
    if not folder.is_dir():
        raise SaveError(f"This rank cannot see {str(folder.parent)!r}. Save to a file system that all share.")


def _finish_folder(tensors: dict[str, Tensor], folder: Path) -> list[str]:
    """Check that the written shards hold all of each tensor, flush the folder, and list its files."""
    with _dcp_errors_as(SaveError):
        stored = dcp.HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata
    for key, tensor in tensors.items():
        chunks = getattr(stored.get(key), "chunks", ())
        if sum(math.prod(chunk.sizes) for chunk in chunks) != tensor.numel():
            raise SaveError(
                f"The shards of {key!r} do not add up to it. Save to a file system that all share."
            )
    sync_folder(str(folder))
    return sorted(os.listdir(folder))


# Reading.


def find(checkpoint: Path, manifest: Manifest) -> StoredShards:
    """Find the folder of the shards, and check that it holds those in the manifest and no others."""
    label = repr(str(checkpoint))
    name = manifest.folder
    if not _FOLDER_NAME.fullmatch(name):  # so that a file cannot lead out of its checkpoint
        raise damaged(label, f"{name!r} is not the name of a folder of shards")
    folder = checkpoint / name
    present = set(os.listdir(folder)) if folder.is_dir() else set()
    if missing := manifest.checksums.keys() - present:
        raise damaged(label, f"the shard {min(missing)!r} is missing from {name}")
    unlisted = present - manifest.checksums.keys()
    if stray := [file for file in unlisted if file.endswith(".safetensors")]:  # DCP would read them too
        raise FormatError(f"{label} holds {name}/{min(stray)}, which is not one of its shards. Move it away.")
    return StoredShards(folder, manifest)


def verify(stored: StoredShards, ranks: Ranks) -> None:
    """Check this rank's share of the files against their checksums."""
    checksums = stored.manifest.checksums
    for file in ranks.own_share(list(checksums)):
        if _checksum(stored.folder / file) != checksums[file]:
            raise damaged(repr(str(stored.folder.parent)), f"the shard {file!r} does not match its checksum")


def read(targets: dict[str, list[Tensor]], folder: Path) -> None:
    """Fill the tensors under each key with its values, or with this rank's part of them."""
    # DCP fills one tensor for each key, so a key with several takes several rounds.
    for position in range(max(map(len, targets.values()), default=0)):
        this_round = {key: tensors[position] for key, tensors in targets.items() if position < len(tensors)}
        with _dcp_errors_as(FormatError), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(this_round, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)


def _checksum(path: Path) -> str:
    digest = xxh3_64()
    with open(path, "rb") as file:
        while chunk := file.read(CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


@contextlib.contextmanager
def _dcp_errors_as(error_class: type[GraphserError]) -> Iterator[None]:
    """Raise this class of error if DCP fails in the block, or lacks safetensors."""
    if not importlib.util.find_spec("safetensors"):
        raise error_class("Shards need safetensors. Install it with: pip install 'graphser[distributed]'")
    try:
        yield
    except dcp.CheckpointException as error:  # not an Exception
        rank = min(error.failures)
        cause, _traceback = error.failures[rank]
        raise error_class(f"torch.distributed.checkpoint failed on rank {rank} with {cause!r}.") from error
    except RuntimeError as error:
        raise error_class(
            f"torch.distributed.checkpoint failed, perhaps since a rank has died: {error}"
        ) from error
