"""Saving and loading. docs/restore-options.md explains the options."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from graphser._core import (
    Location,
    collector_paused,
    graph_from_bytes,
    graph_to_bytes,
    open_graph,
    store_graph,
    wait_for_saves,
)
from graphser.errors import SaveError
from graphser.graph import Graph
from graphser.graph.metadata import plain_metadata
from graphser.options import Patterns

if TYPE_CHECKING:
    import torch


def save(
    obj: Any,
    target: Location,
    *,
    metadata: Mapping[Any, Any] | None = None,
    skip: Patterns = (),
    durable: bool = True,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Write a module, a dict, list or tuple of modules and other values, or a `Graph`.

    >>> graphser.save(model, "model.gser", metadata={"accuracy": 0.93})

    `target` is a path, a URL or a binary file. A path is replaced in one step, after a flush to disk
    unless `durable` is false. `skip` names attributes to leave out. Raises `SaveError`, and writes
    nothing, if something cannot be stored exactly.
    """
    wait_for_saves(target)
    with collector_paused():
        graph = _graph(obj, metadata, skip)
        store_graph(graph, target, durable=durable, storage_options=storage_options)


def dumps(obj: Any, *, metadata: Mapping[Any, Any] | None = None, skip: Patterns = ()) -> bytes:
    """Return the bytes that `save` would write."""
    with collector_paused():
        return graph_to_bytes(_graph(obj, metadata, skip))


def load(
    source: Location | Graph,
    *,
    trust: Any = (),
    only: Any = None,
    device: "torch.device | str | int | None" = None,
    dtype: "torch.dtype | str | None" = None,
    mmap: bool = False,
    freeze: bool | int | Patterns | None = None,
    unlock: bool | Patterns | None = None,
    batchnorm: str | Mapping[str, str] | None = None,
    dense: bool = False,
    example_inputs: tuple[Any, ...] | None = None,
    override: Mapping[str, Mapping[str, Any]] | None = None,
    rename: Mapping[str, Any] | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Any:
    """Rebuild what was saved, from a path, a URL, a binary file or a `Graph`.

    >>> model = graphser.load("model.gser", trust=[ResNet], freeze=True, unlock="fc")

    Classes and functions from outside torch and GPyTorch must be named in `trust`. Tensors arrive on
    the CPU unless `device` says otherwise.
    """
    from graphser._changes import Changes, transform
    from graphser._core import Resolver, placement, restore_graph

    names, where = Resolver(trust, rename), placement(device, dtype, mmap)
    with collector_paused(), _opened(source, storage_options) as graph:
        restored = restore_graph(graph, names, where, only, override)
    return transform(*restored, Changes(freeze, unlock, batchnorm, dense, example_inputs))


def loads(data: bytes, **options: Any) -> Any:
    """Rebuild what `dumps` returned. It takes the options of `load`."""
    with collector_paused():
        return load(graph_from_bytes(data), **options)


def rebuild(model: Any, **options: Any) -> Any:
    """Return a new model from a live one, which stays as it is. It takes the options of `load`.

    >>> frozen = graphser.rebuild(model, freeze=True)

    No file is involved, so nothing needs trust.
    """
    from graphser._core import Walker

    walker = Walker(live=True)
    graph = walker.walk(model)
    graph.live = walker.named
    return load(graph, **options)


def inspect(source: Location | Graph, *, storage_options: dict[str, Any] | None = None) -> Graph:
    """Read a file's header. Nothing that the file names is imported, and neither is torch.

    >>> graphser.inspect("model.gser").untrusted
    ['models.ResNet']
    """
    with collector_paused(), _opened(source, storage_options) as graph:
        return graph


def _opened(
    source: Location | Graph, options: dict[str, Any] | None
) -> contextlib.AbstractContextManager[Graph]:
    return contextlib.nullcontext(source) if isinstance(source, Graph) else open_graph(source, options)


def _graph(obj: Any, metadata: Mapping[Any, Any] | None, skip: Patterns) -> Graph:
    if not isinstance(obj, Graph):
        from graphser._core import capture_graph

        return capture_graph(obj, metadata=metadata, skip=skip)
    if skip:
        raise SaveError("skip= applies to a live model, not to a Graph. Load the graph first.")
    return obj if metadata is None else replace(obj, metadata=plain_metadata(metadata))
