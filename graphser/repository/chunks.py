"""A graph's raw bytes, stored in chunks under their digests, so that equal ones are kept once."""

import functools
import sqlite3
from collections.abc import Iterator

import msgpack
import xxhash

from graphser._terminal import progress
from graphser.errors import FormatError
from graphser.graph import Block, Graph, Source
from graphser.repository.database import Database

_INLINE = 96  # a block of up to this many bytes lies in the block list: a reference would take more

Content = bytes | tuple[bytes, ...]  # the bytes themselves, or the digests of their chunks


def store(connection: sqlite3.Connection, entry: int, graph: Graph) -> bytes:
    """Write the chunks of all blocks, and return the block list."""
    rows: list[tuple[object, ...]] = []
    with progress("Storing", sum(block.nbytes for block in graph.blocks)) as advance:
        for index, block in enumerate(graph.blocks):
            if block.nbytes <= _INLINE:
                rows.append((*block, b"".join(map(bytes, graph.source.chunks(index)))))
                continue
            digests = []
            for chunk in map(bytes, graph.source.chunks(index)):  # a copy, which training cannot change
                digests.append(xxhash.xxh3_128_digest(chunk))
                connection.execute(  # a damaged chunk is mended, not shared
                    "INSERT INTO chunks (digest, data) VALUES (?, ?) "
                    "ON CONFLICT (digest) DO UPDATE SET data = excluded.data WHERE data != excluded.data",
                    (digests[-1], chunk),
                )
                connection.execute("INSERT OR IGNORE INTO uses VALUES (?, ?)", (entry, digests[-1]))
                advance(len(chunk))
            rows.append((*block, digests))
    return msgpack.packb(rows, unicode_errors="surrogatepass")


def has_chunks(graph: Graph) -> bool:
    return any(block.nbytes > _INLINE for block in graph.blocks)


class Stored(Source):
    """The blocks of one entry, from the block list that `store` made."""

    def __init__(self, database: Database, key: str, version: int, block_list: bytes) -> None:
        rows = msgpack.unpackb(block_list, use_list=False, unicode_errors="surrogatepass")
        self.blocks = [Block._make(row[:4]) for row in rows]
        self._contents: list[Content] = [row[4] for row in rows]
        self._damaged = functools.partial(damaged, database, key, version)
        self._database = database

    def chunks(self, index: int) -> Iterator[bytes]:
        content, left = self._contents[index], self.blocks[index].nbytes
        for chunk in [content] if isinstance(content, bytes) else map(self._fetch, content):
            left -= len(chunk)
            if left < 0:
                break
            if chunk:
                yield chunk
        if left:
            raise self._damaged("a tensor has the wrong size")

    def verify_except(self, whole: set[Content]) -> None:
        """Check the blocks whose contents are not yet known to be `whole`, and add them to those."""
        self.verify([index for index, content in enumerate(self._contents) if content not in whole])
        whole.update(self._contents)

    def _fetch(self, digest: bytes) -> bytes:
        rows = self._database.rows("SELECT CAST(data AS BLOB) FROM chunks WHERE digest = ?", digest)
        if not rows:
            raise self._damaged("a tensor is missing, unless it was deleted just now")
        if xxhash.xxh3_128_digest(rows[0][0] or b"") != digest:
            raise self._damaged("a tensor does not match its checksum")
        return rows[0][0]


def damaged(database: Database, key: str, version: int, cause: str) -> FormatError:
    return FormatError(
        f"Version {version} of {key!r} in {database.path} is damaged: {cause}. "
        "Store it again, or use a backup."
    )
