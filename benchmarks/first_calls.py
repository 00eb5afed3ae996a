"""Times work as a user meets it: once, in a new process, with torch imported and nothing else."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from timing import Timing

_PROGRAM = """
import mmap, os, time
import models, torch

def touch(model):
    for tensor in model.parameters():
        tensor.detach().view(-1)[::1024].sum()

{setup}

# A virtual machine's host takes idle memory away, and its faults would drown every rival's time.
with mmap.mmap(-1, 3 << 30, flags=mmap.MAP_PRIVATE) as spare:
    spare.madvise(mmap.MADV_HUGEPAGE)
    spare[::4096] = bytes(len(spare) // 4096)

start = time.perf_counter()
{work}
print(time.perf_counter() - start, flush=True)
os._exit(0)
"""


class Rival(NamedTuple):
    """Python code that is timed, and code that runs before it. `touch(model)` reads each page of weights."""

    work: str
    setup: str = ""


def run(rival: Rival, folder: Path) -> float:
    """Run a rival in a new process, in this folder, and return the seconds that its work took."""
    # Modules come from compiled bytecode, as they do after an ordinary installation.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment["PYTHONPYCACHEPREFIX"] = os.path.join(tempfile.gettempdir(), "graphser-benchmark-bytecode")
    benchmarks = Path(__file__).resolve().parent
    environment["PYTHONPATH"] = os.pathsep.join([str(benchmarks), str(benchmarks.parent)])
    program = _PROGRAM.format(setup=rival.setup, work=rival.work)
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=folder, env=environment, check=True, stdout=subprocess.PIPE
    )
    return float(done.stdout.split()[-1])


def race_first_calls(
    rivals: dict[str, Rival], folder: Path, rounds: int = 5, before: Callable[[], object] = lambda: None
) -> dict[str, Timing]:
    """Let the rivals take turns. `before` runs in this process, ahead of each turn."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, rival in rivals.items():
            before()
            seconds[name].append(run(rival, folder))
    return {
        name: Timing(*statistics.quantiles(times, n=4, method="inclusive")) for name, times in seconds.items()
    }
