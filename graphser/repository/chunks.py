"""Stores a graph's blocks of bytes in chunks under their digests, so that equal ones are kept once.

An entry's *block list* has one row for each block: the fields of `Block`, and then its content. The table
`uses` says which entries use which chunks, and a trigger deletes a chunk with its last use.
"""

import sqlite3
from collections.abc import Iterator

import msgpack
import xxhash

from graphser._terminal import progress
from graphser.errors import FormatError
from graphser.graph import Block, Graph, Source
from graphser.repository.database import Database

_LARGEST_INLINE = 96  # a block of up to this many bytes lies in the block list: a reference would take more

Content = bytes | tuple[bytes, ...]  # a small block's own bytes, or the digests of a larger one's chunks


def store_blocks(connection: sqlite3.Connection, entry_id: int, graph: Graph) -> bytes:
    """Write the chunks of all blocks, and return the packed block list."""
    block_list: list[tuple[object, ...]] = []
    with progress("Storing", sum(block.nbytes for block in graph.blocks)) as advance:
        for index, block in enumerate(graph.blocks):
            chunks = map(bytes, graph.source.chunks(index))  # copies, which training cannot change
            if block.nbytes <= _LARGEST_INLINE:
                block_list.append((*block, b"".join(chunks)))
                continue
            digests = []
            for chunk in chunks:
                digests.append(_store_chunk(connection, entry_id, chunk))
                advance(len(chunk))
            block_list.append((*block, digests))
    return msgpack.packb(block_list, unicode_errors="surrogatepass")


def has_chunks(graph: Graph) -> bool:
    """Tell whether any block of a graph is too large for the block list."""
    return any(block.nbytes > _LARGEST_INLINE for block in graph.blocks)


def _store_chunk(connection: sqlite3.Connection, entry_id: int, chunk: bytes) -> bytes:
    """Write a chunk unless it is there already, note that an entry uses it, and return its digest."""
    digest = xxhash.xxh3_128_digest(chunk)
    connection.execute(  # a stored chunk that is damaged is mended, not shared
        "INSERT INTO chunks (digest, data) VALUES (?, ?) "
        "ON CONFLICT (digest) DO UPDATE SET data = excluded.data WHERE data != excluded.data",
        (digest, chunk),
    )
    connection.execute("INSERT OR IGNORE INTO uses VALUES (?, ?)", (entry_id, digest))
    return digest


class StoredBlocks(Source):
    """Reads the blocks of one entry when they are wanted, and checks each chunk against its digest."""

    def __init__(self, database: Database, key: str, version: int, block_list: bytes) -> None:
        self._database = database
        self._key = key
        self._version = version
        self.blocks: list[Block] = []
        self._contents: list[Content] = []
        for *fields, content in msgpack.unpackb(block_list, use_list=False, unicode_errors="surrogatepass"):
            self.blocks.append(Block(*fields))
            self._contents.append(content)

    def chunks(self, index: int) -> Iterator[bytes]:
        content = self._contents[index]
        chunks = [content] if isinstance(content, bytes) else map(self._read_chunk, content)
        bytes_left = self.blocks[index].nbytes
        for chunk in chunks:
            bytes_left -= len(chunk)
            if bytes_left < 0:
                break
            if chunk:
                yield chunk
        if bytes_left != 0:
            raise self._damage_error("a tensor has the wrong size")

    def verify_except(self, verified: set[Content]) -> None:
        """Check the blocks whose contents are not yet among the `verified`, and add them to those."""
        self.verify([index for index, content in enumerate(self._contents) if content not in verified])
        verified.update(self._contents)

    def _read_chunk(self, digest: bytes) -> bytes:
        # Damage may have turned the value into text, a number or NULL.
        rows = self._database.rows("SELECT CAST(data AS BLOB) FROM chunks WHERE digest = ?", digest)
        if not rows:
            raise self._damage_error("a tensor is missing, unless it was deleted just now")
        (chunk,) = rows[0]
        if xxhash.xxh3_128_digest(chunk or b"") != digest:
            raise self._damage_error("a tensor does not match its checksum")
        return chunk

    def _damage_error(self, cause: str) -> FormatError:
        return damage_error(self._database, self._key, self._version, cause)


def damage_error(database: Database, key: str, version: int, cause: str) -> FormatError:
    """Make the error for one damaged version."""
    return FormatError(
        f"Version {version} of {key!r} in {database.path} is damaged: {cause}. "
        "Store it again, or use a backup."
    )
