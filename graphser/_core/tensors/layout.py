"""Decides which blocks hold the tensors of a save. Memory that tensors share is written once."""

import ctypes
import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from graphser._core.tensors import geometry
from graphser._core.tensors.memory import CODES, raw_chunks, row_major_chunks
from graphser._core.tensors.table import Member, TensorTable, overlapping, view_of
from graphser.errors import SaveError
from graphser.graph import CHUNK, Block, Source, TensorSpec
from graphser.graph.blocks import ANONYMOUS, CONJUGATE, NEGATIVE, REORDERED, Buffer

_LAZY_BITS = CONJUGATE | NEGATIVE
_SMALL_BLOCK = CHUNK // 256  # below this many bytes, a copy costs less than a view of the memory
_MOST_TO_COMPARE = 32  # tensors of one cluster, since they are compared pair by pair


class Layout(Source):
    """The blocks and specs for a table of tensors. It reads the bytes from the live tensors.

    `blocks`, `specs` and `pools` are for the graph. Tensors that overlap become views of one block, and any
    other has a block to itself. Blocks are numbered in the order in which their first tensors were met.
    """

    def __init__(self, table: TensorTable) -> None:
        self.blocks: list[Block] = []
        self.specs: list[Any] = list(table.rows)  # each `Member` is replaced by its spec as it is placed
        self._keys = table.keys
        self._taken_keys = {"__metadata__"}
        # For each block, a tensor and a lead: the block is raw memory, from that many bytes before the
        # tensor's first element. With a lead of None it is the tensor's elements in row-major order.
        self._contents: list[tuple[Tensor, int | None]] = []

        members = table.members()
        clusters = _clusters_by_ref(members)
        tensors_per_storage = Counter(map(operator.attrgetter("storage"), members))
        by_storage: dict[int, list[tuple[int, int]]] = defaultdict(list)  # each block's address and index
        for member in members:
            if self.specs[member.ref] is not member:  # it has been placed with its cluster
                continue
            cluster = clusters.get(member.ref)
            first = cluster[0] if cluster else member
            if tensors_per_storage[first.storage] > 1 and first.start < first.end:
                by_storage[first.storage].append((first.start, len(self.blocks)))
            if cluster:
                self._place_together(cluster)
            else:
                self._place_alone(member)
        shared_storages = [placed for placed in by_storage.values() if len(placed) > 1]
        self.pools = [tuple(index for _address, index in sorted(placed)) for placed in shared_storages]

    def chunks(self, index: int) -> Iterable[Buffer]:
        tensor, lead = self._contents[index]
        nbytes = self.blocks[index].nbytes
        if not nbytes:
            return ()
        if lead is None:
            return row_major_chunks(tensor)
        if nbytes < _SMALL_BLOCK and tensor.is_cpu:
            return (ctypes.string_at(tensor.data_ptr() - lead, nbytes),)
        return raw_chunks(tensor, lead, nbytes)

    def stream(self, indices: Sequence[int]) -> Iterator[Iterable[Buffer]]:
        if torch.cuda.is_initialized() and any(self._contents[index][0].is_cuda for index in indices):
            return self._stream_from_gpu(indices)
        return super().stream(indices)

    def _stream_from_gpu(self, indices: Sequence[int]) -> Iterator[Iterable[Buffer]]:
        """Download all the blocks as one series of chunks, so that the copies run ahead across blocks."""
        from graphser._core.tensors.staging import device_chunks, download

        def chunks_of(index: int) -> Iterable[Tensor | Buffer]:
            tensor, lead = self._contents[index]
            nbytes = self.blocks[index].nbytes
            return device_chunks(tensor, lead, nbytes) if tensor.is_cuda and nbytes else self.chunks(index)

        downloaded = download(itertools.chain.from_iterable(map(chunks_of, indices)))
        for index in indices:
            yield itertools.islice(downloaded, math.ceil(self.blocks[index].nbytes / CHUNK))

    def _place_alone(self, member: Member) -> None:
        """Give a tensor that shares no memory a block of its own, under its name if it has one."""
        code = CODES.get(member.dtype)
        if member.row_major and code and not member.flags & _LAZY_BITS:
            # Nearly every tensor is just its memory, and this asks torch nothing more about it.
            # The constructor of a named tuple is Python code, and would take longer than the rest.
            spec = len(self.blocks), member.flags, None
            block = self._claim_key(member.ref), code, member.shape, member.end - member.start
            self.specs[member.ref] = tuple.__new__(TensorSpec, spec)
            self.blocks.append(tuple.__new__(Block, block))
            self._contents.append((member.tensor, 0))
        else:
            self._place_without_gaps(member)

    def _place_without_gaps(self, member: Member) -> None:
        """Store each element of a tensor once, in row-major order, with a view that restores its layout."""
        tensor = member.tensor
        shape = member.shape
        stored_shape = geometry.unexpanded(shape, tensor.stride())
        overlaps_itself = math.prod(stored_shape) * tensor.itemsize > member.end - member.start
        if overlaps_itself:  # as the windows of `unfold` do
            self._place_together([member])
            return
        stride = geometry.without_gaps(shape, tensor.stride())
        flags = member.flags
        if _is_reordered(stored_shape, stride):
            flags |= REORDERED
        values = _raw_values(tensor).as_strided(stored_shape, tensor.stride())
        lead = 0 if values.is_contiguous() else None

        # A block has a tensor's name only if safetensors would read that very tensor from it.
        has_same_values = stored_shape == shape and not flags & _LAZY_BITS
        block = self._add_block(member.ref if has_same_values else None, values, stored_shape, lead)
        is_just_its_block = has_same_values and tensor.dtype in CODES and stride == geometry.row_major(shape)
        view = None if is_just_its_block else view_of(tensor, stride, 0)
        self.specs[member.ref] = TensorSpec(block, flags, view)

    def _place_together(self, cluster: list[Member]) -> None:
        """Store the memory that a cluster spans as one block, and its tensors as views of that."""
        # The block starts a whole number of elements before the tensor with the widest dtype.
        widest = max(cluster, key=lambda member: member.tensor.itemsize)
        start = cluster[0].start - (cluster[0].start - widest.start) % widest.tensor.itemsize
        end = max(member.end for member in cluster)
        block = self._add_shared_block(cluster, start, end)
        for member in cluster:
            offset, misaligned = divmod(member.start - start, member.tensor.itemsize)
            if misaligned:
                raise SaveError("Two tensors overlap at an odd offset. Give one its own memory with clone().")
            view = view_of(member.tensor, member.tensor.stride(), offset)
            self.specs[member.ref] = TensorSpec(block, member.flags, view)

    def _add_shared_block(self, cluster: list[Member], start: int, end: int) -> int:
        """Add the block for a cluster. If one tensor is all of it, the block takes its name and shape."""
        covering = [
            member
            for member in cluster
            if (member.start, member.end) == (start, end)
            and member.row_major
            and not member.flags & _LAZY_BITS
        ]
        if covering:
            named = [member for member in covering if member.ref in self._keys]
            chosen = min(named or covering, key=lambda member: member.ref)
            return self._add_block(chosen.ref, chosen.tensor, chosen.shape, 0)
        first = cluster[0]
        lead = first.start - start
        if all(member.dtype == first.dtype for member in cluster):
            count = (end - start) // first.tensor.itemsize
            return self._add_block(None, first.tensor, (count,), lead)
        return self._add_byte_block(first.tensor, end - start, lead)

    def _add_block(self, ref: int | None, tensor: Tensor, shape: tuple[int, ...], lead: int | None) -> int:
        """Add a block of a tensor's dtype, named after the tensor in row `ref`, and return its index."""
        nbytes = math.prod(shape) * tensor.itemsize
        if tensor.dtype not in CODES:
            return self._add_byte_block(tensor, nbytes, lead)
        self.blocks.append(Block(self._claim_key(ref), CODES[tensor.dtype], shape, nbytes))
        self._contents.append((tensor, lead))
        return len(self.blocks) - 1

    def _add_byte_block(self, tensor: Tensor, nbytes: int, lead: int | None) -> int:
        """Add a nameless block of bytes, for several dtypes or for one that safetensors lacks."""
        self.blocks.append(Block(self._claim_key(None), "U8", (nbytes,), nbytes))
        self._contents.append((tensor, lead))
        return len(self.blocks) - 1

    def _claim_key(self, ref: int | None) -> str:
        """Return the key for the next block: the name of the tensor in row `ref` if it is usable."""
        key = None if ref is None else self._keys.get(ref)
        if not key or key in self._taken_keys or key.startswith(ANONYMOUS) or not key.isprintable():
            return f"{ANONYMOUS}{len(self.blocks)}"
        self._taken_keys.add(key)
        return key


