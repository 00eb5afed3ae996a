"""The tensors of one save, with the memory that each spans."""

import bisect
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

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

    start: int  # the address of its first byte
    end: int  # the address after its last
    ref: int  # its row in the table
    tensor: Tensor
    flags: int
    storage: int  # the address of its storage
    shape: tuple[int, ...]
    dtype: torch.dtype
    row_major: bool  # it has just the strides that its shape implies


class _Spans(NamedTuple):
    """Ranges of addresses that do not overlap, in ascending order."""

    starts: list[int]
    ends: list[int]

    def cover(self, start: int, end: int) -> bool:
        last_before = bisect.bisect_right(self.starts, start) - 1
        return last_before >= 0 and end <= self.ends[last_before]


class TensorTable:
    """The strided tensors met so far. A `TensorRef` is the number of a row.

    A tensor with values is a `Member` until `Layout` gives it a block. Any other has its final spec at once.
    """

    def __init__(self) -> None:
        self.rows: list[Member | TensorSpec] = []
        self.keys: dict[int, str] = {}  # by row: the name in the state_dict, for those that have one
        self._held: _Spans | None = None

    def tables(self) -> list[Any]:
        """Return the lists and dicts that grow as tensors are added."""
        return [self.rows, self.keys]

    def add(self, tensor: Tensor, flags: int, *, only_held: bool) -> TensorRef:
        """Add a row for a tensor.

        With `only_held`, as for the arguments of a constructor, the tensor may not bring new values into
        the file. Unless it lies within memory that the model holds, it becomes a stand-in.
        """
        shape = tuple(tensor.shape)
        if len(shape) > MAX_DIMENSIONS:
            raise Unstorable(f"it is a tensor of more than {MAX_DIMENSIONS} dimensions. Reshape it")
        ref = TensorRef(len(self.rows))
        member = None if tensor.is_meta else _member(ref, tensor, shape, flags)
        if only_held and (member is None or not self._holds(member)):
            view = view_of(tensor, geometry.row_major(shape), 0)
            self.rows.append(TensorSpec(STAND_IN, flags, view))
        elif member is None:
            self.rows.append(TensorSpec(META, flags, view_of(tensor, tensor.stride(), 0)))
        else:
            self.rows.append(member)
        return ref

    def members(self) -> list[Member]:
        return [row for row in self.rows if type(row) is Member]

    def _holds(self, member: Member) -> bool:
        """Tell whether a tensor lies within the model's memory, all of which is met before any argument."""
        if self._held is None:
            clusters = list(overlapping(self.members()))
            starts = [cluster[0].start for cluster in clusters]
            ends = [max(each.end for each in cluster) for cluster in clusters]
            self._held = _Spans(starts, ends)
        return member.start == member.end or self._held.cover(member.start, member.end)


def _member(ref: int, tensor: Tensor, shape: tuple[int, ...], flags: int) -> Member:
    stride = tensor.stride()
    dtype = tensor.dtype
    itemsize = dtype.itemsize
    row_major = stride == geometry.row_major(shape)
    nbytes = tensor.nbytes if row_major else geometry.extent(shape, stride) * itemsize
    offset = int(tensor.storage_offset()) * itemsize
    # On the CPU, addresses tell all sharing, that with NumPy included. Elsewhere they may not be real, so
    # each storage gets a made-up range of its own, beyond all real addresses.
    storage = tensor.data_ptr() - offset if tensor.is_cpu else tensor.untyped_storage()._cdata << 64
    if not storage and nbytes:
        raise Unstorable("it is a tensor whose memory has been freed, as a sharded parameter's is")
    if dtype.is_complex and tensor.is_conj():
        flags |= CONJUGATE
    if tensor.is_neg():
        flags |= NEGATIVE
    start = storage + offset
    return Member(start, start + nbytes, ref, tensor, flags, storage, shape, dtype, row_major)


def overlapping(members: list[Member]) -> Iterator[list[Member]]:
    """Yield clusters of tensors whose spans overlap, all in order of address. Empty tensors are left out."""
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
