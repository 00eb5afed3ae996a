"""Gives the tensors that a graph left to the shards their memory and their values."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from graphser._changes import clear_caches
from graphser.distributed import shards
from graphser.distributed.holders import Holders
from graphser.errors import RestoreError


class Filling:
    """Made before the model is sharded, which puts new objects in the places of its parameters."""

    def __init__(self, root: Any, device: torch.device) -> None:
        self._root, self._device, self._holders = root, device, Holders(root)
        self._seats = defaultdict(list)
        for table, key, tensor in _members(self._holders.modules):
            self._seats[id(tensor)].append((table, key))
        self._new: dict[int, Tensor] = {}

    def fill(self, folder: Path, mesh: DeviceMesh | None, dims: dict[str, int | None]) -> None:
        """A tensor outside modules and optimizers is spread over `mesh`, if there is one, along its dim."""
        self._allocate_shards()
        seated = {key: [table[name] for table, name in seats] for key, seats in self._seats.items()}
        self._new = {key: now[0] for key, now in seated.items() if id(now[0]) != key}
        waiting = {id(tensor): tensor for tensor in self._holders.tensors if shards.TAG in vars(tensor)}
        for key in waiting.keys() & seated.keys():
            if not isinstance(self._new.get(key), DTensor):
                self._put(waiting[key], None)
        for optimizer in self._holders.optimizers:
            for parameter, state in getattr(optimizer, "state", {}).items():
                for tensor in Holders(state).tensors:
                    if id(tensor) not in self._new:
                        self._follow(tensor, self._new.get(id(parameter), parameter), id(tensor) in waiting)
        targets = []
        for key, old in waiting.items():
            name = getattr(old, shards.TAG)
            if key not in self._new:
                dim = dims[name]
                self._put(old, mesh, [Replicate() if dim is None else Shard(dim)])
            copies = [self._new[key], *(t for t in seated.get(key, ()) if isinstance(t, DTensor))]
            targets += [(name, tensor.detach()) for tensor in dict.fromkeys(copies) if tensor.numel()]
        shards.read(targets, folder)
        self._holders.replace(self._new)
        clear_caches(self._holders.modules)

    def _allocate_shards(self) -> None:
        known = {id(table.get(key)) for seats in self._seats.values() for table, key in seats}
        modules = Holders(self._root).modules
        strangers = [
            key for _, key, tensor in _members(modules) if tensor.is_meta and id(tensor) not in known
        ]
        if strangers or any(key not in table for seats in self._seats.values() for table, key in seats):
            raise RestoreError(
                "The function given as shard= has replaced modules or moved parameters, so their values "
                "have no place. Let it only shard, and make other changes before saving or after loading."
            )
        children = {id(child) for module in self._holders.modules for child in module.children()}
        for module in self._holders.modules:
            if id(module) not in children:
                module._apply(_allocated)  # FSDP takes note of what this does, as in `to_empty`

    def _follow(self, old: Tensor, parameter: Tensor, waiting: bool) -> None:
        """An optimizer's state lies as its parameter does."""
        if not isinstance(parameter, DTensor):
            if waiting:
                self._put(old, None)
            return
        mesh, alike = parameter.device_mesh, old.shape == parameter.shape
        placements = parameter.placements if alike else [Replicate()] * mesh.ndim
        if waiting:
            self._put(old, mesh, placements)
        elif old.ndim:  # the parameter was whole when it was saved
            self._new[id(old)] = dtensor.distribute_tensor(old, mesh, placements, src_data_rank=None)

    def _put(self, old: Tensor, mesh: DeviceMesh | None, placements: Any = None) -> None:
        if mesh is None:
            new = torch.empty(old.shape, dtype=old.dtype, device=self._device)
        else:
            new = dtensor.empty(old.shape, dtype=old.dtype, device_mesh=mesh, placements=placements)
        trains = old.requires_grad
        self._new[id(old)] = (
            nn.Parameter(new, trains) if isinstance(old, nn.Parameter) else new.requires_grad_(trains)
        )


def _members(modules: list[nn.Module]) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    for module in modules:
        for table in (module._parameters, module._buffers):
            yield from ((table, key, tensor) for key, tensor in table.items() if tensor is not None)


def _allocated(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor) and tensor.is_meta:
        return torch.empty_like(tensor, device=tensor.device_mesh.device_type)
    return tensor
