"""Blocks, the runs of raw bytes in a file, and the tensors that look at them."""

import abc
import mmap
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

CHUNK = 4 << 20  # the bytes under one checksum
ANONYMOUS = "__graphser__/"

# The dtypes that safetensors knows: its name for each, then torch's name and the size of an element.
DTYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
    "C64": ("complex64", 8),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "I16": ("int16", 2),
    "I8": ("int8", 1),
    "U64": ("uint64", 8),
    "U32": ("uint32", 4),
    "U16": ("uint16", 2),
    "U8": ("uint8", 1),
    "BOOL": ("bool", 1),
}

# The flags of a tensor.
PARAMETER = 1
REQUIRES_GRAD = 2
PINNED = 4  # keeps its dtype and stays on the CPU, whatever the options
CONJUGATE = 8
NEGATIVE = 16
REORDERED = 32  # the block holds the values in row-major order, and the view has the strides to give them

# In place of a block's index, for tensors without values.
META = -1
STAND_IN = -2  # an argument that the model no longer holds


class Block(NamedTuple):
    """One entry of the safetensors header."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


class View(NamedTuple):
    """How a tensor looks at its block. `dtype` is torch's name, and the rest counts elements."""

    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


class TensorSpec(NamedTuple):
    """One strided tensor. Without a view it is just what its block says."""

    block: int
    flags: int
    view: View | None


Buffer = bytes | memoryview
# Where a block goes: memory of its size, or a function that is lent each chunk with its offset.
Target = memoryview | Callable[[int, Buffer], None]


class Source(abc.ABC):
    """Where the bytes of a graph's blocks come from."""

    @abc.abstractmethod
    def chunks(self, index: int) -> Iterable[Buffer]:
        """Give a block's bytes, verified, in pieces of `CHUNK` bytes but for the last."""

    def read(self, targets: Mapping[int, Target]) -> None:
        """Deliver each block to its target."""
        for index, target in targets.items():
            for number, chunk in enumerate(self.chunks(index)):
                if isinstance(target, memoryview):
                    target[number * CHUNK : number * CHUNK + len(chunk)] = chunk
                else:
                    target(number * CHUNK, chunk)

    def map(self) -> tuple[mmap.mmap, list[int]] | None:
        """Return a copy-on-write mapping and each block's offset in it, if this is a local file."""
        return None
