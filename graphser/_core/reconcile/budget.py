"""What constructors may spend in one load, and what a torch call is going to cost.

A file chooses the arguments of its constructors, so a tiny one could ask for `Linear(10**6, 10**6)`, or for
a billion layers. The budget grows with what the file really holds, and counts three things: the bytes of
new tensors, calls of torch, and steps of Python.
"""

import contextlib
import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from graphser._core.undo import Undo
from graphser.errors import RestoreError
from graphser.graph import limits

# torch's functions, by name. Factories make a tensor from no other, and some take its shape first.
_SHAPE_FIRST = {"empty", "zeros", "ones", "rand", "randn", "full"}
FACTORIES = _SHAPE_FIRST | {
    *("eye", "arange", "range", "linspace", "logspace", "randint", "randperm", "empty_strided"),
    *("empty_permuted", "tril_indices", "triu_indices", "fft_fftfreq", "fft_rfftfreq"),
    *("bartlett_window", "blackman_window", "hamming_window", "hann_window", "kaiser_window"),
}
# These may make more than all their tensors hold together, as may any call that broadcasts.
_GROWING = {
    *("repeat", "tile", "repeat_interleave", "diag", "diag_embed", "diagflat", "vander", "pad", "one_hot"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "resize_", "normal", "interpolate", "combinations"),
}
# These may make as much as the product of their tensors' sizes.
_PRODUCTS = {"outer", "kron", "cartesian_prod", "cdist", "matmul", "__matmul__", "mm", "bmm", "linear"}
# These may make as much as the square of a size.
_SQUARING = {"eye", "diag", "diag_embed", "diagflat", "vander", "combinations", "interpolate"}
# These make a Python object for each row or element.
_BY_ITEM = {"unbind", "tolist"}
_BYTES_PER_OBJECT = 256
_MOST_OPERANDS = 4  # of a call, that are taken to multiply


class OverBudget(RestoreError):
    """Constructors make far more than the file holds."""


