"""Decides which blocks hold the tensors of a save. Memory that tensors share is written once."""

import ctypes
import math
from collections import defaultdict
from collections.abc import Iterable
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


class Layout(Source):
    """The blocks and specs for a table of tensors. It reads the bytes from the live tensors."""

    def __init__(self, table: TensorTable) -> None:
        self.blocks: list[Block] = []
        self.specs: list[Any] = list(table.rows)
        self._keys, self._taken = table.keys, {"__metadata__"}
        self._origins: list[tuple[Tensor, int | None]] = []  # None: by elements. Else: raw, from so far back
        members = table.members()
        together = {
            member.ref: cluster
            for cluster in overlapping(members)
            if len(cluster) > 1 and not _is_wasteful(cluster)
            for member in cluster
        }
        pools: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for member in members:
            if self.specs[member.ref] is member:  # not yet placed
                group = together.get(member.ref)
                first = group[0] if group else member
                if first.start < first.end:
                    pools[first.storage].append((first.start, len(self.blocks)))
                self._place_together(group) if group else self._place_alone(member)
        self.pools = [tuple(index for _, index in sorted(pool)) for pool in pools.values() if len(pool) > 1]

    def chunks(self, index: int) -> Iterable[Buffer]:
        (tensor, back), nbytes = self._origins[index], self.blocks[index].nbytes
        if not nbytes:
            return ()
        if back is None:
            return row_major_chunks(tensor)
        if nbytes < CHUNK // 256 and tensor.is_cpu:
            return (ctypes.string_at(tensor.data_ptr() - back, nbytes),)
        return raw_chunks(tensor, back, nbytes)

    def _place_alone(self, member: Member) -> None:
        """A tensor that shares no memory is stored without gaps, under its own name if it has one."""
        tensor, flags, shape = member.tensor, member.flags, member.shape
        if member.ordinary and (code := CODES.get(member.dtype)) and not flags & _LAZY_BITS:
            self.specs[member.ref] = TensorSpec(len(self.blocks), flags, None)
            self.blocks.append(Block(self._key(member.ref), code, shape, member.end - member.start))
            self._origins.append((tensor, 0))
            return
        stored = geometry.unexpanded(shape, tensor.stride())
        if math.prod(stored) * tensor.itemsize > member.end - member.start:  # it overlaps itself
            self._place_together([member])
            return
        stride = geometry.without_gaps(shape, tensor.stride())
        values = _raw_values(tensor).as_strided(stored, tensor.stride())
        if (
            any(n > 1 and a != b for n, a, b in zip(stored, stride, geometry.row_major(stored)))
            and 0 not in shape
        ):
            flags |= REORDERED
        named = member.ref if stored == shape and not flags & _LAZY_BITS else None
        block = self._add_block(named, values, stored, 0 if values.is_contiguous() else None)
        as_stored = named is not None and tensor.dtype in CODES and stride == geometry.row_major(shape)
        self.specs[member.ref] = TensorSpec(block, flags, None if as_stored else view_of(tensor, stride, 0))

    def _place_together(self, group: list[Member]) -> None:
        """Tensors that overlap become views of one block."""
        widest = max(group, key=lambda member: member.tensor.itemsize)
        start = group[0].start - (group[0].start - widest.start) % widest.tensor.itemsize
        end = max(member.end for member in group)
        covers = [
            m for m in group if (m.start, m.end) == (start, end) and m.ordinary and not m.flags & _LAZY_BITS
        ]
        if covers:
            cover = min(covers, key=lambda member: (member.ref not in self._keys, member.ref))
            block = self._add_block(cover.ref, cover.tensor, tuple(cover.tensor.shape), 0)
        else:
            alike = len({member.tensor.dtype for member in group}) == 1
            first = group[0].tensor
            count = (end - start) // first.itemsize if alike else end - start
            block = self._add_block(None, first, (count,), group[0].start - start, as_bytes=not alike)
        for member in group:
            offset, misaligned = divmod(member.start - start, member.tensor.itemsize)
            if misaligned:
                raise SaveError("Two tensors overlap at an odd offset. Give one its own memory with clone().")
            self.specs[member.ref] = TensorSpec(
                block, member.flags, view_of(member.tensor, member.tensor.stride(), offset)
            )

    def _add_block(
        self,
        ref: int | None,
        tensor: Tensor,
        shape: tuple[int, ...],
        back: int | None,
        as_bytes: bool = False,
    ) -> int:
        index, code = len(self.blocks), None if as_bytes else CODES.get(tensor.dtype)
        nbytes = math.prod(shape) * (1 if as_bytes else tensor.itemsize)
        key = self._key(ref if code else None)
        self.blocks.append(Block(key, code, shape, nbytes) if code else Block(key, "U8", (nbytes,), nbytes))
        self._origins.append((tensor, back))
        return index

    def _key(self, ref: int | None) -> str:
        """Name the next block."""
        key = self._keys.get(ref)  # type: ignore[arg-type]
        if not key or key in self._taken or key.startswith(ANONYMOUS) or not key.isprintable():
            return f"{ANONYMOUS}{len(self.blocks)}"
        self._taken.add(key)
        return key


def _is_wasteful(cluster: list[Member]) -> bool:
    """Two columns of a large matrix span the same addresses, but need not drag it along."""
    if len(cluster) > 32:
        return False
    span = max(member.end for member in cluster) - cluster[0].start
    sparse = span > 2 * sum(member.tensor.nbytes for member in cluster)
    return sparse and geometry.interleave_only([(member.start, member.tensor) for member in cluster])


def _raw_values(tensor: Tensor) -> Tensor:
    """The tensor as it lies in memory, without its conjugate and negative bits."""
    raw = tensor.detach()
    torch._C._set_conj(raw, False)
    torch._C._set_neg(raw, False)
    return raw
