"""The folder of a sharded checkpoint. `torch.distributed.checkpoint` writes and reads the shards in it.

That library notices neither a missing shard nor a flipped bit, so the graph's file lists them with checksums.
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

import torch.distributed.checkpoint as dcp
from torch import Tensor
from xxhash import xxh3_64

from graphser._core import damaged, sync_folder
from graphser.distributed.ranks import Ranks
from graphser.errors import FormatError, GraphserError, SaveError
from graphser.graph import CHUNK

GRAPH = "graph.gser"
MANIFEST = "graphser.distributed"  # a key in that file's metadata
TAG = "_graphser_shard"  # on a tensor without values in that file: the key under which the shards hold them
_FOLDER = re.compile(r"shards-[0-9a-f]{16}")


def fresh_folder(checkpoint: Path) -> Path:
    folder = checkpoint / f"shards-{os.urandom(8).hex()}"
    checkpoint.mkdir(exist_ok=True)
    folder.mkdir()
    return folder


def remove_others(kept: Path) -> None:
    """Remove the shards of the previous checkpoint, and of saves that were cut short."""
    for folder in kept.parent.iterdir():
        if folder != kept and _FOLDER.fullmatch(folder.name):
            shutil.rmtree(folder, ignore_errors=True)


def write(tensors: dict[str, Tensor], folder: Path, ranks: Ranks) -> dict[str, str]:
    """Write every rank's shards, and return the checksums of the files."""
    ranks.each(lambda: _require_shared(folder))
    with _library(SaveError):
        # Without save_distributed, all ranks would write to one file and report success.
        dcp.save(tensors, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True))
    names = ranks.first(lambda: _complete_files(tensors, folder))
    own = ranks.each(lambda: {name: _checksum(folder / name) for name in names[ranks.own :: ranks.count]})
    return dict(sorted(item for part in ranks.gather(own) for item in part.items()))


def _require_shared(folder: Path) -> None:
    if not folder.is_dir():
        raise SaveError(f"This rank cannot see {str(folder.parent)!r}. Save to a file system that all share.")


def _complete_files(tensors: dict[str, Tensor], folder: Path) -> list[str]:
    with _library(SaveError):
        stored = dcp.HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata
    for key, tensor in tensors.items():
        chunks = getattr(stored.get(key), "chunks", ())
        if sum(math.prod(chunk.sizes) for chunk in chunks) != tensor.numel():
            raise SaveError(
                f"The shards of {key!r} do not add up to it. Save to a file system that all share."
            )
    sync_folder(str(folder))
    return sorted(os.listdir(folder))


def complete_folder(checkpoint: Path, name: str, checksums: dict[str, str]) -> Path:
    """Return the folder of the shards, having checked that it holds those with checksums and no others."""
    label, folder = repr(str(checkpoint)), checkpoint / name
    if not _FOLDER.fullmatch(name):
        raise damaged(label, f"{name!r} is not the name of a folder of shards")
    present = set(os.listdir(folder)) if folder.is_dir() else set()
    if missing := sorted(checksums.keys() - present):
        raise damaged(label, f"the shard {missing[0]!r} is missing from {name}")
    if stray := sorted(file for file in present - checksums.keys() if file.endswith(".safetensors")):
        raise FormatError(f"{label} holds {name}/{stray[0]}, which is not one of its shards. Move it away.")
    return folder


def verify(folder: Path, checksums: dict[str, str], ranks: Ranks) -> None:
    """Check this rank's share of the shards against their checksums."""
    for file in list(checksums)[ranks.own :: ranks.count]:
        if _checksum(folder / file) != checksums[file]:
            raise damaged(repr(str(folder.parent)), f"the shard {file!r} does not match its checksum")


def read(targets: list[tuple[str, Tensor]], folder: Path) -> None:
    """Fill these tensors, or this rank's part of them. Several may have one key."""
    while targets:
        batch = dict(targets)
        with _library(FormatError), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(batch, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
        targets = [(key, tensor) for key, tensor in targets if batch[key] is not tensor]


def _checksum(path: Path) -> str:
    digest = xxh3_64()
    with open(path, "rb") as file:
        while chunk := file.read(CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


@contextlib.contextmanager
def _library(failure: type[GraphserError]) -> Iterator[None]:
    if not importlib.util.find_spec("safetensors"):
        raise failure("Shards need safetensors. Install it with: pip install 'graphser[distributed]'")
    try:
        yield
    except dcp.CheckpointException as error:  # not an Exception
        rank, (cause, _) = min(error.failures.items())
        raise failure(f"torch.distributed.checkpoint failed on rank {rank} with {cause!r}.") from error
    except RuntimeError as error:
        raise failure(
            f"torch.distributed.checkpoint failed, perhaps since a rank has died: {error}"
        ) from error