class Budget:
    """What is left to spend, for a file with `nbytes` of values and so many nodes and stored tensors."""

    def __init__(self, nbytes: int, items: int) -> None:
        self.waived = False  # while the caller, not the file, has chosen the arguments
        self.bytes_left = limits.BYTES_ALLOWED + limits.BYTES_PER_BYTE * nbytes
        self.calls_left = limits.CALLS_ALLOWED + limits.CALLS_PER_ITEM * items
        self.steps_left = limits.STEPS_ALLOWED + limits.STEPS_PER_ITEM * items

    def charge(self, nbytes: int, calls: int = 0) -> None:
        """Spend bytes and calls. A negative `nbytes` gives nothing back."""
        self.check(nbytes)
        if not self.waived:
            self.bytes_left -= max(nbytes, 0)
            self.calls_left -= calls

    def check(self, nbytes: int) -> None:
        """Raise `OverBudget` if the calls are used up, or these bytes would not fit. Nothing is spent."""
        if self.waived:
            return
        if self.calls_left < 0:
            raise OverBudget("it makes far more tensors than the file holds")
        if nbytes > self.bytes_left:
            shown = min(nbytes, 1 << 80)  # a number of any length could not be printed
            raise OverBudget(f"it allocates far more ({shown:,} bytes) than the file holds")

    @contextlib.contextmanager
    def counting_steps(self) -> Iterator[None]:
        """Count this thread's steps of Python, in order to stop loops that never call torch.

        Under a debugger or coverage nothing is counted, since their tracer would be displaced.
        """
        if sys.gettrace() is not None:
            yield
            return
        # A library's late import is not the file's doing, and must not be broken off.
        import_frame = None

        def step(frame: Any, event: str, argument: Any) -> Any:
            nonlocal import_frame
            if import_frame is not None:
                if frame is not import_frame:
                    return None  # leaves the frames within the import untraced
                if event == "return":
                    import_frame = None
                    return None
                return step
            if event == "call" and frame.f_code.co_name == "_find_and_load":
                import_frame = frame
            else:
                self.steps_left -= 1
            if self.steps_left < 0:
                raise OverBudget("it makes far more objects than the file holds")
            return step

        with Undo() as undo:
            undo.add(sys.settrace, None)
            sys.settrace(step)
            yield
        if self.steps_left < 0:  # the constructor has swallowed the error
            raise OverBudget("it makes far more objects than the file holds")

    def foresee(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        """Refuse a call on tensors, before it runs, if its result would not fit."""
        tensors = [
            value
            for value in flat_arguments(args, kwargs)
            if isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value)
        ]
        for tensor in tensors:
            if not tensor.is_meta and tensor.layout is torch.strided:  # an expanded view may be copied
                self.check(dense_size(tensor))
        if name in _BY_ITEM and tensors:
            objects = tensors[0].numel() if name == "tolist" else math.prod(tensors[0].shape[:1])
            self.charge(_BYTES_PER_OBJECT * objects)
        elif name in _GROWING:
            self.check(self._dry_run(func, name, args, kwargs))
        elif name in ("cat", "stack"):
            self.check(sum(dense_size(tensor) for tensor in tensors if not tensor.is_meta))
        elif len(tensors) > 1 and not tensors[0].is_meta:
            operands = tensors[:_MOST_OPERANDS]
            if _product_size(operands) <= self.bytes_left:  # it fits even at worst
                return
            if name in _PRODUCTS:
                self.check(self._dry_run(func, name, args, kwargs))
            else:
                self.check(_broadcast_size(operands))

    def planned_size(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> int:
        """Return the bytes that a factory would make. It may be 0 if they certainly fit."""
        if name not in _SHAPE_FIRST:
            return self._dry_run(func, name, args, {**kwargs, "device": "meta"})
        if "size" in kwargs:
            shape = kwargs["size"]
        elif args and isinstance(args[0], tuple | list | range):  # zeros((2, 3))
            shape = args[0]
        else:  # zeros(2, 3)
            shape = args
        dtype = kwargs.get("dtype")
        if not isinstance(dtype, torch.dtype):
            dtype = torch.float32
        return math.prod(map(int, shape)) * dtype.itemsize

    def _dry_run(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> int:
        """Return the bytes that a call makes on the meta device, or 0 if it fails there or certainly fits."""
        if self._certainly_fits(name, args, kwargs):  # worth asking, since the first dry run imports much
            return 0
        try:
            result = func(*map(_on_meta, args), **{key: _on_meta(value) for key, value in kwargs.items()})
        except (RuntimeError, NotImplementedError):
            return 0
        return dense_size(result) if isinstance(result, Tensor) else 0

    def _certainly_fits(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        """Tell whether a result would fit even if it had the product of all the call's sizes and numbers."""
        numbers = [value for value in flat_arguments(args, kwargs) if isinstance(value, Tensor | int | float)]
        sizes = [value.numel() if isinstance(value, Tensor) else abs(value) for value in numbers]
        # A fraction counts as its inverse, since it may be the step of a range.
        log_elements = sum(abs(math.log2(size)) for size in sizes if size)
        if name in _SQUARING:
            log_elements *= 2
        log_bytes = log_elements + 3  # at 8 bytes for each
        return log_bytes < math.log2(max(self.bytes_left, 1))


def dense_size(tensor: Tensor) -> int:
    """Return the bytes that a tensor takes if each element has its own."""
    return tensor.numel() * tensor.itemsize


def _product_size(tensors: list[Tensor]) -> int:
    return tensors[0].itemsize * math.prod(tensor.numel() for tensor in tensors)


def _broadcast_size(tensors: list[Tensor]) -> int:
    sizes_by_dimension = itertools.zip_longest(*[reversed(tensor.shape) for tensor in tensors], fillvalue=1)
    return tensors[0].itemsize * math.prod(map(max, sizes_by_dimension))


def flat_arguments(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """List a call's arguments, with the items of a tuple or list in its place."""
    flat: list[Any] = []
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, tuple | list):
            flat.extend(argument)
        else:
            flat.append(argument)
    return flat


def _on_meta(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_on_meta, value))
    return value.detach().to("meta") if isinstance(value, Tensor) else value
