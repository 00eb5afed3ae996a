"""Reads blocks into memory, and makes each stored tensor from its block."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from graphser._core.tensors import geometry
from graphser._core.tensors.memory import TORCH_DTYPES, as_bits, dtype_named, window_to_fill
from graphser._core.tensors.placement import CPU, Placement
from graphser.errors import FormatError, RestoreError
from graphser.graph import Graph, Source, View
from graphser.graph.blocks import (
    CONJUGATE,
    META,
    NEGATIVE,
    PARAMETER,
    REORDERED,
    REQUIRES_GRAD,
    STAND_IN,
    Buffer,
    StagedTarget,
    Target,
)

StandIn = Callable[[tuple[int, ...], torch.dtype], Tensor]


class _Destination(NamedTuple):
    device: torch.device
    dtype: torch.dtype


class TensorStore:
    """One copy of a graph's tensors. `read` fetches many blocks at once; `get` fetches what is missing."""

    def __init__(
        self,
        graph: Graph,
        placement: Placement,
        stand_in: StandIn | None = None,
        *,
        source: Source | None = None,
        to_refill: Mapping[int, Tensor] | None = None,
    ) -> None:
        """Set up the store, and read nothing yet.

        Args:
            graph: Describes the tensors.
            placement: Where they go.
            stand_in: Makes a tensor for an argument that is stored without values; by default a meta one.
            source: Where the bytes come from, if not from the graph's own source.
            to_refill: By tensor number, objects that a constructor has handed out, and that get the values.
        """
        self.graph = graph
        self.placement = placement
        self.made: dict[int, Tensor] = {}  # by tensor number
        self.blocks: dict[int, Tensor] = {}  # by block number, those that are read
        self._stand_in = stand_in
        self._source = source or graph.source
        self._to_refill = to_refill or {}
        self._moves = placement.moves
        self._converted = self._choose_conversions() if self._moves else {}

    def read(self, indices: Iterable[int]) -> None:
        """Read these blocks, each straight into its final memory."""
        unread = dict.fromkeys(index for index in indices if index not in self.blocks)
        if self.placement.mmap:
            mapped = [
                index for index in unread if index not in self._converted and self.graph.blocks[index].nbytes
            ]
            self._map(mapped)
            unread = dict.fromkeys(index for index in unread if index not in self.blocks)
        for pool in self.graph.pools:
            self._allocate_pool([index for index in pool if index in unread])
        targets: dict[int, Target] = {}
        for index in unread:
            _, code, shape, nbytes = self.graph.blocks[index]
            stored = TORCH_DTYPES[code]
            destination = self._converted.get(index)
            block = self.blocks.get(index)
            if block is None:
                device, dtype = destination or (CPU, stored)
                block = self.blocks[index] = torch.empty(shape, dtype=dtype, device=device)
            if nbytes and destination is None:
                targets[index] = window_to_fill(block.data_ptr(), nbytes)
            elif nbytes and not block.is_meta:
                targets[index] = functools.partial(self._copy_chunk, index)
        if self.placement.device.type == "cuda":
            self._read_to_gpu(targets)
        else:
            self._source.read(targets)

    def get(self, ref: int) -> Tensor:
        """Return a tensor by its number: the same object each time."""
        tensor = self.made.get(ref)
        if tensor is not None:
            return tensor
        block, flags, view = self.graph.tensors[ref]
        if block >= 0 and block not in self.blocks:
            self.read([block])
        if view is None:
            data = self.blocks[block]
        elif block >= 0:
            data = self._view_of_block(block, flags, view)
        else:
            data = self._without_values(block, view)
        if self._moves and block != STAND_IN:
            device, dtype = self.placement.of(ref, data.dtype, flags)
            data = _moved(data, data.device if block == META else device, dtype)
        tensor = Tensor._make_subclass(
            Parameter if flags & PARAMETER else Tensor, data, bool(flags & REQUIRES_GRAD)
        )
        if ref in self._to_refill:
            tensor = _refilled(self._to_refill[ref], tensor)
        self.made[ref] = tensor
        return tensor

    def _read_to_gpu(self, targets: dict[int, Target]) -> None:
        """Read blocks, and send those that belong on the GPU there through pinned buffers."""
        from graphser._core.tensors.staging import uploading

        with uploading(self.placement.device) as staging:
            staged = {
                index: StagedTarget(staging, functools.partial(self._copy_chunk, index, non_blocking=True))
                for index in targets
                if self.blocks[index].is_cuda
            }
            self._source.read(targets | staged)

    def _copy_chunk(self, index: int, offset: int, chunk: Buffer, *, non_blocking: bool = False) -> None:
        """Copy a chunk, which starts at this offset in bytes, into a block of another dtype or device."""
        stored = self._stored(index).dtype
        writable = chunk if isinstance(chunk, memoryview) and not chunk.readonly else bytearray(chunk)
        values = torch.frombuffer(writable, dtype=stored)
        start = offset // stored.itemsize
        self.blocks[index].view(-1)[start : start + len(values)].copy_(values, non_blocking=non_blocking)

    def _view_of_block(self, index: int, flags: int, view: View) -> Tensor:
        base = self.blocks[index]
        block = self.graph.blocks[index]
        dtype = dtype_named(view.dtype)
        span = geometry.extent(view.shape, view.stride)
        if (span and (view.offset + span) * dtype.itemsize > block.nbytes) or (not span and view.offset):
            raise FormatError(f"The strides of a tensor reach outside its storage, {block.key!r}.")
        if index in self._converted and dtype == TORCH_DTYPES[block.dtype]:
            dtype = base.dtype
        start = int(base.storage_offset()) * base.itemsize  # a block in a pool is not its storage's first
        offset = start // dtype.itemsize + view.offset
        data = base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, view.shape, view.stride)
        if flags & REORDERED:
            shape = geometry.unexpanded(view.shape, view.stride)
            if math.prod(shape) != span or view.offset:
                raise FormatError(f"The strides of a tensor do not fit its storage, {block.key!r}.")
            row_major = as_bits(data).as_strided(shape, geometry.row_major(shape))
            as_bits(data).as_strided(shape, view.stride).copy_(row_major.clone())
        if flags & CONJUGATE:
            data = data.conj()
        return torch._neg_view(data) if flags & NEGATIVE else data

    def _without_values(self, block: int, view: View) -> Tensor:
        dtype = dtype_named(view.dtype)
        if block == STAND_IN and self._stand_in:
            return self._stand_in(view.shape, dtype)
        return torch.empty_strided(view.shape, view.stride, dtype=dtype, device="meta")

    def _choose_conversions(self) -> dict[int, _Destination]:
        """Convert a block as it is read if all its tensors agree. Otherwise each is converted by itself."""
        wishes: dict[int, set[_Destination]] = {}
        for ref, (index, flags, view) in enumerate(self.graph.tensors):
            if index >= 0:
                stored = self._stored(index).dtype
                viewed = dtype_named(view.dtype) if view else stored
                device, wanted = self.placement.of(ref, viewed, flags)
                wishes.setdefault(index, set()).add(
                    _Destination(device, wanted if viewed == stored else stored)
                )
        agreed = {index: wished.pop() for index, wished in wishes.items() if len(wished) == 1}
        return {
            index: destination for index, destination in agreed.items() if destination != self._stored(index)
        }

    def _stored(self, index: int) -> _Destination:
        """Return where a block goes if nothing converts it."""
        return _Destination(CPU, TORCH_DTYPES[self.graph.blocks[index].dtype])

    def _allocate_pool(self, indices: list[int]) -> None:
        """Lay blocks that shared a storage side by side in one."""
        blocks = [self.graph.blocks[index] for index in indices]
        destinations = {self._converted.get(index) or self._stored(index) for index in indices}
        has_raw_bytes = any(block.dtype == "U8" for block in blocks)  # which may be viewed as something wider
        if len(destinations) == 1 and not has_raw_bytes:
            device, dtype = destinations.pop()
            sizes = [math.prod(block.shape) for block in blocks]
            pieces = torch.empty(sum(sizes), dtype=dtype, device=device).split(sizes)
            for index, block, piece in zip(indices, blocks, pieces):
                self.blocks[index] = piece.view(block.shape)

    def _map(self, indices: list[int]) -> None:
        mapped = self._source.map(indices)
        if mapped is None:
            raise RestoreError("mmap=True needs the path of a local file. Leave it out for other sources.")
        for index, (memory, offset) in mapped.items():
            block = self.graph.blocks[index]
            count = math.prod(block.shape)
            flat = torch.frombuffer(memory, dtype=TORCH_DTYPES[block.dtype], count=count, offset=offset)
            self.blocks[index] = flat.view(block.shape)


def _moved(data: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Move a tensor. An expanded one stays expanded, where `to` would write out every element."""
    if data.is_contiguous() or data.numel() <= (span := geometry.extent(data.shape, data.stride())):
        return data.to(device, dtype)
    return data.as_strided((span,), (1,)).to(device, dtype).as_strided(data.shape, data.stride())


def _refilled(old: Tensor, new: Tensor) -> Tensor:
    """Make `old` equal to `new` and return it, or return `new` if torch does not allow that."""
    if type(old) is not type(new) or not old.is_leaf or not torch._has_compatible_shallow_copy_type(old, new):
        return new
    old.requires_grad_(False)
    old.data = new.data
    old.grad = None
    vars(old).clear()
    for table in (old._backward_hooks, old._post_accumulate_grad_hooks):
        if table:
            table.clear()
    return old.requires_grad_(new.requires_grad)
