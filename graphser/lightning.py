"""Lightning checkpoints as graphser files. docs/reference/lightning.md shows the use."""

import contextlib
import importlib
import os
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from graphser import api
from graphser._core import (
    ReplacingWalker,
    Walker,
    is_url,
    local_path,
    open_graph,
    remove_url,
    save_in_order,
    wait_for_saves,
    without_credentials,
)
from graphser._terminal import warn
from graphser.background import save_async
from graphser.errors import GraphserError, InvalidTypeError, SaveError
from graphser.graph import Graph
from graphser.graph.parts import entries
from graphser.options import Patterns, Trust

if TYPE_CHECKING:
    import lightning.pytorch
    import pytorch_lightning

    Trainer = lightning.pytorch.Trainer | pytorch_lightning.Trainer
    LightningModule = lightning.pytorch.LightningModule | pytorch_lightning.LightningModule

__all__ = ["GraphserCheckpoints"]

_MODEL = "model"
_HANDOVER = ".temp.ckpt"  # in which a spawned process returns the trained weights to its parent
_SHARDING = {"FSDPStrategy", "XLAFSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"}


def _callback_classes() -> tuple[type, ...]:
    """Lightning is published under two names, and the Trainer of each accepts only its own callbacks."""
    found = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with contextlib.suppress(ImportError):
            found.append(importlib.import_module(package).Callback)
    if not found:
        raise ImportError(
            "graphser.lightning needs Lightning. Install it with: pip install 'graphser[lightning]'"
        )
    return tuple(found)


