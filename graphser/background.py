"""`save_async`: a quick copy of the values now, and the writing later."""

import collections
import contextlib
import itertools
import mmap
import os
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from graphser import api
from graphser._core import Location, collector_paused, is_url, save_in_order, store_graph
from graphser.graph import CHUNK, Graph, Source

# Touching fresh memory can take longer than the copy, so that of the last large snapshot is used again.
_spare: collections.deque[mmap.mmap] = collections.deque(maxlen=1)
_WORTH_KEEPING = 4 * CHUNK
_MOST_THREADS = 8


def save_async(
    obj: Any,
    target: Location,
    *,
    metadata: Mapping[Any, Any] | None = None,
    skip: api.Patterns = (),
    durable: bool = True,
    storage_options: dict[str, Any] | None = None,
) -> Future[None]:
    """As `save`, but return once a snapshot is taken, and write it while the caller goes on.

    >>> saving = graphser.save_async(model, "model.gser")
    >>> train(model)
    >>> saving.result()

    What cannot be stored raises here. A failure to write is raised by the Future, and logged.
    """
    with collector_paused():
        graph = api._graph(obj, metadata, skip)
        snapshots = [replace(graph, source=_Snapshot(graph))]
    if isinstance(target, str | os.PathLike) and not is_url(target):
        target = os.path.join(os.getcwd(), os.path.expanduser(target))
    options = dict(storage_options or {})
    # The snapshot is handed over, so that its memory is free when the Future is done.
    return save_in_order(
        target, lambda: store_graph(snapshots.pop(), target, durable=durable, storage_options=options)
    )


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
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    with contextlib.suppress(RuntimeError), ThreadPoolExecutor(threads) as pool:  # none starts during exit
        for part in np.array_split(pages, threads):
            pool.submit(np.copyto, part, 0)


def _give_back(memory: mmap.mmap) -> None:
    """Keep it only where the system can be told to take it away if memory runs short."""
    with contextlib.suppress(AttributeError, OSError):
        if len(memory) >= _WORTH_KEEPING:
            memory.madvise(mmap.MADV_FREE)
            _spare.append(memory)
