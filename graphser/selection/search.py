"""`select_kernel`: checks the arguments, and hands the candidates to one of the two methods."""

import numbers
import secrets
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from numpy.typing import ArrayLike

from graphser._core import interruptible
from graphser._terminal import warn
from graphser.errors import GraphserError
from graphser.repository import Repository
from graphser.selection import abc_smc, bic
from graphser.selection.candidates import copy_for_each_column, make_candidates
from graphser.selection.data import Data, as_training_data
from graphser.selection.journal import Journal
from graphser.selection.result import Ranked, Selection, noise_verdict
from graphser.selection.workers import Workers


@interruptible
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
            computation. The reference page on kernel selection explains both.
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
        The selection, which shows itself as a table. Its `best` is the fitted kernel that ranks first, its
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
    _check_method(method, depth, beam)
    _check_sampler(particles, generations, quantile)
    _check_options(seed, repository, executor, per_dimension)
    given_seed = None if seed is None else int(seed)  # the journal's, so a search with none resumes too
    seed = secrets.randbits(63) if given_seed is None else given_seed

    with torch.inference_mode(False):  # a fit needs gradients, whatever mode the caller is in
        data = as_training_data(x, y)
        kernels = _list_kernels(candidates, repository, data)
        if per_dimension:
            kernels = copy_for_each_column(kernels, data)
        distinct = make_candidates(kernels, data)
        workers = Workers(executor, data)
        if method == "bic":
            journal = Journal(repository, data, method, depends_on=(given_seed,))
            ranking = bic.rank(distinct, data, depth, beam, seed, workers, journal)
        else:
            settings = abc_smc.sampler_settings(data, particles, generations, quantile)
            identities = sorted(candidate.identity for candidate in distinct)
            journal = Journal(repository, data, method, depends_on=(given_seed, settings, identities))
            ranking = abc_smc.rank(distinct, data, settings, seed, workers, journal)

    _report_failures(ranking)
    if verdict := noise_verdict(ranking[0], data):
        warn(verdict)
    return Selection(ranking, data)


def _report_failures(ranking: list[Ranked]) -> None:
    """Warn of the kernels that could not be fitted, or raise if that is all of them."""
    failures = [f"  {entry.key}: {entry.error}" for entry in ranking if entry.error is not None]
    if ranking[0].error is not None:
        raise GraphserError("\n".join(["No candidate could be fitted to the data:", *failures]))
    if failures:
        warn("Some kernels could not be fitted, and rank last:", *failures)


# The user's kernels.


def _list_kernels(candidates: Any, repository: Repository | None, data: Data) -> list[Kernel]:
    """Return the kernels that the argument `candidates` stands for."""
    if isinstance(candidates, Repository):
        kernels = _load_newest_kernels(candidates, repository, data)
    else:
        kernels = _as_list(candidates)
        for index, kernel in enumerate(kernels):
            _check_kernel(index, kernel)
    if not kernels:
        raise GraphserError("There are no kernels among the candidates. Give at least one.")
    return kernels


def _load_newest_kernels(source: Repository, destination: Repository | None, data: Data) -> list[Kernel]:
    """Load the newest kernel under each key of a repository."""
    entries = source._find_kernels()
    if destination is not None and destination._path == source._path:
        # A search that stores into its own candidates must find the same ones when it resumes.
        digest = data.digest()
        entries = [entry for entry in entries if entry.metadata.get("data") != digest]
    newest = {entry.key: entry for entry in entries}  # they come oldest first
    return [source.load(entry) for entry in newest.values()]


def _as_list(candidates: Any) -> list[Any]:
    if isinstance(candidates, Mapping):
        return list(candidates.values())
    if isinstance(candidates, Kernel | str) or not isinstance(candidates, Iterable):
        return [candidates]
    return list(candidates)


def _check_kernel(index: int, kernel: object) -> None:
    if not isinstance(kernel, Kernel):
        what = f"the class {kernel.__name__}" if isinstance(kernel, type) else f"a {type(kernel).__name__}"
        remedy = "Give kernels, such as RBFKernel(), or a Repository."
        raise GraphserError(f"Candidate {index} is {what}. {remedy}")
    if kernel.batch_shape:
        raise GraphserError(f"Candidate {index} has a batch shape, but y is one output. Build it without.")


# The other arguments.


def _check_method(method: object, depth: object, beam: object) -> None:
    """Check the method, and that it can grow kernels as `depth` and `beam` ask."""
    if method not in ("bic", "abc-smc"):
        raise GraphserError(f'There is no method {method!r}. Choose "bic" or "abc-smc".')
    _require_whole_number("depth", depth, least=1)
    _require_whole_number("beam", beam, least=1)
    if method == "abc-smc" and depth != 1:
        remedy = "Leave depth out, and list the sums and products."
        raise GraphserError(f'Only method="bic" grows kernels. {remedy}')
    if method == "abc-smc" and beam != 1:
        raise GraphserError('Only method="bic" grows kernels. Leave beam out.')
    if depth == 1 and beam != 1:
        warn(f"beam={beam} has no effect, because no kernel is grown at depth=1. Give a greater depth.")


def _check_sampler(particles: object, generations: object, quantile: object) -> None:
    _require_whole_number("particles", particles, least=10)
    _require_whole_number("generations", generations, least=2)
    if not isinstance(quantile, numbers.Real) or not 0 < float(quantile) < 1:
        raise GraphserError(f"quantile is {quantile!r}. Give a number between 0 and 1.")


def _check_options(seed: object, repository: object, executor: object, per_dimension: object) -> None:
    """Check the options that both methods take."""
    if seed is not None:
        _require_whole_number("seed", seed, least=0)
    if repository is not None and (not isinstance(repository, Repository) or repository._readonly):
        raise GraphserError("Results are stored in `repository`: give a Repository that is not read-only.")
    if executor is not None and not isinstance(executor, Executor):
        remedy = "Of Dask, give client.get_executor()."
        raise GraphserError(f"executor is not a concurrent.futures.Executor. {remedy}")
    if not isinstance(per_dimension, bool | np.bool_):
        raise GraphserError(
            f"per_dimension is {per_dimension!r}. Give True or False. "
            "To choose columns, build the candidates with active_dims."
        )


def _require_whole_number(name: str, value: object, least: int) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise GraphserError(f"{name} is {value!r}. Give a whole number of at least {least}.")
