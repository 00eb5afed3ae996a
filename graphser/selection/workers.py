"""Run a function of a kernel here or on an executor, and hand back its result or its failure."""

import concurrent.futures
import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpytorch.kernels import Kernel

from graphser import api
from graphser.selection.data import Data
from graphser.selection.structures import Candidate


class Failure(NamedTuple):
    reason: str


class _Parcel(NamedTuple):
    """A kernel for another process, as graphser's bytes, because pickle fails on most priors."""

    content: bytes
    trust: list[Any]


class Workers:
    def __init__(self, executor: concurrent.futures.Executor | None, data: Data) -> None:
        self._executor = executor
        self._data = data
        self._parcels: dict[str, _Parcel] = {}

    def run(
        self, function: Callable[..., Any], jobs: list[tuple[Candidate, tuple[Any, ...]]]
    ) -> Iterator[tuple[int, Any]]:
        """Yield each job's index and `function(kernel, data, *arguments)`, as the results come."""
        if self._executor is None:
            for index, (candidate, arguments) in enumerate(jobs):
                yield index, attempt(function, candidate.kernel, self._data, *arguments)
            return
        futures = {}
        try:
            for index, (candidate, arguments) in enumerate(jobs):
                kernel = self._packed(candidate)
                futures[self._executor.submit(_work, function, kernel, self._data, *arguments)] = index
            for future in concurrent.futures.as_completed(futures):
                yield futures[future], future.result()
        finally:
            for future in futures:
                future.cancel()

    def _packed(self, candidate: Candidate) -> Kernel | _Parcel:
        if isinstance(self._executor, concurrent.futures.ThreadPoolExecutor):
            return candidate.kernel
        if candidate.identity not in self._parcels:
            content = api.dumps(candidate.kernel)
            self._parcels[candidate.identity] = _Parcel(content, names_in(candidate.kernel, content))
        return self._parcels[candidate.identity]


def names_in(kernel: Kernel, content: bytes) -> list[Any]:
    """Return what to trust in loading a kernel that the caller handed over alive.

    Its classes go as objects, so that Dask and Ray send along those that a script or notebook defines.
    """
    names = list(map(str, api.inspect(io.BytesIO(content)).untrusted))
    classes = {f"{cls.__module__}.{cls.__qualname__}": cls for cls in map(type, kernel.modules())}
    return [classes.get(name, name) for name in names]


def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """Whatever one candidate's code raises, the search goes on with the others."""
    try:
        return function(*arguments)
    except Exception as error:
        return Failure(f"{type(error).__name__}: {error}")


def _work(function: Callable[..., Any], kernel: Kernel | _Parcel, *arguments: Any) -> Any:
    if isinstance(kernel, _Parcel):
        kernel = api.loads(kernel.content, trust=kernel.trust)
    return attempt(function, kernel, *arguments)
