"""The one owner of a module's members and paths.

A module's *state* is its instance dict. Its *members* are what that holds: attributes, parameters,
buffers, children and hooks, each under one name. A *path* is a member's dotted name from the top.
"""

import contextlib
import copyreg
import functools
import operator
import types
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from graphser._core.paths import join_path as join_path
from graphser._core.registry import rules_for
from graphser._core.undo import Undo

State = dict[str, Any]

RECORDING = "_graphser_recording"  # the attribute under which a module keeps its recorded call
TABLES = "_parameters", "_buffers", "_modules"
NODE_CLASSES = nn.Module, Optimizer  # whose instances are the nodes of a graph
NON_PERSISTENT = "_non_persistent_buffers_set"
BLANK = vars(nn.Module())  # what this release of torch gives every module

_OPTIMIZER_EVENTS = "step", "state_dict", "load_state_dict"
# The tables of hooks that torch gives a module or an optimizer. Their keys are ids from one counter.
HOOK_TABLES = frozenset(
    [
        *(key for key, value in BLANK.items() if type(value) is OrderedDict and key not in TABLES),
        *(f"_optimizer_{event}_{when}_hooks" for event in _OPTIMIZER_EVENTS for when in ("pre", "post")),
    ]
)

_NOT_MEMBERS = {*BLANK, RECORDING}
BLANK_CONTAINERS = {key: type(value) for key, value in BLANK.items() if isinstance(value, dict | set)}


def descendants(root: Any) -> Iterator[Any]:
    """Yield a module and all under it, each once. Unlike `modules()`, it works at any depth."""
    pending = [root]
    seen = {id(root)}
    while pending:
        module = pending.pop()
        yield module
        for child in reversed(vars(module).get("_modules", {}).values()):
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                pending.append(child)


def objects_in(value: Any) -> Iterator[Any]:
    """Yield what a value holds, each object once, looking through lists, tuples and dicts."""
    pending = [value]
    seen = set()
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, dict | list | tuple):
            pending += reversed(items_of(item))
        else:
            yield item


def items_of(container: Any) -> list[Any]:
    """List the values in a builtin container. A subclass may have given its own methods another meaning."""
    if isinstance(container, dict):
        mapping: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        return list(mapping.values(container))
    base: Any = next(base for base in (list, tuple, set, frozenset, deque) if isinstance(container, base))
    return list(base.__iter__(container))


def modules_in(value: Any) -> list[nn.Module]:
    """List the modules in a value, with all under them, each once."""
    found: dict[int, nn.Module] = {}
    for item in objects_in(value):
        if isinstance(item, nn.Module) and id(item) not in found:
            found.update((id(module), module) for module in descendants(item))
    return list(found.values())


def own_tensors(module: Any) -> list[Any]:
    """List a module's parameters and buffers, without those of its children."""
    state = vars(module)
    tensors = [*state.get("_parameters", {}).values(), *state.get("_buffers", {}).values()]
    return [tensor for tensor in tensors if tensor is not None]


# A whole state.


def blank_state() -> State:
    """Return the state of a module that has no members."""
    state = BLANK.copy()
    containers = map(operator.call, BLANK_CONTAINERS.values())  # a loop in Python would slow every node
    state.update(zip(BLANK_CONTAINERS, containers))
    return state


def state_with_slots(obj: Any) -> State:
    """Return a shallow copy of an instance's state, in which its slots count as attributes."""
    state = getattr(obj, "__dict__", {}).copy()
    cls: type = type(obj)
    for slot in slots_of(cls):
        with contextlib.suppress(AttributeError):
            state[slot] = getattr(obj, slot)
    return state


def stored_state(obj: Any) -> State:
    """Return an instance's state as a save stores it, after the `on_save` rules."""
    state = state_with_slots(obj)
    for rule in rules_for(type(obj)).on_save:
        rule(obj, state)
    return state


def set_state(obj: Any, cls: type, state: State) -> None:
    """Give an instance this class and this state, and nothing else."""
    if type(obj) is not cls:  # parametrizing a module swaps its class
        object.__setattr__(obj, "__class__", cls)
    for slot in slots_of(cls):
        with contextlib.suppress(AttributeError):
            object.__delattr__(obj, slot)
        if slot in state:
            object.__setattr__(obj, slot, state.pop(slot))
    object.__setattr__(obj, "__dict__", state)


@functools.lru_cache(maxsize=4096)
def slots_of(cls: type) -> list[str]:
    return copyreg._slotnames(cls) if hasattr(cls, "__slots__") else []  # type: ignore[attr-defined]


# Single members.


class Place(NamedTuple):
    """Where a member lies in a state: under a key of a table or, with no table, as an attribute."""

    table: str | None
    key: Any

    @property
    def is_hook(self) -> bool:
        return self.table is not None and self.table not in TABLES

    def holder(self, state: State) -> dict[Any, Any]:
        return state if self.table is None else state[self.table]

    def get(self, state: State) -> Any:
        return self.holder(state)[self.key]


def members(state: State) -> dict[str, Place]:
    """Find the members of a state, by name. A hook's name is like `_forward_hooks.log_output.1`."""
    found = {}
    for key, value in state.items():
        if key in TABLES:
            for name in value:
                found[name] = Place(key, name)
        elif type(value) is OrderedDict and is_hook_table(key, value):
            if value:
                found.update(_named_hooks(key, value))
        elif key not in _NOT_MEMBERS:
            found[key] = Place(None, key)
    return found


