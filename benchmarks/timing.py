"""Times rivals in turn, so that a slow spell of the machine falls on all of them."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

Work = Callable[[], object]


class Timing(NamedTuple):
    """Seconds: the median, and the quartiles around it."""

    low: float
    median: float
    high: float

    def __str__(self) -> str:
        return f"{self.median * 1e3:9.2f} ms ({self.low * 1e3:.2f} to {self.high * 1e3:.2f})"


def print_timings(title: str, timings: dict[str, Timing]) -> None:
    """Print each rival's time, and how many times as long it takes as the first."""
    print(f"\n{title}")
    first = next(iter(timings.values())).median
    for name, timing in timings.items():
        print(f"  {name:<36}{timing!s:<36}{timing.median / first:6.2f}x", flush=True)


def race(rivals: dict[str, Work], rounds: int, before: Work = gc.collect) -> dict[str, Timing]:
    """Run each rival in this process, once unmeasured and then `rounds` times."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, work in rivals.items():
            seconds[name].append(time_once(before, work))
    return {name: Timing(*statistics.quantiles(times[1:], n=4)) for name, times in seconds.items()}


def time_once(before: Work, work: Work) -> float:
    """Return the seconds that `work` takes. Freeing its result is not measured."""
    before()
    start = time.perf_counter()
    result = work()  # noqa: F841
    return time.perf_counter() - start
