"""`Checkpoints`: the files of one training run, of which the newest and the best are kept."""

import itertools
import math
import operator
import os
import random
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np
import torch

from graphser import api
from graphser._core import (
    FileKind,
    Grants,
    InvalidTargetError,
    absolute_location,
    collector_paused,
    graph_to_save,
    interruptible,
    is_url,
    kind_of_file,
    open_file,
    open_graph,
    require_valid_path,
    save_in_order,
    store_graph,
    unfinished_files,
    verify_blocks,
    wait_for_saves,
)
from graphser._terminal import warn
from graphser.background import snapshot
from graphser.errors import FormatError, GraphserError, InvalidTypeError, SaveError
from graphser.graph import Graph
from graphser.options import LoadOptions, Patterns

_NAME = re.compile(r"step-(\d{8}|[1-9]\d{8,})\.gser")
# The key of the random generators' states in a file's metadata. It also marks the file as one of a run's.
_GENERATORS = "graphser.generators"


class _File(NamedTuple):
    """A checkpoint whose header has been read."""

    path: Path
    step: int
    metadata: dict[Any, Any]


class Checkpoints:
    """Saves the checkpoints of a run in a folder, keeps the newest and the best, and resumes from the latest.

    Each is one ordinary file, such as `step-00000100.gser`. All that is known of the run is read from the
    files, so another process sees the same. One process at a time may save.

    Args:
        folder: The path of the folder, which is created.
        keep: How many checkpoints are kept, by their step, beside the best. None keeps all.
        monitor: The key in `metrics` by which the best is chosen.
        mode: Whether the best has the "min" or the "max" of it.
        background: Whether `save` writes on a thread, as `save_async` does, unless it is told otherwise.

    Raises:
        GraphserError: `folder` is a URL or cannot be created, or `keep` or `mode` has no valid value.

    Example:
        >>> checkpoints = graphser.Checkpoints("run", keep=2, monitor="loss")
        >>> run = checkpoints.resume() or {"model": model, "optimizer": optimizer, "step": 0}
        >>> checkpoints.save(run, step=100, metrics={"loss": 0.25})
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        keep: int | None = 3,
        monitor: str | None = None,
        mode: Literal["min", "max"] = "min",
        *,
        background: bool = False,
    ) -> None:
        if keep is not None and not (_is_count(keep) and keep >= 1):
            raise GraphserError(f"keep must be a whole number from 1 up, or None for all, not {keep!r}.")
        if mode not in ("min", "max"):
            raise GraphserError(f'mode must be "min" or "max", not {mode!r}.')
        if not isinstance(folder, str | os.PathLike):
            raise InvalidTypeError(f"Checkpoints needs the path of a folder, not {folder!r}.")
        require_valid_path(folder, InvalidTargetError)
        location = absolute_location(folder)
        if is_url(location):
            raise GraphserError("Checkpoints needs a local folder. To write to a URL, use graphser.save.")
        self.folder = Path(location)
        self.keep = keep
        self.monitor = monitor
        self.mode = mode
        self.background = background
        self._verified: dict[Path, object] = {}  # only spares reading a file again
        self._resume_trusts: Grants | None = None  # once `resume` has been called for whole checkpoints
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SaveError(f"Cannot create the folder {location!r}: {error.strerror}.") from error

    def __repr__(self) -> str:
        return f"<Checkpoints in {str(self.folder)!r}>"

    @property
    def latest(self) -> Path | None:
        """The path of the undamaged checkpoint with the highest step, or None."""
        found = _first_whole(self._files(_warn_of_damage))
        return found.path if found else None

    @property
    def best(self) -> Path | None:
        """The path of the undamaged checkpoint with the best value of `monitor`, or None."""
        found = _first_whole(self._best_first(self._files(_warn_of_damage)))
        return found.path if found else None

    @interruptible
    def save(
        self,
        obj: object,
        step: int,
        metrics: Mapping[str, Any] | None = None,
        *,
        background: bool | None = None,
        skip: Patterns = (),
    ) -> Path | Future[None]:
        """Write a checkpoint, and then delete those that are neither among the newest nor the best.

        Args:
            obj: Anything that `graphser.save` takes, such as a dict with a model and its optimizer.
            step: The number of the step or epoch. A checkpoint with the same is replaced.
            metrics: Numbers by name. They are stored with the step in the file's metadata.
            background: Whether to copy the values now and write them on a thread. By default it is as the
                constructor was told.
            skip: The paths of attributes to leave out, or globs.

        Returns:
            The path of the file. In the background, a future as that of `save_async`.

        Raises:
            SaveError: Something cannot be stored exactly, or the file cannot be written. Nothing is deleted.

        Warns:
            UserWarning: If the `trust` that `resume` was given would not be enough for this checkpoint.

        Example:
            >>> checkpoints.save({"model": model, "optimizer": optimizer}, epoch, {"loss": loss})
        """
        if not _is_count(step):
            raise SaveError(f"step must be a whole number from 0 up, not {step!r}.")
        step = operator.index(step)
        metrics = self._checked(metrics)
        metadata = {"step": step, "metrics": metrics, _GENERATORS: _pack_generators()}
        path = self.folder / f"step-{step:08d}.gser"
        with collector_paused():
            graph = graph_to_save(obj, metadata, skip)
        self._warn_unless_resumable(graph)
        if self.background if background is None else background:
            snapshots = [snapshot(graph)]  # handed over, so that its memory is free when the future is done
            return save_in_order(self.folder, lambda: self._write(snapshots.pop(), path, step))
        wait_for_saves(self.folder)
        self._write(graph, path, step)
        return path

    def resume(self, **options: Unpack[LoadOptions]) -> Any:
        """Load the latest checkpoint, and put the random generators back as they were when it was saved.

        Args:
            **options: Those of `graphser.load`, such as `trust`.

        Returns:
            The saved object, or None if there is no checkpoint.

        Raises:
            UntrustedError: The checkpoint names classes or functions that `trust` does not cover.
            RestoreError: It does not fit the installed code, or an option does not fit it.

        Warns:
            UserWarning: For each damaged file that is passed over.

        Example:
            >>> run = checkpoints.resume(trust=[Net])
        """
        if options.get("only") is None:
            self._resume_trusts = Grants(options.get("trust"))
        found = _first_whole(self._files(_warn_of_damage))
        if found is None:
            return None
        obj = api.load(found.path, **options)
        _restore_generators(found.metadata[_GENERATORS])
        return obj

    def _warn_unless_resumable(self, graph: Graph) -> None:
        """Tell of missing trust now, since `resume` would fail only after the run has been killed."""
        grants = self._resume_trusts
        if grants is None:
            return
        missing = [name for name in graph.untrusted if not grants.covers(name)]
        if missing:
            warn(f"resume() will refuse this checkpoint. Add these to its trust: {list(map(str, missing))}.")
        for name in missing:  # so that each is told once
            grants.add(name)

    def _checked(self, metrics: Mapping[str, Any] | None) -> dict[str, Any]:
        """Return a copy of the metrics in which the monitored one is a float."""
        if not isinstance(metrics, Mapping | None):
            raise SaveError(
                f'metrics takes a dict, such as {{"loss": 0.25}}, not a {type(metrics).__name__}.'
            )
        checked = dict(metrics or {})
        if self.monitor is None or not checked:
            return checked
        value = checked.get(self.monitor)
        if value is None:
            names = ", ".join(map(repr, checked))
            warn(f"No value of {self.monitor!r} is among {names}, so this is not the best.")
            return checked
        try:
            checked[self.monitor] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise SaveError(f"metrics[{self.monitor!r}] must be one number, not {value!r}.") from error
        return checked

    def _write(self, graph: Graph, path: Path, step: int) -> None:
        if _is_foreign(path, step):
            raise SaveError(
                f"{str(path)!r} is no checkpoint of this run, so it is not replaced. Move it away."
            )
        store_graph(graph, path, durable=True, storage_options=None)
        self._verified[path] = _stamp(path)
        for stale in [*self._surplus(step), *unfinished_files(self.folder, _NAME)]:
            try:
                stale.unlink(missing_ok=True)
            except OSError as error:  # on Windows a reader may have it open; the next save tries again
                warn(f"Cannot delete {str(stale)!r}: {error.strerror}.")

    def _surplus(self, step: int) -> list[Path]:
        """List the checkpoints that are no longer needed, now that the one of this step is written."""
        files = list(self._files(lambda error: None))
        # A damaged file must not take the place of a good one.
        later = [file for file in files if file.step > step and self._is_whole(file)]
        if later:
            warn(
                f"{str(later[0].path)!r} has a higher step than {step}, so resume() will load that. "
                "To start again from here, delete the later checkpoints or use another folder."
            )
        candidates = later + [file for file in files if file.step <= step]
        if self.keep is None or len(candidates) <= self.keep:
            return []
        newest = itertools.islice(filter(self._is_whole, candidates), self.keep)
        best = itertools.islice(filter(self._is_whole, self._best_first(candidates)), 1)
        kept = [*newest, *best]
        return [file.path for file in candidates if file not in kept and file.step != step]

    def _is_whole(self, file: _File) -> bool:
        """Verify a file, unless this object has written or verified it and it has not been changed since."""
        stamp = _stamp(file.path)
        if self._verified.get(file.path) != stamp and _damage(file) is not None:
            return False
        self._verified[file.path] = stamp
        return True

    def _files(self, on_damage: Callable[[FormatError], None]) -> Iterable[_File]:
        """Yield the checkpoints from the highest step down, reading each header when it is its turn."""
        wait_for_saves(self.folder)
        matches = filter(None, (_NAME.fullmatch(path.name) for path in self.folder.glob("*.gser")))
        for step, name in sorted(((int(match[1]), match[0]) for match in matches), reverse=True):
            path = self.folder / name
            try:
                metadata = api.inspect(path).metadata
            except FormatError as error:
                if path.exists():  # or else the process that saves has just deleted it
                    on_damage(error)
                continue
            if _is_of_step(metadata, step):
                yield _File(path, step, metadata)

    def _best_first(self, files: Iterable[_File]) -> list[_File]:
        """Sort those that have a value of `monitor` other than NaN. Among equals the earlier wins."""
        sign = 1 if self.mode == "min" else -1
        ranked = []
        for file in files:
            value = file.metadata["metrics"].get(self.monitor)
            if isinstance(value, int | float) and not math.isnan(value):
                ranked.append((sign * value, file.step, file))
        return [file for _value, _step, file in sorted(ranked)]


def _is_count(number: Any) -> bool:
    """Tell whether a value is a whole number from 0 up, be it Python's, NumPy's or torch's."""
    try:
        return not isinstance(number, bool) and operator.index(number) >= 0
    except TypeError:
        return False


