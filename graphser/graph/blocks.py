"""Blocks, the runs of raw bytes in a file, and the tensors that look at them."""

import abc
import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from xxhash import xxh3_64_digest

CHUNK = 4 << 20  # the bytes under one checksum
ANONYMOUS = "__graphser__/"  # starts the key of a block that has no name in the state_dict


class Dtype(NamedTuple):
    torch_name: str
    itemsize: int


# The dtypes that safetensors knows, by its name for each.
DTYPES = {
    "F64": Dtype("float64", 8),
    "F32": Dtype("float32", 4),
    "F16": Dtype("float16", 2),
    "BF16": Dtype("bfloat16", 2),
    "F8_E4M3": Dtype("float8_e4m3fn", 1),
    "F8_E4M3FNUZ": Dtype("float8_e4m3fnuz", 1),
    "F8_E5M2": Dtype("float8_e5m2", 1),
    "F8_E5M2FNUZ": Dtype("float8_e5m2fnuz", 1),
    "C64": Dtype("complex64", 8),
    "I64": Dtype("int64", 8),
    "I32": Dtype("int32", 4),
    "I16": Dtype("int16", 2),
    "I8": Dtype("int8", 1),
    "U64": Dtype("uint64", 8),
    "U32": Dtype("uint32", 4),
    "U16": Dtype("uint16", 2),
    "U8": Dtype("uint8", 1),
    "BOOL": Dtype("bool", 1),
}

# The flags of a tensor.
PARAMETER = 1
REQUIRES_GRAD = 2
PINNED = 4  # keeps its dtype and stays on the CPU, whatever the options
CONJUGATE = 8  # torch's lazy bits: the block holds the values before conjugation or negation
NEGATIVE = 16
REORDERED = 32  # the block holds the values in row-major order, and the view has the strides to give them

# In place of a block's index, for tensors without values.
META = -1  # on the meta device
STAND_IN = -2  # takes the place of a constructor's argument that the file does not hold


class Block(NamedTuple):
    """A run of bytes in a file: one entry of the safetensors header. `dtype` is a key of `DTYPES`."""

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

    block: int  # an index into `Graph.blocks`, or `META` or `STAND_IN`
    flags: int
    view: View | None


Buffer = bytes | memoryview
# Where a block goes: memory of its size, or a function that is lent each chunk with its offset.
Target = memoryview | Callable[[int, Buffer], None]


def deliver(target: Target, offset: int, chunk: Buffer) -> None:
    """Give a target the chunk that starts at this offset in its block."""
    if isinstance(target, memoryview):
        target[offset : offset + len(chunk)] = chunk
    else:
        target(offset, chunk)


class Staging(abc.ABC):
    """Lends buffers of `CHUNK` bytes, from which chunks are copied on in the background, as to a GPU."""

    @abc.abstractmethod
    def take(self) -> memoryview:
        """Return a buffer that no copy is reading. Any thread may fill it."""

    @abc.abstractmethod
    def give_back(self, buffer: memoryview) -> None:
        """Let a buffer be taken again, once the copies that have been started so far are done."""


class StagedTarget:
    """A function target that is reached through a `Staging`, and only from the thread that called `read`.

    A source may read chunks straight into the staging's buffers, and `send` them from there. One that calls
    it like any other target pays for a further copy. All the targets of one `read` have the same staging.
    """

    def __init__(self, staging: Staging, send: Callable[[int, Buffer], None]) -> None:
        self.staging = staging
        self.send = send

    def __call__(self, offset: int, chunk: Buffer) -> None:
        buffer = self.staging.take()
        buffer[: len(chunk)] = chunk
        self.send(offset, buffer[: len(chunk)])
        self.staging.give_back(buffer)


class Mapped(NamedTuple):
    """Where a block lies in memory that may be written to without changing the file."""

    memory: mmap.mmap | bytearray
    offset: int


class Source(abc.ABC):
    """Where the bytes of a graph's blocks come from."""

    @abc.abstractmethod
    def chunks(self, index: int) -> Iterable[Buffer]:
        """Give a block's bytes, verified, in pieces of `CHUNK` bytes but for the last."""

    def stream(self, indices: Sequence[int]) -> Iterator[Iterable[Buffer]]:
        """Give the `chunks` of each block in turn, so that the source can fetch ahead and reuse its memory.

        The caller takes all chunks in order, and is done with each before it asks for the next.
        """
        return map(self.chunks, indices)

    def read(self, targets: Mapping[int, Target]) -> None:
        """Deliver each block to its target."""
        for target, chunks in zip(targets.values(), self.stream(list(targets))):
            for number, chunk in enumerate(chunks):
                deliver(target, number * CHUNK, chunk)

    def verify(self, indices: Iterable[int]) -> None:
        """Read these blocks, for the sake of their checksums."""
        self.read(dict.fromkeys(indices, lambda offset, chunk: None))

    def verifying(self, verify: bool) -> "Source":
        """Return a source of the same blocks that checks all that it reads or maps, or else none of it."""
        return self

    def checksums_of(self, index: int) -> bytes:
        """Return the checksums of a block's chunks, as a file's header has them."""
        [chunks] = self.stream([index])
        return b"".join(map(xxh3_64_digest, chunks))

    def require_blocks(self) -> None:  # noqa: B027
        """Raise a `FormatError` if some blocks lie in another file, and that is missing or has changed."""

    def map(self, indices: list[int]) -> dict[int, Mapped] | None:
        """Map these blocks copy-on-write, if they lie in local files."""
        return None
