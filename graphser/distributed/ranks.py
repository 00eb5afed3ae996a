"""Steps that all ranks take together, so that a failure is raised on all, and none is left waiting."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from graphser.errors import GraphserError

T = TypeVar("T")


class _Failure(NamedTuple):
    """An error as it is sent to the other ranks."""

    kind: type[GraphserError]
    message: str
    facts: dict[str, Any]  # such as the `paths` of a `SaveError`

    @classmethod
    def of(cls, error: Exception, default: type[GraphserError]) -> "_Failure":
        if not isinstance(error, GraphserError):
            return cls(default, str(error), {})
        return cls(
            type(error),
            str(error),
            {key: value for key, value in vars(error).items() if key in ("names", "paths")},
        )


class Ranks:
    """The default process group. Without one, or if `alone`, this process is the only rank."""

    def __init__(self, failure: type[GraphserError], *, alone: bool = False) -> None:
        self.failure = failure
        self.grouped = not alone and dist.is_available() and dist.is_initialized()
        self.own, self.count = (dist.get_rank(), dist.get_world_size()) if self.grouped else (0, 1)

    def each(self, step: Callable[[], T]) -> T:
        """Run a step on every rank, and return this rank's result."""
        result = failed = None
        try:
            result = step()
        except Exception as error:
            failed = error
        reports = self.gather(None if failed is None else _Failure.of(failed, self.failure))
        if isinstance(failed, OSError):
            raise self.failure(f"Rank {self.own}: {failed}") from failed
        if failed is not None:
            raise failed
        for rank, report in enumerate(reports):
            if report:
                raise report.kind(f"Rank {rank}: {report.message}", **report.facts)
        return result  # type: ignore[return-value]

    def first(self, step: Callable[[], T]) -> T:
        """Run a step on rank 0, and return its result on every rank."""
        return self.gather(self.each(lambda: None if self.own else step()))[0]

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.count
        try:
            if self.grouped:
                dist.all_gather_object(values, value)
        except RuntimeError as error:
            raise self.failure(f"Another rank has died, or has not made the same call: {error}") from error
        return values
