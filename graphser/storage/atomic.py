"""Replaces a file in one step, so that it is always the old one or the new one, whole."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import IO


@contextlib.contextmanager
def replacing(path: str, *, durable: bool) -> Iterator[IO[bytes]]:
    """Yield a new file beside `path`, and rename it to `path` if the block succeeds. Links are followed."""
    path = os.path.realpath(path)
    folder = os.path.dirname(path)
    temporary = os.path.join(folder, f".{os.path.basename(path)[:40]}.{os.urandom(8).hex()}.tmp")
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None

    def create(name: str, flags: int) -> int:
        return os.open(
            name, flags, 0o666 if old is None else old.st_mode & 0o700
        )  # private until it is its like

    try:
        with open(temporary, "xb", buffering=1 << 18, opener=create) as file:
            if old is not None:
                _inherit(temporary, old)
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
