"""`select_kernel`: check the request, and hand it to one of the two methods."""

import math
import numbers
import secrets
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from typing import Any

import torch
from gpytorch.kernels import Kernel

from graphser.errors import GraphserError
from graphser.repository import Repository
from graphser.selection import abc_smc, bic, smc
from graphser.selection.data import Data, checked
from graphser.selection.journal import Journal
from graphser.selection.result import Selection
from graphser.selection.structures import Candidate, prepared, primed
from graphser.selection.workers import Workers


@torch.inference_mode(False)
def select_kernel(
    candidates: Iterable[Kernel] | Repository,
    x: Any,
    y: Any,
    *,
    method: str = "bic",
    depth: int = 1,
    seed: int | None = None,
    repository: Repository | None = None,
    executor: Executor | None = None,
    particles: int = 300,
    generations: int = 10,
    quantile: float = 0.3,
) -> Selection:
    """Fit GPyTorch kernels to the data, and rank them. The candidates themselves are not changed.

    >>> result = select_kernel([RBFKernel(), PeriodicKernel(), LinearKernel()], x, y, depth=2)
    >>> print(result)
    >>> model.covar_module = result.best

    `method` is "bic", which grows sums and products up to `depth`, or "abc-smc", whose sampler has the
    settings `particles`, `generations` and `quantile`. A `repository` gets each result as it comes, and
    the same call then resumes. `executor` is any `concurrent.futures` executor.
    """
    _check(method, depth, seed, particles, generations, quantile)
    if repository is not None and (not isinstance(repository, Repository) or repository._readonly):
        raise GraphserError("Results are stored in `repository`: give a Repository that is not read-only.")
    if executor is not None and not isinstance(executor, Executor):
        raise GraphserError(
            "executor is not a concurrent.futures.Executor. Of Dask, give client.get_executor()."
        )
    data = checked(x, y)
    distinct: dict[str, Candidate] = {}
    for kernel in _kernels(candidates, repository, data):
        candidate = Candidate(primed(prepared(kernel), data.x))
        distinct.setdefault(candidate.identity, candidate)
    if not distinct:
        raise GraphserError("There are no kernels among the candidates. Give at least one.")
    seed = None if seed is None else int(seed)
    entropy = secrets.randbits(63) if seed is None else seed
    workers = Workers(executor, data)
    if method == "bic":
        journal = Journal(repository, data, method, seed)
        ranking = bic.search(list(distinct.values()), data, depth, entropy, workers, journal)
    else:
        resolution = 2 / math.sqrt(2 * len(data.y))  # two relative standard errors of a root mean square
        settings = smc.Settings(int(particles), int(generations), float(quantile), resolution)
        journal = Journal(repository, data, method, seed, settings, sorted(distinct))
        ranking = abc_smc.search(list(distinct.values()), data, settings, entropy, workers, journal)
    failures = "".join(f"\n  {entry.key}: {entry.error}" for entry in ranking if entry.error is not None)
    if ranking[0].error is not None:
        raise GraphserError(f"No candidate could be fitted to the data:{failures}")
    if failures:
        warnings.warn(f"Some kernels could not be fitted, and rank last:{failures}", stacklevel=2)
    return Selection(ranking, data)


def _check(method: Any, depth: Any, seed: Any, particles: Any, generations: Any, quantile: Any) -> None:
    if method not in ("bic", "abc-smc"):
        raise GraphserError(f'There is no method {method!r}. Choose "bic" or "abc-smc".')
    counts = [("depth", depth, 1), ("particles", particles, 10), ("generations", generations, 2)]
    for name, value, least in counts + ([] if seed is None else [("seed", seed, 0)]):
        if not isinstance(value, numbers.Integral) or int(value) < least:
            raise GraphserError(f"{name} is {value!r}. Give a whole number of at least {least}.")
    if not isinstance(quantile, numbers.Real) or not 0 < float(quantile) < 1:
        raise GraphserError(f"quantile is {quantile!r}. Give a number between 0 and 1.")
    if method == "abc-smc" and depth != 1:
        raise GraphserError(
            'Only method="bic" grows kernels. Leave depth out, and list the sums and products.'
        )


def _kernels(candidates: Any, repository: Repository | None, data: Data) -> Iterator[Kernel]:
    if isinstance(candidates, Repository):
        # A search that stores into its own candidates must find the same ones when it resumes.
        own = data.digest() if repository is not None and repository._path == candidates._path else object()
        entries = [entry for entry in candidates._kernels() if entry.metadata.get("data") != own]
        for entry in {entry.key: entry for entry in entries}.values():
            yield candidates.load(entry.key, version=entry.version)
        return
    if isinstance(candidates, Mapping):
        candidates = candidates.values()
    if isinstance(candidates, Kernel | str) or not isinstance(candidates, Iterable):
        candidates = [candidates]
    for index, kernel in enumerate(candidates):
        if not isinstance(kernel, Kernel):
            what = (
                f"the class {kernel.__name__}" if isinstance(kernel, type) else f"a {type(kernel).__name__}"
            )
            raise GraphserError(
                f"Candidate {index} is {what}. Give kernels, such as RBFKernel(), or a Repository."
            )
        if kernel.batch_shape:
            raise GraphserError(
                f"Candidate {index} has a batch shape, but y is one output. Build it without."
            )
        yield kernel
