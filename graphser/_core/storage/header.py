"""The safetensors header, with the graph and the checksums under its one metadata key."""

import base64
import json
import math
from typing import NamedTuple

import msgpack
from xxhash import xxh3_64_digest

from graphser.errors import FormatError, SaveError
from graphser.graph import CHUNK, Block
from graphser.graph.blocks import DTYPES
from graphser.graph.limits import MAX_DIMENSIONS, MAX_HEADER

FORMAT = 1
ALIGNMENT = 64
SUM = 8  # bytes in a checksum
OPENING = b'{"__metadata__":{"graphser":"'

# The metadata opens a msgpack map of four with the digest of all that follows it in the header.
# With the digest that is 18 bytes, which base64 turns into 24 characters of their own.
_DIGEST_KEY = b"\x84\xa6digest\xc4\x08"
_DIGESTED_FROM = len(OPENING) + 24


class Header(NamedTuple):
    """A parsed header. Checksums lie in the order of the blocks, and offsets count from the data's start."""

    graph: bytes
    blocks: list[Block]
    offsets: list[int]
    checksums: bytes


def chunk_count(block: Block) -> int:
    return -(-block.nbytes // CHUNK)


def layout(blocks: list[Block]) -> list[int]:
    """Order the blocks so that each is aligned although there are no gaps: sizes that divide best first."""
    keys = [-math.gcd(block.nbytes, ALIGNMENT) for block in blocks]
    return sorted(range(len(blocks)), key=keys.__getitem__)


def table(blocks: list[Block], order: list[int]) -> bytes:
    """Return the JSON that follows the metadata."""
    entries, start = [""] * len(blocks), 0
    shapes = {shape: ",".join(map(str, shape)) for shape in {block.shape for block in blocks}}
    quote = json.encoder.encode_basestring_ascii
    for index in order:
        key, dtype, shape, nbytes = blocks[index]
        entries[index] = (
            f',{quote(key)}:{{"dtype":"{dtype}","shape":[{shapes[shape]}],'
            f'"data_offsets":[{start},{start + nbytes}]}}'
        )
        start += nbytes
    return f'"}}{"".join(entries)}}}'.encode()


def render(graph: bytes, table: bytes, checksums: bytes) -> bytes:
    """Return all that precedes the data. Its length does not depend on the checksums' values."""
    rest = msgpack.packb({"format": FORMAT, "checksums": checksums, "graph": graph})[1:]
    tail = base64.b64encode(rest) + table
    tail += b" " * (-(8 + _DIGESTED_FROM + len(tail)) % ALIGNMENT)
    size = _DIGESTED_FROM + len(tail)
    if size > MAX_HEADER:
        raise SaveError(
            f"The description of this model takes {size:,} bytes, and a file's header holds {MAX_HEADER:,}. "
            "Keep long lists and texts in tensors, arrays or bytes, or leave them out with skip=."
        )
    return b"".join([size.to_bytes(8, "little"), OPENING, _opening_digest(tail), tail])


def _opening_digest(tail: bytes | memoryview) -> bytes:
    return base64.b64encode(_DIGEST_KEY + xxh3_64_digest(tail))


def parse(text: bytes, label: str) -> Header:
    """Verify and parse a header that starts with `OPENING`."""
    if text[len(OPENING) : _DIGESTED_FROM] != _opening_digest(memoryview(text)[_DIGESTED_FROM:]):
        raise damaged(label, "its header does not match its checksum")
    try:
        entries = json.loads(text)
        fields = msgpack.unpackb(base64.b64decode(entries.pop("__metadata__")["graphser"]))
        if fields["format"] > FORMAT:
            raise FormatError(
                f"{label} has format version {fields['format']}, and this graphser reads up to {FORMAT}. "
                "It was written by a newer release: upgrade graphser."
            )
        header = Header(fields["graph"], *_blocks(entries), fields["checksums"])
        chunks = sum(map(chunk_count, header.blocks))
        if type(header.checksums) is not bytes or len(header.checksums) != SUM * chunks:
            raise ValueError("the checksums do not fit the tensors")
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise damaged(label, f"its header is malformed ({error})") from error
    return header


def _blocks(entries: dict[str, dict]) -> tuple[list[Block], list[int]]:
    blocks, offsets = [], []
    sizes: dict[tuple[str, tuple[int, ...]], int] = {}
    for key, entry in entries.items():
        kind = entry["dtype"], tuple(entry["shape"])
        if kind not in sizes:
            if not all(type(n) is int and 0 <= n < 2**63 for n in kind[1]) or len(kind[1]) > MAX_DIMENSIONS:
                raise ValueError(f"{key!r} has a bad shape")
            sizes[kind] = math.prod(kind[1]) * DTYPES[kind[0]][1]
        start, end = entry["data_offsets"]
        if type(start) is not int or end - start != sizes[kind]:
            raise ValueError(f"the size of {key!r} does not fit its shape")
        blocks.append(Block(key, *kind, sizes[kind]))
        offsets.append(start)
    position = 0
    for index in layout(blocks):
        if offsets[index] != position:
            raise ValueError(f"{blocks[index].key!r} is out of place")
        position += blocks[index].nbytes
    return blocks, offsets


def damaged(label: str, how: str) -> FormatError:
    return FormatError(f"{label} is damaged: {how}. Copy or download it again, or use a backup.")
