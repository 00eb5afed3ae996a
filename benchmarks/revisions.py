"""This checkout beside an earlier commit: `revisions.py COMMIT`.

Each version has a process of its own, and reads the files that it wrote. They take turns, and swap places in
every round, so that a slow spell of the machine falls on both.
"""

import argparse
import ctypes
import gc
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from timing import Timing, time_once

ROOT = Path(__file__).parents[1]
ROUNDS = {"small": 1001, "wide": 15, "wide, recorded": 15, "large": 15, "large, recorded": 15}
_jobs = {}


def fresh_memory():
    """Return freed memory to the system, so that each load has to page its memory in, as a real one does."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def clean_slate(path):
    """No version pays for deleting or flushing the file of the one before."""
    path.unlink(missing_ok=True)
    os.sync()
    gc.collect()


def prepare(source, folder, kind):
    """Import one version of graphser, build a model, and set up its save and its load."""
    sys.path.insert(0, str(source))
    import models

    import graphser

    assert Path(graphser.__file__).is_relative_to(source)
    size, _, recorded = kind.partition(", ")
    if recorded:
        with graphser.GraphManager():
            model = models.Large() if size == "large" else models.wide()
    else:
        model = getattr(models, size)()
    if size == "small":
        data = graphser.dumps(model)
        _jobs["save"] = lambda: None, lambda: graphser.dumps(model)
        _jobs["load"] = lambda: None, lambda: graphser.loads(data)
        return
    saved, target = folder / "saved.gser", folder / "target.gser"
    graphser.save(model, saved)
    _jobs["save"] = lambda: clean_slate(target), lambda: graphser.save(model, target, durable=False)
    _jobs["load"] = fresh_memory, lambda: graphser.load(saved, trust=[models.Large])


def once(job):
    return time_once(*_jobs[job])


def compare(kind, sources):
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as ours,
        tempfile.TemporaryDirectory() as theirs,
        ProcessPoolExecutor(1, spawn) as this,
        ProcessPoolExecutor(1, spawn) as earlier,
    ):
        pools = this, earlier
        for pool, source, folder in zip(pools, sources, (ours, theirs)):
            pool.submit(prepare, source, Path(folder), kind).result()
        for job in ("save", "load"):
            seconds = {pool: [] for pool in pools}
            for number in range(ROUNDS[kind] + 1):
                for pool in pools if number % 2 else reversed(pools):
                    seconds[pool].append(pool.submit(once, job).result())
            now, then = (Timing(*statistics.quantiles(seconds[pool][1:], n=4)) for pool in pools)
            print(
                f"{kind + ', ' + job:<24}{now!s:<36}{then!s:<36}{then.median / now.median:5.2f}x", flush=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    commit = parser.parse_args().commit
    print(f"Medians with their quartiles: this checkout, {commit}, and its time as a multiple of this one's")
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.run(
            ["git", "archive", commit, "graphser"], cwd=ROOT, check=True, capture_output=True
        )
        subprocess.run(["tar", "-x", "-C", earlier], input=archive.stdout, check=True)
        for kind in ROUNDS:
            compare(kind, (ROOT, Path(earlier)))


if __name__ == "__main__":
    main()
