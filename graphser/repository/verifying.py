"""Checks a whole repository, for `graphser verify`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from graphser.errors import FormatError
from graphser.repository import catalog, chunks, entries
from graphser.repository.database import Database


def faults(path: Path) -> list[str]:
    """Check every entry and then SQLite's own structures, and return a message for each fault."""
    found: list[str] = []
    try:
        database = Database(path, readonly=True, create=False)
        # In one transaction, so that what others delete meanwhile does not count as damage.
        with contextlib.closing(database), database.reading():
            found += _find_faults(database)
    except FormatError as error:
        found.append(str(error))
    return list(dict.fromkeys(found))  # many entries may fail with one message


def _find_faults(database: Database) -> Iterator[str]:
    verified: set[chunks.Content] = set()  # a tensor that many entries share is read once
    for entry_id in catalog.all_ids(database):
        try:
            (entry,) = entries.read_entries(database, [entry_id])
            stored = entries.read_stored_graph(database, entry.key, entry.version)
            stored.source.verify_except(verified)
        except FormatError as error:
            yield str(error)
    if database.rows("PRAGMA integrity_check(1)") != [("ok",)]:
        yield f"{database.path} is damaged: it fails SQLite's integrity check. Get an undamaged copy."
