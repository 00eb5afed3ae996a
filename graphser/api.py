"""Saving and loading.

The functions import most of the core only when they are called, so that `inspect` does without torch, and
`load` without the code that saves.
"""

import contextlib
import os
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from graphser import _core
from graphser._core import Location, collector_paused, graph_from_bytes, interruptible, open_graph, with_base
from graphser.graph import Graph
from graphser.options import LoadOptions, Pattern, Patterns, Trust, Trusted, changes_the_model

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


@interruptible
def save(
    obj: object,
    target: Location,
    *,
    metadata: Mapping[Any, Any] | None = None,
    skip: Patterns = (),
    durable: bool = True,
    storage_options: dict[str, Any] | None = None,
    base: str | os.PathLike[str] | None = None,
) -> None:
    """Write a model to one file. No constructor runs, and the model does not change.

    Args:
        obj: A module; or a dict, list or tuple of modules, optimizers and other values; or a `Graph`.
        target: A path, a URL or a binary file. A path is replaced in one step.
        metadata: Numbers, strings, lists and dicts, which `inspect` reads without building anything.
        skip: The paths of attributes to leave out, or globs such as `"*.lock"`.
        durable: Whether to flush a path to disk before it replaces the old file.
        storage_options: For a URL, the options of its fsspec driver.
        base: The path or URL of a graphser file. Tensors that it has too, under any name, are left out, so
            loading needs both files.

    Raises:
        SaveError: Something cannot be stored exactly, or the target cannot be written. Nothing is lost.

    Example:
        >>> graphser.save(model, "model.gser", metadata={"accuracy": 0.93})
    """
    _core.wait_for_saves(target)
    _core.wait_for_saves(base)
    with collector_paused():
        graph = _core.graph_to_save(obj, metadata, skip)
        _core.store_graph(graph, target, durable=durable, storage_options=storage_options, base=base)


@interruptible
def dumps(obj: object, *, metadata: Mapping[Any, Any] | None = None, skip: Patterns = ()) -> bytes:
    """Return the bytes that `save` would write.

    Args:
        obj: A module; or a dict, list or tuple of modules, optimizers and other values; or a `Graph`.
        metadata: Numbers, strings, lists and dicts, which `inspect` reads without building anything.
        skip: The paths of attributes to leave out, or globs such as `"*.lock"`.

    Raises:
        SaveError: Something cannot be stored exactly.

    Example:
        >>> data = graphser.dumps(kernel)
    """
    with collector_paused():
        return _core.graph_to_bytes(_core.graph_to_save(obj, metadata, skip))


@interruptible
def load(
    source: Location | Graph,
    *,
    trust: Trust = (),
    only: Hashable | list[Any] | None = None,
    device: "torch.device | str | int | None" = None,
    dtype: "torch.dtype | str | None" = None,
    mmap: bool = False,
    freeze: bool | int | Pattern | Iterable[Pattern] | None = None,
    unlock: bool | Pattern | Iterable[Pattern] | None = None,
    batchnorm: str | Mapping[Any, str] | None = None,
    dense: bool = False,
    example_inputs: tuple[Any, ...] | None = None,
    override: Mapping[Any, Mapping[str, Any]] | None = None,
    rename: Mapping[str, Trusted] | None = None,
    storage_options: dict[str, Any] | None = None,
    base: Location | None = None,
    verify: bool | None = None,
) -> Any:
    """Rebuild what was saved. docs/reference/options.md has the details of the options.

    Args:
        source: A path, a URL, a binary file or a `Graph`.
        trust: The classes, functions and packages that the file may use, beyond the default table of
            torch's and GPyTorch's. Each is given in person or by its dotted name.
        only: The key of one entry of a saved dict or list, or else the name of a node, such as "encoder".
            A list of these gives a dict.
        device: Where the tensors go. By default they go to the CPU.
        dtype: The type to which floating-point tensors are converted as they are read.
        mmap: Map a local file instead of reading it.
        freeze: The parameters that stop training: True for all, names, globs, classes, or a count of layers.
        unlock: The parameters that train again: True for all, or names, globs or classes.
        batchnorm: "train", "predict", "const", "remove" or "fold", or a dict from pattern to one of them.
        dense: Rewrite a convolutional net to give an output for every window position.
        example_inputs: The model's inputs, with which `dense` and "fold" follow and check its computation.
        override: Other constructor arguments, by a node's name, glob or class: `{"fc": {"out_features": 3}}`.
        rename: Where classes, functions or modules have moved, by their dotted names in the file.
        storage_options: For a URL, the options of its fsspec driver.
        base: Where the base is, for a file that was saved against one. By default it lies beside the file.
        verify: Whether to check the tensors' bytes against their checksums. By default all are checked but
            those that are mapped.

    Returns:
        The saved object: a module, or whatever else was given to `save`.

    Raises:
        FormatError: The source is missing, damaged, or not a graphser file, or its base is not as it was.
        UntrustedError: The file names something that is not trusted. Nothing has been called.
        RestoreError: The file does not fit the installed code, or an option does not fit the file.

    Warns:
        UserWarning: Once if changed code bears on the model, and once if `override` needs a remark.

    Example:
        >>> model = graphser.load("model.gser", trust=[ResNet], freeze=True, unlock="fc")
    """
    options = LoadOptions(
        trust=trust,
        only=only,
        device=device,
        dtype=dtype,
        mmap=mmap,
        verify=verify,
        freeze=freeze,
        unlock=unlock,
        batchnorm=batchnorm,
        dense=dense,
        example_inputs=example_inputs,
        override=override,
        rename=rename,
    )
    with collector_paused(), _opened(source, storage_options) as graph:
        restored = _core.restore_graph(with_base(graph, base, storage_options), options)
        if not (changes_the_model(options) or restored.saved_parameters):
            return restored.root
        from graphser._changes import apply_changes
    return apply_changes(restored, options)