class GraphserCheckpoints(*_callback_classes()):  # type: ignore[misc]
    """A callback that makes the Trainer write and read its checkpoints as graphser files, with no pickle.

    A checkpoint is Lightning's usual dict, with the module itself under "model". The callback works with
    both `lightning` and `pytorch_lightning`.

    Args:
        trust: For resuming with `ckpt_path=`, the classes and functions that a checkpoint holds beside the
            model. What the running module is made of needs no trust.
        skip: The names of attributes to leave out, such as "model.lock", or globs.
        storage_options: Settings for the file system of a URL, such as credentials.

    Raises:
        GraphserError: `skip` is neither a name nor several. The error is a `TypeError` too.

    Example:
        >>> Trainer(callbacks=[GraphserCheckpoints(), ModelCheckpoint("runs", save_last=True)]).fit(module)
        >>> module = graphser.load("runs/last.ckpt", only="model", trust=[LitNet])
    """

    def __init__(
        self, *, trust: Trust = (), skip: Patterns = (), storage_options: dict[str, Any] | None = None
    ) -> None:
        if not isinstance(skip, Iterable):
            raise InvalidTypeError(f"skip takes the paths of attributes, such as 'model.lock', not {skip!r}.")
        self._trust: list[Any] = list(trust) if isinstance(trust, list | tuple | set | frozenset) else [trust]
        self._skip = [skip] if isinstance(skip, str) else list(skip)
        self._storage_options = storage_options
        self._has_checked_module = False

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        """Replace the Trainer's `CheckpointIO` by one that uses graphser files.

        Lightning calls this, except in the process that starts `ddp_spawn` or `ddp_fork`. Call it yourself
        there, or the trained weights return to that process in a temporary pickle.

        Args:
            trainer: The Trainer. If it has an `AsyncCheckpointIO`, checkpoints go through `save_async`.
            pl_module: The module to store in each checkpoint.
            stage: Lightning's stage, such as "fit". It makes no difference.

        Raises:
            GraphserError: The strategy bypasses `CheckpointIO`, as FSDP and DeepSpeed do.

        Example:
            >>> checkpoints = GraphserCheckpoints()
            >>> trainer = Trainer(callbacks=[checkpoints], strategy="ddp_spawn", devices=2)
            >>> checkpoints.setup(trainer, module, "fit")
            >>> trainer.fit(module, data)
        """
        strategy: Any = trainer.strategy  # `_Files` is a CheckpointIO by its methods, not by its class
        if _SHARDING & _class_names(strategy):
            raise GraphserError(
                f"{type(strategy).__name__} writes checkpoints in a way of its own. Remove "
                "GraphserCheckpoints; for FSDP2 and DTensor models, call graphser.distributed.save."
            )
        strategy.checkpoint_io = _Files(self, pl_module, strategy.checkpoint_io)
        self._has_checked_module = False

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Check, before a run's first step, that the module can be stored. Nothing is written.

        It is this hook and no earlier one, so that what the module makes in `on_train_start` is seen.

        Args:
            trainer: The Trainer. If it has no checkpoint callback, a failed check is only a warning.
            pl_module: The module to check.

        Raises:
            SaveError: An attribute of the module cannot be stored, and `skip` does not name it.
        """
        if self._has_checked_module or not trainer.is_global_zero:
            return
        self._has_checked_module = True
        try:
            Walker(skip=self._skip).walk({_MODEL: pl_module})
        except SaveError as error:
            if error.paths and trainer.checkpoint_callbacks:
                raise
            # The run may write no checkpoint, or `skip` may name something that is yet to come.
            warn("A checkpoint of the module as it is now would fail.", *str(error).splitlines())

    def on_save_checkpoint(
        self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]
    ) -> None:
        """Run `setup` if it has not run in this process. Lightning calls this before it writes a checkpoint.

        Args:
            trainer: The Trainer.
            pl_module: The module to store in the checkpoint.
            checkpoint: Lightning's dict, which is left as it is.

        Raises:
            GraphserError: The strategy bypasses `CheckpointIO`, as FSDP and DeepSpeed do.
        """
        if not isinstance(trainer.strategy.checkpoint_io, _Files):  # the parent of spawned processes
            self.setup(trainer, pl_module, "")


class _Files:
    """A `CheckpointIO` that knows the module."""

    def __init__(self, callback: GraphserCheckpoints, module: Any, replaced: Any) -> None:
        self._callback, self._module = callback, module
        ours = isinstance(replaced, _Files)
        self._of_parent: Any = None if ours else replaced
        self._in_background: bool = (
            replaced._in_background if ours else "AsyncCheckpointIO" in _class_names(replaced)
        )
        self._pending: list[Future[None]] = []

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        path, handover = os.fspath(path), os.path.basename(path) == _HANDOVER
        if handover and self._of_parent:  # no callback is set up there, so it reads only what it would write
            self._of_parent.save_checkpoint(checkpoint, path)
            self._of_parent.teardown()
            return
        local = local_path(path)
        if not is_url(local):
            Path(local).expanduser().parent.mkdir(parents=True, exist_ok=True)
        saved = self._with_model(checkpoint) if "pytorch-lightning_version" in checkpoint else checkpoint
        options = storage_options or self._callback._storage_options
        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()
        if self._in_background and not handover:
            self._pending.append(save_async(saved, path, storage_options=options))
        else:
            api.save(saved, path, storage_options=options)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> Any:
        """The model is left in the file. What the running one is made of needs no trust."""
        wait_for_saves(path)
        trust = [*self._callback._trust, *Walker(lenient=True).walk(self._module).untrusted]
        with open_graph(path, self._callback._storage_options) as graph:
            keys = list(entries(graph))
            only = [key for key in keys if key != _MODEL] if "pytorch-lightning_version" in keys else None
            if only is None and os.path.basename(path) != _HANDOVER:
                raise GraphserError(
                    f"{without_credentials(str(path))!r} is a graphser file, but not a Lightning "
                    "checkpoint. Load it with graphser.load, and pass the model to the Trainer."
                )
            return api.load(graph, only=only, trust=trust)

    def remove_checkpoint(self, path: Any) -> None:
        path, successors = local_path(os.fspath(path)), list(self._pending)

        def remove() -> None:
            if any(future.exception() for future in successors):  # then this is still the last whole one
                return
            if is_url(path):
                remove_url(path, self._callback._storage_options)
            else:
                Path(path).expanduser().unlink(missing_ok=True)

        if successors:
            self._pending.append(save_in_order(path, remove))
        else:
            remove()

    def teardown(self) -> None:
        while self._pending:
            self._pending.pop(0).result()

    def _with_model(self, checkpoint: dict[str, Any]) -> Graph:
        """The model gets the checkpoint's weights, which a callback may have exchanged for averaged ones."""
        if _MODEL in checkpoint:
            raise SaveError(f"graphser stores the module under {_MODEL!r}. Give your own entry another key.")
        stored = checkpoint.get("state_dict", {})
        live = [*self._module.named_parameters(), *self._module.named_buffers()]
        others = {id(tensor): stored[key] for key, tensor in live if _is_other(stored.get(key), tensor)}
        walker = ReplacingWalker(lambda walker, tensor: others.get(id(tensor)), skip=self._callback._skip)
        return walker.walk({_MODEL: self._module, **checkpoint})


def _is_other(stored: Any, live: Tensor) -> bool:
    if type(stored) is not Tensor or stored.is_sparse or live.is_sparse:
        return False
    return (stored.shape, stored.dtype) == (live.shape, live.dtype) and stored.data_ptr() != live.data_ptr()


def _class_names(obj: Any) -> set[str]:
    return {cls.__name__ for cls in type(obj).__mro__}
