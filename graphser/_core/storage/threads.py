"""Threads for reading and writing, and what to do without them.

A background save may still be running while the interpreter exits. By then pools take no more work, and
nothing would wait for a new thread, so the work is done on the calling thread instead.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_THREADS = 8


def usable_cores() -> int:
    """Count the cores that this process may run on, which a job's scheduler may have cut to a few."""
    if hasattr(os, "sched_getaffinity"):  # not on macOS and Windows
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def can_use_threads() -> bool:
    """Tell whether work may be handed to other threads, which it may until the interpreter is exiting."""
    return threading.main_thread().is_alive()


def try_submit(pool: ThreadPoolExecutor, function: Callable[..., T], *args: Any) -> Future[T] | None:
    """Start a call on a pool. Return None if the pool refuses it, since the interpreter is exiting.

    This is for a pool that lives long: the exit may begin at any time after `can_use_threads` was asked.
    """
    try:
        return pool.submit(function, *args)
    except RuntimeError:
        return None


def run_in_background(function: Callable[..., Any], *args: Any) -> None:
    """Start a call that nobody waits for. If no thread can be started, it is done before this returns."""
    try:
        threading.Thread(target=function, args=args, daemon=True).start()
    except RuntimeError:
        function(*args)


def map_on_threads(
    work: Callable[[Any], T], jobs: Iterable[Any], at_most: int = _MOST_THREADS
) -> Iterator[T]:
    """As `map`, with a thread for each core, if threads can be used. `at_most` may ask for fewer."""
    threads = min(at_most, _MOST_THREADS)
    if threads > 1:  # a small load is spared the system call
        threads = min(threads, usable_cores())
    if threads < 2 or not can_use_threads():
        yield from map(work, jobs)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(work, jobs)
