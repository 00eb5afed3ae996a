"""What constructors may spend in one load, and what a torch call is going to cost."""

import contextlib
import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from graphser.errors import RestoreError
from graphser.graph import limits

_SIZED = {"empty", "zeros", "ones", "rand", "randn", "full"}
FACTORIES = _SIZED | {
    *("eye", "arange", "range", "linspace", "logspace", "randint", "randperm", "empty_strided"),
    *("empty_permuted", "tril_indices", "triu_indices", "fft_fftfreq", "fft_rfftfreq"),
    *("bartlett_window", "blackman_window", "hamming_window", "hann_window", "kaiser_window"),
}
# These may make more than all their tensors hold together, as may any call that broadcasts.
_GROWING = {
    *("repeat", "tile", "repeat_interleave", "diag", "diag_embed", "diagflat", "vander", "pad", "one_hot"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "resize_", "normal", "interpolate", "combinations"),
}
_PRODUCTS = {"outer", "kron", "cartesian_prod", "cdist", "matmul", "__matmul__", "mm", "bmm", "linear"}
_SQUARING = {"eye", "diag", "diag_embed", "diagflat", "vander", "combinations", "interpolate"}
_BY_ITEM = {"unbind", "tolist"}
_OBJECT = 256  # bytes for one of the Python objects that those make


class OverBudget(RestoreError):
    """Constructors make far more than the file holds."""


class Budget:
    def __init__(self, nbytes: int, items: int) -> None:
        self.waived = False  # while the caller, not the file, has chosen the arguments
        self.bytes_left = limits.BYTES_ALLOWED + limits.BYTES_PER_BYTE * nbytes
        self.calls_left = limits.CALLS_ALLOWED + limits.CALLS_PER_ITEM * items
        self.steps_left = limits.STEPS_ALLOWED + limits.STEPS_PER_ITEM * items

    def charge(self, nbytes: int, calls: int = 0) -> None:
        self.check(nbytes)
        if not self.waived:
            self.bytes_left -= max(nbytes, 0)
            self.calls_left -= calls

    def check(self, nbytes: int) -> None:
        if not self.waived and self.calls_left < 0:
            raise OverBudget("it makes far more tensors than the file holds")
        if not self.waived and nbytes > self.bytes_left:
            raise OverBudget(f"it allocates far more ({min(nbytes, 1 << 80):,} bytes) than the file holds")

    @contextlib.contextmanager
    def counting_steps(self) -> Iterator[None]:
        """Stop this thread's loops that never call torch. A debugger's or coverage's tracer is left alone."""
        if sys.gettrace() is not None:
            yield
            return
        importing = None  # a library's late import is not the file's doing, and must not be broken off

        def step(frame: Any, event: str, argument: Any) -> Any:
            nonlocal importing
            if importing:
                if frame is importing and event == "return":
                    importing = None
                return step if frame is importing else None
            if event == "call" and frame.f_code.co_name == "_find_and_load":
                importing = frame
            self.steps_left -= importing is None
            if self.steps_left < 0:
                raise OverBudget("it makes far more objects than the file holds")
            return step

        sys.settrace(step)
        try:
            yield
        finally:
            sys.settrace(None)
        if self.steps_left < 0:  # the constructor has swallowed the error
            raise OverBudget("it makes far more objects than the file holds")

    def foresee(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        """Refuse a call on tensors, before it runs, if its result would not fit."""
        tensors = [
            x for x in _flat(args, kwargs) if isinstance(x, Tensor) and not torch.nn.parameter.is_lazy(x)
        ]
        for tensor in tensors:
            if not tensor.is_meta and tensor.layout is torch.strided:  # an expanded view may be copied
                self.check(tensor.numel() * tensor.itemsize)
        if name in _BY_ITEM and tensors:
            self.charge(
                _OBJECT * (tensors[0].numel() if name == "tolist" else math.prod(tensors[0].shape[:1]))
            )
        elif name in _GROWING:
            self.check(self._dry_run(func, name, args, kwargs))
        elif name in ("cat", "stack"):
            self.check(sum(t.numel() * t.itemsize for t in tensors if not t.is_meta))
        elif len(tensors) > 1 and not tensors[0].is_meta and _product(tensors[:4]) > self.bytes_left:
            self.check(
                self._dry_run(func, name, args, kwargs) if name in _PRODUCTS else _broadcast(tensors[:4])
            )

    def planned_size(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> int:
        """Return the bytes that a factory would make. It may be 0 if they certainly fit."""
        if name not in _SIZED:
            return self._dry_run(func, name, args, {**kwargs, "device": "meta"})
        size = kwargs.get("size", args[0] if args and isinstance(args[0], tuple | list | range) else args)
        dtype = kwargs.get("dtype")
        return (
            math.prod(map(int, size)) * (dtype if isinstance(dtype, torch.dtype) else torch.float32).itemsize
        )

    def _dry_run(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> int:
        """Try a call on the meta device, but only one that may not fit: the first trial imports much."""
        numbers = [x for x in _flat(args, kwargs) if isinstance(x, Tensor | int | float)]
        sizes = [x.numel() if isinstance(x, Tensor) else abs(x) for x in numbers]
        bits = sum(abs(math.log2(size)) for size in sizes if size)  # of the product of them all
        if bits * (2 if name in _SQUARING else 1) + 3 < math.log2(max(self.bytes_left, 1)):
            return 0
        try:
            result = func(*map(_on_meta, args), **{key: _on_meta(value) for key, value in kwargs.items()})
        except (RuntimeError, NotImplementedError):
            return 0
        return result.numel() * result.itemsize if isinstance(result, Tensor) else 0


def _product(tensors: list[Tensor]) -> int:
    return tensors[0].itemsize * math.prod(tensor.numel() for tensor in tensors)


def _broadcast(tensors: list[Tensor]) -> int:
    sizes = itertools.zip_longest(*[reversed(tensor.shape) for tensor in tensors], fillvalue=1)
    return tensors[0].itemsize * math.prod(map(max, sizes))


def _flat(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [x for arg in (*args, *kwargs.values()) for x in (arg if isinstance(arg, tuple | list) else [arg])]


def _on_meta(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_on_meta, value))
    return value.detach().to("meta") if isinstance(value, Tensor) else value
