"""Who is told of the modules that this thread builds. `watching.py` does the telling."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from graphser._core.undo import Undo

Listener = Callable[[Any], None]


class _ThisThread(threading.local):
    listeners: tuple[Listener, ...] = ()
    depth = 0  # of recorded constructors that are running


this_thread = _ThisThread()


@contextlib.contextmanager
def recording_paused() -> Iterator[None]:
    """Hide the constructors that graphser itself runs from this thread's managers."""
    with Undo() as block:
        listen(block, ())
        yield


def listen(block: Undo, listeners: tuple[Listener, ...]) -> None:
    """Make these the listeners of this thread, until the block ends."""
    block.patch(vars(this_thread), "listeners", listeners)
    block.patch(vars(this_thread), "depth", 0)
