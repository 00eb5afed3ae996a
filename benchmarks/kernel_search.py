"""How often `select_kernel` recovers the structure that data was drawn from, and how long it takes.

    OMP_NUM_THREADS=1 python benchmarks/kernel_search.py [--draws 4] [--beam 1]

Each draw is a sample of a Gaussian process at 80 uniform points in [0, 10], scaled to a standard deviation
of 1, plus noise of 0.1. The search has four candidates and a depth of 2, and goes by column if there are two.
A structure is recovered if the best kernel has the same terms, factors and columns. Noise alone is recovered
if the search says that no kernel is better.
"""

import argparse
import statistics
import time
import warnings

import torch
from gpytorch import kernels as K

import graphser

POINTS, NOISE = 80, 0.1


def rbf(lengthscale, **options):
    return K.RBFKernel(**options).initialize(lengthscale=lengthscale)


def periodic(period, **options):
    return K.PeriodicKernel(**options).initialize(period_length=period, lengthscale=1.0)


def linear(**options):
    """Return a kernel whose lines vary about as much over the inputs as the other kernels' draws do."""
    return K.LinearKernel(**options).initialize(variance=0.1)


def structures():
    """Return each true kernel with its number of columns. None stands for noise alone."""
    return [
        (None, 1),
        (rbf(1.0), 1),
        (K.MaternKernel(0.5).initialize(lengthscale=2.0), 1),
        (linear(), 1),
        (periodic(2.3), 1),
        (linear() + periodic(2.3), 1),
        (rbf(3.0) + periodic(1.3), 1),
        (linear() * periodic(2.3), 1),
        (rbf(4.0) * periodic(1.7), 1),
        (linear() * rbf(1.0), 1),
        (rbf(1.5, active_dims=[0]) + periodic(2.3, active_dims=[1]), 2),
        (rbf(1.5, active_dims=[0]) * linear(active_dims=[1]), 2),
    ]


def formula(kernel):
    """Write a kernel's structure, without its amplitudes and with its parts in order."""
    if kernel is None:
        return "noise alone"
    if isinstance(kernel, K.ScaleKernel):
        return formula(kernel.base_kernel)
    if isinstance(kernel, K.AdditiveKernel | K.ProductKernel):
        operator = " + " if isinstance(kernel, K.AdditiveKernel) else " × "
        return operator.join(sorted(map(formula, kernel.kernels)))
    columns = "" if kernel.active_dims is None else str(kernel.active_dims.tolist())
    return type(kernel).__name__.removesuffix("Kernel") + columns


@torch.no_grad()
def draw(kernel, columns, seed):
    generator = torch.Generator().manual_seed(seed)
    x = 10 * torch.rand(POINTS, columns, generator=generator, dtype=torch.float64)
    for_signal, for_noise = torch.randn(2, POINTS, generator=generator, dtype=torch.float64)
    if kernel is None:
        return x, NOISE * for_noise
    covariance = kernel.double()(x).to_dense() + 1e-8 * torch.eye(POINTS)
    signal = torch.linalg.cholesky(covariance) @ for_signal
    return x, signal / signal.std() + NOISE * for_noise


def search(x, y, seed, beam):
    """Return the formula that a search finds, and its CPU time."""
    candidates = [K.RBFKernel(), K.MaternKernel(0.5), K.LinearKernel(), K.PeriodicKernel()]
    start = time.process_time()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = graphser.select_kernel(candidates, x, y, depth=2, seed=seed, beam=beam, per_dimension=True)
    seconds = time.process_time() - start
    is_noise = any("no better than noise" in str(warning.message) for warning in caught)
    return formula(None if is_noise else result.best), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=4, help="data sets for each structure")
    parser.add_argument("--beam", type=int, default=1)
    arguments = parser.parse_args()
    print("| true structure | recovered | median CPU seconds | found instead |\n|---|---|---|---|")
    recovered, all_times = 0, []
    for number, (kernel, columns) in enumerate(structures()):
        seeds = range(1000 * number, 1000 * number + arguments.draws)
        found, times = zip(*(search(*draw(kernel, columns, seed), seed, arguments.beam) for seed in seeds))
        truth = formula(kernel)
        misses = ", ".join(sorted(each for each in found if each != truth))
        share = f"{found.count(truth)} of {len(found)}"
        print(f"| {truth} | {share} | {statistics.median(times):.1f} | {misses} |", flush=True)
        recovered += found.count(truth)
        all_times += times
    print(f"\n{recovered} of {len(all_times)} recovered, in {sum(all_times):.0f} s of CPU time")


if __name__ == "__main__":
    main()
