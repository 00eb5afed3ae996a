"""Pauses the cycle collector, which would otherwise take most of the time for a model of many layers."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the collector for a block.

    Only whoever found it running switches it back on, so overlapping threads leave it as it was.
    """
    running = gc.isenabled()
    if running:
        gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()
