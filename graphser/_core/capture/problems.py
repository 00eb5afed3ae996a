"""Gathers what cannot be stored, so that one error can list it all, and says where `skip=` would help."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from graphser._core.state import HOOK_TABLES, join_path, objects_in
from graphser._core.values.encoder import Key
from graphser.errors import SaveError, Unstorable

_MOST_LISTED = 50
_LONGEST_PATH = 200


class Problem(NamedTuple):
    node: str | None  # None for a value that no module holds
    steps: list[object]  # from the node to the value
    reason: str
    skippable: bool = True  # as far as can be told, the model would work without what `skip=` leaves out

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


def problem_with(
    value: Any, error: Unstorable, node: str | None, steps: list[object], holders: list[Any]
) -> Problem:
    """Describe a value that cannot be stored. `holders` are the values around it, the innermost last."""
    reason = str(error)
    skippable = error.skippable and not isinstance(value, Tensor | nn.Module)
    if steps and steps[0] in HOOK_TABLES:  # all the hooks of that table would be left out
        skippable = False
    if holders and isinstance(holders[-1], list | tuple):  # and so would the other items
        skippable &= not any(isinstance(each, Tensor | nn.Module) for each in objects_in(holders[-1]))

    # An iterator is a position in some data, and what is made anew would start from the beginning.
    if any(isinstance(each, Iterator) and not isinstance(each, io.IOBase) for each in [*holders, value]):
        skippable = False
        if owners := [each for each in holders if callable(getattr(type(each), "state_dict", None))]:
            reason += f". Save the state_dict() of the {type(owners[0]).__name__} in its place"
    return Problem(node, steps, reason, skippable)


def refusal(problems: list[Problem]) -> SaveError:
    lines = ["These cannot be stored exactly, so nothing was written:"]
    for problem in problems[:_MOST_LISTED]:
        lines.append(f"  {problem.path[:_LONGEST_PATH] or 'the saved object'}: {problem.reason}.")
    if len(problems) > _MOST_LISTED:
        lines.append(f"  and {len(problems) - _MOST_LISTED} more.")
    if all(map(_skipping_helps, problems)):
        advised = list(dict.fromkeys(problem.path_to_skip for problem in problems))
        lines.append(
            "What is left out is missing after a load, unless a recorded constructor makes it again. "
            f"To leave attributes out instead, pass skip={advised!r}."
        )
    paths = dict.fromkeys(problem.path_to_skip or problem.path for problem in problems)
    return SaveError("\n".join(lines), paths=paths)


def _skipping_helps(problem: Problem) -> bool:
    path = problem.path_to_skip
    return problem.skippable and path is not None and len(path) <= _LONGEST_PATH
