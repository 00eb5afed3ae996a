"""The collective load: rebuilds the model without values, shards it, and lets each rank read its part."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Unpack

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from graphser import api
from graphser._changes import apply_changes
from graphser._core import Restored, local_path, open_graph, placement, restore_graph, signature_of
from graphser.distributed import devices, fsdp, shards
from graphser.distributed.filling import Filler
from graphser.distributed.ranks import Ranks
from graphser.errors import FormatError, RestoreError
from graphser.options import LoadOptions

_ShardFunction = Callable[[Any], object]


class _Checkpoint(NamedTuple):
    """A checkpoint whose graph has been rebuilt, and whose shards have not been read yet."""

    restored: Restored  # with placeholders for the sharded tensors
    stored: shards.StoredShards
    device: torch.device  # as the option `device` gives it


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

    Raises:
        FormatError: No save to the folder has finished, or a shard is missing, damaged or stray.
        RestoreError: The model cannot be rebuilt or sharded with these options. One rank's error in reading
            or rebuilding is raised on all.

    Example:
        >>> model = graphser.distributed.load("checkpoint", trust=[Net], freeze="encoder")
    """
    if not (shard is None or shard is False or callable(shard)):
        raise RestoreError(f"shard takes a function that shards the model, or False, not {shard!r}.")
    ranks = Ranks(RestoreError, alone=shard is False)
    shard_function = shard or None
    source = local_path(source)
    if shard_function and not ranks.has_group:
        raise RestoreError("shard= needs a process group. Call torch.distributed.init_process_group first.")
    if ranks.has_group:
        _select_device(options.get("device"))
    is_folder = isinstance(source, str | os.PathLike) and os.path.isdir(os.path.expanduser(source))
    if not is_folder:
        return _load_ordinary_file(source, shard_function, options, ranks)

    signature_of(api.load).bind(source, **options)  # so that a misspelt option is a TypeError here too
    if ranks.has_group and options.get("device") is None:
        options["device"] = devices.group_device_type()
    checkpoint = ranks.run_on_all(lambda: _open_checkpoint(Path(source).expanduser(), options, ranks))
    if ranks.has_group:
        return _load_sharded(checkpoint, shard_function, options, ranks)
    return _load_whole(checkpoint, options)


def _open_checkpoint(path: Path, options: LoadOptions, ranks: Ranks) -> _Checkpoint:
    """Rebuild a checkpoint's graph, and check its shards."""
    if options.get("mmap"):
        raise RestoreError("mmap=True needs an ordinary file. Leave it out for a sharded checkpoint.")
    if not (path / shards.GRAPH_FILE).exists():
        raise FormatError(
            f"{str(path)!r} has no {shards.GRAPH_FILE}: no save to it has finished. "
            "Give the folder that graphser.distributed.save wrote."
        )
    with open_graph(path / shards.GRAPH_FILE) as graph:
        manifest = shards.Manifest.of(graph, path)
        restored = restore_graph(graph, options)
    stored = shards.find(path, manifest)
    if options.get("verify") is not False:
        shards.verify(stored, ranks)
    device = placement(options.get("device"), dtype=None, mmap=False).device
    return _Checkpoint(restored, stored, device)


def _load_sharded(
    checkpoint: _Checkpoint, shard_function: _ShardFunction | None, options: LoadOptions, ranks: Ranks
) -> Any:
    """Apply the options to the model without values, shard it, and read this rank's part."""
    if len(set(ranks.gather(checkpoint.stored.folder.name))) > 1:  # each save names its folder at random
        raise RestoreError(
            "The ranks have read different checkpoints. Give all the same, and let saves finish."
        )
    _refuse_options_that_run_the_model(options)
    root = apply_changes(checkpoint.restored, options)
    device_type = _mesh_device_type(checkpoint.device, has_own_sharding=shard_function is not None)
    mesh = init_device_mesh(device_type, (ranks.world_size,))

    filler = Filler(root, checkpoint.device)
    if shard_function:
        shard_function(root)
    else:
        tops = checkpoint.restored.find_tops()
        models = {path: top for path, top in tops.items() if isinstance(top, nn.Module)}
        units = checkpoint.stored.manifest.units
        fsdp.require_units_for(_sharded_parameter_paths(models), units)
        fsdp.shard_again(models, units, mesh)
    return ranks.run_on_all(lambda: filler.fill(checkpoint.stored, mesh))


def _load_whole(checkpoint: _Checkpoint, options: LoadOptions) -> Any:
    """Read all values into this process. The options come last, so they can be those that run the model."""
    restored = Filler(checkpoint.restored, checkpoint.device).fill(checkpoint.stored, mesh=None)
    return apply_changes(restored, options)


def _load_ordinary_file(
    source: Any, shard_function: _ShardFunction | None, options: LoadOptions, ranks: Ranks
) -> Any:
    """Load a whole file on every rank. If it is then sharded, make its optimizers follow."""
    root = ranks.run_on_all(lambda: api.load(source, **options))
    if shard_function is None:
        return root
    filler = Filler(root, torch.device("cpu"))
    shard_function(root)
    return ranks.run_on_all(lambda: filler.fill(stored=None, mesh=None))


def _refuse_options_that_run_the_model(options: LoadOptions) -> None:
    batchnorm = options.get("batchnorm")
    modes = batchnorm.values() if isinstance(batchnorm, Mapping) else [batchnorm]
    if options.get("dense") or "fold" in modes:
        raise RestoreError('dense=True and batchnorm="fold" run the whole model. Load it with shard=False.')


def _sharded_parameter_paths(models: dict[str, nn.Module]) -> list[str]:
    """List the paths of the parameters that were DTensors when they were saved."""
    paths = []
    for prefix, model in models.items():
        for path, parameter in model.named_parameters(prefix):
            if shards.is_placeholder(parameter):
                paths.append(path)
    return paths


def _select_device(option: Any) -> None:
    """Make this rank's GPU the current device, if the group or the option `device` needs one."""
    wanted = torch.device("cpu")
    with contextlib.suppress(RuntimeError, TypeError):  # the load itself reports a bad one, on all ranks
        wanted = torch.device(option)
    group_type = devices.group_device_type()
    devices.select_device(wanted.type if group_type == "cpu" else group_type, wanted)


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