@interruptible
def loads(data: bytes, **options: Unpack[LoadOptions]) -> Any:
    """Rebuild what `dumps` returned.

    Args:
        data: The bytes.
        **options: Those of `load`.

    Returns:
        The saved object.

    Example:
        >>> kernel = graphser.loads(data, freeze=True)
    """
    with collector_paused():
        return load(graph_from_bytes(data), **options)


@interruptible
def rebuild(model: object, **options: Unpack[LoadOptions]) -> Any:
    """Return a new model from a live one, which stays as it is.

    No file is involved, so nothing needs trust, and local classes and lambdas are fine.

    Args:
        model: Anything that `save` takes.
        **options: Those of `load`.

    Returns:
        A model that shares nothing with the given one.

    Example:
        >>> frozen = graphser.rebuild(model, freeze=True)
    """
    walker = _core.Walker(live=True)
    graph = walker.walk(model)
    # An override runs constructors, and they may get hold of a layer of the live model through a global.
    exposed = walker.objects.values() if options.get("override") else ()
    with _core.undoing_member_changes(exposed):
        return load(graph, **options)


def apply(
    obj: T,
    *,
    freeze: bool | int | Pattern | Iterable[Pattern] | None = None,
    unlock: bool | Pattern | Iterable[Pattern] | None = None,
    batchnorm: str | Mapping[Any, str] | None = None,
) -> T:
    """Do to a live model, in place, what these options do in `load`.

    Args:
        obj: A module, or a dict, list or tuple with modules and their optimizers. In a dict, names start
            with the key. An unlocked parameter joins one of the optimizers.
        freeze: The parameters that stop training: True for all, names, globs, classes, or a count of layers.
        unlock: The parameters that train again: True for all, or names, globs or classes.
        batchnorm: "train", "predict", "const" or "remove", or a dict from pattern to one of them.

    Returns:
        `obj` itself.

    Raises:
        RestoreError: An option does not fit the model. Nothing has changed then.

    Example:
        >>> graphser.apply({"model": model, "optimizer": optimizer}, unlock="model.layer4")
    """
    from graphser._changes import apply_changes, as_restored

    return apply_changes(as_restored(obj), LoadOptions(freeze=freeze, unlock=unlock, batchnorm=batchnorm))


@interruptible
def inspect(
    source: Location | Graph, *, storage_options: dict[str, Any] | None = None, base: Location | None = None
) -> Graph:
    """Read a file's header. Nothing that the file names is imported, and neither is torch.

    Args:
        source: A path, a URL, a binary file or a `Graph`.
        storage_options: For a URL, the options of its fsspec driver.
        base: As for `load`. A base is opened only once values are asked for.

    Returns:
        The file's graph, which reads tensors only when they are asked for.

    Raises:
        FormatError: The source is missing, damaged, or not a graphser file.

    Example:
        >>> graphser.inspect("model.gser").untrusted
        ['models.ResNet']
    """
    with collector_paused(), _opened(source, storage_options) as graph:
        return with_base(graph, base, storage_options)


def _opened(
    source: Location | Graph, storage_options: dict[str, Any] | None
) -> contextlib.AbstractContextManager[Graph]:
    return (
        contextlib.nullcontext(source) if isinstance(source, Graph) else open_graph(source, storage_options)
    )
