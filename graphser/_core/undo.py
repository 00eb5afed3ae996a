"""Takes back temporary changes, wherever an interrupt falls and whichever thread forks.

A `with` or `finally` is not enough for that: Ctrl-C may come between a change and its `try`, or halfway
through the clean-up. So the step that takes a change back is noted before the change is made, and stays
noted until it has run. The public function around it all is `interruptible`, and runs what is left.
"""

import contextlib
import functools
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_ABSENT = object()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.blocks: list[Undo] = []  # those that have not been taken back, the innermost last


_thread = _ThisThread()
_process_wide: dict["Undo", None] = {}  # such blocks of all threads, in the order in which they began
_locks: list[Any] = []


class Undo:
    """A block that takes back its changes when it ends, the latest first.

    If an interrupt breaks that off, the block around it finishes the work.

        with Undo() as undo:
            undo.add(gc.enable)  # first the way back
            gc.disable()  # then the change

    Args:
        process_wide: Whether other threads see the changes. A forked child then takes them back too, since
            the thread that would have done so does not exist there.
    """

    def __init__(self, *, process_wide: bool = False) -> None:
        self._is_process_wide = process_wide
        self._steps: list[Callable[[], object]] = []

    def __enter__(self) -> Self:
        _thread.blocks.append(self)
        if self._is_process_wide:
            _process_wide[self] = None
        return self

    def __exit__(self, *exception: object) -> None:
        blocks = _thread.blocks
        while self in blocks:  # any block above this one is an inner one that an interrupt broke off
            blocks[-1].take_back()
            blocks.pop()

    def add(self, function: Callable[..., object], /, *args: Any) -> None:
        """Note a step, before making its change. It must bear being run twice, or without the change."""
        self._steps.append(functools.partial(function, *args))

    def patch(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of a class, or an item of a dict such as `vars(obj)`, until the block ends."""
        names = vars(owner) if isinstance(owner, type) else owner
        self.add(_put, owner, name, names.get(name, _ABSENT))
        _put(owner, name, value)

    def enter_mode(self, mode: Any) -> None:
        """Pass torch's calls through a function or dispatch mode until the block ends.

        Then all `TorchSwitches` are put back. The mode's own `__exit__` would fail after some interrupts.
        """
        restore_torch = _note_torch_switches()
        self.add(restore_torch)
        mode.__enter__()

    def hold(self, lock: Any) -> None:
        """Hold a lock from `fork_safe_lock` until the block ends, unless this thread holds it already."""
        if not lock._is_owned():  # private, but the only way to ask an RLock; `Condition` uses it too
            self.add(_release, lock)
            lock.acquire()

    def take_back(self) -> None:
        """Run the steps that are left. The end of the block does this."""
        while self._steps:
            try:
                self._steps[-1]()
            except Exception:
                self._steps.pop()  # it would fail again, and keep the others from running
                raise
            self._steps.pop()
        _process_wide.pop(self, None)


def _put(owner: Any, name: str, value: Any) -> None:
    """Set an attribute of a class or an item of a dict, or delete it if the value is `_ABSENT`."""
    if not isinstance(owner, type):
        if value is _ABSENT:
            owner.pop(name, None)
        else:
            owner[name] = value
    elif value is not _ABSENT:
        type.__setattr__(owner, name, value)
    elif name in vars(owner):
        type.__delattr__(owner, name)


def _release(lock: Any) -> None:
    with contextlib.suppress(RuntimeError):  # it is not held
        lock.release()


def interruptible(function: Callable[P, T]) -> Callable[P, T]:
    """Make a public function leave nothing switched, if it is interrupted at any one moment.

    It finishes the `Undo` blocks within. It also puts back what the context managers of torch and of
    `warnings` switch, since they have no guard of their own.
    """

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        outermost = Undo()
        filters = warnings.filters
        restore_torch = _note_torch_switches()
        try:
            with outermost:
                return function(*args, **kwargs)
        except BaseException as error:
            if not isinstance(error, Exception):  # an interrupt; after an error, each `with` has ended
                # A context manager that was broken off ends when it is freed, which must not be later.
                traceback.clear_frames(error.__traceback__)
                warnings.filters = filters
            outermost.__exit__()  # again, since the interrupt may have fallen within the first time
            restore_torch()
            raise

    return guarded


def _note_torch_switches() -> Callable[[], None]:
    """Return a function that puts torch's switches back as they are now."""
    if "torch" not in sys.modules:  # reading a header does without it
        return lambda: None
    from graphser._core.torch_switches import TorchSwitches

    return TorchSwitches().restore


def fork_safe_lock() -> Any:
    """Make a lock for `Undo.hold` that lasts as long as the process, and is free in a forked child."""
    lock = threading.RLock()
    _locks.append(lock)
    return lock


def in_forked_child(function: Callable[[], object]) -> None:
    """Have a function called in each process that is forked from this one."""
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(after_in_child=function)


def _clean_up_for_other_threads() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # as `logging` does: only its owner could release it
    for block in reversed(list(_process_wide)):
        if block not in _thread.blocks:
            block.take_back()


in_forked_child(_clean_up_for_other_threads)
