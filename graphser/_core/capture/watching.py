"""Stands in for the `__init__` of module classes: for good on a registered class, else within `watching`."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from graphser._core.capture.argument_snapshot import ArgumentSnapshot
from graphser._core.capture.recording import constructed_bytes, note_members
from graphser._core.names import InitWrapper
from graphser._core.registry import Call
from graphser._core.state import RECORDING, descendants

Listener = Callable[[Any], None]


class _ThisThread(threading.local):
    listeners: tuple[Listener, ...] = ()
    depth = 0  # of recorded constructors that are running


_thread = _ThisThread()
_lock = threading.RLock()
_watchers = 0
_temporary: list["_Init"] = []


class _Init(InitWrapper):
    """A descriptor, so that only the outermost constructor is wrapped, and all else sees the original."""

    def __init__(self, owner: type, original: Any) -> None:
        self.owner, self.original, self.always = owner, original, False

    def __get__(self, obj: Any, cls: type | None = None) -> Any:
        if self.original is None:
            init = super(self.owner, cls if obj is None else obj).__init__  # type: ignore[arg-type]
        else:
            init = self.original.__get__(obj, cls)
        if obj is None or not (self.always or _thread.listeners):
            return init
        if next(base for base in type(obj).__mro__ if "__init__" in vars(base)) is not self.owner:
            return init
        return lambda *args, **kwargs: _record(obj, init, args, kwargs)


def _record(module: Any, init: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    cls = type(module)
    try:
        call: Call | None = Call(_snapshot(args, {}), _snapshot(kwargs, {}))
    except (RecursionError, _Spent):
        call = None
    # What a constructor builds comes back by that constructor, so only the outermost call is worth it.
    earlier = ArgumentSnapshot(tuple(call)) if call and not _thread.depth else None
    _thread.depth += 1
    try:
        init(*args, **kwargs)
    finally:
        _thread.depth -= 1
    set_call(module, cls, call, earlier if earlier and earlier.has_objects() else None)
    if not _thread.depth:
        for listener in _thread.listeners:
            listener(module)


def set_call(module: Any, cls: type, call: Call | None, earlier: ArgumentSnapshot | None = None) -> None:
    note_members(list(descendants(module)))
    recording = vars(module)[RECORDING]
    recording.cls, recording.call, recording.nbytes = cls, call, constructed_bytes(module)
    recording.earlier = earlier


class _Spent(Exception):
    """An iterator is used up by the constructor, so the call cannot be made again."""


def _snapshot(value: Any, copies: dict[int, Any]) -> Any:
    """Copy plain containers, which the constructor or the caller may change afterwards."""
    kind = type(value)
    if id(value) in copies:
        return copies[id(value)]
    if kind in (list, tuple, set):
        return copies.setdefault(id(value), kind([_snapshot(item, copies) for item in value]))
    if kind in (dict, OrderedDict):
        return copies.setdefault(id(value), kind([(k, _snapshot(v, copies)) for k, v in value.items()]))
    if isinstance(value, Iterator):
        raise _Spent
    return value


def record_always(cls: type) -> None:
    """Record every later call of this class's constructor, and of its subclasses'."""
    with _lock:
        for each in _family(cls):
            _install(each, always=True)
        cls.__init_subclass__ = _subclass_hook(cls, always=True)  # type: ignore[method-assign]


@contextlib.contextmanager
def watching(listener: Listener) -> Iterator[None]:
    """Record the modules that this thread builds. `listener` gets each that no constructor built."""
    global _watchers
    with _lock:
        _watchers += 1
        if _watchers == 1:
            for cls in _family(nn.Module):
                _install(cls, always=False)
            nn.Module.__init_subclass__ = _subclass_hook(nn.Module, always=False)  # type: ignore[method-assign]
    try:
        with _listening((*_thread.listeners, listener)):
            yield
    finally:
        with _lock:
            _watchers -= 1
            if not _watchers:
                _uninstall()


def recording_paused() -> contextlib.AbstractContextManager[None]:
    """Keep the constructors that a load runs from this thread's managers."""
    return _listening(())


@contextlib.contextmanager
def _listening(listeners: tuple[Listener, ...]) -> Iterator[None]:
    before = _thread.listeners, _thread.depth
    _thread.listeners, _thread.depth = listeners, 0
    try:
        yield
    finally:
        _thread.listeners, _thread.depth = before


def _install(cls: type, *, always: bool) -> None:
    init = vars(cls).get("__init__")
    if not isinstance(init, _Init):
        if not (hasattr(init, "__get__") or (always and init is None and not _inherits_recording(cls))):
            return
        init = _Init(cls, init)
        type.__setattr__(cls, "__init__", init)
        if not always:
            _temporary.append(init)
    init.always |= always


def _inherits_recording(cls: type) -> bool:
    inherited = next(vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base))
    return isinstance(inherited, _Init) and inherited.always


def _uninstall() -> None:
    del nn.Module.__init_subclass__
    for init in _temporary:
        if not init.always and vars(init.owner).get("__init__") is init:
            type.__setattr__(init.owner, "__init__", init.original)
    _temporary.clear()


def _subclass_hook(base: type, *, always: bool) -> Any:
    own = vars(base).get("__init_subclass__")

    def hook(cls: type, **options: Any) -> None:
        inherited = own.__get__(None, cls) if own else super(base, cls).__init_subclass__  # type: ignore[arg-type]
        inherited(**options)
        with _lock:
            if always or _watchers:
                _install(cls, always=always)

    return classmethod(hook)


def _family(root: type) -> list[type]:
    found = {root: None}
    pending = [root]
    while pending:
        subclasses: list[type] = type.__subclasses__(pending.pop())
        new = [cls for cls in subclasses if cls not in found]
        found.update(dict.fromkeys(new))
        pending += new
    return list(found)
