"""Runs writes in the background, those to one target in order, and holds the interpreter until they end."""

import concurrent.futures.thread  # noqa: F401  (it registers its exit hook, which must run after the one below)
import contextlib
import logging
import os
import threading
import traceback
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

from graphser._core.storage import remote
from graphser._core.storage.addresses import InvalidTargetError, require_valid_path
from graphser._core.storage.threads import can_use_threads

_lock = threading.Lock()
_last_write: dict[Hashable, threading.Thread] = {}  # by target; each waits for the one before it


def save_in_order(target: Any, write: Callable[[], None]) -> Future[None]:
    """Call `write` on a new thread, once the earlier writes to this target have ended.

    If no thread can be started, the write is done before this returns.
    """
    key = _target_key(target)
    future: Future[None] = Future()

    def run(previous: threading.Thread | None) -> None:
        if previous:
            previous.join()
        try:
            _run_into(future, write)
        finally:
            with _lock:
                if _last_write.get(key) is threading.current_thread():
                    del _last_write[key]

    with _lock, contextlib.suppress(RuntimeError):  # no thread can be started
        if can_use_threads():
            previous = _last_write.get(key)
            thread = threading.Thread(target=run, args=(previous,), name="graphser-save", daemon=False)
            thread.start()
            _last_write[key] = thread
            return future
    wait_for_saves(target)
    _run_into(future, write)
    return future


def _run_into(future: Future[None], write: Callable[[], None]) -> None:
    """Call `write`, unless the future is cancelled, and give the future its outcome."""
    if not future.set_running_or_notify_cancel():
        return
    try:
        write()
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # they hold all that was to be written
        logging.getLogger("graphser").error("A save in the background failed: %s", error)
        future.set_exception(error)
    else:
        future.set_result(None)


def wait_for_saves(target: Any) -> None:
    """Return once no earlier write is going to replace this target."""
    if not _last_write:  # spares an ordinary save or load the look-up of its path
        return
    thread = _last_write.get(_target_key(target))
    # A Future's callback runs on the thread of a write, which must not wait for itself or for a later one.
    if thread and threading.current_thread().name != thread.name:
        thread.join()


def _target_key(target: Any) -> Hashable:
    """Return what is equal for all spellings of one target."""
    require_valid_path(target, InvalidTargetError)
    target = remote.local_path(target)
    if remote.is_url(target):
        return target
    if isinstance(target, str | os.PathLike):
        return os.path.realpath(os.path.expanduser(target))
    return id(target)


def _wait_for_all() -> None:
    while running := [thread for thread in list(_last_write.values()) if thread.is_alive()]:
        running[0].join()


# An upload needs thread pools, to look up its host for one, and `atexit` runs only after they have closed.
with contextlib.suppress(RuntimeError):  # the interpreter is exiting already
    threading._register_atexit(_wait_for_all)  # type: ignore[attr-defined]
