"""Pauses the cycle collector, which would otherwise take most of the time for a model of many layers."""

import contextlib
import gc
from collections.abc import Iterator

from graphser._core.undo import Undo


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the collector for a block, within a function that is `interruptible`.

    Only whoever found it running switches it back on, so overlapping threads leave it as it was.
    """
    with Undo(process_wide=True) as undo:
        if gc.isenabled():
            undo.add(gc.enable)
            gc.disable()
        yield
