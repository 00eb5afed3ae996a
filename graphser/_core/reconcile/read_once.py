"""Keeps a tensor that is a constructor's argument from being read a second time for the model."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from xxhash import xxh3_64_intdigest

from graphser._core.tensors.memory import window
from graphser._core.tensors.placement import Placement
from graphser._core.tensors.store import StandIn, TensorStore
from graphser.graph import CHUNK, Graph, Source
from graphser.graph.blocks import Buffer, Target


class _Copy(NamedTuple):
    """A block that lies in a constructor's argument."""

    tensor: Tensor
    digest: int  # from before the constructor, which may write into its arguments


class ReadOnce(Source):
    """A source that takes a block from an earlier reader's memory, if it is still unchanged there."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._copies: dict[int, _Copy] = {}

    def remember(self, index: int, tensor: Tensor) -> None:
        if tensor.nbytes:
            self._copies[index] = _Copy(tensor, xxh3_64_intdigest(_bytes_of(tensor)))

    def read(self, targets: Mapping[int, Target]) -> None:
        unread = {}
        for index, target in targets.items():
            copy = self._copies.pop(index, None)  # so that its memory is free before the next is filled
            if copy is not None and xxh3_64_intdigest(_bytes_of(copy.tensor)) == copy.digest:
                _deliver(_bytes_of(copy.tensor), target)
            else:
                unread[index] = target
        self._source.read(unread)

    def chunks(self, index: int) -> Iterable[Buffer]:
        return self._source.chunks(index)

    def map(self, indices: list[int]) -> Any:
        return self._source.map(indices)


class ArgumentStore(TensorStore):
    """One run's copy of the tensors that constructors are given."""

    def __init__(self, graph: Graph, source: ReadOnce, stand_in: StandIn) -> None:
        super().__init__(graph, Placement(), stand_in, source=source)
        self._read_once = source

    def read(self, indices: Iterable[int]) -> None:
        indices = list(indices)
        super().read(indices)
        for index in indices:
            self._read_once.remember(index, self.blocks[index])


def _bytes_of(tensor: Tensor) -> memoryview:
    storage = tensor.untyped_storage()  # as it is now: the constructor may have resized it
    return window(storage.data_ptr(), storage.nbytes())


def _deliver(data: memoryview, target: Target) -> None:
    if isinstance(target, memoryview):
        target[:] = data
        return
    for start in range(0, len(data), CHUNK):
        target(start, data[start : start + CHUNK])
