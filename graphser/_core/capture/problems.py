"""Gathers what cannot be stored, so that one error can list it all."""

from typing import NamedTuple

from graphser._core.state import join_path
from graphser._core.values.encoder import Key
from graphser.errors import SaveError

_MOST_LISTED = 50
_LONGEST_PATH = 200


class Problem(NamedTuple):
    node: str | None  # None for a value that no module holds
    steps: list[object]  # from the node to the value
    reason: str

    @property
    def path(self) -> str:
        return join_path(self.node, *self.steps)

    @property
    def path_to_skip(self) -> str | None:
        """The nearest enclosing path that `skip=` can name, if there is one."""
        keys = [depth for depth, step in enumerate(self.steps) if type(step) is Key]
        if keys:
            return join_path(self.node, *self.steps[: keys[-1] + 1])
        return join_path(self.node, self.steps[0]) if self.steps and self.node is not None else None


def refusal(problems: list[Problem]) -> SaveError:
    lines = ["These cannot be stored exactly, so nothing was written:"]
    for problem in problems[:_MOST_LISTED]:
        lines.append(f"  {problem.path[:_LONGEST_PATH] or 'the saved object'}: {problem.reason}.")
    if len(problems) > _MOST_LISTED:
        lines.append(f"  and {len(problems) - _MOST_LISTED} more.")
    to_skip = dict.fromkeys(problem.path_to_skip for problem in problems)
    if advised := [path for path in to_skip if path and len(path) <= _LONGEST_PATH]:
        lines.append(f"To leave attributes out instead, pass skip={advised!r}.")
    paths = dict.fromkeys(problem.path_to_skip or problem.path for problem in problems)
    return SaveError("\n".join(lines), paths=paths)
