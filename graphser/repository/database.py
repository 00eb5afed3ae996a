"""One SQLite connection that threads can share and that survives a fork, with errors in our terms."""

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

_PATIENCE = 600  # seconds to wait for another writer
# Our statements are valid and break no constraint, so with these codes the file is at fault.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_TOOBIG)
_open: weakref.WeakSet["Database"] = weakref.WeakSet()
_paused: list["Database"] = []
_forking = threading.RLock()


class Database:
    def __init__(self, path: Path, readonly: bool, create: bool) -> None:
        self.path, self.readonly = path, readonly
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._closed = False
        self._matching: dict[str, bool] = {}
        if not path.exists() and not create:
            raise FormatError(f"There is no repository at {path}. Check the path.")
        if path.is_dir() or not path.parent.is_dir():
            raise FormatError(f"{path} is a folder, or lies in none. Name a file in a folder that exists.")
        with _forking:
            _open.add(self)
        with self._lock, self._translated(FormatError):
            self._connection = _patiently(lambda: self._connect(create))

    def __reduce__(self) -> tuple[Any, ...]:
        return Database, (self.path, self.readonly, False)

    def __del__(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._disconnect()

    def rows(self, query: str, *parameters: Any) -> list[Any]:
        with self._lock, self._translated(FormatError):
            return _patiently(lambda: self._connected().execute(query, parameters).fetchall())

    def has_second_indexes(self) -> bool:
        with self.reading() as connection:
            return schema.has_second_indexes(connection)

    def matches_its_indexes(self, table: str) -> bool:
        """Tell whether SQLite finds a table and its indexes whole. It reads them all, the first time only."""
        if table not in self._matching:
            self._matching[table] = self.rows(f"PRAGMA integrity_check({table})") == [("ok",)]
        return self._matching[table]

    @contextlib.contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """Yield the connection within one transaction, so that all queries see the same state of the file."""
        with self._lock, self._translated(FormatError):
            connection = _patiently(self._connected)
            if connection.in_transaction:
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
        with self._lock, self._translated(SaveError), _patiently(self._connected) as connection:
            _patiently(lambda: connection.execute("BEGIN IMMEDIATE"))
            schema.upgrade(connection)
            yield connection

    def shrink(self) -> None:
        """Empty the write-ahead log into the file. If others are busy with it, that happens later."""
        with self._lock, self._translated(SaveError), contextlib.suppress(sqlite3.OperationalError):
            self._connected().execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._disconnect()

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _connected(self) -> sqlite3.Connection:
        if self._closed:
            raise GraphserError(f"The repository {self.path} has been closed. Open it again.")
        if self._connection is None:
            self._connection = self._connect(create=False)
        return self._connection

    def _connect(self, create: bool) -> sqlite3.Connection:
        # Readers use "rw" too, which SQLite lowers by itself if it must: "ro" leaves -wal and -shm behind.
        mode = "mode=rwc" if create else "mode=rw"
        if (
            self.readonly
            and not os.access(self.path.parent, os.W_OK)
            and not Path(f"{self.path}-wal").exists()
        ):
            mode = "mode=ro&immutable=1"  # the only way to read where no -shm file can be made
        uri = f"{file_uri(self.path)}?{mode}"
        connection = sqlite3.connect(
            uri, timeout=0.2, isolation_level=None, check_same_thread=False, uri=True
        )
        try:
            connection.execute("PRAGMA trusted_schema = OFF")
            connection.execute("PRAGMA cell_size_check = ON")
            connection.execute("PRAGMA foreign_keys = ON")
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA query_only = ON" if self.readonly else "PRAGMA query_only = OFF")
            if schema.is_blank(connection, self.path):
                if not create:
                    raise FormatError(f"{self.path} is empty, not a repository. Check the path.")
                schema.create(connection, self.path)
        except BaseException:
            connection.close()
            raise
        return connection

    @contextlib.contextmanager
    def _translated(self, kind: type[GraphserError]) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UnicodeDecodeError) as error:  # SQLite's message may quote damaged text
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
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


def _patiently(action: Callable[[], T]) -> T:
    """Retry while the file is locked. SQLite's own waiting ignores Ctrl-C, and skips some locks."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return action()
        except sqlite3.OperationalError as error:
            if (
                getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY
                or time.monotonic() > deadline
            ):
                raise
            time.sleep(0.005)


def _before_fork() -> None:
    """A child that inherited a connection would believe that it holds the parent's file locks."""
    _forking.acquire()
    for database in list(_open):
        database._lock.acquire()
        _paused.append(database)
        database._disconnect()


def _after_fork() -> None:
    while _paused:
        _paused.pop()._lock.release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
