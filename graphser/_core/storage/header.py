"""The safetensors header, with the graph and the checksums under its one metadata key.

A file is laid out as follows:

    length    8 bytes: that of the header, little-endian
    header    {"__metadata__":{"graphser":"ENVELOPE"},"fc.weight":{...},...}, padded with spaces
    data      the blocks, without gaps

The envelope is the base64 of a msgpack map: a digest of the rest of the header, the format's version, the
checksums of the data, and the packed graph. A file that is saved against a base has a second metadata key,
which lists the blocks that it leaves to that.
"""

import base64
import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import PureWindowsPath
from typing import NamedTuple

import msgpack
from xxhash import xxh3_64_digest

from graphser.errors import FormatError, SaveError
from graphser.graph import CHUNK, Block
from graphser.graph.blocks import DTYPES
from graphser.graph.limits import MAX_DIMENSIONS, MAX_HEADER

FORMAT = 2
ALIGNMENT = 64
LENGTH_SIZE = 8  # bytes that give the header's length
CHECKSUM_SIZE = 8
OPENING = b'{"__metadata__":{"graphser":"'

# How the envelope starts: a map of four, the key "digest", and the announcement of 8 bytes. With the
# digest that is 18 bytes, which base64 turns into 24 characters of their own. So the digest can be
# checked before anything is parsed.
_DIGEST_KEY = b"\x84\xa6digest\xc4\x08"
DIGESTED_FROM = len(OPENING) + 24
_BASE_KEY = "graphser.base"


class Loan(NamedTuple):
    """A block whose bytes lie in the base."""

    number: int  # its index among all blocks of the graph
    block: Block
    checksums: bytes


class Loans(NamedTuple):
    """All that a file borrows, and the name of the file that it was saved against."""

    base_name: str
    blocks: list[Loan]

    @property
    def nbytes(self) -> int:
        return sum(loan.block.nbytes for loan in self.blocks)


class Header(NamedTuple):
    """A parsed header. Checksums lie in the order of the blocks, and offsets count from the data's start."""

    graph: bytes
    blocks: list[Block]
    offsets: list[int]
    checksums: bytes  # empty for a plain safetensors file
    loans: Loans | None = None


def is_plain_name(name: str) -> bool:
    """Tell whether a name can only mean a file in the same folder, on any system and in a URL."""
    has_no_folder = name == PureWindowsPath(name).name and name not in ("", "..")
    return has_no_folder and name.isprintable() and "::" not in name  # with which fsspec chains URLs


def chunk_count(block: Block) -> int:
    return (block.nbytes + CHUNK - 1) // CHUNK


def layout(blocks: list[Block]) -> list[int]:
    """Return the indices of the blocks in the order of their data.

    safetensors allows no gaps. Blocks whose sizes divide best come first, so that each is aligned anyway.
    """
    keys = [-math.gcd(block.nbytes, ALIGNMENT) for block in blocks]
    return sorted(range(len(blocks)), key=keys.__getitem__)


def table(blocks: list[Block], order: list[int], loans: Loans | None = None) -> bytes:
    """Return the JSON that follows the envelope: an entry for each block, whose data lies in this order.

    It is written by hand, which spares a dict for each block.
    """
    shapes = {block.shape for block in blocks}
    shape_texts = {shape: ",".join(map(str, shape)) for shape in shapes}
    quote = json.encoder.encode_basestring_ascii
    entries = [""] * len(blocks)
    start = 0
    for index in order:
        key, dtype, shape, nbytes = blocks[index]
        entries[index] = (
            f',{quote(key)}:{{"dtype":"{dtype}","shape":[{shape_texts[shape]}],'
            f'"data_offsets":[{start},{start + nbytes}]}}'
        )
        start += nbytes
    end_of_metadata = '"}' if loans is None else f'","{_BASE_KEY}":"{_pack_loans(loans)}"}}'
    return (end_of_metadata + "".join(entries) + "}").encode()


def _pack_loans(loans: Loans) -> str:
    rows = [[index, block.key, block.dtype, block.shape, sums] for index, block, sums in loans.blocks]
    return base64.b64encode(msgpack.packb([loans.base_name, rows])).decode()


def _parse_loans(text: str, stored_count: int) -> Loans:
    base_name, rows = msgpack.unpackb(base64.b64decode(text), use_list=False)
    if type(base_name) is not str or not is_plain_name(base_name):
        raise ValueError("the name of its base is not a plain file name")
    loans = []
    for index, key, dtype, shape, checksums in rows:
        block = Block(str(key), dtype, shape, _size(key, dtype, shape))
        if type(index) is not int or type(checksums) is not bytes:
            raise ValueError(f"{key!r} has no number or no checksums")
        loans.append(Loan(index, block, checksums))
    in_range = {loan.number for loan in loans if 0 <= loan.number < stored_count + len(loans)}
    if len(in_range) != len(loans):
        raise ValueError("the tensors of its base are out of place")
    return Loans(base_name, loans)


def render(graph: bytes, table: bytes, checksums: bytes) -> bytes:
    """Return all that precedes the data."""
    envelope = _envelope(graph, checksums)
    size = _size_of_header(envelope, table)
    tail = (base64.b64encode(envelope) + table).ljust(size - DIGESTED_FROM)
    return b"".join([size.to_bytes(LENGTH_SIZE, "little"), OPENING, _opening_digest(tail), tail])


