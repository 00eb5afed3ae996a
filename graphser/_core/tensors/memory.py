"""A tensor's bytes, without the copy or the side effects of `.numpy()`."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from graphser.errors import FormatError
from graphser.graph import CHUNK
from graphser.graph.blocks import DTYPES, Buffer

CODES = {getattr(torch, name): code for code, (name, _) in DTYPES.items()}
TORCH_DTYPES = {code: dtype for dtype, code in CODES.items()}
_ANY_LENGTH = ctypes.c_char * (1 << 46)  # one type for all lengths, since making one for each is slow
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HUGE_PAGE = 2 << 20


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or name.startswith(("qint", "quint")):
        raise FormatError(
            f"The file holds a tensor of {name!r}, which this torch does not have. Upgrade torch."
        )
    return dtype


def window(address: int, nbytes: int) -> memoryview:
    """View memory of the CPU. The caller keeps its tensor alive."""
    return memoryview(_ANY_LENGTH.from_address(address)).cast("B")[:nbytes]


def raw_chunks(tensor: Tensor, back: int, nbytes: int) -> Iterator[Buffer]:
    """Yield `nbytes` of a tensor's storage, from `back` bytes before its first element."""
    if tensor.is_cpu:
        whole = window(tensor.data_ptr() - back, nbytes)
        for at in range(0, nbytes, CHUNK):
            yield whole[at : at + CHUNK]
        return
    start = int(tensor.storage_offset()) * tensor.itemsize - back
    flat = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    for at in range(0, nbytes, CHUNK):
        yield _copied(flat[start + at : start + min(at + CHUNK, nbytes)])


def row_major_chunks(tensor: Tensor) -> Iterator[Buffer]:
    """Yield a tensor's elements in row-major order, copying only a little at a time."""
    pending = bytearray()
    for piece in _pieces(tensor):
        pending += _copied(piece)
        while len(pending) >= CHUNK:
            yield bytes(pending[:CHUNK])
            del pending[:CHUNK]
    if pending:
        yield bytes(pending)


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.nbytes <= CHUNK:
        yield tensor
    elif len(tensor) == 1:
        yield from _pieces(tensor[0])
    else:
        for rows in tensor.split(max(1, CHUNK * len(tensor) // tensor.nbytes)):
            yield from _pieces(rows)


def as_bits(tensor: Tensor) -> Tensor:
    """View a tensor as integers, which torch can copy whatever its dtype."""
    return tensor.view(_INTEGERS.get(tensor.itemsize, tensor.dtype))


def _copied(tensor: Tensor) -> bytes:
    tensor = as_bits(tensor)
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return ctypes.string_at(copy.data_ptr(), copy.nbytes)


def window_to_fill(address: int, nbytes: int) -> memoryview:
    """Filling fresh memory is mostly page faults, and a huge page takes one in place of 512."""
    if nbytes >= _HUGE_PAGE and sys.platform == "linux":
        start = address - address % mmap.PAGESIZE
        _madvise()(start, address + nbytes - start, mmap.MADV_HUGEPAGE)
    return window(address, nbytes)


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function
