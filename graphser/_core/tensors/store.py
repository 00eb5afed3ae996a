"""Reads blocks into ordinary tensors, and makes each stored tensor from its block."""

import functools
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import Parameter

from graphser._core.tensors import geometry
from graphser._core.tensors.memory import TORCH_DTYPES, as_bits, dtype_named, window_to_fill
from graphser._core.tensors.placement import CPU, Placement
from graphser.errors import FormatError, RestoreError
from graphser.graph import Graph, View
from graphser.graph.blocks import (
    CONJUGATE,
    META,
    NEGATIVE,
    PARAMETER,
    REORDERED,
    REQUIRES_GRAD,
    STAND_IN,
    Buffer,
    Target,
)

StandIn = Callable[[tuple[int, ...], torch.dtype], Tensor]
Home = tuple[torch.device, torch.dtype]


class TensorStore:
    """One copy of a graph's tensors. `read` fetches many blocks at once; `get` fetches what is missing."""

    def __init__(self, graph: Graph, placement: Placement, stand_in: StandIn | None = None) -> None:
        self.graph, self.placement, self.stand_in = graph, placement, stand_in
        self.made: dict[int, Tensor] = {}
        self.reuse: dict[int, Tensor] = {}  # objects to fill, which a constructor has handed out already
        self._bases: dict[int, Tensor] = {}
        self._homes = self._choose_homes() if placement.moves else {}

    def read(self, indices: Iterable[int]) -> None:
        blocks, bases = self.graph.blocks, self._bases
        wanted = dict.fromkeys(indices)
        if self.placement.mmap:
            self._map([index for index in wanted if index not in self._homes and blocks[index].nbytes])
        for pool in self.graph.pools:
            self._allocate_pool([index for index in pool if index in wanted and index not in bases])
        pooled = {index for pool in self.graph.pools for index in pool if not self._is_mapped(index)}
        targets: dict[int, Target] = {}
        for index in wanted:
            _, code, shape, nbytes = blocks[index]
            stored, home = TORCH_DTYPES[code], self._homes.get(index)
            if index not in bases:
                device, dtype = home or (CPU, stored)
                bases[index] = torch.empty(shape, dtype=dtype, device=device)
            elif index not in pooled:
                continue
            if not nbytes:
                continue
            base = bases[index]
            if home is None:
                targets[index] = window_to_fill(base.data_ptr(), nbytes)
            elif not base.is_meta:
                targets[index] = functools.partial(_convert_into, base.view(-1), stored)
        self.graph.source.read(targets)

    def get(self, ref: int) -> Tensor:
        tensor = self.made.get(ref)
        if tensor is not None:
            return tensor
        block, flags, view = self.graph.tensors[ref]
        if block >= 0 and block not in self._bases:
            self.read([block])
        if view is None:
            data = self._bases[block]
        else:
            data = self._valueless(block, view) if block < 0 else self._viewed(block, flags, view)
        if self.placement.moves and block != STAND_IN:
            device, dtype = self.placement.of(data.dtype, flags)
            data = _moved(data, data.device if block == META else device, dtype)
        trains = bool(flags & REQUIRES_GRAD)
        tensor = Tensor._make_subclass(Parameter if flags & PARAMETER else Tensor, data, trains)
        if ref in self.reuse:
            tensor = _refilled(self.reuse[ref], tensor)
        self.made[ref] = tensor
        return tensor

    def _viewed(self, index: int, flags: int, view: View) -> Tensor:
        base, block, dtype = self._bases[index], self.graph.blocks[index], dtype_named(view.dtype)
        span = geometry.extent(view.shape, view.stride)
        start = int(base.storage_offset()) * base.itemsize
        if (span and (view.offset + span) * dtype.itemsize > block.nbytes) or (not span and view.offset):
            raise FormatError(f"The strides of a tensor reach outside its storage, {block.key!r}.")
        if index in self._homes and dtype == TORCH_DTYPES[block.dtype]:
            dtype = base.dtype
        offset = start // dtype.itemsize + view.offset
        data = base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, view.shape, view.stride)
        if flags & REORDERED:
            shape = geometry.unexpanded(view.shape, view.stride)
            if math.prod(shape) != span or view.offset:
                raise FormatError(f"The strides of a tensor do not fit its storage, {block.key!r}.")
            values = as_bits(data).as_strided(shape, geometry.row_major(shape))
            as_bits(data).as_strided(shape, view.stride).copy_(values.clone())
        if flags & CONJUGATE:
            data = data.conj()
        return torch._neg_view(data) if flags & NEGATIVE else data

    def _valueless(self, block: int, view: View) -> Tensor:
        dtype = dtype_named(view.dtype)
        if block == STAND_IN and self.stand_in:
            return self.stand_in(view.shape, dtype)
        return torch.empty_strided(view.shape, view.stride, dtype=dtype, device="meta")

    def _choose_homes(self) -> dict[int, Home]:
        """Convert a block as it is read if all its tensors agree. Otherwise each is converted by itself."""
        wishes: dict[int, set[Home]] = {}
        for index, flags, view in self.graph.tensors:
            if index >= 0:
                stored = TORCH_DTYPES[self.graph.blocks[index].dtype]
                dtype = dtype_named(view.dtype) if view else stored
                device, wanted = self.placement.of(dtype, flags)
                wishes.setdefault(index, set()).add((device, wanted if dtype == stored else stored))
        homes = {index: homes.pop() for index, homes in wishes.items() if len(homes) == 1}
        return {
            i: home for i, home in homes.items() if home != (CPU, TORCH_DTYPES[self.graph.blocks[i].dtype])
        }

    def _allocate_pool(self, indices: list[int]) -> None:
        """Lay blocks that shared a storage side by side in one."""
        blocks = [self.graph.blocks[index] for index in indices]
        homes = {self._homes.get(i) or (CPU, TORCH_DTYPES[block.dtype]) for i, block in zip(indices, blocks)}
        typed = all(block.dtype != "U8" for block in blocks)  # bytes may be viewed as something wider
        if len(homes) == 1 and typed:
            device, dtype = homes.pop()
            sizes = [math.prod(block.shape) for block in blocks]
            pieces = torch.empty(sum(sizes), dtype=dtype, device=device).split(sizes)
            self._bases.update((i, piece.view(b.shape)) for i, b, piece in zip(indices, blocks, pieces))

    def _is_mapped(self, index: int) -> bool:
        return self.placement.mmap and index not in self._homes

    def _map(self, indices: list[int]) -> None:
        mapped = self.graph.source.map()
        if mapped is None:
            raise RestoreError("mmap=True needs the path of a local file. Leave it out for other sources.")
        memory, offsets = mapped
        for index in indices:
            _, code, shape, _ = self.graph.blocks[index]
            flat = torch.frombuffer(
                memory, dtype=TORCH_DTYPES[code], count=math.prod(shape), offset=offsets[index]
            )
            self._bases[index] = flat.view(shape)


def _moved(data: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """An expanded tensor stays expanded, where `to` would write out every element."""
    if data.is_contiguous() or data.numel() <= (span := geometry.extent(data.shape, data.stride())):
        return data.to(device, dtype)
    return data.as_strided((span,), (1,)).to(device, dtype).as_strided(data.shape, data.stride())


def _convert_into(flat: Tensor, stored: torch.dtype, at: int, chunk: Buffer) -> None:
    writable = chunk if isinstance(chunk, memoryview) and not chunk.readonly else bytearray(chunk)
    values = torch.frombuffer(writable, dtype=stored)
    flat[at // stored.itemsize :][: len(values)].copy_(values)


def _refilled(old: Tensor, new: Tensor) -> Tensor:
    if type(old) is not type(new) or not old.is_leaf or not torch._has_compatible_shallow_copy_type(old, new):
        return new
    old.requires_grad_(False)
    old.data = new.data
    vars(old).clear()
    for table in (old._backward_hooks, old._post_accumulate_grad_hooks):
        if table:
            table.clear()
    return old.requires_grad_(new.requires_grad)
