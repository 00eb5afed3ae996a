"""The members of a node: its attributes, parameters, buffers, children and hooks, each under one name."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

RECORDING = "_graphser_recording"
TABLES = "_parameters", "_buffers", "_modules"
NON_PERSISTENT = "_non_persistent_buffers_set"
BLANK = vars(nn.Module())  # what this torch gives every module

_NOT_MEMBERS = {*BLANK, RECORDING}
_CONTAINERS = [(key, type(value)) for key, value in BLANK.items() if isinstance(value, dict | set)]


class Place(NamedTuple):
    """Where a member lies: in a table among the attributes, or with no table, among them itself."""

    table: str | None
    key: Any

    def holder(self, state: dict[str, Any]) -> dict[Any, Any]:
        return state if self.table is None else state[self.table]

    def get(self, state: dict[str, Any]) -> Any:
        return self.holder(state)[self.key]


def is_hook_table(key: str, value: Any) -> bool:
    """Tell whether an attribute is a table of hooks. Modules and optimizers name theirs alike."""
    return type(value) is OrderedDict and "_hooks" in key and all(type(hook_id) is int for hook_id in value)


def blank_state() -> dict[str, Any]:
    state = BLANK.copy()
    for key, kind in _CONTAINERS:
        state[key] = kind()
    return state


def members(state: dict[str, Any]) -> dict[str, Place]:
    """Name the members in an instance's dict. A hook is named after its table and its function."""
    found = {}
    for key, value in state.items():
        if key in TABLES:
            found.update({name: Place(key, name) for name in value})
        elif type(value) is OrderedDict and is_hook_table(key, value):
            if value:
                found.update(_hooks(key, value))
        elif key not in _NOT_MEMBERS:
            found[key] = Place(None, key)
    return found


def _hooks(table: str, hooks: dict[int, Any]) -> Iterator[tuple[str, Place]]:
    counts: Counter[str] = Counter()
    for hook_id, hook in hooks.items():
        if callable(hook):  # other tables hold flags for the hooks with the same id
            function = getattr(hook, "hook", None) or getattr(hook, "func", hook)
            label = f"{table}.{getattr(function, '__name__', type(function).__name__)}"
            counts[label] += 1
            yield f"{label}.{counts[label]}", Place(table, hook_id)


def descendants(root: Any) -> Iterator[Any]:
    """Yield a module and all under it, each once, at any depth."""
    pending, seen = [root], {id(root)}
    while pending:
        module = pending.pop()
        yield module
        for child in reversed(vars(module).get("_modules", {}).values()):
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                pending.append(child)
