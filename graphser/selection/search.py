"""`select_kernel`: check the request, and hand it to one of the two methods."""

import math
import numbers
import secrets
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from numpy.typing import ArrayLike

from graphser._core import interruptible
from graphser.errors import GraphserError
from graphser.repository import Repository
from graphser.selection import abc_smc, bic, smc
from graphser.selection.data import Data, checked
from graphser.selection.journal import Journal
from graphser.selection.result import Selection, noise_verdict
from graphser.selection.structures import (
    Candidate,
    is_tied_to_columns,
    make_keys_distinct,
    on_column,
    prepared,
    primed,
)
from graphser.selection.workers import Workers

_CALLER = 4  # the stack level of select_kernel's caller, beyond the frames of its decorators


@interruptible
@torch.inference_mode(False)
def select_kernel(
    candidates: Kernel | Iterable[Kernel] | Mapping[Any, Kernel] | Repository,
    x: torch.Tensor | ArrayLike,
    y: torch.Tensor | ArrayLike,
    *,
    method: str = "bic",
    depth: int = 1,
    seed: int | None = None,
    repository: Repository | None = None,
    executor: Executor | None = None,
    particles: int = 300,
    generations: int = 10,
    quantile: float = 0.3,
    beam: int = 1,
    per_dimension: bool = False,
) -> Selection:
    """Fit GPyTorch kernels to the data, and rank them.

    The model is an exact Gaussian process with one output, a constant mean and Gaussian noise, so the time
    grows with the cube of the number of points. A kernel that cannot be fitted ranks last, with a warning.
    Another warning says when the best kernel is no better than noise alone.

    Args:
        candidates: The kernels to try, which are copied and not changed. Of a `Repository`, the newest
            kernel under each key is taken.
        x: The inputs, of shape `(n,)` or `(n, d)`: a tensor, array, list or pandas object.
        y: The outputs, of shape `(n,)` or `(n, 1)`.
        method: "bic" ranks by the Bayesian information criterion, and "abc-smc" by approximate Bayesian
            computation. docs/reference/kernel-selection.md explains both.
        depth: For "bic", the most candidates to combine in one kernel, by sums and products.
        seed: The same seed gives the same result, on any executor.
        repository: Where to store each result as it comes. The same call then resumes from there.
        executor: A `concurrent.futures` executor on which to run fits and batches of particles.
        particles: For "abc-smc", how many each generation accepts.
        generations: For "abc-smc", the most that are run.
        quantile: For "abc-smc", the quantile of the errors that becomes the next tolerance.
        beam: For "bic", how many of the best kernels so far are grown at each further level of `depth`.
        per_dimension: Whether to try each candidate on each column of `x`, in place of on all at once.

    Returns:
        The selection, which prints as a table. Its `best` is the fitted kernel that ranks first, its
        `model()` is the Gaussian process with that kernel, its `ranking` lists all that were tried, and
        its `plot()` draws them.

    Raises:
        GraphserError: An argument is invalid, the data is not finite, is constant or has fewer than four
            points, or no candidate could be fitted.

    Example:
        >>> result = graphser.select_kernel([RBFKernel(), PeriodicKernel(), LinearKernel()], x, y, depth=2)
        >>> print(result)
        >>> forecast = result.model()(new_x).mean
    """
    _check(method, depth, seed, particles, generations, quantile)
    _check_breadth(method, depth, beam, per_dimension)
    if repository is not None and (not isinstance(repository, Repository) or repository._readonly):
        raise GraphserError("Results are stored in `repository`: give a Repository that is not read-only.")
    if executor is not None and not isinstance(executor, Executor):
        raise GraphserError(
            "executor is not a concurrent.futures.Executor. Of Dask, give client.get_executor()."
        )
    data = checked(x, y)
    kernels = list(_kernels(candidates, repository, data))
    if not kernels:
        raise GraphserError("There are no kernels among the candidates. Give at least one.")
    if per_dimension:
        kernels = _on_each_column(kernels, data)
    distinct = _distinct(kernels, data)
    seed = None if seed is None else int(seed)
    entropy = secrets.randbits(63) if seed is None else seed
    workers = Workers(executor, data)
    if method == "bic":
        journal = Journal(repository, data, method, seed)
        ranking = bic.search(distinct, data, depth, beam, entropy, workers, journal)
    else:
        resolution = 2 / math.sqrt(2 * len(data.y))  # two relative standard errors of a root mean square
        settings = smc.Settings(int(particles), int(generations), float(quantile), resolution)
        identities = sorted(candidate.identity for candidate in distinct)
        journal = Journal(repository, data, method, seed, settings, identities)
        ranking = abc_smc.search(distinct, data, settings, entropy, workers, journal)
    failures = "".join(f"\n  {entry.key}: {entry.error}" for entry in ranking if entry.error is not None)
    if ranking[0].error is not None:
        raise GraphserError(f"No candidate could be fitted to the data:{failures}")
    if failures:
        warnings.warn(f"Some kernels could not be fitted, and rank last:{failures}", stacklevel=_CALLER)
    if verdict := noise_verdict(ranking[0], data):
        warnings.warn(verdict, stacklevel=_CALLER)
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


def _check_breadth(method: str, depth: int, beam: Any, per_dimension: Any) -> None:
    if not isinstance(per_dimension, bool | np.bool_):
        raise GraphserError(
            f"per_dimension is {per_dimension!r}. Give True or False. "
            "To choose columns, build the candidates with active_dims."
        )
    if not isinstance(beam, numbers.Integral) or int(beam) < 1:
        raise GraphserError(f"beam is {beam!r}. Give a whole number of at least 1.")
    if beam != 1 and method == "abc-smc":
        raise GraphserError('Only method="bic" grows kernels. Leave beam out.')
    if beam != 1 and depth == 1:
        message = f"beam={beam} has no effect, because no kernel is grown at depth=1. Give a greater depth."
        warnings.warn(message, stacklevel=_CALLER + 1)


def _on_each_column(kernels: list[Kernel], data: Data) -> list[Kernel]:
    """Return a copy of each kernel for each column. One that is tied to its columns stays as it is."""
    columns = range(data.x.shape[1])
    if len(columns) == 1:
        return kernels
    copies, tied = [], []
    for index, kernel in enumerate(kernels):
        if is_tied_to_columns(kernel):
            copies.append(kernel)
            tied.append(f"\n  candidate {index}: {Repository.key_for(kernel)}")
        else:
            copies += [on_column(kernel, column) for column in columns]
    if tied:
        warnings.warn(
            "per_dimension=True leaves these as they are, because they have active_dims or ard_num_dims. "
            f"To try one on each column, build it without:{''.join(tied)}",
            stacklevel=_CALLER + 1,
        )
    return copies


def _distinct(kernels: list[Kernel], data: Data) -> list[Candidate]:
    """Return a candidate for the first kernel of each identity, each with a key of its own."""
    by_identity: dict[str, Candidate] = {}
    for kernel in kernels:
        candidate = Candidate(primed(prepared(kernel), data.x))
        by_identity.setdefault(candidate.identity, candidate)
    candidates = list(by_identity.values())
    make_keys_distinct(candidates)
    return candidates


def _kernels(candidates: Any, repository: Repository | None, data: Data) -> Iterator[Kernel]:
    if isinstance(candidates, Repository):
        # A search that stores into its own candidates must find the same ones when it resumes.
        own = data.digest() if repository is not None and repository._path == candidates._path else object()
        entries = [entry for entry in candidates._find_kernels() if entry.metadata.get("data") != own]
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
