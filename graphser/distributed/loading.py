"""The collective load: rebuild the model without values, shard it, and let each rank read its part."""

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
from graphser.distributed import fsdp, shards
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
    if not (isinstance(source, str | os.PathLike) and os.path.isdir(os.path.expanduser(source))):
        whole = [ranks.each(lambda: api.load(source, **options))]
        if shard:
            filling = Filling(whole, torch.device("cpu"))
            shard(whole[0])
            ranks.each(lambda: filling.fill(Path(), None, {}))  # so that optimizers follow; nothing is read
        return whole[0]
    signature_of(api.load).bind(source, **options)  # so that a misspelt option is a TypeError here too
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
    if options.get("device") is None:
        device = torch.accelerator.current_accelerator(check_available=True) or device
    mesh, filling = init_device_mesh(device.type, (ranks.count,)), Filling(box, device)
    if shard:
        shard(box[0])
    else:
        fsdp.require_units(manifest["units"], _sharded_parameters(restored))
        fsdp.shard_again(manifest["units"], restored.tops, mesh)
    ranks.each(lambda: filling.fill(folder, mesh, manifest["dims"]))
    return box[0]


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
    return restored, manifest, shards.verified(checkpoint, manifest["folder"], manifest["checksums"], ranks)


def _require_no_values(options: LoadOptions) -> None:
    batchnorm = options.get("batchnorm")
    modes = batchnorm.values() if isinstance(batchnorm, Mapping) else [batchnorm]
    if options.get("dense") or "fold" in modes:
        raise RestoreError('dense=True and batchnorm="fold" run the whole model. Load it with shard=False.')


def _sharded_parameters(restored: Restored) -> list[str]:
    models = [(name, top) for name, top in restored.tops.items() if isinstance(top, nn.Module)]
    return [key for name, model in models for key, p in model.named_parameters(name) if shards.TAG in vars(p)]
