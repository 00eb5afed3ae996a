"""Writes, reads and deletes entries. An entry is one version of one key, and lies in these tables:

| table | what it holds of an entry |
|---|---|
| `entries` | its key, its version, and a summary with all that a listing needs |
| `graphs` | its graph and its block list, which only a load reads |
| `labels` | what `find` looks up: its tags and classes |
| `uses` | which chunks hold its tensors; see chunks.py |

The first two have a checksum each. It covers the key and the version too, so no row can pass for another.
"""

import dataclasses
import datetime
import json
import sqlite3
import time
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import xxhash

from graphser._core import pack_graph, unpack_graph
from graphser.description.processes import graph_formula
from graphser.errors import GraphserError, MissingKey
from graphser.graph import Graph
from graphser.repository import catalog, chunks
from graphser.repository.catalog import KERNEL, LabelKind
from graphser.repository.database import Database

_EMPTY_BLOCK_LIST = msgpack.packb([])


@dataclasses.dataclass(frozen=True)
class Entry:
    """One version of a key. A repository takes it in place of the key, and then gives just this version.

    Once the version is deleted the entry is missing, even if a later model gets its number. So is it in any
    other repository, but for a copy of its own.

    Attributes:
        key: The key.
        version: The number of the version, from 1.
        created: When it was stored, in UTC.
        tags: Its tags, sorted.
        metadata: Its metadata.
        nbytes: The size of its tensors.
        formula: The formula of its kernels. It is empty if there are none, or if release 1 stored it.
    """

    key: str
    version: int
    created: datetime.datetime = dataclasses.field(compare=False, repr=False)
    tags: tuple[str, ...] = dataclasses.field(compare=False)
    metadata: dict[Any, Any] = dataclasses.field(compare=False)
    nbytes: int = dataclasses.field(compare=False, repr=False)
    formula: str = dataclasses.field(default="", compare=False, repr=False)
    _path: Path | None = dataclasses.field(default=None, compare=False, repr=False)  # of its repository
    # That of its summary, which has the time of storing. It tells the version from any other of its number.
    _checksum: bytes | None = dataclasses.field(default=None, compare=False, repr=False)

    def _read_graph(self) -> Graph:
        """Read this version, for `load_into`. It opens the file anew, so the repository may be closed."""
        if self._path is None:
            raise GraphserError("This entry belongs to no repository. Get one from versions or find.")
        return read_graph_of(Database(self._path, readonly=True, create=False), self)


class _Summary(NamedTuple):
    """What a listing reads of an entry, beside its key and version. Files store the fields in this order."""

    created: float
    tags: list[str]
    nbytes: int
    metadata_and_formula: bytes  # a packed graph; see `_pack_metadata_and_formula`


class StoredGraph(NamedTuple):
    """A graph as a repository holds it."""

    packed: bytes
    source: chunks.StoredBlocks


# Writing.


def write(database: Database, key: str, graph: Graph, tags: list[str]) -> None:
    """Store a graph as the next version of a key, in one transaction."""
    nbytes = sum(block.nbytes for block in graph.blocks)
    summary = msgpack.packb(_Summary(time.time(), tags, nbytes, _pack_metadata_and_formula(graph)))
    packed = pack_graph(graph)
    labels = _labels(graph, tags)
    with database.writing() as connection:
        version = (catalog.newest_version(database, key) or 0) + 1
        entry_id = connection.execute(
            "INSERT INTO entries VALUES (NULL, ?, ?, ?, ?)",
            (key, version, summary, _checksum(key, version, summary)),
        ).lastrowid
        assert entry_id is not None
        block_list = chunks.store_blocks(connection, entry_id, graph)
        connection.execute(
            "INSERT INTO graphs VALUES (?, ?, ?, ?)",
            (entry_id, packed, block_list, _checksum(key, version, packed, block_list)),
        )
        label_rows = [(entry_id, kind, name) for kind, name in labels]
        connection.executemany("INSERT INTO labels VALUES (?, ?, ?)", label_rows)
    if chunks.has_chunks(graph):  # or the log would stay as large as the model
        database.empty_log()


