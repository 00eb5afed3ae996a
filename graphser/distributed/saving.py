"""The collective save: the shards go to a fresh folder, and the graph that lists them is committed last."""

import os
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate

from graphser import api
from graphser._core import ReplacingWalker, Walker, is_url, join_path, local_path
from graphser.distributed import devices, fsdp, shards
from graphser.distributed.holders import Holders
from graphser.distributed.ranks import Ranks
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
    ranks, sharded = Ranks(SaveError), _Sharded()
    walker = ReplacingWalker(sharded.placeholder, skip=skip)
    holders = Holders(obj)
    if ranks.grouped:
        devices.select_device(devices.group_device_type(), _device_of_parameters(holders.tensors))
    for module in holders.modules:
        if isinstance(module, FSDPModule):
            module.reshard()  # a forward pass may have left its parameters gathered
    graph = ranks.each(lambda: walker.walk(obj, metadata))
    sharded.require_same_on_all(ranks)
    if not sharded.tensors:
        ranks.first(lambda: api.save(graph, target, durable=durable, storage_options=storage_options))
        return
    folder = ranks.first(lambda: shards.fresh_folder(_checkpoint(target)))
    try:
        checksums = shards.write(sharded.writable(), folder, ranks)
    except BaseException:
        if not ranks.own:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    manifest = {"folder": folder.name, "checksums": checksums, "dims": sharded.dims()}
    ranks.first(lambda: _commit(graph, manifest | {"units": fsdp.units(walker.objects)}, folder, durable))


def _device_of_parameters(tensors: list[Tensor]) -> torch.device | None:
    """Return the device of a parameter that lies on an accelerator, if any does."""
    parameters = (tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter))
    return next((each.device for each in parameters if each.device.index is not None), None)


def _checkpoint(target: Any) -> Path:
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


def _commit(graph: Graph, manifest: dict[str, Any], folder: Path, durable: bool) -> None:
    listed = replace(graph, metadata=graph.metadata | {shards.MANIFEST: manifest})
    api.save(listed, folder.parent / shards.GRAPH, durable=durable)
    shards.remove_others(folder)


class _Sharded:
    """The DTensors that a walk has met, each under its path."""

    def __init__(self) -> None:
        self.tensors: dict[str, DTensor] = {}

    def placeholder(self, walker: Walker, tensor: Tensor) -> Tensor | None:
        if not isinstance(tensor, DTensor):
            return None
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        if not walker.only_held:
            key = join_path(walker.owner, *walker.path)
            while key in self.tensors:
                key += "'"
            if tensor.is_meta:
                raise SaveError(
                    f"{key} is on the meta device, so it has no values. Initialise the model first."
                )
            if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
                warnings.warn(
                    f"The gradient hooks of {key} are not stored. Add them after loading.", stacklevel=2
                )
            self.tensors[key] = tensor
            setattr(empty, shards.TAG, key)
        return empty

    def require_same_on_all(self, ranks: Ranks) -> None:
        first, *others = ranks.gather({(key, tuple(tensor.shape)) for key, tensor in self.tensors.items()})
        for rank, other in enumerate(others, 1):
            if other != first:
                raise SaveError(
                    f"Ranks 0 and {rank} hold different models: they differ in {min(first ^ other)[0]}. "
                    "Pass the same model on every rank; the stages of a pipeline are not supported."
                )

    def dims(self) -> dict[str, int | None]:
        """For each tensor, a dimension along which it was sharded."""
        return {
            key: next((each.dim for each in tensor.placements if hasattr(each, "dim")), None)
            for key, tensor in self.tensors.items()
        }

    def writable(self) -> dict[str, Tensor]:
        """The writer needs contiguous tensors that share no memory, and takes a partial sum as it is."""
        found: dict[str, Tensor] = {}
        storages = set()
        for key, tensor in self.tensors.items():
            placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
            values: Any = tensor.detach()
            if tuple(placements) != tensor.placements:
                values = values.redistribute(placements=placements)
            local = values.to_local()
            if local.untyped_storage().data_ptr() in storages or not local.is_contiguous():
                own = local.clone(memory_format=torch.contiguous_format)
                values = DTensor(own, values._spec, requires_grad=False)
            storages.add(local.untyped_storage().data_ptr())
            found[key] = values
        return found
