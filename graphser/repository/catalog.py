"""Which keys, versions and labels there are. Two copies must agree on every answer.

A checksum shows that a row is whole, but not that it is the right row, or that no row was passed over.
SQLite keeps each index in pages of its own, so a fault in one cannot give the same wrong answer from another.
"""

import json
from typing import Any, NamedTuple

from graphser.errors import FormatError
from graphser.repository.database import Database


class _Copies(NamedTuple):
    """A table, and the clauses that make a query read just one copy of its searchable columns."""

    table: str
    first_index: str
    second_index: str
    rows: str


_ENTRIES = _Copies(
    table="entries",
    first_index="INDEXED BY sqlite_autoindex_entries_1",
    second_index="INDEXED BY entries_second",
    rows="NOT INDEXED",
)
_LABELS = _Copies(
    table="labels",
    first_index="INDEXED BY labels_by_name",
    second_index="INDEXED BY labels_second",
    rows="INDEXED BY sqlite_autoindex_labels_1",  # a table without rowids lies in its primary key
)


def keys(database: Database) -> list[str]:
    """Return the keys, in the order in which they were first stored."""
    return _ask(database, _ENTRIES, "SELECT key FROM {} GROUP BY key ORDER BY min(id)")


def count_keys(database: Database) -> int:
    return _ask(database, _ENTRIES, "SELECT count(DISTINCT key) FROM {}")[0]


def versions(database: Database, key: str) -> list[int]:
    return _ask(database, _ENTRIES, "SELECT version FROM {} WHERE key = ? ORDER BY version", key)


def newest_version(database: Database, key: str) -> int | None:
    return _ask(database, _ENTRIES, "SELECT max(version) FROM {} WHERE key = ?", key)[0]


def all_ids(database: Database) -> list[int]:
    """Return the ids of all entries, oldest first."""
    return _ask(database, _ENTRIES, "SELECT id FROM {} ORDER BY id")


def ids_of(database: Database, key: str, version: int | None = None) -> list[int]:
    """Return the ids of a key's entries, oldest first, or of just the one with this version."""
    if version is None:
        return _ask(database, _ENTRIES, "SELECT id FROM {} WHERE key = ? ORDER BY id", key)
    return _ask(database, _ENTRIES, "SELECT id FROM {} WHERE key = ? AND version = ?", key, version)


def label_names(database: Database, kind: str) -> list[str]:
    return _ask(database, _LABELS, "SELECT DISTINCT name FROM {} WHERE kind = ? ORDER BY name", kind)


def ids_labelled(database: Database, kind: str, name: str) -> list[int]:
    """Return the ids of the entries that have this label, oldest first."""
    in_index = "SELECT entry FROM {} WHERE kind = ? AND name = ? ORDER BY entry"
    # A label that the table has lost stays in both indexes when its entry is deleted, and ids are reused.
    in_table = (
        f"SELECT count(*) FROM labels {_LABELS.rows} "
        "WHERE entry IN (SELECT value FROM json_each(?)) AND kind = ? AND name = ?"
    )
    with database.reading():
        ids = _ask(database, _LABELS, in_index, kind, name)
        if database.rows(in_table, json.dumps(ids), kind, name) != [(len(ids),)]:
            raise contradiction(database)
    return ids


def contradiction(database: Database) -> FormatError:
    return FormatError(f"{database.path} is damaged: its tables and indexes disagree. Get an undamaged copy.")


def _ask(database: Database, copies: _Copies, query: str, *parameters: Any) -> list[Any]:
    """Return the one column that a query selects from `{}`, after another copy has confirmed it."""

    def answer(clause: str) -> list[Any]:
        return [value for (value,) in database.rows(query.format(f"{copies.table} {clause}"), *parameters)]

    with database.reading():
        found = answer(copies.first_index)
        if database.has_second_indexes():
            confirmed = found == answer(copies.second_index)
        else:  # a file of release 1: to scan its rows for each answer would be slow, unless it is damaged
            confirmed = database.matches_its_indexes(copies.table) or found == answer(copies.rows)
    if not confirmed:
        raise contradiction(database)
    return found
