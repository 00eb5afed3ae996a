"""Write, read, list and remove the versions of a key."""

import dataclasses
import datetime
import time
from pathlib import Path
from typing import Any

import msgpack
import xxhash

from graphser._core import pack_graph, unpack_graph
from graphser.description.processes import graph_formula
from graphser.errors import GraphserError
from graphser.graph import Graph
from graphser.repository import chunks
from graphser.repository.database import Database


@dataclasses.dataclass(frozen=True)
class Entry:
    """One version of a key. A repository takes it in place of the key, and then gives just this version."""

    key: str
    version: int
    created: datetime.datetime = dataclasses.field(compare=False, repr=False)
    tags: tuple[str, ...] = dataclasses.field(compare=False)
    metadata: dict[Any, Any] = dataclasses.field(compare=False)
    nbytes: int = dataclasses.field(compare=False, repr=False)
    formula: str = dataclasses.field(default="", compare=False, repr=False)  # of its kernels, if it has any
    _path: Path | None = dataclasses.field(default=None, compare=False, repr=False)  # of its repository

    def _read_graph(self) -> Graph:
        """Read this version, for `load_into`. It opens the file anew, so the repository may be closed."""
        if self._path is None:
            raise GraphserError("This entry belongs to no repository. Get one from versions or find.")
        return read(Database(self._path, readonly=True, create=False), self.key, self.version)


class MissingKey(GraphserError, KeyError):
    """The repository has no such key or version."""

    def __str__(self) -> str:
        return str(GraphserError(*self.args))  # KeyError's would put the message in quotes


def write(database: Database, key: str, graph: Graph, tags: list[str]) -> None:
    # The metadata goes in an otherwise empty graph, so that a search reads no more than it needs.
    # The formula is that graph's root: there the checksum covers it, and the schema stays as it is.
    bare = dataclasses.replace(
        graph,
        nodes={},
        root=graph_formula(graph),
        values=[],
        tensors=[],
        pools=[],
        versions={},
        fingerprints={},
        state_dicts={},
    )
    summary = msgpack.packb(
        [time.time(), tags, sum(block.nbytes for block in graph.blocks), pack_graph(bare)]
    )
    packed = pack_graph(graph)
    labels = {("tag", tag) for tag in tags}
    labels |= {("class", str(node.cls)) for node in graph.nodes.values() if node.held}
    if "" in graph.nodes and "active_dims" in graph.nodes[""].buffers:  # as every GPyTorch kernel has
        labels.add(("root", "kernel"))
    with database.writing() as connection:
        query = "SELECT coalesce(max(version), 0) + 1 FROM entries WHERE key = ?"
        (version,) = connection.execute(query, (key,)).fetchone()
        row = (key, version, summary, _checksum(key, version, summary))
        entry = connection.execute("INSERT INTO entries VALUES (NULL, ?, ?, ?, ?)", row).lastrowid or 0
        blocks = chunks.store(connection, entry, graph)
        content = (entry, packed, blocks, _checksum(key, version, packed, blocks))
        connection.execute("INSERT INTO graphs VALUES (?, ?, ?, ?)", content)
        connection.executemany("INSERT INTO labels VALUES (?, ?, ?)", [(entry, *label) for label in labels])
    if chunks.has_chunks(graph):
        database.shrink()


def read(database: Database, key: str, version: int | None) -> Graph:
    query = "SELECT version, graph, blocks, graphs.checksum FROM entries LEFT JOIN graphs ON entry = id "
    if version is None:
        rows = database.rows(query + "WHERE key = ? ORDER BY version DESC LIMIT 1", key)
    else:
        rows = database.rows(query + "WHERE key = ? AND version = ?", key, version)
    if not rows:
        raise missing(database, key, version)
    version, packed, blocks, checksum = rows[0]
    if _checksum(key, version, packed, blocks) != checksum:
        raise chunks.damaged(database, key, "its graph does not match its checksum")
    source = chunks.Stored(database, key, blocks)
    return unpack_graph(packed, source.blocks, source)


def listed(database: Database, condition: str = "1", *parameters: Any) -> list[Entry]:
    """Return the entries that meet an SQL condition, oldest first."""
    query = f"SELECT key, version, summary, checksum FROM entries WHERE {condition} ORDER BY id"
    found, nothing = [], chunks.Stored(database, "", msgpack.packb([]))
    for key, version, summary, checksum in database.rows(query, *parameters):
        if _checksum(key, version, summary) != checksum:
            raise chunks.damaged(database, key, "its tags and metadata do not match their checksum")
        created, tags, nbytes, bare = msgpack.unpackb(summary)
        moment = datetime.datetime.fromtimestamp(created, datetime.UTC)
        graph = unpack_graph(bare, [], nothing)
        formula = graph.root or ""  # an earlier release stored None
        found.append(Entry(key, version, moment, tuple(tags), graph.metadata, nbytes, formula, database.path))
    return found


def remove(database: Database, key: str, version: int | None) -> None:
    with database.writing() as connection:
        query = "DELETE FROM entries WHERE key = ? AND version = coalesce(?, version)"
        if not connection.execute(query, (key, version)).rowcount:
            raise missing(database, key, version)
    database.shrink()


def missing(database: Database, key: str, version: int | None) -> MissingKey:
    versions = [number for (number,) in database.rows("SELECT version FROM entries WHERE key = ?", key)]
    if versions:
        return MissingKey(f"{key!r} has no version {version}. It has {', '.join(map(str, versions))}.")
    return MissingKey(f"{database.path} has no key {key!r}.")


def _checksum(*parts: Any) -> bytes:
    return xxhash.xxh3_64_digest(msgpack.packb(parts))
