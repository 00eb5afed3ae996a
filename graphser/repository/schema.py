"""Defines the tables of a repository, creates them, and recognises a file that has them."""

import sqlite3
from pathlib import Path

from graphser.errors import FormatError

APPLICATION_ID = int.from_bytes(b"gser")
VERSION = 1
FUNCTIONS_MARK = "-fn"  # in an automatic key, it stands before the digest of the functions; see keys.py

# A file holds these statements word for word, and is checked against them: they can never be reworded.
_SCRIPT = """\
CREATE TABLE entries (  -- one version of one key
    id INTEGER PRIMARY KEY, key TEXT NOT NULL, version INTEGER NOT NULL,
    summary BLOB NOT NULL, checksum BLOB NOT NULL, UNIQUE (key, version));
CREATE TABLE graphs (
    entry INTEGER PRIMARY KEY REFERENCES entries ON DELETE CASCADE,
    graph BLOB NOT NULL, blocks BLOB NOT NULL, checksum BLOB NOT NULL);
CREATE TABLE labels (  -- tags and class names
    entry INTEGER NOT NULL REFERENCES entries ON DELETE CASCADE, kind TEXT NOT NULL, name TEXT NOT NULL,
    PRIMARY KEY (entry, kind, name)) WITHOUT ROWID;
CREATE INDEX labels_by_name ON labels (kind, name);
CREATE TABLE chunks (id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, data BLOB NOT NULL);
CREATE TABLE uses (
    entry INTEGER NOT NULL REFERENCES entries ON DELETE CASCADE, digest BLOB NOT NULL,
    PRIMARY KEY (entry, digest)) WITHOUT ROWID;
CREATE INDEX uses_by_digest ON uses (digest);
CREATE TRIGGER drop_unused_chunk AFTER DELETE ON uses
    WHEN NOT EXISTS (SELECT 1 FROM uses WHERE digest = old.digest)
    BEGIN DELETE FROM chunks WHERE digest = old.digest; END"""
_DEFINITIONS = _SCRIPT.split(";\n")

# Copies of the two indexes that look-ups use; see catalog.py. Release 1 lacks them, but SQLite keeps them up
# to date whoever writes, so they need no new schema version.
_SECOND_INDEXES = [
    "CREATE INDEX entries_second ON entries (key, version)",
    "CREATE INDEX labels_second ON labels (kind, name)",
]


def is_blank(connection: sqlite3.Connection, path: Path) -> bool:
    """Tell an empty database from a repository, and refuse anything else."""
    application, version, tables = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if (application, version, tables) == (0, 0, 0):
        return True
    if application != APPLICATION_ID:
        raise FormatError(f"{path} is another program's SQLite database. Give the repository its own path.")
    if version != VERSION:
        raise FormatError(
            f"{path} has schema version {version}, but this graphser reads {VERSION}. Upgrade graphser."
        )
    if not _statements(connection).issuperset(_DEFINITIONS):
        raise FormatError(f"{path} is damaged: its tables are not a repository's. Get an undamaged copy.")
    return False


def create(connection: sqlite3.Connection, path: Path) -> None:
    """Make a blank database a repository."""
    connection.execute("PRAGMA auto_vacuum = FULL")  # so that deleting shrinks the file
    connection.execute("PRAGMA journal_mode = WAL")
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        if is_blank(connection, path):  # another process may have been quicker
            for statement in _DEFINITIONS + _SECOND_INDEXES:
                connection.execute(statement)
            connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {VERSION}")


def has_second_indexes(connection: sqlite3.Connection) -> bool:
    """Tell whether a repository has the indexes that release 1 lacked."""
    return _statements(connection).issuperset(_SECOND_INDEXES)


def upgrade(connection: sqlite3.Connection) -> None:
    """Add the indexes that a file of release 1 lacks, within the caller's transaction.

    They are made from the tables and not from the first indexes, so damage to either is still found.
    """
    present = _statements(connection)
    for statement in _SECOND_INDEXES:
        if statement not in present:
            connection.execute(statement)


def _statements(connection: sqlite3.Connection) -> set[str | None]:
    """Return the statements that made the tables, indexes and triggers of a file."""
    return {statement for (statement,) in connection.execute("SELECT sql FROM sqlite_master")}
