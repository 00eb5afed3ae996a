"""Threads for reading and writing, and what to do without them.

A background save may still be running while the interpreter exits. By then pools take no more work, and
nothing would wait for a new thread, so the work is done on the calling thread instead.
"""

import collections
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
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


def thread_count(at_most: int) -> int:
    """Return how many threads to work on: one for each core, or fewer if `at_most` says so."""
    if at_most < 2:  # a small load is spared the system call
        return 1
    return min(at_most, _MOST_THREADS, usable_cores())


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
    threads = thread_count(at_most)
    if threads < 2 or not can_use_threads():
        yield from map(work, jobs)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(work, jobs)


def map_ahead(
    work: Callable[[Any], T],
    jobs: Iterable[Any],
    threads: int,
    giving_up: Callable[[], AbstractContextManager[Any]],
) -> Generator[T, None, None]:
    """As `map` on so many threads, but draw a job only when there is room for it, since it may hold memory.

    Jobs are drawn on the calling thread. After an error, those that run are waited for within `giving_up`.
    """
    if threads < 2 or not can_use_threads():
        yield from map(work, jobs)
        return
    started: collections.deque[Future[T]] = collections.deque()
    with abortable_pool(threads, giving_up) as pool:
        for job in jobs:
            started.append(pool.submit(work, job))
            if len(started) > threads:  # one more waits, for the first thread that is free
                yield started.popleft().result()
        for future in started:
            yield future.result()


@contextmanager
def abortable_pool(
    threads: int, giving_up: Callable[[], AbstractContextManager[Any]]
) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool that after an error drops the waiting jobs, and ends the others within `giving_up`."""
    with ThreadPoolExecutor(threads) as pool:
        try:
            yield pool
        except BaseException:
            with giving_up():
                pool.shutdown(cancel_futures=True)
            raise
