"""Runs a function of a kernel, here or on an executor, and hands back its result or its failure."""

import concurrent.futures
import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from gpytorch.kernels import Kernel

from graphser import api
from graphser.selection.candidates import Candidate
from graphser.selection.data import Data

T = TypeVar("T")


class Job(NamedTuple):
    """One call of `function(candidate.kernel, data, argument)`."""

    candidate: Candidate
    argument: Any


class Failure(NamedTuple):
    """What takes the place of a result if a kernel's code raises."""

    reason: str


class SavedKernel(NamedTuple):
    """A kernel in graphser's format. It reaches other processes so, because pickle fails on most priors."""

    content: bytes
    trust: list[type | str]  # all that it needs, since the user handed the kernel over alive


class Workers:
    """Runs the jobs of one search. Without an executor, it runs them in turn in this thread."""

    def __init__(self, executor: concurrent.futures.Executor | None, data: Data) -> None:
        self._executor = executor
        self._data = data
        self._saved: dict[str, SavedKernel] = {}  # by identity

    def run(
        self, function: Callable[[Kernel, Data, Any], T], jobs: list[Job]
    ) -> Iterator[tuple[int, T | Failure]]:
        """Yield the index and the outcome of each job, as the outcomes come."""
        if self._executor is None:
            for index, job in enumerate(jobs):
                yield index, attempt(function, job.candidate.kernel, self._data, job.argument)
            return
        indices = {}
        try:
            for index, job in enumerate(jobs):
                kernel = self._kernel_to_send(job.candidate)
                future = self._executor.submit(_run_on_worker, function, kernel, self._data, job.argument)
                indices[future] = index
            for future in concurrent.futures.as_completed(indices):
                yield indices[future], future.result()
        finally:  # an interrupted search leaves no jobs waiting
            for future in indices:
                future.cancel()

    def _kernel_to_send(self, candidate: Candidate) -> Kernel | SavedKernel:
        if isinstance(self._executor, concurrent.futures.ThreadPoolExecutor):
            return candidate.kernel
        if candidate.identity not in self._saved:
            self._saved[candidate.identity] = save_kernel(candidate.kernel)
        return self._saved[candidate.identity]


def save_kernel(kernel: Kernel) -> SavedKernel:
    """Save a kernel to bytes, and list what must be trusted to load it.

    Its classes are listed as objects, so that Dask and Ray send along those of a script or notebook.
    """
    content = api.dumps(kernel)
    names = map(str, api.inspect(io.BytesIO(content)).untrusted)
    classes = {f"{cls.__module__}.{cls.__qualname__}": cls for cls in map(type, kernel.modules())}
    return SavedKernel(content, trust=[classes.get(name, name) for name in names])


def attempt(function: Callable[..., T], *arguments: Any) -> T | Failure:
    """Call a function, and return a `Failure` if it raises, so that the search goes on with other kernels."""
    try:
        return function(*arguments)
    except Exception as error:
        return Failure(f"{type(error).__name__}: {error}")


def _run_on_worker(function: Callable[..., T], kernel: Kernel | SavedKernel, *arguments: Any) -> T | Failure:
    if isinstance(kernel, SavedKernel):
        kernel = api.loads(kernel.content, trust=kernel.trust)
    return attempt(function, kernel, *arguments)
