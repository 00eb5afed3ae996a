"""The tensors of one save, with the memory that each spans."""

import bisect
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphser._core.tensors import geometry
from graphser._core.tensors.memory import dtype_name
from graphser.errors import Unstorable
from graphser.graph import TensorRef, TensorSpec, View
from graphser.graph.blocks import CONJUGATE, META, NEGATIVE, STAND_IN
from graphser.graph.limits import MAX_DIMENSIONS


@dataclass(slots=True)
class Member:
    """A tensor with values, and the addresses that it spans."""

    start: int
    end: int
    ref: int
    tensor: Tensor
    flags: int
    storage: int
    shape: tuple[int, ...]
    dtype: torch.dtype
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
        if tensor.ndim > MAX_DIMENSIONS:
            raise Unstorable(f"it is a tensor of more than {MAX_DIMENSIONS} dimensions. Reshape it")
        ref = TensorRef(len(self.rows))
        member = None if tensor.is_meta else _member(ref, tensor, flags)
        if only_held and not (member and self._holds(member)):
            shape = tuple(tensor.shape)
            view = View(dtype_name(tensor.dtype), shape, geometry.row_major(shape), 0)
            self.rows.append(TensorSpec(STAND_IN, flags, view))
        else:
            self.rows.append(member or TensorSpec(META, flags, view_of(tensor, tensor.stride(), 0)))
        return ref

    def members(self) -> list[Member]:
        return [row for row in self.rows if type(row) is Member]

    def _holds(self, member: Member) -> bool:
        if self._held is None:
            clusters = list(overlapping(self.members()))
            self._held = [c[0].start for c in clusters], [max(m.end for m in c) for c in clusters]
        at = bisect.bisect_right(self._held[0], member.start)
        return member.start == member.end or (at > 0 and member.end <= self._held[1][at - 1])


def _member(ref: int, tensor: Tensor, flags: int) -> Member:
    shape, stride, dtype = tuple(tensor.shape), tensor.stride(), tensor.dtype
    itemsize = dtype.itemsize
    ordinary = stride == geometry.row_major(shape)
    nbytes = tensor.nbytes if ordinary else geometry.extent(shape, stride) * itemsize
    offset = int(tensor.storage_offset()) * itemsize
    # On the CPU addresses tell all sharing, that with NumPy included. Elsewhere they may not be real.
    storage = tensor.data_ptr() - offset if tensor.is_cpu else tensor.untyped_storage()._cdata << 64
    if not storage and nbytes:
        raise Unstorable("it is a tensor whose memory has been freed, as a sharded parameter's is")
    if tensor.is_conj() or tensor.is_neg():
        flags |= CONJUGATE * tensor.is_conj() | NEGATIVE * tensor.is_neg()
    return Member(
        storage + offset, storage + offset + nbytes, ref, tensor, flags, storage, shape, dtype, ordinary
    )


def overlapping(members: list[Member]) -> Iterator[list[Member]]:
    """Group tensors whose spans overlap."""
    cluster: list[Member] = []
    end = 0
    for member in sorted(members, key=operator.attrgetter("start")):
        if member.start == member.end:
            continue
        if cluster and member.start >= end:
            yield cluster
            cluster = []
        cluster.append(member)
        if member.end > end:
            end = member.end
    if cluster:
        yield cluster


def view_of(tensor: Tensor, stride: tuple[int, ...], offset: int) -> View:
    return View(dtype_name(tensor.dtype), tuple(tensor.shape), stride, offset)
