"""Ends a load: gives each placeholder memory and values, and makes all references follow the sharding.

Sharding puts new DTensors into a module's tables of parameters. Everything else, such as an optimizer, still
holds the old tensors, and nothing says which new tensor stands for which old one. So a `Filler` notes each
tensor's slots before the sharding, and afterwards looks at what lies in them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from graphser._core import clear_caches
from graphser.distributed import shards
from graphser.distributed.reachable import Reachable
from graphser.distributed.shards import StoredShards, is_placeholder
from graphser.errors import RestoreError


class _Slot(NamedTuple):
    """The place of a parameter or buffer in a module. A tied one has several."""

    table: dict[str, Any]
    name: str

    @property
    def tensor(self) -> Tensor:
        """What lies there now."""
        return self.table[self.name]


class Filler:
    """Made from a loaded object before that is sharded. `fill` is called after the sharding.

    Args:
        root: The loaded object.
        device: Where the tensors go that stay whole.
    """

    def __init__(self, root: Any, device: torch.device) -> None:
        self._box = [root]  # so that the root can be replaced too, if it is a tensor or a tuple
        self._device = device
        self._before = Reachable(self._box)  # this keeps the old tensors alive, and so their ids valid
        self._placeholders = [tensor for tensor in self._before.tensors if is_placeholder(tensor)]
        self._slots_by_id: dict[int, list[_Slot]] = defaultdict(list)
        for slot in _slots_of(self._before.modules):
            self._slots_by_id[id(slot.tensor)].append(slot)
        self._new_by_id: dict[int, Tensor] = {}  # what takes the place of each old tensor

    def fill(self, stored: StoredShards | None, mesh: DeviceMesh | None) -> Any:
        """Allocate and read all that is missing, and return the object with the new tensors in it.

        Args:
            stored: The shards. An ordinary file has none, and then only its references follow.
            mesh: Over which to spread tensors outside modules and optimizers. Without it, they stay whole.
        """
        if stored is None and self._placeholders:
            raise RestoreError(
                "This file is only the graph of a sharded checkpoint, and lacks the values of its sharded "
                "tensors. Give the checkpoint's folder."
            )
        self._require_same_slots()
        self._allocate_members()
        self._allocate_optimizer_state()
        if stored is not None:
            self._allocate_other_placeholders(stored.manifest.dims, mesh)
            shards.read(self._read_targets(), stored.folder)
        self._before.replace_tensors(self._new_by_id)
        clear_caches(self._before.modules)
        return self._box[0]

    def _require_same_slots(self) -> None:
        """Check that the sharding has removed no slot, and has put no tensor without values in a new one."""
        old_slots = [slot for slots in self._slots_by_id.values() for slot in slots]
        if all(slot.name in slot.table for slot in old_slots):
            known = {id(slot.tensor) for slot in old_slots}
            tensors = [slot.tensor for slot in _slots_of(Reachable(self._box).modules)]
            if all(id(tensor) in known for tensor in tensors if tensor.is_meta):
                return
        raise RestoreError(
            "The function given as shard= has replaced modules or moved parameters, so their values "
            "have no place. Let it only shard, and make other changes before saving or after loading."
        )

    def _allocate_members(self) -> None:
        """Give memory to parameters and buffers: to this rank's part of the sharded, and all of the rest."""
        children = {id(child) for module in self._before.modules for child in module.children()}
        for module in self._before.modules:
            if id(module) not in children:
                module._apply(_allocated_if_sharded)  # FSDP takes note of what this does, as in `to_empty`
        for old_id, slots in self._slots_by_id.items():
            if id(slots[0].tensor) != old_id:
                self._new_by_id[old_id] = slots[0].tensor
        for placeholder in self._placeholders:
            is_member = id(placeholder) in self._slots_by_id
            if is_member and not isinstance(self._new_by_id.get(id(placeholder)), DTensor):
                self._allocate_whole(placeholder)

    def _allocate_optimizer_state(self) -> None:
        for optimizer in self._before.optimizers:
            for old_parameter, state in getattr(optimizer, "state", {}).items():
                parameter = self._new_by_id.get(id(old_parameter), old_parameter)
                for tensor in Reachable(state).tensors:
                    if id(tensor) not in self._new_by_id:
                        self._lay_out_like(tensor, parameter)

    def _lay_out_like(self, old: Tensor, parameter: Tensor) -> None:
        """Shard a tensor of an optimizer's state as its parameter is. One of another shape is replicated."""
        if not isinstance(parameter, DTensor):
            if is_placeholder(old):
                self._allocate_whole(old)
            return
        mesh = parameter.device_mesh
        placements = parameter.placements if old.shape == parameter.shape else [Replicate()] * mesh.ndim
        if is_placeholder(old):
            self._allocate_sharded(old, mesh, placements)
        elif old.ndim:  # it was saved whole, so each rank has all of it; a count of steps stays as it is
            self._new_by_id[id(old)] = dtensor.distribute_tensor(old, mesh, placements, src_data_rank=None)

    def _allocate_other_placeholders(self, dims: dict[str, int | None], mesh: DeviceMesh | None) -> None:
        """Give memory to those outside modules and optimizers, sharded along the dimension that they were."""
        for placeholder in self._placeholders:
            if id(placeholder) in self._new_by_id:
                continue
            if mesh is None:
                self._allocate_whole(placeholder)
            else:
                dim = dims[getattr(placeholder, shards.KEY_ATTRIBUTE)]
                self._allocate_sharded(placeholder, mesh, [Replicate() if dim is None else Shard(dim)])

    def _read_targets(self) -> dict[str, list[Tensor]]:
        """List the new tensors for each key. A tied parameter has several if the sharding untied it."""
        targets = defaultdict(list)
        for placeholder in self._placeholders:
            in_slots = [slot.tensor for slot in self._slots_by_id.get(id(placeholder), [])]
            sharded = [tensor for tensor in in_slots if isinstance(tensor, DTensor)]
            for tensor in dict.fromkeys([self._new_by_id[id(placeholder)], *sharded]):  # each once
                if tensor.numel():
                    targets[getattr(placeholder, shards.KEY_ATTRIBUTE)].append(tensor.detach())
        return targets

    def _allocate_whole(self, placeholder: Tensor) -> None:
        empty = torch.empty(placeholder.shape, dtype=placeholder.dtype, device=self._device)
        self._plan_replacement(placeholder, empty)

    def _allocate_sharded(
        self, placeholder: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]
    ) -> None:
        shape = placeholder.shape
        empty = dtensor.empty(shape, dtype=placeholder.dtype, device_mesh=mesh, placements=placements)
        self._plan_replacement(placeholder, empty)

    def _plan_replacement(self, placeholder: Tensor, empty: Tensor) -> None:
        """Note that a tensor is to take a placeholder's place, as a parameter if that is one."""
        if isinstance(placeholder, nn.Parameter):
            self._new_by_id[id(placeholder)] = nn.Parameter(empty, placeholder.requires_grad)
        else:
            self._new_by_id[id(placeholder)] = empty.requires_grad_(placeholder.requires_grad)


def _slots_of(modules: list[nn.Module]) -> Iterator[_Slot]:
    """Yield the slots of these modules that hold a tensor."""
    for module in modules:
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None:
                    yield _Slot(table, name)


def _allocated_if_sharded(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor) and tensor.is_meta:
        return torch.empty_like(tensor, device=tensor.device_mesh.device_type)
    return tensor
