"""Decides which blocks hold the tensors of a save. Memory that tensors share is written once."""

import bisect
import ctypes
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphser.errors import SaveError, Unstorable
from graphser.graph import CHUNK, Block, Source, TensorRef, TensorSpec, View
from graphser.graph.blocks import ANONYMOUS, CONJUGATE, META, NEGATIVE, REORDERED, STAND_IN, Buffer
from graphser.values import geometry
from graphser.values.memory import CODES, dtype_name, raw_chunks, row_major_chunks

_LAZY_BITS = CONJUGATE | NEGATIVE


class Member(NamedTuple):
    """A tensor with values, and the addresses that it spans."""

    start: int
    end: int
    ref: int
    tensor: Tensor
    flags: int
    storage: int
    ordinary: bool  # row-major, with the strides that its shape implies


class TensorTable:
    """The strided tensors met so far."""

    def __init__(self) -> None:
        self.rows: list[Member | TensorSpec] = []
        self.keys: dict[int, str] = {}  # the name in the state_dict, for those that have one
        self._held: tuple[list[int], list[int]] | None = None

    def tables(self) -> list[Any]:
        return [self.rows, self.keys]

    def add(self, tensor: Tensor, flags: int, *, only_held: bool) -> TensorRef:
        ref = TensorRef(len(self.rows))
        member = None if tensor.is_meta else _member(ref, tensor, flags)
        if only_held and not (member and self._holds(member)):
            shape = tuple(tensor.shape)
            view = View(dtype_name(tensor.dtype), shape, geometry.row_major(shape), 0)
            self.rows.append(TensorSpec(STAND_IN, flags, view))
        else:
            self.rows.append(member or TensorSpec(META, flags, _view(tensor, tensor.stride(), 0)))
        return ref

    def members(self) -> list[Member]:
        return [row for row in self.rows if type(row) is Member]

    def _holds(self, member: Member) -> bool:
        if self._held is None:
            clusters = list(_clusters(self.members()))
            self._held = [c[0].start for c in clusters], [max(m.end for m in c) for c in clusters]
        at = bisect.bisect_right(self._held[0], member.start)
        return member.start == member.end or (at > 0 and member.end <= self._held[1][at - 1])


def _member(ref: int, tensor: Tensor, flags: int) -> Member:
    shape, stride, itemsize = tensor.shape, tensor.stride(), tensor.itemsize
    ordinary = stride == geometry.row_major(shape)
    nbytes = tensor.nbytes if ordinary else geometry.extent(shape, stride) * itemsize
    offset = int(tensor.storage_offset()) * itemsize
    # On the CPU addresses tell all sharing, that with NumPy included. Elsewhere they may not be real.
    storage = tensor.data_ptr() - offset if tensor.is_cpu else tensor.untyped_storage()._cdata << 64
    if not storage and nbytes:
        raise Unstorable("it is a tensor whose memory has been freed, as a sharded parameter's is")
    if tensor.is_conj() or tensor.is_neg():
        flags |= CONJUGATE * tensor.is_conj() | NEGATIVE * tensor.is_neg()
    return Member(storage + offset, storage + offset + nbytes, ref, tensor, flags, storage, ordinary)


def _clusters(members: list[Member]) -> Iterable[list[Member]]:
    """Group tensors whose spans overlap."""
    cluster: list[Member] = []
    end = 0
    for member in sorted(members, key=lambda member: member.start):
        if member.start == member.end:
            continue
        if cluster and member.start >= end:
            yield cluster
            cluster = []
        cluster.append(member)
        end = max(end, member.end)
    if cluster:
        yield cluster


class Layout(Source):
    """The blocks and specs for a table of tensors. It reads the bytes from the live tensors."""

    def __init__(self, table: TensorTable) -> None:
        self.blocks: list[Block] = []
        self.specs: list[Any] = list(table.rows)
        self._keys, self._taken = table.keys, {"__metadata__"}
        self._origins: list[tuple[Tensor, int | None]] = []  # None: by elements. Else: raw, from so far back
        members = table.members()
        groups = [[member] for member in members if member.start == member.end]
        for cluster in _clusters(members):
            groups += [[member] for member in cluster] if _is_wasteful(cluster) else [cluster]
        pools: dict[int, list[tuple[int, int]]] = {}
        for group in sorted(groups, key=lambda g: g[0].ref if len(g) == 1 else min(m.ref for m in g)):
            if group[0].start < group[0].end:
                pools.setdefault(group[0].storage, []).append((group[0].start, len(self.blocks)))
            self._place_alone(group[0]) if len(group) == 1 else self._place_together(group)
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
        tensor, flags = member.tensor, member.flags
        shape = tuple(tensor.shape)
        if member.ordinary and tensor.dtype in CODES and not flags & _LAZY_BITS:
            self.specs[member.ref] = TensorSpec(self._add_block(member.ref, tensor, shape, 0), flags, None)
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
        self.specs[member.ref] = TensorSpec(block, flags, None if as_stored else _view(tensor, stride, 0))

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
                block, member.flags, _view(member.tensor, member.tensor.stride(), offset)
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
        key = self._keys.get(ref) if code and ref is not None else None
        if not key or key in self._taken or key.startswith(ANONYMOUS) or not key.isprintable():
            key = f"{ANONYMOUS}{index}"
        self._taken.add(key)
        self.blocks.append(Block(key, code, shape, nbytes) if code else Block(key, "U8", (nbytes,), nbytes))
        self._origins.append((tensor, back))
        return index


def _is_wasteful(cluster: list[Member]) -> bool:
    """Two columns of a large matrix span the same addresses, but need not drag it along."""
    if not 1 < len(cluster) <= 32:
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


def _view(tensor: Tensor, stride: tuple[int, ...], offset: int) -> View:
    return View(dtype_name(tensor.dtype), tuple(tensor.shape), stride, offset)