def rendered_size(graph: bytes, table: bytes, blocks: list[Block]) -> int:
    """Return the length of what `render` will give, before the checksums are known."""
    blank_checksums = bytes(CHECKSUM_SIZE * sum(map(chunk_count, blocks)))
    return LENGTH_SIZE + _size_of_header(_envelope(graph, blank_checksums), table)


def _envelope(graph: bytes, checksums: bytes) -> bytes:
    fields = {"format": FORMAT, "checksums": checksums, "graph": graph}
    return msgpack.packb(fields)[1:]  # the map is opened by `_DIGEST_KEY` instead


def _size_of_header(envelope: bytes, table: bytes) -> int:
    """Return the size with the padding that aligns the data, or refuse a header that is too large."""
    size = DIGESTED_FROM + 4 * math.ceil(len(envelope) / 3) + len(table)  # base64 makes 4 bytes of 3
    size += -(LENGTH_SIZE + size) % ALIGNMENT
    if size > MAX_HEADER:
        raise SaveError(
            f"The description of this model takes {size:,} bytes, and a file's header holds {MAX_HEADER:,}. "
            "Keep long lists and texts in tensors, arrays or bytes, or leave them out with skip=."
        )
    return size


def _opening_digest(tail: bytes | memoryview) -> bytes:
    return base64.b64encode(_DIGEST_KEY + xxh3_64_digest(tail))


def parse(text: bytes, label: str) -> Header:
    """Verify and parse a header that starts with `OPENING`."""
    stored_digest = text[len(OPENING) : DIGESTED_FROM]
    if stored_digest != _opening_digest(memoryview(text)[DIGESTED_FROM:]):
        raise damaged(label, "its header does not match its checksum")
    with _malformed_is_damaged(label):
        entries = json.loads(text)
        metadata = entries.pop("__metadata__")
        envelope = msgpack.unpackb(base64.b64decode(metadata["graphser"]))
        if envelope["format"] > FORMAT:
            raise FormatError(
                f"{label} has format version {envelope['format']}, and this graphser reads up to {FORMAT}. "
                "It was written by a newer release: upgrade graphser."
            )
        graph = envelope["graph"]
        blocks, offsets = _parse_blocks(entries)
        _check_offsets(blocks, offsets, layout(blocks))
        loans = _parse_loans(metadata[_BASE_KEY], len(blocks)) if _BASE_KEY in metadata else None
        header = Header(graph, blocks, offsets, envelope["checksums"], loans)
        chunks = sum(map(chunk_count, header.blocks))
        if type(header.checksums) is not bytes or len(header.checksums) != CHECKSUM_SIZE * chunks:
            raise ValueError("the checksums do not fit the tensors")
    return header


def parse_plain(text: bytes, label: str) -> Header:
    """Parse the header of a safetensors file that another tool wrote."""
    with _malformed_is_damaged(label):
        entries = json.loads(text)
        entries.pop("__metadata__", None)
        for key, entry in entries.items():
            if entry["dtype"] not in DTYPES:
                raise FormatError(
                    f"{label} holds {key!r} as {entry['dtype']}, which graphser cannot read. "
                    "Read the file with safetensors.torch.load_file."
                )
        blocks, offsets = _parse_blocks(entries)
        in_file_order = sorted(range(len(blocks)), key=lambda index: (offsets[index], blocks[index].nbytes))
        _check_offsets(blocks, offsets, in_file_order)
    return Header(b"", blocks, offsets, b"")


@contextlib.contextmanager
def _malformed_is_damaged(label: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise damaged(label, f"its header is malformed ({error})") from error


def _parse_blocks(entries: dict[str, dict]) -> tuple[list[Block], list[int]]:
    """Return the blocks that the entries of a header describe, and where each starts."""
    blocks = []
    offsets = []
    sizes: dict[tuple[str, tuple[int, ...]], int] = {}  # many blocks are alike, and need only one check
    for key, entry in entries.items():
        dtype = entry["dtype"]
        shape = tuple(entry["shape"])
        nbytes = sizes.get((dtype, shape))
        if nbytes is None:
            nbytes = sizes[dtype, shape] = _size(key, dtype, shape)
        start, end = entry["data_offsets"]
        if type(start) is not int or end - start != nbytes:
            raise ValueError(f"the size of {key!r} does not fit its shape")
        blocks.append(tuple.__new__(Block, (key, dtype, shape, nbytes)))  # spares a call in Python
        offsets.append(start)
    return blocks, offsets


def _size(key: str, dtype: str, shape: tuple[int, ...]) -> int:
    """Check the shape of a block, and return its size in bytes."""
    has_sizes = type(shape) is tuple and all(type(size) is int and 0 <= size < 2**63 for size in shape)
    if not has_sizes or len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"{key!r} has a bad shape")
    return math.prod(shape) * DTYPES[dtype].itemsize


def _check_offsets(blocks: list[Block], offsets: list[int], order: list[int]) -> None:
    """Check that the blocks follow each other in this order, without gaps, so that none overlaps."""
    position = 0
    for index in order:
        if offsets[index] != position:
            raise ValueError(f"{blocks[index].key!r} is out of place")
        position += blocks[index].nbytes


def damaged(label: str, how: str) -> FormatError:
    return FormatError(f"{label} is damaged: {how}. Copy or download it again, or use a backup.")
