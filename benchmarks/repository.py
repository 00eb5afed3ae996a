"""Reading and writing kernels in a Repository, beside `shelve`, as the number stored grows.

    python benchmarks/repository.py [COUNT ...]

The kernels have no priors, since shelve cannot store most that do.
"""

import dbm
import random
import shelve
import statistics
import sys
import tempfile
import time
from pathlib import Path

from gpytorch import kernels as K

import graphser

READS = 300


def kernel_number(number):
    """Return one of three structures, with values of its own."""
    rbf = K.RBFKernel().initialize(lengthscale=1 + number / 100)
    if number % 3 == 0:
        return K.ScaleKernel(rbf)
    if number % 3 == 1:
        return rbf * K.PolynomialKernel(2) + K.ScaleKernel(K.LinearKernel())
    return K.ScaleKernel(rbf * K.PeriodicKernel()) + K.ScaleKernel(K.MaternKernel())


def timed(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def measure(count, folder):
    """Print, for each store, the median time of a read and of a write, and its size."""
    paths = {name: folder / name / "kernels" for name in ("Repository", "shelve")}
    for path in paths.values():
        path.parent.mkdir()
    writes, reads = ({name: [] for name in paths} for _ in range(2))
    with graphser.Repository(paths["Repository"]) as repo, shelve.open(str(paths["shelve"])) as shelf:
        for number in range(count):
            kernel = kernel_number(number)
            for name, store in zip(paths, (repo, shelf)):
                writes[name].append(timed(store.__setitem__, f"kernel {number}", kernel))
    with graphser.Repository(paths["Repository"]) as repo, shelve.open(str(paths["shelve"])) as shelf:
        for number in random.Random(0).choices(range(count), k=READS):
            for name, store in zip(paths, (repo, shelf)):  # in turn, so that noise hits both alike
                reads[name].append(timed(store.__getitem__, f"kernel {number}"))
        search = timed(lambda: repo.find(contains=K.PeriodicKernel))
    print(f"\n{count:,} kernels; shelve uses {dbm.whichdb(str(paths['shelve']))}")
    print(f"{'':12}{'read ms':>10}{'write ms':>10}{'MB':>10}")
    rows = {}
    for name, path in paths.items():
        size = sum(file.stat().st_size for file in path.parent.iterdir())
        rows[name] = 1e3 * statistics.median(reads[name]), 1e3 * statistics.median(writes[name]), size / 1e6
    rows["ratio"] = [ours / theirs for ours, theirs in zip(*rows.values())]
    for name, figures in rows.items():
        print(f"{name:12}" + "".join(f"{figure:10.2f}" for figure in figures))
    print(f"find(contains=PeriodicKernel): {1e3 * search:.0f} ms")


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or [1_000, 10_000]):
        with tempfile.TemporaryDirectory() as folder:
            measure(count, Path(folder))
