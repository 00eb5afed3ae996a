"""Replaces a file in one step, so that it is always the old one or the new one, whole."""

import contextlib
import os
import stat
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO

_LARGE = 32 << 20


@contextlib.contextmanager
def replacing_file(path: str, *, durable: bool, at_least: int = 0) -> Iterator[IO[bytes]]:
    """Yield a new file beside `path`, and rename it to `path` if the block succeeds.

    Links are followed. `at_least` is a number of bytes that will certainly be written.
    """
    path = os.path.realpath(path)
    folder = os.path.dirname(path)
    temporary = os.path.join(folder, f".{os.path.basename(path)[:40]}.{os.urandom(8).hex()}.tmp")
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None

    def create(name: str, flags: int) -> int:
        mode = 0o666 if old is None else old.st_mode & 0o700  # private until it has the old file's group
        return os.open(name, flags, mode)

    try:
        with open(temporary, "xb", buffering=1 << 18, opener=create) as file:
            if old is not None:
                _inherit(temporary, old)
            with _prepared(file.fileno(), at_least, durable):
                yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
    if durable:
        sync_folder(folder)


@contextlib.contextmanager
def _prepared(descriptor: int, nbytes: int, durable: bool) -> Iterator[None]:
    """Reserve a large file's space at once, and keep the disk busy while the rest is being written."""
    if nbytes >= _LARGE and hasattr(os, "posix_fallocate"):
        with contextlib.suppress(OSError):  # not every file system can, and writing tells of a full disk
            os.posix_fallocate(descriptor, 0, nbytes)
    if nbytes < _LARGE or not durable or not threading.main_thread().is_alive():  # no thread starts at exit
        yield
        return
    written = threading.Event()

    def flush() -> None:
        while not written.wait(0.02):
            os.fsync(descriptor)

    with ThreadPoolExecutor(1) as pool:
        try:
            flushing = pool.submit(flush)
            yield
        finally:
            written.set()
        flushing.result()  # the system reports a failed flush only once


def _inherit(path: str, old: os.stat_result) -> None:
    """Give a file the group, owner and mode of the old one, as far as this user and file system may."""
    if hasattr(os, "chown"):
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
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
