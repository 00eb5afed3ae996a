"""The collective load: rebuild the model without values, shard it, and let each rank read its part."""

import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from graphser import api
from graphser._changes import Changes, transform
from graphser._core import Resolver, Restored, local_path, open_graph, placement, restore_graph
from graphser.distributed import fsdp, shards
from graphser.distributed.filling import Filling
from graphser.distributed.ranks import Ranks
from graphser.errors import FormatError, RestoreError


def load(
    source: str | os.PathLike[str],
    *,
    shard: Callable[[Any], object] | Literal[False] | None = None,
    **options: Any,
) -> Any:
    """Rebuild what `graphser.distributed.save` wrote, on any number of ranks. It takes the options of `load`.

    >>> model = graphser.distributed.load("checkpoint", trust=[Net], freeze="encoder")

    Every rank calls it, and `fully_shard` is applied as it was at the save. A function given as `shard`
    does the sharding instead, in place. With `shard=False`, or with no process group, one process gets
    the whole model.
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
    call = inspect.signature(api.load).bind(source, **options)
    call.apply_defaults()
    chosen = SimpleNamespace(**call.arguments)
    changes = Changes(chosen.freeze, chosen.unlock, chosen.batchnorm, chosen.dense, chosen.example_inputs)
    restored, manifest, folder = ranks.each(lambda: _restore(Path(source).expanduser(), chosen, ranks))
    device = placement(chosen.device, None, False).device
    if not ranks.grouped:
        box = [restored]
        Filling(box, device).fill(folder, None, manifest["dims"])
        return transform(*box[0], changes)
    if len(set(ranks.gather(folder.name))) > 1:
        raise RestoreError(
            "The ranks have read different checkpoints. Give all the same, and let saves finish."
        )
    _require_no_values(changes)
    box = [transform(*restored, changes)]
    if chosen.device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or device
    mesh, filling = init_device_mesh(device.type, (ranks.count,)), Filling(box, device)
    if shard:
        shard(box[0])
    else:
        fsdp.require_units(manifest["units"], _sharded_parameters(restored))
        fsdp.shard_again(manifest["units"], restored.tops, mesh)
    ranks.each(lambda: filling.fill(folder, mesh, manifest["dims"]))
    return box[0]


def _restore(checkpoint: Path, chosen: Any, ranks: Ranks) -> tuple[Restored, dict[str, Any], Path]:
    if chosen.mmap:
        raise RestoreError("mmap=True needs an ordinary file. Leave it out for a sharded checkpoint.")
    if not (checkpoint / shards.GRAPH).exists():
        raise FormatError(
            f"{str(checkpoint)!r} has no {shards.GRAPH}: no save to it has finished. "
            "Give the folder that graphser.distributed.save wrote."
        )
    names, where = Resolver(chosen.trust, chosen.rename), placement(chosen.device, chosen.dtype, False)
    with open_graph(checkpoint / shards.GRAPH) as graph:
        manifest = graph.metadata.get(shards.MANIFEST)
        if not (isinstance(manifest, dict) and manifest.keys() >= {"folder", "checksums", "dims", "units"}):
            raise FormatError(
                f"{str(checkpoint / shards.GRAPH)!r} lists no shards. Load it with graphser.load."
            )
        restored = restore_graph(graph, names, where, chosen.only, chosen.override)
    return restored, manifest, shards.verified(checkpoint, manifest["folder"], manifest["checksums"], ranks)


def _require_no_values(changes: Changes) -> None:
    modes = changes.batchnorm.values() if isinstance(changes.batchnorm, Mapping) else [changes.batchnorm]
    if changes.dense or "fold" in modes:
        raise RestoreError('dense=True and batchnorm="fold" run the whole model. Load it with shard=False.')


def _sharded_parameters(restored: Restored) -> list[str]:
    models = [(name, top) for name, top in restored.tops.items() if isinstance(top, nn.Module)]
    return [key for name, model in models for key, p in model.named_parameters(name) if shards.TAG in vars(p)]
