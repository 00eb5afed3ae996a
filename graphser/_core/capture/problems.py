"""Gathers what cannot be stored, so that one error can list it all, and says where `skip=` would help."""

import glob
import inspect
import io
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from graphser._core.state import HOOK_TABLES, join_path, objects_in
from graphser._core.values.encoder import Key
from graphser._core.values.reducing import own_pickle_methods
from graphser.errors import SaveError, Unstorable
from graphser.graph.terms import is_dunder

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
    """Describe a value that cannot be stored. `holders` are its node and the values around it, in order."""
    reason = str(error)
    # An iterator is a position in some data, and what is made anew would start from the beginning.
    iterators = [each for each in [*holders, value] if isinstance(each, Iterator)]
    iterators = [each for each in iterators if not isinstance(each, io.IOBase)]
    loaders = [each for each in holders if _has_state_dict(each)] if iterators else []
    if loaders:
        reason += f". Save the state_dict() of the {type(loaders[0]).__name__} in its place"
    loses_position = bool(loaders) or not all(map(inspect.isgenerator, iterators))
    skippable = error.skippable and not loses_position and _can_do_without(value, steps, holders)
    return Problem(node, steps, reason, skippable)


def _has_state_dict(obj: Any) -> bool:
    return callable(getattr(type(obj), "state_dict", None)) and not isinstance(obj, nn.Module | Optimizer)


def _can_do_without(value: Any, steps: list[object], holders: list[Any]) -> bool:
    """Tell whether a model is likely to work without a value, and without what `skip=` would take along."""
    is_in_hook_table = bool(steps) and steps[0] in HOOK_TABLES
    if isinstance(value, Tensor | nn.Module) or inspect.isroutine(value) or is_in_hook_table:
        return False
    if any(type(step) is Key and "." in step for step in steps):  # its path may be another's too
        return False
    if not holders or not steps:
        return True
    holder = holders[-1]
    if "__setstate__" in own_pickle_methods(type(holder)) and not is_dunder(str(steps[-1])):
        return False  # which may count on it
    if type(steps[-1]) is Key or isinstance(holder, nn.Module) or not isinstance(holder, Collection):
        return True
    neighbours = objects_in(holder if isinstance(holder, dict) else list(holder))
    return not any(isinstance(each, Tensor | nn.Module) for each in neighbours)


def refusal(problems: list[Problem]) -> SaveError:
    lines = ["These cannot be stored exactly, so nothing was written:"]
    for problem in problems[:_MOST_LISTED]:
        lines.append(f"  {problem.path[:_LONGEST_PATH] or 'the saved object'}: {problem.reason}.")
    if len(problems) > _MOST_LISTED:
        lines.append(f"  and {len(problems) - _MOST_LISTED} more.")
    if all(map(_skipping_helps, problems)):
        advised = list(dict.fromkeys(glob.escape(problem.path_to_skip or "") for problem in problems))
        lines.append(
            "What is left out is missing after a load, unless a recorded constructor makes it again. "
            f"To leave attributes out instead, pass skip={advised!r}."
        )
    paths = dict.fromkeys(problem.path_to_skip or problem.path for problem in problems)
    return SaveError("\n".join(lines), paths=paths)


def _skipping_helps(problem: Problem) -> bool:
    path = problem.path_to_skip
    return problem.skippable and path is not None and len(path) <= _LONGEST_PATH