def _is_of_step(metadata: dict[Any, Any], step: int) -> bool:
    """Tell whether a file's metadata is what `Checkpoints.save` writes for this step."""
    return _GENERATORS in metadata and metadata.get("step") == step and type(metadata.get("metrics")) is dict


def _is_foreign(path: Path, step: int) -> bool:
    """Tell whether someone else has saved a model under the name of a checkpoint."""
    try:
        return not _is_of_step(api.inspect(path).metadata, step)
    except FormatError:  # there is none, it is damaged, or it is another tool's
        if not path.is_file():
            return False
        with open_file(path) as opened:
            return kind_of_file(opened.peek()) in (FileKind.SAFETENSORS, FileKind.TORCH)


def _stamp(path: Path) -> object:
    """Return what changes when a file is written to."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


def _damage(file: _File) -> FormatError | None:
    """Read a whole file, and return what is wrong with it."""
    try:
        with open_graph(file.path) as graph:
            verify_blocks(graph)
    except FormatError as error:
        return error
    return None


def _first_whole(files: Iterable[_File]) -> _File | None:
    for file in files:
        error = _damage(file)
        if error is None:
            return file
        _warn_of_damage(error)
    return None


def _warn_of_damage(error: FormatError) -> None:
    warn(f"A checkpoint is passed over. {error}")


def _pack_generators() -> bytes:
    """Return the states of the global random generators, as a graphser file of their own."""
    states = {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "numpy": np.random.get_state(legacy=False),
        "python": random.getstate(),
    }
    return api.dumps(states)


def _restore_generators(packed: bytes) -> None:
    states = api.loads(packed)
    torch.set_rng_state(states["torch"])
    torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])
    np.random.set_state(states["numpy"])
    random.setstate(states["python"])
