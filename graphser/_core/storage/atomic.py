"""Replaces a file in one step, so that it is always the old one or the new one, whole."""

import contextlib
import errno
import os
import re
import stat
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from graphser._core.storage.threads import can_use_threads, run_in_background

_LARGE = 32 << 20  # bytes from which a file's space is reserved, and it is flushed while it is written
_FLUSH_INTERVAL = 0.02  # seconds
_BUFFER_SIZE = 1 << 18
_PAUSES_FOR_READERS = (0.01, 0.04, 0.15, 0.3, 0.5)  # seconds between attempts to replace a file on Windows


@contextlib.contextmanager
def replacing_file(path: str, *, durable: bool, at_least: int = 0) -> Iterator[IO[bytes]]:
    """Yield a new file beside `path`, and rename it to `path` if the block succeeds.

    Links are followed. With `durable`, the file and the rename are on the disk when the block has ended.
    `at_least` is a number of bytes that will certainly be written.
    """
    path = os.path.realpath(path)
    folder = os.path.dirname(path)
    stem = os.path.basename(path)[:40]  # the whole name may be as long as a name can be
    temporary = os.path.join(folder, f".{stem}.{os.urandom(8).hex()}.tmp")
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None

    def create(name: str, flags: int) -> int:
        mode = 0o666 if old is None else old.st_mode & 0o700  # private until it has the old file's group
        return os.open(name, flags, mode)

    try:
        with open(temporary, "xb", buffering=_BUFFER_SIZE, opener=create) as file:
            if old is not None:
                _inherit_permissions(temporary, old)
            large = at_least >= _LARGE
            if large:
                _reserve_space(file.fileno(), at_least)
            flush_early = large and durable and can_use_threads()
            with _flushing_meanwhile(file.fileno()) if flush_early else contextlib.nullcontext():
                yield file
            file.flush()
            if durable:
                _flush_to_disk(file.fileno())
        replace = _replace_on_windows if sys.platform == "win32" else os.replace
        is_slow_to_free = old is not None and old.st_size >= _LARGE and sys.platform != "win32"
        with _freed_in_background(path) if is_slow_to_free else contextlib.nullcontext():
            replace(temporary, path)
            if durable:
                sync_folder(folder)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def unfinished_files(folder: Path, target: re.Pattern[str]) -> list[Path]:
    """List the temporary files in a folder that were to get such a name. A killed process leaves one."""
    temporary = re.compile(rf"\.(?:{target.pattern})\.[0-9a-f]{{16}}\.tmp")
    return [path for path in folder.iterdir() if temporary.fullmatch(path.name)]


@contextlib.contextmanager
def _freed_in_background(path: str) -> Iterator[None]:
    """Hold a file open while the block takes its name away, and close it on another thread.

    Whoever lets go of a file last has to free its pages, which can take longer than writing them did.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:  # it is gone already, or may not be read
        yield
        return
    try:
        yield
    finally:
        run_in_background(os.close, descriptor)


def _replace_on_windows(temporary: str, path: str) -> None:
    """As `os.replace`. Windows refuses while the file is open, as it is for a moment in a virus scan."""
    for pause in _PAUSES_FOR_READERS:
        with contextlib.suppress(PermissionError):
            return os.replace(temporary, path)
        time.sleep(pause)
    try:
        os.replace(temporary, path)
    except PermissionError as error:
        reason = (
            "it is open, mapped or read-only, and Windows cannot replace such a file. Close what reads it, "
            "delete any model that was loaded from it with mmap=True, or save under another name"
        )
        raise PermissionError(errno.EACCES, reason) from error


def _flush_to_disk(descriptor: int) -> None:
    """As `os.fsync`, which on macOS would leave the data in the drive's own cache."""
    if sys.platform != "darwin":
        os.fsync(descriptor)
        return
    import fcntl

    try:
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
            raise
        os.fsync(descriptor)  # a network's file system has only this


def _reserve_space(descriptor: int, nbytes: int) -> None:
    if hasattr(os, "posix_fallocate"):
        with contextlib.suppress(OSError):  # not every file system can, and writing tells of a full disk
            os.posix_fallocate(descriptor, 0, nbytes)


@contextlib.contextmanager
def _flushing_meanwhile(descriptor: int) -> Iterator[None]:
    """Keep the disk busy while a file is being written, so that little is left for the last flush."""
    written = threading.Event()

    def flush() -> None:
        while not written.wait(_FLUSH_INTERVAL):
            os.fsync(descriptor)

    with ThreadPoolExecutor(1) as pool:
        try:
            flushing = pool.submit(flush)
            yield
        finally:
            written.set()
        flushing.result()  # the system reports a failed flush only once


def _inherit_permissions(path: str, old: os.stat_result) -> None:
    """Give a file the group, owner and mode of the old one, as far as this user and file system may."""
    if hasattr(os, "chown"):
        # One at a time: a user may be allowed to set the group, but not the owner.
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(path, owner, group)
    with contextlib.suppress(OSError):
        os.chmod(path, stat.S_IMODE(old.st_mode))


def sync_folder(folder: str) -> None:
    """Flush a rename to disk, where the system can: Windows and some network file systems cannot."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _flush_to_disk(descriptor)
        finally:
            os.close(descriptor)
