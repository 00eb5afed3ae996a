"""When requests to one server are made: how many at once, and how soon again after a failure."""

import concurrent.futures
import contextlib
import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

MOST_REQUESTS = 16  # at once
_FIRST_REQUESTS = 6  # at once; a greater burst of connections overflows the queue of a small server
RETRIES = 5  # of each request
FIRST_PAUSE = 0.25  # seconds before the first retry; each later pause is twice as long
LONGEST_PAUSE = 60  # seconds that a server may ask for
_SUCCESSES_TO_RECOVER = 8  # after which a server that was overloaded gets one more request at once

_jitter = random.SystemRandom()  # since a load must leave the user's random numbers alone


class Setback(NamedTuple):
    """A failure that may pass."""

    overloaded: bool = False  # the server has more requests than it will take
    retry_after: float = 0  # seconds for which it wants none


class Pacer:
    """Makes the requests of several threads, with retries.

    Successes allow more requests at once, and each sign of overload one fewer. So a server that takes only
    a few connections is still read, where plain retries would use themselves up against its limit.
    """

    def __init__(self, setback_of: Callable[[Exception], Setback | None]) -> None:
        """Take a function that tells which errors may pass. Any other is raised at once."""
        self._setback_of = setback_of
        self._changed = threading.Condition()  # over the next five
        self._allowed = _FIRST_REQUESTS
        self._running = 0
        self._successes = 0  # since `_allowed` last changed
        self._successes_to_widen = 1
        self._quiet_until = 0.0
        self._stop: Future[None] = Future()  # not an event, so that it can be waited for beside a request

    def run(self, request: Callable[[], T]) -> T:
        """Make a request when its turn comes, and again after a setback."""
        for retries in itertools.count():
            with self._turn():
                try:
                    result = request()
                except Exception as error:
                    self._accept_setback(error, retries)
                else:
                    self._count_success()
                    break
            self._pause(FIRST_PAUSE * 2**retries * _jitter.uniform(0.5, 1))
        return result

    def wait_for(self, request: Future[T]) -> T:
        """Return the result of a request that runs elsewhere. Cancel it if the wait is broken off."""
        either: list[Future[Any]] = [request, self._stop]
        try:
            concurrent.futures.wait(either, return_when=FIRST_COMPLETED)
        finally:
            request.cancel()
        return request.result()

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Make all that waits here, or comes to wait during the block, raise a `CancelledError`."""
        self._stop.set_result(None)
        yield
        self._stop = Future()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._running < self._allowed)
            self._running += 1
        try:
            self._pause(0)
            while (remaining := self._quiet_until - time.monotonic()) > 0:
                self._pause(remaining)
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def _pause(self, seconds: float) -> None:
        if concurrent.futures.wait([self._stop], seconds).done:
            raise CancelledError

    def _accept_setback(self, error: Exception, retries: int) -> None:
        """Slow down as an error calls for, or raise it if there is to be no retry."""
        setback = self._setback_of(error)
        if setback is None:
            raise error
        if setback.retry_after > LONGEST_PAUSE:
            error.add_note(f"and asks to wait for {setback.retry_after:,.0f} s")
            raise error
        if retries == RETRIES:
            error.add_note(f"at the last of {RETRIES + 1} attempts")
            raise error
        with self._changed:
            self._quiet_until = max(self._quiet_until, time.monotonic() + setback.retry_after)
            if setback.overloaded:
                self._allowed = max(1, self._allowed - 1)
                self._successes = 0
                self._successes_to_widen = _SUCCESSES_TO_RECOVER

    def _count_success(self) -> None:
        with self._changed:
            self._successes += 1
            if self._successes >= self._successes_to_widen:
                self._allowed = min(MOST_REQUESTS, self._allowed + 1)
                self._successes = 0
