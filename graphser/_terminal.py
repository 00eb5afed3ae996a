"""What reaches the terminal: text that stays text, warnings, and progress bars for long work."""

import contextlib
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

_PATIENCE = 1.5  # seconds before a bar appears


def printable(text: str) -> str:
    """Spell out control characters, line breaks included, so that a file cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def warn(*lines: str) -> None:
    """Issue one warning, from the first frame outside graphser."""
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("graphser."):
        frame = frame.f_back
        level += 1
    warnings.warn("\n".join(map(printable, lines)), stacklevel=level)


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield `advance(amount)`. A bar appears once the work has lasted, if standard error is a terminal."""
    in_background = threading.current_thread() is not threading.main_thread()
    if in_background or sys.stderr is None or not sys.stderr.isatty():
        yield lambda amount: None
        return
    start, done = time.monotonic(), 0
    bar: Any = None

    def advance(amount: int) -> None:
        nonlocal bar, done
        done += amount
        if bar is None and time.monotonic() - start > _PATIENCE:
            bar = stack.enter_context(_bar())
            bar.add_task(printable(label), total=total)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    with contextlib.ExitStack() as stack:
        yield advance


def _bar() -> Any:
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
