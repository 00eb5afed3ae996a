"""Runs steps on all ranks together, so that a failure is raised on all, and none is left waiting."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar, cast

import torch.distributed as dist

from graphser.errors import GraphserError

T = TypeVar("T")

_ERROR_FIELDS = ("names", "paths")  # of an `UntrustedError` and a `SaveError`


class _Failure(NamedTuple):
    """An error as it is sent to the other ranks. Not every exception can be pickled."""

    error_class: type[GraphserError]
    message: str
    fields: dict[str, Any]

    @classmethod
    def of(cls, error: Exception, default_class: type[GraphserError]) -> Self:
        if not isinstance(error, GraphserError):
            return cls(default_class, str(error), {})
        fields = {name: value for name, value in vars(error).items() if name in _ERROR_FIELDS}
        return cls(type(error), str(error), fields)


class Ranks:
    """The default process group. Each method but `own_share` is a collective, which all ranks must call.

    Args:
        error_class: What to raise for a failure that is not one of graphser's errors.
        alone: Whether to act as the only rank, as a process without a group does.
    """

    def __init__(self, error_class: type[GraphserError], *, alone: bool = False) -> None:
        self._error_class = error_class
        self.has_group = not alone and dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if self.has_group else 0
        self.world_size = dist.get_world_size() if self.has_group else 1

    def run_on_all(self, step: Callable[[], T]) -> T:
        """Run a step on every rank, and return this rank's result. If it fails on any, raise on all."""
        try:
            result = step()
        except Exception as error:
            self.gather(_Failure.of(error, self._error_class))
            if isinstance(error, OSError):
                raise self._error_class(f"Rank {self.rank}: {error}") from error
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                raise failure.error_class(f"Rank {rank}: {failure.message}", **failure.fields)
        return result

    def run_on_first(self, step: Callable[[], T]) -> T:
        """Run a step on rank 0, and return its result on every rank."""
        own_result = self.run_on_all(lambda: step() if self.rank == 0 else None)
        return cast(T, self.gather(own_result)[0])

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, in the order of the ranks."""
        values = [value] * self.world_size
        if self.has_group:
            try:
                dist.all_gather_object(values, value)
            except RuntimeError as error:
                message = f"Another rank has died, or has not made the same call: {error}"
                raise self._error_class(message) from error
        return values

    def own_share(self, items: list[T]) -> list[T]:
        """Deal items out to the ranks, and return this rank's."""
        return items[self.rank :: self.world_size]
