"""The tables of a repository, and how a file is recognised as one."""

import sqlite3

from graphser.errors import FormatError

APPLICATION = int.from_bytes(b"gser")
VERSION = 1

_TABLES = """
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
    BEGIN DELETE FROM chunks WHERE digest = old.digest; END
"""


def is_blank(connection: sqlite3.Connection, path: object) -> bool:
    """Tell an empty database from a repository, and refuse anything else."""
    application, version, tables = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if (application, version, tables) == (0, 0, 0):
        return True
    if application != APPLICATION:
        raise FormatError(f"{path} is another program's SQLite database. Give the repository its own path.")
    if version != VERSION:
        raise FormatError(
            f"{path} has schema version {version}, but this graphser reads {VERSION}. Upgrade graphser."
        )
    return False


def create(connection: sqlite3.Connection, path: object) -> None:
    connection.execute("PRAGMA auto_vacuum = FULL")  # so that deleting shrinks the file
    connection.execute("PRAGMA journal_mode = WAL")
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        if is_blank(connection, path):  # another process may have been quicker
            for statement in _TABLES.split(";\n"):
                connection.execute(statement)
            connection.execute(f"PRAGMA application_id = {APPLICATION}")
            connection.execute(f"PRAGMA user_version = {VERSION}")
