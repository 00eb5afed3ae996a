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

_lock = threading.Lock()
_last: dict[Hashable, threading.Thread] = {}  # for each target, the write that was asked for last


def save_in_order(target: Any, write: Callable[[], None]) -> Future[None]:
    """Call `write` on a new thread, once the earlier writes to this target have ended."""
    key = _key(target)
    future: Future[None] = Future()

    def run(previous: threading.Thread | None) -> None:
        if previous:
            previous.join()
        try:
            _settle(future, write)
        finally:
            with _lock:
                if _last.get(key) is threading.current_thread():
                    del _last[key]

    with _lock, contextlib.suppress(RuntimeError):  # no thread can be started
        if threading.main_thread().is_alive():  # otherwise nothing would wait for it
            thread = threading.Thread(target=run, args=(_last.get(key),), name="graphser-save", daemon=False)
            thread.start()
            _last[key] = thread
            return future
    wait_for_saves(target)
    _settle(future, write)
    return future


def _settle(future: Future[None], write: Callable[[], None]) -> None:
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
    thread = _last.get(_key(target)) if _last else None
    if thread and threading.current_thread().name != thread.name:  # a Future's callback runs within a turn
        thread.join()


def _key(target: Any) -> Hashable:
    target = remote.local_path(target)
    if remote.is_url(target):
        return target
    return (
        os.path.realpath(os.path.expanduser(target)) if isinstance(target, str | os.PathLike) else id(target)
    )


def _wait_for_all() -> None:
    while running := [thread for thread in list(_last.values()) if thread.is_alive()]:
        running[0].join()


# An upload needs thread pools, to look up its host for one, and `atexit` runs only after they have closed.
with contextlib.suppress(RuntimeError):  # the interpreter is exiting already
    threading._register_atexit(_wait_for_all)  # type: ignore[attr-defined]