def is_hook_table(key: str, value: Any) -> bool:
    """Tell whether an attribute is one of torch's tables of hooks."""
    return (
        type(value) is OrderedDict and key in HOOK_TABLES and all(type(hook_id) is int for hook_id in value)
    )


def is_property(cls: type, name: str) -> bool:
    """Tell whether a class has a property or the like under a name, so that no member can have it."""
    attribute = getattr(cls, name, None)
    return hasattr(attribute, "__set__") and not isinstance(attribute, types.MemberDescriptorType)  # a slot


def hook_name(hook: Any) -> str:
    """Return the name of a hook's function, looking through torch's wrapper or a partial."""
    function = getattr(hook, "hook", None) or getattr(hook, "func", hook)
    return getattr(function, "__name__", type(function).__name__)


def _named_hooks(table: str, hooks: dict[int, Any]) -> Iterator[tuple[str, Place]]:
    counts: Counter[str] = Counter()
    for hook_id, hook in hooks.items():
        if callable(hook):  # some tables hold flags instead, under the id of the hook that they describe
            label = f"{table}.{hook_name(hook)}"
            counts[label] += 1
            yield f"{label}.{counts[label]}", Place(table, hook_id)


class Member(NamedTuple):
    """One member, with all that is needed to put it into another state."""

    place: Place
    value: Any
    non_persistent: bool  # of a buffer
    hook_flags: dict[str, Any]  # of a hook, by the table that holds each
    is_full_backward_hook: bool | None


def read_member(state: State, place: Place) -> Member:
    """Describe a member. The state stays as it is."""
    hook_flags = {}
    if place.is_hook:
        for table, flags in state.items():
            if table != place.table and is_hook_table(table, flags) and place.key in flags:
                hook_flags[table] = flags[place.key]
    return Member(
        place=place,
        value=place.get(state),
        non_persistent=place.table == "_buffers" and place.key in state[NON_PERSISTENT],
        hook_flags=hook_flags,
        is_full_backward_hook=state["_is_full_backward_hook"] if place.table == "_backward_hooks" else None,
    )


def put_member(state: State, member: Member) -> None:
    """Add a member at the end of its table, or replace the one that has its key."""
    table, key = member.place
    if member.place.is_hook:
        state.setdefault(str(table), OrderedDict())
    member.place.holder(state)[key] = member.value
    if member.non_persistent:
        state[NON_PERSISTENT].add(key)
    elif table == "_buffers":
        state[NON_PERSISTENT].discard(key)
    for flag_table, flag in member.hook_flags.items():
        state[flag_table][key] = flag
    if member.is_full_backward_hook is not None:
        state["_is_full_backward_hook"] = member.is_full_backward_hook


def remove_member(state: State, place: Place) -> None:
    member = read_member(state, place)
    del place.holder(state)[place.key]
    if member.non_persistent:
        state[NON_PERSISTENT].remove(place.key)
    for flag_table in member.hook_flags:
        del state[flag_table][place.key]


def move_after(table: dict[Any, Any], key: Any, previous: Any) -> None:
    """Move a key of a table to just after `previous`, or to the front if that is None."""
    keys = list(table)
    start = 0 if previous is None else keys.index(previous) + 1
    for other in [key, *(later for later in keys[start:] if later != key)]:
        table[other] = table.pop(other)


class Contents:
    """What a dict, list, set or deque holds at one moment, so that it can be put back.

    It goes past the methods of a subclass, which may have side effects.
    """

    CONTAINERS = OrderedDict, dict, list, set, deque

    def __init__(self, container: Any) -> None:
        self._container = container
        self._base: Any = next(base for base in self.CONTAINERS if isinstance(container, base))
        self._keys = list(self._base.__iter__(container))
        self._items = items_of(container)

    def has_changed(self) -> bool:
        now = Contents(self._container)
        return list(map(id, now._keys + now._items)) != list(map(id, self._keys + self._items))

    def restore(self) -> None:
        """Put the contents back. An unchanged container is not touched: another thread may be reading it."""
        if not self.has_changed():
            return
        self._base.clear(self._container)
        if issubclass(self._base, dict):
            for key, item in zip(self._keys, self._items):
                self._base.__setitem__(self._container, key, item)
        elif self._base is set:
            set.update(self._container, self._items)
        else:
            self._base.extend(self._container, self._items)


@contextlib.contextmanager
def undoing_member_changes(modules: Iterable[Any]) -> Iterator[None]:
    """Undo what the block does to the members of these modules, but for the values in their tensors."""
    modules = list(modules)
    states = [(module, type(module), vars(module)) for module in modules]
    holders = [holder for _, _, state in states for holder in (state, *map(state.get, BLANK))]
    contents = [Contents(holder) for holder in holders if isinstance(holder, dict | set)]
    tensors = [tensor for module in modules for tensor in own_tensors(module)]
    flags = [(tensor, tensor.requires_grad) for tensor in tensors]

    def restore() -> None:
        for each in contents:
            each.restore()
        for module, cls, _ in states:
            if type(module) is not cls:
                object.__setattr__(module, "__class__", cls)
        for tensor, requires_grad in flags:
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad

    with Undo() as undo:
        undo.add(restore)
        yield
