"""The collective save: writes the shards to a fresh folder, and commits the graph that lists them last.

Until that commit replaces `graph.gser`, in one step, the previous checkpoint stays whole.
"""

import dataclasses
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate

from graphser import api
from graphser._core import ReplacingWalker, Walker, is_url, join_path, local_path
from graphser._terminal import warn
from graphser.distributed import devices, fsdp, shards
from graphser.distributed.ranks import Ranks
from graphser.distributed.reachable import Reachable
from graphser.errors import SaveError
from graphser.graph import Graph
from graphser.options import Patterns


def save(
    obj: object,
    target: str | os.PathLike[str],
    *,
    metadata: Mapping[Any, Any] | None = None,
    skip: Patterns = (),
    durable: bool = True,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Save a model from all ranks together, each writing its own shards.

    Every rank of the default process group calls this with the same model, and it returns on all once the
    checkpoint is whole. All that is not sharded, batch-norm statistics included, is rank 0's.

    Args:
        obj: A module, or a dict, list or tuple of modules and other values.
        target: With DTensors, a folder on a file system that all ranks share. Without, the path or URL of
            an ordinary file, which rank 0 writes.
        metadata: Plain values to store with it, which `graphser.inspect` reads.
        skip: The names of attributes to leave out, or globs.
        durable: Whether to flush the file, or a folder's `graph.gser`, to the disk before it replaces the
            old one.
        storage_options: Settings for the file system of a URL, such as credentials.

    Raises:
        SaveError: Something cannot be stored exactly, the ranks hold different DTensors, or the target
            cannot be written. One rank's error is raised on all, and the previous checkpoint stays whole.

    Example:
        >>> graphser.distributed.save({"model": model, "optimizer": optimizer}, "checkpoint")
    """
    ranks = Ranks(SaveError)
    collector = _DTensorCollector()
    walker = ReplacingWalker(collector.placeholder_for, skip=skip)
    reachable = Reachable(obj)
    if ranks.has_group:
        devices.select_device(devices.group_device_type(), _accelerator_of_parameters(reachable.tensors))
    for module in reachable.modules:
        if isinstance(module, FSDPModule):
            module.reshard()  # a forward pass may have left its parameters gathered

    graph = ranks.run_on_all(lambda: walker.walk(obj, metadata))
    dtensors = collector.dtensors
    _require_same_on_all_ranks(dtensors, ranks)
    if not dtensors:
        ranks.run_on_first(lambda: api.save(graph, target, durable=durable, storage_options=storage_options))
        return

    folder = ranks.run_on_first(lambda: shards.make_fresh_folder(_checkpoint_path(target)))
    try:
        checksums = shards.write(_as_writable(dtensors), folder, ranks)
    except BaseException:
        if ranks.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
        raise

    def commit() -> None:
        dims = {key: _sharded_dim(tensor) for key, tensor in dtensors.items()}
        manifest = shards.Manifest(folder.name, checksums, dims, fsdp.find_units(walker.objects))
        api.save(_with_manifest(graph, manifest), folder.parent / shards.GRAPH_FILE, durable=durable)
        shards.remove_other_folders(kept=folder)

    ranks.run_on_first(commit)


class _DTensorCollector:
    """Takes the DTensors out of an object while its graph is captured."""

    def __init__(self) -> None:
        self.dtensors: dict[str, DTensor] = {}  # by key, which is the tensor's path

    def placeholder_for(self, walker: Walker, tensor: Tensor) -> Tensor | None:
        """Keep a DTensor, and return the placeholder for the graph. Return None for any other tensor."""
        if not isinstance(tensor, DTensor):
            return None
        placeholder = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        if walker.only_held:  # a mere argument of a constructor, whose values are not stored
            return placeholder
        key = join_path(walker.owner, *walker.path)
        while key in self.dtensors:  # two paths can be spelt alike
            key += "'"
        if tensor.is_meta:
            raise SaveError(f"{key} is on the meta device, so it has no values. Initialise the model first.")
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            warn(f"The gradient hooks of {key} are not stored. Add them after loading.")
        self.dtensors[key] = tensor
        setattr(placeholder, shards.KEY_ATTRIBUTE, key)
        return placeholder


def _require_same_on_all_ranks(dtensors: dict[str, DTensor], ranks: Ranks) -> None:
    """Check that all ranks hold DTensors with the same keys and shapes."""
    shapes_by_rank = ranks.gather({key: tuple(tensor.shape) for key, tensor in dtensors.items()})
    for rank, shapes in enumerate(shapes_by_rank):
        differing = [key for key, _shape in shapes.items() ^ shapes_by_rank[0].items()]
        if differing:
            raise SaveError(
                f"Ranks 0 and {rank} hold different models: they differ in {min(differing)}. "
                "Pass the same model on every rank; the stages of a pipeline are not supported."
            )


def _checkpoint_path(target: Any) -> Path:
    """Return the target as an absolute path, having checked that it can be a checkpoint's folder."""
    target = local_path(target)
    if is_url(target) or not isinstance(target, str | os.PathLike):
        raise SaveError(
            "A sharded model is saved to a folder that all ranks share, not to a URL or a stream."
        )
    path = Path(target).expanduser().absolute()
    if path.is_file():
        raise SaveError(
            f"{str(path)!r} is a file, and a sharded model is saved to a folder. Give another name."
        )
    if not path.parent.is_dir():
        raise SaveError(f"The folder {str(path.parent)!r} does not exist. Create it first.")
    return path


def _as_writable(dtensors: dict[str, DTensor]) -> dict[str, Tensor]:
    """Return the tensors as the writer needs them: summed up, contiguous, and each in memory of its own."""
    writable: dict[str, Tensor] = {}
    used_storages = set()
    for key, tensor in dtensors.items():
        summed = _with_partial_sums_added(tensor)
        local = summed.to_local()
        storage = local.untyped_storage().data_ptr()
        if storage in used_storages or not local.is_contiguous():
            copy = local.clone(memory_format=torch.contiguous_format)
            writable[key] = DTensor(copy, summed._spec, requires_grad=False)
        else:
            writable[key] = summed
        used_storages.add(storage)
    return writable


def _with_partial_sums_added(tensor: DTensor) -> DTensor:
    """Detach a tensor, and add up its parts if each rank holds a summand. The writer would not add them."""
    detached: Any = tensor.detach()
    placements = tuple(Replicate() if old.is_partial() else old for old in tensor.placements)
    return detached if placements == tensor.placements else detached.redistribute(placements=placements)


def _sharded_dim(tensor: DTensor) -> int | None:
    """Return a dimension along which a tensor is sharded, if there is one."""
    for placement in tensor.placements:
        if hasattr(placement, "dim"):
            return placement.dim
    return None


def _with_manifest(graph: Graph, manifest: shards.Manifest) -> Graph:
    return dataclasses.replace(graph, metadata=graph.metadata | {shards.MANIFEST_KEY: manifest._asdict()})


def _accelerator_of_parameters(tensors: list[Tensor]) -> torch.device | None:
    """Return the device of a parameter that lies on an accelerator, if any does."""
    for tensor in tensors:
        if isinstance(tensor, torch.nn.Parameter) and tensor.device.index is not None:
            return tensor.device
    return None
