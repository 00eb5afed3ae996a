"""Records constructor calls, by wrapping the `__init__` of module classes.

A registered class is wrapped for good. All others are wrapped only while some thread is watching.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch import nn

from graphser._core.calls import applied_defaults
from graphser._core.capture.argument_snapshot import ArgumentSnapshot
from graphser._core.capture.listening import Listener, listen, this_thread
from graphser._core.capture.recording import set_call
from graphser._core.names import InitWrapper
from graphser._core.registry import Call
from graphser._core.trust.table import is_stock_class
from graphser._core.undo import Undo, fork_safe_lock

_lock = fork_safe_lock()  # over the classes, and the two globals below
_watchers: set[Undo] = set()  # the blocks in which some thread is watching
_temporary_wrapping = Undo()  # is taken back when the last of them ends


def record_always(cls: type) -> None:
    """Record every later call of this class's constructor, and of its subclasses'."""
    with Undo() as locked:
        locked.hold(_lock)
        _wrap_family(cls, always=True)


def start_watching(block: Undo, listener: Listener) -> None:
    """Record the modules that this thread builds, until the block ends.

    `listener` gets each that no other constructor built.
    """
    block.add(_stop_watching, block)
    with Undo() as locked:
        locked.hold(_lock)
        _watchers.add(block)
        if len(_watchers) == 1:
            _wrap_family(nn.Module, always=False)
    listen(block, (*this_thread.listeners, listener))


def _stop_watching(block: Undo) -> None:
    with Undo() as locked:
        locked.hold(_lock)
        _watchers.discard(block)
        if not _watchers:
            _temporary_wrapping.take_back()


# Recording one call.


class _RecordingInit(InitWrapper):
    """Takes the place of a class's `__init__`.

    It is a descriptor, so that only the outermost constructor of an instance is recorded, while
    `super().__init__` and `inspect.signature` see the original.
    """

    def __init__(self, owner: type, original: Any) -> None:
        self.owner = owner
        self.original = original  # None if the class inherits its constructor
        self.always = False

    def __get__(self, obj: Any, cls: type | None = None) -> Any:
        if self.original is None:
            init = super(self.owner, cls if obj is None else obj).__init__  # type: ignore[arg-type]
        else:
            init = self.original.__get__(obj, cls)
        if obj is None or not (self.always or this_thread.listeners):
            return init
        if _first_with_init(type(obj)) is not self.owner:
            return init
        return lambda *args, **kwargs: _call_and_record(obj, init, args, kwargs)


def _call_and_record(module: Any, init: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    cls = type(module)
    call: Call | None
    defaults = {}
    try:
        call = Call(_copy_containers(args, {}), _copy_containers(kwargs, {}))
    except (RecursionError, _HoldsIterator):
        call = None
    if call and not is_stock_class(cls):
        with contextlib.suppress(RecursionError, _HoldsIterator, ValueError):  # the last: no signature
            defaults = _copy_containers(applied_defaults(cls, call), {})
    # What a constructor builds comes back by that constructor, so only the outermost call is worth it.
    snapshot = ArgumentSnapshot(tuple(call)) if call and not this_thread.depth else None

    depth = this_thread.depth
    try:
        this_thread.depth = depth + 1
        init(*args, **kwargs)
        this_thread.depth = depth  # here too, since an interrupt may fall into the `finally`
    finally:
        this_thread.depth = depth

    recording = set_call(module, cls, call)
    recording.defaults = defaults
    if snapshot and snapshot.has_objects():
        recording.snapshot = snapshot
    if not this_thread.depth:
        for listener in this_thread.listeners:
            listener(module)


class _HoldsIterator(Exception):
    """The constructor uses an iterator up, so the call cannot be made again."""


def _copy_containers(value: Any, copies: dict[int, Any]) -> Any:
    """Copy plain containers, which the constructor or the caller may change afterwards."""
    kind = type(value)
    if id(value) in copies:
        return copies[id(value)]
    if kind in (list, tuple, set):
        copies[id(value)] = kind([_copy_containers(item, copies) for item in value])
    elif kind in (dict, OrderedDict):
        copies[id(value)] = kind([(key, _copy_containers(item, copies)) for key, item in value.items()])
    elif isinstance(value, Iterator):
        raise _HoldsIterator
    return copies.get(id(value), value)


# Wrapping classes.


def _wrap_family(root: type, *, always: bool) -> None:
    """Wrap a class and its subclasses, also those that are defined later."""
    for cls in _family(root):
        _wrap(cls, always=always)
    own_hook = vars(root).get("__init_subclass__")

    def init_subclass(cls: type, **options: Any) -> None:
        if own_hook:
            own_hook.__get__(None, cls)(**options)
        else:
            super(root, cls).__init_subclass__(**options)  # type: ignore[arg-type]
        with Undo() as locked:
            locked.hold(_lock)
            if always or _watchers:
                _wrap(cls, always=always)

    if always:
        root.__init_subclass__ = classmethod(init_subclass)  # type: ignore[method-assign, assignment]
    else:
        _temporary_wrapping.patch(root, "__init_subclass__", classmethod(init_subclass))


def _wrap(cls: type, *, always: bool) -> None:
    init = vars(cls).get("__init__")
    if not isinstance(init, _RecordingInit):
        inherits_unrecorded = init is None and not _is_always_recorded(cls)
        if not (hasattr(init, "__get__") or (always and inherits_unrecorded)):
            return
        init = _RecordingInit(cls, init)
        if not always:
            _temporary_wrapping.add(_unwrap, init)
        type.__setattr__(cls, "__init__", init)
    init.always |= always


def _unwrap(init: _RecordingInit) -> None:
    if not init.always and vars(init.owner).get("__init__") is init:
        type.__setattr__(init.owner, "__init__", init.original)


def _first_with_init(cls: type) -> type:
    return next(base for base in cls.__mro__ if "__init__" in vars(base))


def _is_always_recorded(cls: type) -> bool:
    init = vars(_first_with_init(cls))["__init__"]
    return isinstance(init, _RecordingInit) and init.always


def _family(root: type) -> list[type]:
    """List a class and all its subclasses."""
    found = {root: None}
    pending = [root]
    while pending:
        subclasses: list[type] = type.__subclasses__(pending.pop())
        new = [cls for cls in subclasses if cls not in found]
        found.update(dict.fromkeys(new))
        pending += new
    return list(found)
