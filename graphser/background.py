"""`save_async`: a quick copy of the values now, and the writing later."""

import collections
import contextlib
import itertools
import mmap
import os
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np

from graphser._core import (
    Location,
    absolute_location,
    collector_paused,
    graph_to_save,
    is_url,
    map_on_threads,
    save_in_order,
    store_graph,
    usable_cores,
    wait_for_saves,
)
from graphser.graph import CHUNK, Graph, Source
from graphser.options import Patterns

# Touching fresh memory can take longer than the copy, so that of the last large snapshot is used again.
_spare: collections.deque[mmap.mmap] = collections.deque(maxlen=1)
_WORTH_KEEPING = 4 * CHUNK


def save_async(
    obj: object,
    target: Location,
    *,
    metadata: Mapping[Any, Any] | None = None,
    skip: Patterns = (),
    durable: bool = True,
    storage_options: dict[str, Any] | None = None,
    base: str | os.PathLike[str] | None = None,
) -> Future[None]:
    """Save in the background: copy the values now, and write them on a thread while the caller goes on.

    The file is the one that `graphser.save` would write, and later changes to the model do not reach it.
    Saves to one target finish in the order of the calls. Each holds a copy of the values until it is done,
    and the interpreter waits for all of them at exit.

    Args:
        obj: A module, a dict, list or tuple of modules and other values, or a `Graph`.
        target: A path, a URL, or a binary file that stays open until the save is done.
        metadata: Plain values to store with it, which `graphser.inspect` reads.
        skip: The names of attributes to leave out, or globs.
        durable: Whether to flush a local file to the disk before it replaces the old one.
        storage_options: Settings for the file system of a URL, such as credentials.
        base: The path or URL of a graphser file, whose tensors are left out.

    Returns:
        A future whose `result()` waits for the save, and raises if the writing failed. Such a failure is
        also logged to the `graphser` logger.

    Raises:
        SaveError: Something cannot be stored exactly. Nothing is written then.

    Example:
        >>> saving = graphser.save_async(model, "model.gser")
        >>> train(model)
        >>> saving.result()
    """
    with collector_paused():
        snapshots = [snapshot(graph_to_save(obj, metadata, skip))]
    if isinstance(target, str | os.PathLike) and not is_url(target):
        target = os.path.join(os.getcwd(), os.path.expanduser(target))
    if isinstance(base, str | os.PathLike):
        base = absolute_location(base)
        wait_for_saves(base)
    options = dict(storage_options or {})

    def write() -> None:
        # The snapshot is handed over, so that its memory is free when the Future is done.
        store_graph(snapshots.pop(), target, durable=durable, storage_options=options, base=base)

    return save_in_order(target, write)


def snapshot(graph: Graph) -> Graph:
    """Return the graph with a copy of its values, which later changes to the model do not reach."""
    return replace(graph, source=_Snapshot(graph))


class _Snapshot(Source):
    """A copy of all blocks, in one piece of memory."""

    def __init__(self, graph: Graph) -> None:
        ends = [0, *itertools.accumulate(block.nbytes for block in graph.blocks)]
        memory = _take(ends[-1])
        weakref.finalize(self, _give_back, memory).atexit = False
        self._blocks = [memoryview(memory)[start:end] for start, end in itertools.pairwise(ends)]
        graph.source.read(dict(enumerate(self._blocks)))

    def chunks(self, index: int) -> Iterator[memoryview]:
        block = self._blocks[index]
        return (block[at : at + CHUNK] for at in range(0, len(block), CHUNK))


def _take(nbytes: int) -> mmap.mmap:
    with contextlib.suppress(IndexError):
        if nbytes >= _WORTH_KEEPING and len(memory := _spare.pop()) >= nbytes:
            return memory
    memory = mmap.mmap(-1, max(nbytes, 1), access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    if nbytes >= _WORTH_KEEPING:
        _touch(memory)
    return memory


def _touch(memory: mmap.mmap) -> None:
    """Take the page faults on several cores at once, which the copy would take one by one."""
    pages = np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE]
    parts = np.array_split(pages, usable_cores())
    list(map_on_threads(lambda part: np.copyto(part, 0), parts))


def _give_back(memory: mmap.mmap) -> None:
    """Keep it only where the system can be told to take it away if memory runs short."""
    with contextlib.suppress(AttributeError, OSError):
        if len(memory) >= _WORTH_KEEPING:
            memory.madvise(mmap.MADV_FREE)
            _spare.append(memory)
