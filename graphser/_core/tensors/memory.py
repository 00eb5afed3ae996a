"""Reads and fills a tensor's bytes.

It does without `.numpy()`, which lacks some dtypes and makes a storage non-resizable for good.
"""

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

# From torch's dtypes to safetensors' names for them, and back.
CODES = {getattr(torch, dtype.torch_name): code for code, dtype in DTYPES.items()}
TORCH_DTYPES = {code: dtype for dtype, code in CODES.items()}
_ANY_LENGTH = ctypes.c_char * (1 << 46)  # one type for all lengths, since making one for each is slow
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HUGE_PAGE = 2 << 20


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    """Return the dtype that a file names. Quantized tensors are stored as integers, so theirs are refused."""
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or name.startswith(("qint", "quint")):
        raise FormatError(
            f"The file holds a tensor of {name!r}, which this torch does not have. Upgrade torch."
        )
    return dtype


def window(address: int, nbytes: int) -> memoryview:
    """View memory of the CPU. The caller keeps its tensor alive."""
    return memoryview(_ANY_LENGTH.from_address(address)).cast("B")[:nbytes]


def raw_chunks(tensor: Tensor, lead: int, nbytes: int) -> Iterator[Buffer]:
    """Yield `nbytes` of a tensor's storage, from `lead` bytes before its first element."""
    if tensor.is_cpu:
        whole = window(tensor.data_ptr() - lead, nbytes)
        for at in range(0, nbytes, CHUNK):
            yield whole[at : at + CHUNK]
    else:
        yield from map(_copied, raw_slices(tensor, lead, nbytes))


def raw_slices(tensor: Tensor, lead: int, nbytes: int) -> Iterator[Tensor]:
    """As `raw_chunks`, but yield views of bytes on the tensor's own device."""
    start = int(tensor.storage_offset()) * tensor.itemsize - lead
    flat = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    for at in range(0, nbytes, CHUNK):
        yield flat[start + at : start + min(at + CHUNK, nbytes)]


def row_major_chunks(tensor: Tensor) -> Iterator[Buffer]:
    """Yield a tensor's elements in row-major order, copying only a little at a time."""
    pending = bytearray()
    for piece in row_major_pieces(tensor):
        pending += _copied(piece)
        while len(pending) >= CHUNK:
            yield bytes(pending[:CHUNK])
            del pending[:CHUNK]
    if pending:
        yield bytes(pending)


def row_major_pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Split a tensor, in row-major order, into views of at most `CHUNK` bytes."""
    if tensor.nbytes <= CHUNK:
        yield tensor
    elif len(tensor) == 1:
        yield from row_major_pieces(tensor[0])
    else:
        rows_per_piece = max(1, CHUNK * len(tensor) // tensor.nbytes)
        for rows in tensor.split(rows_per_piece):
            yield from row_major_pieces(rows)


def as_bits(tensor: Tensor) -> Tensor:
    """View a tensor as integers, which torch can copy whatever its dtype."""
    return tensor.view(_INTEGERS_BY_SIZE.get(tensor.itemsize, tensor.dtype))


def _copied(tensor: Tensor) -> bytes:
    tensor = as_bits(tensor)
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return ctypes.string_at(copy.data_ptr(), copy.nbytes)


def window_to_fill(address: int, nbytes: int) -> memoryview:
    """As `window`, for fresh memory that is about to be filled.

    That is mostly page faults, so this asks for huge pages, which take one fault in place of 512.
    """
    if nbytes >= _HUGE_PAGE and sys.platform == "linux":
        start = address - address % mmap.PAGESIZE
        _madvise()(start, address + nbytes - start, mmap.MADV_HUGEPAGE)
    return window(address, nbytes)


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function
