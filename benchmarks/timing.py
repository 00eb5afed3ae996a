"""Times rivals in turn, so that a slow spell of the machine falls on all of them."""

import contextlib
import gc
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

Work = Callable[[], object]
_jobs: dict[str, tuple[Work, Work]] = {}


class Timing(NamedTuple):
    """Seconds: the median, and the quartiles around it."""

    low: float
    median: float
    high: float

    def __str__(self) -> str:
        return f"{self.median * 1e3:9.2f} ms ({self.low * 1e3:.2f} to {self.high * 1e3:.2f})"


def race(
    rivals: dict[str, Work], rounds: int, before: Work = gc.collect, *, apart: bool = False
) -> dict[str, Timing]:
    """Run each rival once unmeasured, then `rounds` times. Freeing its result is not measured.

    With `apart` each has a process of its own, so none inherits memory that another has paged in.
    """
    _jobs.update({name: (before, work) for name, work in rivals.items()})
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    with contextlib.ExitStack() as stack:
        fork = multiprocessing.get_context("fork")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, fork)) for name in rivals if apart}
        for _ in range(rounds + 1):
            for name in rivals:
                seconds[name].append(pools[name].submit(_once, name).result() if apart else _once(name))
    _jobs.clear()
    return {name: Timing(*statistics.quantiles(times[1:], n=4)) for name, times in seconds.items()}


def _once(name: str) -> float:
    before, work = _jobs[name]
    before()
    start = time.perf_counter()
    result = work()  # noqa: F841
    return time.perf_counter() - start