def _pack_metadata_and_formula(graph: Graph) -> bytes:
    """Pack a graph's metadata and formula without its model, so that a search reads no more than it needs.

    An otherwise empty graph carries them, with the formula in place of its root. That is how release 1 stored
    the metadata, so the formula needs no new column.
    """
    carrier = dataclasses.replace(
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
    return pack_graph(carrier)


def _labels(graph: Graph, tags: list[str]) -> set[tuple[LabelKind, str]]:
    labels = {(LabelKind.TAG, tag) for tag in tags}
    labels |= {(LabelKind.CLASS, str(node.cls)) for node in graph.nodes.values() if node.held}
    root = graph.nodes.get("")
    if root is not None and "active_dims" in root.buffers:  # as every GPyTorch kernel has
        labels.add((LabelKind.ROOT, KERNEL))
    return labels


# Reading.


def read_graph(database: Database, key: str, version: int | None) -> Graph:
    """Return the graph of a version, by default the newest. Its tensors are read when they are wanted."""
    stored = read_stored_graph(database, key, version)
    return unpack_graph(stored.packed, stored.source.blocks, stored.source)


def read_graph_of(database: Database, entry: Entry) -> Graph:
    """Return the graph of the very version that an entry describes."""
    with database.reading():
        _require_id(database, entry)
        return read_graph(database, entry.key, entry.version)


def find_id(database: Database, entry: Entry) -> int | None:
    """Return the id of the very version that an entry describes, or None if the repository lacks it."""
    with database.reading():
        ids = catalog.ids_of(database, entry.key, entry.version)
        if not ids:
            return None
        (stored,) = read_entries(database, ids)
    is_same = entry._checksum in (None, stored._checksum)  # one that the caller has made has none
    return ids[0] if is_same else None


def _require_id(database: Database, entry: Entry) -> int:
    entry_id = find_id(database, entry)
    if entry_id is None:
        raise MissingKey(
            f"{database.path} has no version {entry.version} of {entry.key!r} that fits this entry: it has "
            "been deleted, or is of another repository. Get an entry from `versions` or `find`."
        )
    return entry_id


def read_stored_graph(database: Database, key: str, version: int | None) -> StoredGraph:
    """Read a version, by default the newest, and check its checksum."""
    query = (
        "SELECT graph, blocks, graphs.checksum FROM entries LEFT JOIN graphs ON entry = id "
        "WHERE key = ? AND version = ?"
    )
    with database.reading():
        if version is None:
            version = catalog.newest_version(database, key)
        rows = database.rows(query, key, version)  # needs no second answer: the checksum covers both
        if version is None or not rows:
            raise _not_found_error(database, key, version)
    packed, block_list, checksum = rows[0]
    if _checksum(key, version, packed, block_list) != checksum:
        raise chunks.damage_error(database, key, version, "its graph does not match its checksum")
    return StoredGraph(packed, chunks.StoredBlocks(database, key, version, block_list))


def read_versions(database: Database, key: str) -> list[Entry]:
    """Return the entries of a key, oldest first."""
    with database.reading():
        ids = catalog.ids_of(database, key)
        if not ids:
            raise _not_found_error(database, key, None)
        return read_entries(database, ids)


def read_entries(database: Database, ids: list[int]) -> list[Entry]:
    """Return the entries with these ascending ids, which the catalog gave in the same transaction."""
    # No checksum covers a row's id, so the index must lead from its key and version to the same one.
    query = (
        "SELECT id, key, version, summary, checksum FROM entries AS found "
        "WHERE id IN (SELECT value FROM json_each(?)) "
        "AND id = (SELECT id FROM entries WHERE key = found.key AND version = found.version) ORDER BY id"
    )
    rows = database.rows(query, json.dumps(ids))
    if [entry_id for entry_id, *_ in rows] != ids:
        raise catalog.disagreement_error(database)
    found = []
    for _, key, version, summary, checksum in rows:
        if _checksum(key, version, summary) != checksum:
            cause = "its tags and metadata do not match their checksum"
            raise chunks.damage_error(database, key, version, cause)
        found.append(_make_entry(database, key, version, _Summary(*msgpack.unpackb(summary)), checksum))
    return found


def _make_entry(database: Database, key: str, version: int, summary: _Summary, checksum: bytes) -> Entry:
    no_blocks = chunks.StoredBlocks(database, key, version, _EMPTY_BLOCK_LIST)
    carrier = unpack_graph(summary.metadata_and_formula, no_blocks.blocks, no_blocks)
    return Entry(
        key,
        version,
        created=datetime.datetime.fromtimestamp(summary.created, datetime.UTC),
        tags=tuple(summary.tags),
        metadata=carrier.metadata,
        nbytes=summary.nbytes,
        formula=carrier.root or "",  # release 1 stored no formula
        _path=database.path,
        _checksum=checksum,
    )


def _not_found_error(database: Database, key: str, version: int | None) -> GraphserError:
    """Make the error for a key or version that was not found. If the catalog has it, that is damage."""
    versions = catalog.versions(database, key)
    if version in versions:
        return catalog.disagreement_error(database)
    return missing_error(database, key, version, versions)


def missing_error(database: Database, key: str, version: int | None, versions: list[int]) -> MissingKey:
    """Make the error for a key that has only these versions, which may be none."""
    if versions:
        return MissingKey(f"{key!r} has no version {version}. It has {', '.join(map(str, versions))}.")
    return MissingKey(f"{database.path} has no key {key!r}.")


def _checksum(*parts: Any) -> bytes:
    return xxhash.xxh3_64_digest(msgpack.packb(parts))


# Deleting.


def delete(database: Database, key: str, version: int | None) -> None:
    """Delete one version of a key, or by default all of them."""
    with database.writing() as connection:
        ids = catalog.ids_of(database, key, version)
        if not ids:
            raise _not_found_error(database, key, version)
        _delete_ids(database, connection, ids)
    database.empty_log()


def delete_entries(database: Database, entries: list[Entry]) -> None:
    """Delete the very versions that these entries describe. If one is missing, none is deleted."""
    with database.writing() as connection:
        _delete_ids(database, connection, [_require_id(database, entry) for entry in entries])
    database.empty_log()


def delete_all(database: Database) -> None:
    """Delete every entry."""
    with database.writing() as connection:
        _delete_ids(database, connection, catalog.all_ids(database))
    database.empty_log()


def _delete_ids(database: Database, connection: sqlite3.Connection, ids: list[int]) -> None:
    """Delete rows of `entries`. The schema takes their graphs, labels and unused chunks with them."""
    query = "DELETE FROM entries WHERE id IN (SELECT value FROM json_each(?))"
    if connection.execute(query, (json.dumps(ids),)).rowcount != len(ids):
        raise catalog.disagreement_error(database)
