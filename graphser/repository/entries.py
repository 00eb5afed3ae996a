"""Write, read, list and remove the versions of a key."""

import dataclasses
import datetime
import json
import sqlite3
import time
from pathlib import Path
from typing import Any

import msgpack
import xxhash

from graphser._core import pack_graph, unpack_graph
from graphser.description.processes import graph_formula
from graphser.errors import GraphserError
from graphser.graph import Graph
from graphser.repository import catalog, chunks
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
        version = (catalog.newest_version(database, key) or 0) + 1
        row = (key, version, summary, _checksum(key, version, summary))
        entry = connection.execute("INSERT INTO entries VALUES (NULL, ?, ?, ?, ?)", row).lastrowid or 0
        blocks = chunks.store(connection, entry, graph)
        content = (entry, packed, blocks, _checksum(key, version, packed, blocks))
        connection.execute("INSERT INTO graphs VALUES (?, ?, ?, ?)", content)
        connection.executemany("INSERT INTO labels VALUES (?, ?, ?)", [(entry, *label) for label in labels])
    if chunks.has_chunks(graph):
        database.shrink()


def read(database: Database, key: str, version: int | None) -> Graph:
    """Return the graph of a version, by default the newest. Its tensors are read when they are wanted."""
    packed, stored = read_stored(database, key, version)
    return unpack_graph(packed, stored.blocks, stored)


def read_stored(database: Database, key: str, version: int | None) -> tuple[bytes, chunks.Stored]:
    """Return the packed graph of a version, and its blocks."""
    query = (
        "SELECT graph, blocks, graphs.checksum FROM entries LEFT JOIN graphs ON entry = id "
        "WHERE key = ? AND version = ?"
    )
    with database.reading():
        if version is None:
            version = catalog.newest_version(database, key)
        rows = database.rows(query, key, version)  # needs no second answer: the checksum covers both
        if version is None or not rows:
            raise missing(database, key, version)
    packed, blocks, checksum = rows[0]
    if _checksum(key, version, packed, blocks) != checksum:
        raise chunks.damaged(database, key, version, "its graph does not match its checksum")
    return packed, chunks.Stored(database, key, version, blocks)


def of_key(database: Database, key: str) -> list[Entry]:
    with database.reading():
        if ids := catalog.ids_of(database, key):
            return listed(database, ids)
        raise missing(database, key, None)


def listed(database: Database, ids: list[int]) -> list[Entry]:
    """Return the entries with these ids, which the catalog gave, oldest first, in the same transaction."""
    # No checksum covers a row's id, so the index must lead from its key and version to the same one.
    query = (
        "SELECT id, key, version, summary, checksum FROM entries AS found "
        "WHERE id IN (SELECT value FROM json_each(?)) "
        "AND id = (SELECT id FROM entries WHERE key = found.key AND version = found.version) ORDER BY id"
    )
    rows = database.rows(query, json.dumps(ids))
    if [row[0] for row in rows] != ids:
        raise catalog.contradiction(database)
    found, nothing = [], chunks.Stored(database, "", 0, msgpack.packb([]))
    for _, key, version, summary, checksum in rows:
        if _checksum(key, version, summary) != checksum:
            raise chunks.damaged(database, key, version, "its tags and metadata do not match their checksum")
        created, tags, nbytes, bare = msgpack.unpackb(summary)
        moment = datetime.datetime.fromtimestamp(created, datetime.UTC)
        graph = unpack_graph(bare, [], nothing)
        formula = graph.root or ""  # an earlier release stored None
        found.append(Entry(key, version, moment, tuple(tags), graph.metadata, nbytes, formula, database.path))
    return found


def remove(database: Database, key: str, version: int | None) -> None:
    with database.writing() as connection:
        if not (ids := catalog.ids_of(database, key, version)):
            raise missing(database, key, version)
        _delete(database, connection, ids)
    database.shrink()


def remove_all(database: Database) -> None:
    with database.writing() as connection:
        _delete(database, connection, catalog.all_ids(database))
    database.shrink()


def _delete(database: Database, connection: sqlite3.Connection, ids: list[int]) -> None:
    query = "DELETE FROM entries WHERE id IN (SELECT value FROM json_each(?))"
    if connection.execute(query, (json.dumps(ids),)).rowcount != len(ids):
        raise catalog.contradiction(database)


def missing(database: Database, key: str, version: int | None) -> GraphserError:
    """Return the error for a key or version that was not found."""
    versions = catalog.versions(database, key)
    if version in versions:
        return catalog.contradiction(database)
    if versions:
        return MissingKey(f"{key!r} has no version {version}. It has {', '.join(map(str, versions))}.")
    return MissingKey(f"{database.path} has no key {key!r}.")


def _checksum(*parts: Any) -> bytes:
    return xxhash.xxh3_64_digest(msgpack.packb(parts))
