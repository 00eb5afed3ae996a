"""Holds one SQLite connection that threads can share and that survives a fork.

All access goes through `rows`, `reading` and `writing`. Each takes the connection's lock, waits while another
process has the file locked, and turns SQLite's errors into graphser's.
"""

import contextlib
import os
import sqlite3
import threading
import time
import urllib.parse
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any, TypeVar

from graphser.errors import FormatError, GraphserError, SaveError
from graphser.repository import schema

T = TypeVar("T")

_LONGEST_WAIT = 600  # seconds, for another writer
# Our statements are valid and break no constraint, so with these codes the file is at fault.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_TOOBIG)

_databases: weakref.WeakSet["Database"] = weakref.WeakSet()  # all of this process, for a fork to disconnect
_databases_lock = threading.RLock()
_locked_for_fork: list["Database"] = []


class Database:
    """The connection to one repository's file. A fork closes it, and its next use opens it again."""

    def __init__(self, path: Path, readonly: bool, create: bool) -> None:
        self.path = path
        self.readonly = readonly
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._closed = False
        self._opened_with_second_indexes = False
        self._integrity_by_table: dict[str, bool] = {}
        if not os.path.exists(path) and not create:
            raise FormatError(f"There is no repository at {path}. Check the path.")
        if os.path.isdir(path) or not os.path.isdir(path.parent):
            raise FormatError(f"{path} is a folder, or lies in none. Name a file in a folder that exists.")
        with _databases_lock:
            _databases.add(self)
        with self._lock, self._translating_errors(FormatError):
            self._connection = _retry_while_locked(lambda: self._connect(create))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the way to open the file, which must then exist."""
        return Database, (self.path, self.readonly, False)

    def __del__(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._disconnect()

    def rows(self, query: str, *parameters: Any) -> list[Any]:
        """Run a query, and return all its rows."""
        with self._lock, self._translating_errors(FormatError):
            return _retry_while_locked(lambda: self._connected().execute(query, parameters).fetchall())

    def has_second_indexes(self) -> bool:
        """Tell whether the file has the indexes that release 1 lacked."""
        if self._opened_with_second_indexes:
            return True
        # This answer cannot be kept: any process may add them, and a write that fails takes them back.
        with self.reading() as connection:
            return schema.has_second_indexes(connection)

    def passes_integrity_check(self, table: str) -> bool:
        """Tell whether SQLite finds a table and its indexes whole. It reads them all, the first time only."""
        if table not in self._integrity_by_table:
            self._integrity_by_table[table] = self.rows(f"PRAGMA integrity_check({table})") == [("ok",)]
        return self._integrity_by_table[table]

    @contextlib.contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """Yield the connection within one transaction, so that all queries see the same state of the file."""
        with self._lock, self._translating_errors(FormatError):
            connection = _retry_while_locked(self._connected)
            if connection.in_transaction:  # this thread's own, since it holds the lock
                yield connection
                return
            with connection:
                connection.execute("BEGIN")
                self.rows("PRAGMA schema_version")  # the first read takes the lock, and may have to wait
                yield connection

    @contextlib.contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """Yield the connection within one transaction, which is on the disk when the block ends."""
        if self.readonly:
            raise SaveError(f"{self.path} was opened with readonly=True. Open it without, to change it.")
        with self._lock, self._translating_errors(SaveError):
            connection = _retry_while_locked(self._connected)
            with connection:
                _retry_while_locked(lambda: connection.execute("BEGIN IMMEDIATE"))
                schema.upgrade(connection)
                yield connection

    def empty_log(self) -> None:
        """Empty the write-ahead log into the file. If others are busy with it, that happens later."""
        with self._lock, self._translating_errors(SaveError), contextlib.suppress(sqlite3.OperationalError):
            self._connected().execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def close(self) -> None:
        """Close the connection for good."""
        with self._lock:
            self._closed = True
            self._disconnect()

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _connected(self) -> sqlite3.Connection:
        """Return the connection, which after a fork is opened anew."""
        if self._closed:
            raise GraphserError(f"The repository {self.path} has been closed. Open it again.")
        if self._connection is None:
            self._connection = self._connect(create=False)
        return self._connection

    def _connect(self, create: bool) -> sqlite3.Connection:
        """Open the file and check that it is a repository. With `create`, make an empty file one."""
        uri = f"{file_uri(self.path)}?{self._uri_query(create)}"
        connection = sqlite3.connect(
            uri, timeout=0.2, isolation_level=None, check_same_thread=False, uri=True
        )
        try:
            connection.execute("PRAGMA trusted_schema = OFF")
            connection.execute("PRAGMA cell_size_check = ON")
            connection.execute("PRAGMA foreign_keys = ON")
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA fullfsync = ON")  # on macOS, or a flush ends in the drive's cache
            connection.execute("PRAGMA query_only = ON" if self.readonly else "PRAGMA query_only = OFF")
            if schema.is_blank(connection, self.path):
                if not create:
                    raise FormatError(f"{self.path} is empty, not a repository. Check the path.")
                schema.create(connection, self.path)
            self._opened_with_second_indexes = schema.has_second_indexes(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _uri_query(self, create: bool) -> str:
        """Return the part of the URI that says in which mode to open the file."""
        if self.readonly and not os.access(self.path.parent, os.W_OK):
            has_log = Path(f"{self.path}-wal").exists()
            if not has_log:
                return "mode=ro&immutable=1"  # the only way to read where no -shm file can be made
        # Readers use "rw" too, which SQLite lowers by itself if it must: "ro" leaves -wal and -shm behind.
        return "mode=rwc" if create else "mode=rw"

    @contextlib.contextmanager
    def _translating_errors(self, kind: type[GraphserError]) -> Iterator[None]:
        """Raise a `FormatError` for an error of SQLite's that the file is to blame for, and else `kind`."""
        try:
            yield
        except (sqlite3.Error, UnicodeDecodeError) as error:  # SQLite's message may quote damaged text
            code = _primary_code(error)
            if code == sqlite3.SQLITE_NOTADB:
                remedy = "Open one model's file with graphser.load."
                raise FormatError(f"{self.path} is not a repository. {remedy}") from error
            if code in _DAMAGE:
                raise FormatError(f"{self.path} is damaged ({error}). Get an undamaged copy.") from error
            remedy = "Check its permissions, the free space, and that no other program keeps it locked."
            raise kind(f"{self.path} cannot be used: {error}. {remedy}") from error


def file_uri(path: PurePath) -> str:
    """Spell a path so that SQLite hands it to the system as it is.

    `Path.as_uri` would make the server of a UNC path the URI's host, which SQLite refuses.
    """
    return "file:" + urllib.parse.quote(os.fsencode(path), safe="")


def _primary_code(error: Exception) -> int:
    """Return SQLite's result code without its extension. An error with none comes from undecodable text."""
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF


def _retry_while_locked(action: Callable[[], T]) -> T:
    """Repeat an action until the file is free. SQLite's own waiting ignores Ctrl-C, and skips some locks."""
    deadline = time.monotonic() + _LONGEST_WAIT
    while True:
        try:
            return action()
        except sqlite3.OperationalError as error:
            if _primary_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)


def _before_fork() -> None:
    """Close every connection. A child that inherited one would believe that it holds the parent's locks."""
    _databases_lock.acquire()
    for database in list(_databases):
        database._lock.acquire()
        _locked_for_fork.append(database)
        database._disconnect()


def _after_fork() -> None:
    while _locked_for_fork:
        _locked_for_fork.pop()._lock.release()
    _databases_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
