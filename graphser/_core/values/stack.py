"""Lets the codecs recurse deeper than Python's limit, without changing it for the whole process."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

LEVELS_PER_STACK = 50  # of values within values; each takes several of Python's frames


def on_fresh_stack(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function on a new thread, whose depth starts at zero, and wait for it."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()
