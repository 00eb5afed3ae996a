"""A CUDA device that is simulated on the CPU, with copies that are as late as a real one's may be.

A non-blocking copy takes place only when something waits for it: its event, its stream, or later work on the
device. Yet it spoils a buffer that it is going to fill at once. So code that reads or reuses a buffer too
early gets the wrong bytes.
"""

import collections
import contextlib
import threading
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DEVICE = torch.device("cuda", 0)
_COMPUTATIONS = {"cat", "clone", "contiguous", "copy_", "equal", "tolist"}  # they read values


class Stream:
    """The queue of copies that have been started, and have not taken place."""

    def __init__(self):
        self.queue = collections.deque()
        self.copied = 0
        self.most_queued = 0
        self.thread = threading.current_thread()

    def start(self, destination, source):
        self.queue.append((destination, source))
        self.most_queued = max(self.most_queued, len(self.queue))

    def record_event(self):
        assert threading.current_thread() is self.thread, "Another thread has another stream."
        return Event(self, self.copied + len(self.queue))

    def run_until(self, count):
        with torch._C.DisableTorchFunction():
            while self.copied < count:
                destination, source = self.queue.popleft()
                destination.copy_(source)
                self.copied += 1

    def synchronize(self):
        self.record_event().synchronize()


class Event:
    def __init__(self, stream, count):
        self.stream = stream
        self.count = count

    def synchronize(self):
        self.stream.run_until(self.count)


class SimulatedGpu(TorchFunctionMode):
    """While it is on, tensors that this thread puts on "cuda" lie in main memory, and claim not to."""

    def __init__(self):
        super().__init__()
        self.stream = Stream()
        self.pinned = []
        self.bytes_in_background = 0  # copied without blocking, from or to pinned memory
        self._storages = {}  # those on the device, by identity

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in ("is_cuda", "is_cpu", "device") and args and self._holds(args[0]):
            return {"is_cuda": True, "is_cpu": False, "device": DEVICE}[name]
        if name == "copy_" and kwargs.get("non_blocking"):
            return self._start_copy(*args)
        if kwargs.pop("pin_memory", False):
            self.pinned.append(function(*args, **kwargs).fill_(0xEE))
            return self.pinned[-1]

        from_device = any(map(self._holds, tree_leaves(args)))
        if from_device and name in _COMPUTATIONS:
            self.stream.synchronize()
        if name in ("to", "cuda", "cpu"):
            return self._moved(name, *args, **kwargs)
        to_device = _is_cuda(kwargs.get("device"))
        if to_device:
            kwargs["device"] = "cpu"
        result = function(*args, **kwargs)
        if to_device or (from_device and name != "copy_"):
            self._claim(result)
        return result

    def _start_copy(self, destination, source):
        [host] = [tensor for tensor in (destination, source) if not self._holds(tensor)]
        starts = [buffer.data_ptr() for buffer in self.pinned]
        offsets = [host.data_ptr() - start for start in starts]
        assert any(0 <= at <= buffer.nbytes - host.nbytes for at, buffer in zip(offsets, self.pinned))
        self.bytes_in_background += host.nbytes
        if destination is host:
            host.fill_(0xEE)
        self.stream.start(destination, source)
        return destination

    def _moved(self, name, tensor, *args, **kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*(args if name == "to" else [name]), **kwargs)
        to_device = self._holds(tensor) if device is None else _is_cuda(device)
        if to_device == self._holds(tensor) and dtype in (None, tensor.dtype):
            return tensor
        self.stream.synchronize()
        moved = tensor.to(dtype=dtype, copy=True)
        if to_device:
            self._claim(moved)
        return moved

    def _holds(self, value):
        return isinstance(value, Tensor) and value.untyped_storage()._cdata in self._storages

    def _claim(self, result):
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                self._storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()


def _is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


@contextlib.contextmanager
def simulated_gpu():
    gpu = SimulatedGpu()
    current_stream = mock.patch("torch.cuda.current_stream", lambda device: gpu.stream)
    with current_stream, mock.patch("torch.cuda.is_initialized", lambda: True), gpu:
        yield gpu
