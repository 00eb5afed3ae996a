"""Moves bytes to and from a CUDA device through a few pinned buffers. Only such a save or load imports it.

The GPU copies pinned memory by itself, while the CPU reads, hashes or writes other chunks. Every copy is
started by the calling thread on its current stream, so it keeps its place among the caller's kernels. A
buffer is touched again only after the event that follows its copy. torch caches pinned memory between calls.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from graphser._core.tensors.memory import as_bits, raw_slices, row_major_pieces, window
from graphser.graph import CHUNK
from graphser.graph.blocks import Buffer, Staging

_UPLOADS_IN_FLIGHT = 2  # one being copied and one queued, so that the GPU need not wait for Python
_DOWNLOADS_AHEAD = 4  # chunks, counting the one that the caller is working on


def _pinned_buffer() -> Tensor:
    return torch.empty(CHUNK, dtype=torch.uint8, device="cpu", pin_memory=True)


# To the device.


@contextlib.contextmanager
def uploading(device: torch.device) -> Iterator[Staging]:
    """Yield buffers for copies to a device. After the block all have arrived, so any stream may use them."""
    stream = torch.cuda.current_stream(device)
    buffers = _UploadBuffers(stream)
    try:
        yield buffers
    finally:
        stream.synchronize()  # after an error too, since the buffers are about to be freed


class _Upload(NamedTuple):
    buffer: memoryview
    done: torch.cuda.Event


class _UploadBuffers(Staging):
    """As many pinned buffers as the reader fills at once, and those whose copies are in flight."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._memory: list[Tensor] = []  # keeps the buffers alive
        self._in_flight: collections.deque[_Upload] = collections.deque()

    def take(self) -> memoryview:
        if len(self._in_flight) > _UPLOADS_IN_FLIGHT:
            oldest = self._in_flight.popleft()
            oldest.done.synchronize()
            return oldest.buffer
        self._memory.append(_pinned_buffer())
        return window(self._memory[-1].data_ptr(), CHUNK)

    def give_back(self, buffer: memoryview) -> None:
        self._in_flight.append(_Upload(buffer, self._stream.record_event()))


# From the device.


class _Download(NamedTuple):
    chunk: Buffer
    done: torch.cuda.Event | None  # None for a chunk that was in main memory anyway

    def wait(self) -> Buffer:
        if self.done is not None:
            self.done.synchronize()
        return self.chunk


def download(chunks: Iterable[Tensor | Buffer]) -> Iterator[Buffer]:
    """Yield chunks in main memory, and copy the next ones meanwhile. Each holds until the next is asked for.

    A chunk is a tensor of bytes on a CUDA device, or else is passed on as it is. If the caller stops early,
    torch keeps a buffer out of use until its copy has ended.
    """
    buffers: collections.defaultdict[int, Tensor] = collections.defaultdict(_pinned_buffer)
    started: collections.deque[_Download] = collections.deque()
    for slot, chunk in zip(itertools.cycle(range(_DOWNLOADS_AHEAD)), chunks):
        if isinstance(chunk, Tensor):
            started.append(_start_download(chunk, buffers[slot]))
        else:
            started.append(_Download(chunk, None))
        if len(started) == _DOWNLOADS_AHEAD:
            yield started.popleft().wait()  # which frees the next slot
    for rest in started:
        yield rest.wait()


def _start_download(chunk: Tensor, buffer: Tensor) -> _Download:
    buffer[: len(chunk)].copy_(chunk, non_blocking=True)
    done = torch.cuda.current_stream(chunk.device).record_event()
    return _Download(window(buffer.data_ptr(), len(chunk)), done)


def device_chunks(tensor: Tensor, lead: int | None, nbytes: int) -> Iterator[Tensor]:
    """Yield a block's chunks as tensors of bytes on their device. `Layout` explains the arguments."""
    return _gathered_chunks(tensor) if lead is None else raw_slices(tensor, lead, nbytes)


def _gathered_chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Put a tensor's elements in row-major order on its device, a chunk or two at a time."""
    pending = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    for piece in row_major_pieces(tensor):
        packed = as_bits(piece).clone(memory_format=torch.contiguous_format)
        pending = torch.cat([pending, packed.view(-1).view(torch.uint8)])
        if len(pending) >= CHUNK:
            yield pending[:CHUNK]
            pending = pending[CHUNK:]
    if len(pending):
        yield pending