def _clusters_by_ref(members: list[Member]) -> dict[int, list[Member]]:
    """For each tensor that is to share a block with others, return all the tensors of that block."""
    clusters: dict[int, list[Member]] = {}
    starts = sorted(map(operator.attrgetter("start"), members))
    ends = sorted(map(operator.attrgetter("end"), members))
    if all(map(operator.le, ends, starts[1:])):  # as in most models, each ends before the next starts
        return clusters
    for cluster in overlapping(members):
        if len(cluster) > 1 and not _is_better_apart(cluster):
            for member in cluster:
                clusters[member.ref] = cluster
    return clusters


def _is_better_apart(cluster: list[Member]) -> bool:
    """Tell whether tensors share no element, and one block for them all would be mostly gaps.

    Two columns of a large matrix span the same addresses, but need not drag it along.
    """
    if len(cluster) > _MOST_TO_COMPARE:
        return False
    span = max(member.end for member in cluster) - cluster[0].start
    mostly_gaps = span > 2 * sum(member.tensor.nbytes for member in cluster)
    return mostly_gaps and geometry.interleave_only([(member.start, member.tensor) for member in cluster])


def _is_reordered(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    """Tell whether strides without gaps put the elements in another order than row-major."""
    if 0 in shape:
        return False
    dimensions = zip(shape, stride, geometry.row_major(shape))
    return any(size > 1 and step != row_major_step for size, step, row_major_step in dimensions)


def _raw_values(tensor: Tensor) -> Tensor:
    """Return the tensor as it lies in memory, without its conjugate and negative bits."""
    raw = tensor.detach()
    torch._C._set_conj(raw, False)
    torch._C._set_neg(raw, False)
    return raw
