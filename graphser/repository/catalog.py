"""Answers which keys, versions and labels there are. Two indexes must agree on every answer.

A checksum shows that a row is whole, but not that it is the right row, or that no row was passed over.
SQLite keeps each index in pages of its own, so a fault in one cannot give the same wrong answer from another.
"""

import enum
import json
from typing import Any, NamedTuple

from graphser.errors import FormatError
from graphser.repository.database import Database


class LabelKind(enum.StrEnum):
    """What the name of a label means. Files store the values."""

    TAG = "tag"
    CLASS = "class"  # the dotted name of the class of some node
    ROOT = "root"  # what the whole model is; the only name is `KERNEL`


KERNEL = "kernel"


class _Table(NamedTuple):
    """A table, and the clauses that make a query read just one copy of its searchable columns."""

    name: str
    by_first_index: str
    by_second_index: str
    by_rows: str


_ENTRIES = _Table(
    name="entries",
    by_first_index="INDEXED BY sqlite_autoindex_entries_1",
    by_second_index="INDEXED BY entries_second",
    by_rows="NOT INDEXED",
)
_LABELS = _Table(
    name="labels",
    by_first_index="INDEXED BY labels_by_name",
    by_second_index="INDEXED BY labels_second",
    by_rows="INDEXED BY sqlite_autoindex_labels_1",  # a table without rowids lies in its primary key
)


def keys(database: Database) -> list[str]:
    """Return the keys, in the order in which they were first stored."""
    return _select_twice(database, _ENTRIES, "SELECT key FROM {} GROUP BY key ORDER BY min(id)")


def count_keys(database: Database) -> int:
    """Count the keys."""
    (count,) = _select_twice(database, _ENTRIES, "SELECT count(DISTINCT key) FROM {}")
    return count


def versions(database: Database, key: str) -> list[int]:
    """Return the numbers of a key's versions, lowest first."""
    return _select_twice(database, _ENTRIES, "SELECT version FROM {} WHERE key = ? ORDER BY version", key)


def newest_version(database: Database, key: str) -> int | None:
    """Return the number of a key's newest version, or None if there is no such key."""
    (version,) = _select_twice(database, _ENTRIES, "SELECT max(version) FROM {} WHERE key = ?", key)
    return version


def all_ids(database: Database) -> list[int]:
    """Return the ids of all entries, oldest first."""
    return _select_twice(database, _ENTRIES, "SELECT id FROM {} ORDER BY id")


def ids_of(database: Database, key: str, version: int | None = None) -> list[int]:
    """Return the ids of a key's entries, oldest first, or of just the one with this version."""
    if version is None:
        return _select_twice(database, _ENTRIES, "SELECT id FROM {} WHERE key = ? ORDER BY id", key)
    return _select_twice(database, _ENTRIES, "SELECT id FROM {} WHERE key = ? AND version = ?", key, version)


def label_names(database: Database, kind: LabelKind) -> list[str]:
    """Return the names of all labels of one kind."""
    return _select_twice(database, _LABELS, "SELECT DISTINCT name FROM {} WHERE kind = ? ORDER BY name", kind)


def ids_with_label(database: Database, kind: LabelKind, name: str) -> list[int]:
    """Return the ids of the entries that have this label, oldest first."""
    in_index = "SELECT entry FROM {} WHERE kind = ? AND name = ? ORDER BY entry"
    # A label that the table has lost stays in both indexes when its entry is deleted, and ids are reused.
    # So the table must have each label too.
    in_table = (
        f"SELECT count(*) FROM labels {_LABELS.by_rows} "
        "WHERE entry IN (SELECT value FROM json_each(?)) AND kind = ? AND name = ?"
    )
    with database.reading():
        ids = _select_twice(database, _LABELS, in_index, kind, name)
        if database.rows(in_table, json.dumps(ids), kind, name) != [(len(ids),)]:
            raise disagreement_error(database)
    return ids


def disagreement_error(database: Database) -> FormatError:
    """Make the error for a file in which two answers to one question differ."""
    return FormatError(f"{database.path} is damaged: its tables and indexes disagree. Get an undamaged copy.")


def _select_twice(database: Database, table: _Table, query: str, *parameters: Any) -> list[Any]:
    """Return the one column that a query selects from `{}`, after another copy has confirmed it."""

    def select(clause: str) -> list[Any]:
        rows = database.rows(query.format(f"{table.name} {clause}"), *parameters)
        return [value for (value,) in rows]

    with database.reading():
        answer = select(table.by_first_index)
        if database.has_second_indexes():
            is_confirmed = answer == select(table.by_second_index)
        else:  # a file of release 1: to scan its rows for each answer would be slow, unless it is damaged
            is_confirmed = database.passes_integrity_check(table.name) or answer == select(table.by_rows)
    if not is_confirmed:
        raise disagreement_error(database)
    return answer
