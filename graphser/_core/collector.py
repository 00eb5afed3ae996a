"""Pauses the cycle collector, which would otherwise take most of the time for a model of many layers."""

import contextlib
import gc
from typing import Self

from graphser._core.undo import Undo


def collector_paused() -> contextlib.AbstractContextManager[object]:
    """Pause the collector for a block, within a function that is `interruptible`.

    Only whoever found it running switches it back on, so overlapping threads leave it as it was.
    """
    return _Pause(process_wide=True) if gc.isenabled() else contextlib.nullcontext()


class _Pause(Undo):
    def __enter__(self) -> Self:
        super().__enter__()
        self.add(gc.enable)
        gc.disable()
        return self
