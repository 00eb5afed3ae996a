"""The collective load: rebuild the model without values, shard it, and let each rank read its part."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Unpack

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from graphser import api
from graphser._changes import apply_changes
from graphser._core import Restored, local_path, open_graph, placement, restore_graph, signature_of
from graphser.distributed import devices, fsdp, shards
from graphser.distributed.filling import Filling
from graphser.distributed.ranks import Ranks
from graphser.errors import FormatError, RestoreError
from graphser.options import LoadOptions


def load(
    source: str | os.PathLike[str],
    *,
    shard: Callable[[Any], object] | Literal[False] | None = None,
    **options: Unpack[LoadOptions],
) -> Any:
    """Rebuild what `graphser.distributed.save` wrote, on any number of ranks. Every rank calls it.

    Args:
        source: The checkpoint's folder, or an ordinary file.
        shard: By default `fully_shard` is applied as it was at the save. A function given here does the
            sharding instead, in place. With False, or with no process group, a process gets the whole model.
        **options: Those of `graphser.load`.

    Returns:
        The saved object, with this rank's shards.

    Example:
        >>> model = graphser.distributed.load("checkpoint", trust=[Net], freeze="encoder")
    """
    if not (shard is None or shard is False or callable(shard)):
        raise RestoreError(f"shard takes a function that shards the model, or False, not {shard!r}.")
    ranks, source = Ranks(RestoreError, alone=shard is False), local_path(source)
    if shard and not ranks.grouped:
        raise RestoreError("shard= needs a process group. Call torch.distributed.init_process_group first.")
    if ranks.grouped:
        _select_device(options.get("device"))
    if not (isinstance(source, str | os.PathLike) and os.path.isdir(os.path.expanduser(source))):
        whole = [ranks.each(lambda: api.load(source, **options))]
        if shard:
            filling = Filling(whole, torch.device("cpu"))
            shard(whole[0])
            ranks.each(lambda: filling.fill(Path(), None, {}))  # so that optimizers follow; nothing is read
        return whole[0]
    signature_of(api.load).bind(source, **options)  # so that a misspelt option is a TypeError here too
    if ranks.grouped and options.get("device") is None:
        options["device"] = devices.group_device_type()
    restored, manifest, folder = ranks.each(lambda: _restore(Path(source).expanduser(), options, ranks))
    device = placement(options.get("device"), None, False).device
    if not ranks.grouped:
        box = [restored]
        Filling(box, device).fill(folder, None, manifest["dims"])
        return apply_changes(box[0], options)
    if len(set(ranks.gather(folder.name))) > 1:
        raise RestoreError(
            "The ranks have read different checkpoints. Give all the same, and let saves finish."
        )
    _require_no_values(options)
    box = [apply_changes(restored, options)]
    mesh = init_device_mesh(_mesh_device_type(device, has_own_sharding=bool(shard)), (ranks.count,))
    filling = Filling(box, device)
    if shard:
        shard(box[0])
    else:
        fsdp.require_units(manifest["units"], _sharded_parameters(restored))
        fsdp.shard_again(manifest["units"], restored.tops, mesh)
    ranks.each(lambda: filling.fill(folder, mesh, manifest["dims"]))
    return box[0]


def _select_device(option: Any) -> None:
    """Make this rank's GPU the current device, if the group or the option `device` needs one."""
    wanted = torch.device("cpu")
    with contextlib.suppress(RuntimeError, TypeError):  # the load itself reports a bad one, on all ranks
        wanted = torch.device(option)
    of_group = devices.group_device_type()
    devices.select_device(wanted.type if of_group == "cpu" else of_group, wanted)


def _mesh_device_type(device: torch.device, *, has_own_sharding: bool) -> str:
    """Return the type of device for the mesh of all ranks, which has to be one that the group serves."""
    if device.type in devices.backends():
        return device.type
    if has_own_sharding:  # which may offload to the CPU, or bring a group of its own
        return devices.group_device_type()
    raise RestoreError(
        f"The process group has no backend for {device.type}, only {devices.backends()}. Leave out device=, "
        'or start the group with a backend for each device, as in "cpu:gloo,cuda:nccl".'
    )


def _restore(checkpoint: Path, options: LoadOptions, ranks: Ranks) -> tuple[Restored, dict[str, Any], Path]:
    if options.get("mmap"):
        raise RestoreError("mmap=True needs an ordinary file. Leave it out for a sharded checkpoint.")
    if not (checkpoint / shards.GRAPH).exists():
        raise FormatError(
            f"{str(checkpoint)!r} has no {shards.GRAPH}: no save to it has finished. "
            "Give the folder that graphser.distributed.save wrote."
        )
    with open_graph(checkpoint / shards.GRAPH) as graph:
        manifest = graph.metadata.get(shards.MANIFEST)
        if not (isinstance(manifest, dict) and manifest.keys() >= {"folder", "checksums", "dims", "units"}):
            raise FormatError(
                f"{str(checkpoint / shards.GRAPH)!r} lists no shards. Load it with graphser.load."
            )
        restored = restore_graph(graph, options)
    folder = shards.complete_folder(checkpoint, manifest["folder"], manifest["checksums"])
    if options.get("verify") is not False:
        shards.verify(folder, manifest["checksums"], ranks)
    return restored, manifest, folder


def _require_no_values(options: LoadOptions) -> None:
    batchnorm = options.get("batchnorm")
    modes = batchnorm.values() if isinstance(batchnorm, Mapping) else [batchnorm]
    if options.get("dense") or "fold" in modes:
        raise RestoreError('dense=True and batchnorm="fold" run the whole model. Load it with shard=False.')


def _sharded_parameters(restored: Restored) -> list[str]:
    models = [(name, top) for name, top in restored.tops.items() if isinstance(top, nn.Module)]
    return [key for name, model in models for key, p in model.named_parameters(name) if shards.TAG in vars(p)]
