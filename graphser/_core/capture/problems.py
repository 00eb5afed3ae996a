"""Gathers what cannot be stored, so that one error can list it all."""

from collections.abc import Iterable
from typing import NamedTuple

from graphser._core.values.encoder import Key
from graphser.errors import SaveError

_MOST_LISTED = 50
_LONGEST_PATH = 200


class Problem(NamedTuple):
    owner: str | None  # the node
    path: list[object]  # from there
    reason: str

    def attribute(self) -> str | None:
        """Return the nearest enclosing path that `skip=` can name."""
        keys = [depth for depth, step in enumerate(self.path) if type(step) is Key]
        if keys:
            return dotted(self.owner, self.path[: keys[-1] + 1])
        return dotted(self.owner, self.path[:1]) if self.path and self.owner is not None else None


def dotted(owner: str | None, path: Iterable[object]) -> str:
    return ".".join(str(step) for step in (owner or None, *path) if step is not None)


def refusal(problems: list[Problem]) -> SaveError:
    lines = ["These cannot be stored exactly, so nothing was written:"]
    for owner, steps, reason in problems[:_MOST_LISTED]:
        lines.append(f"  {dotted(owner, steps)[:_LONGEST_PATH] or 'the saved object'}: {reason}.")
    if len(problems) > _MOST_LISTED:
        lines.append(f"  and {len(problems) - _MOST_LISTED} more.")
    paths = [path for problem in problems if (path := problem.attribute()) and len(path) <= _LONGEST_PATH]
    if paths:
        lines.append(f"To leave attributes out instead, pass skip={list(dict.fromkeys(paths))!r}.")
    return SaveError("\n".join(lines))
