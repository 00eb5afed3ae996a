"""Records a model as often as it takes to find wiring that is right in every mode."""

import contextlib
import random
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from graphser._core import Undo
from graphser.errors import GraphserError
from graphser.network.example_runs import Snapshot
from graphser.network.merging import Recording, Wiring, calls_made, merge_modes
from graphser.network.recorder import Constants, ModelCall, Recorder
from graphser.network.steps import Step, call_step

_ModeOf = Callable[[str], bool]  # from a module's path to its `training`


def refusal(model: nn.Module, cause: str, where: str = "") -> GraphserError:
    return GraphserError(
        f"{type(model).__name__} cannot be traced faithfully: {cause}.{where}\n"
        "Change that, or save the model as it is and load it with its source and `trust`."
    )


class Capture:
    """Finds the wiring of a model, which `call` calls with values for the `inputs`.

    Attributes:
        constants: The tensors that the wiring uses, other than parameters and buffers.
        branches_on_grad_mode: Whether the model makes other calls under `torch.no_grad()`. The wiring
            has those that it makes with gradients on.
    """

    def __init__(self, model: nn.Module, inputs: dict[str, Step], call: ModelCall) -> None:
        self._model = model
        self._inputs = inputs
        self._call = call
        self.constants = Constants(model)
        self.branches_on_grad_mode = False

    def wiring(self) -> Wiring:
        """Merge both modes. Each module follows its own, if recordings in mixed modes bear that out."""
        evaluation = self._record_faithfully(lambda path: False)
        training = self._record_faithfully(lambda path: True)
        wiring = merge_modes(training, evaluation)
        flags = list(dict.fromkeys(evaluation.flags_read + training.flags_read))
        # If one flag decides whether another is read, some mix of the two runs code that was never seen.
        are_independent = set(training.flags_read) == set(evaluation.flags_read)
        if are_independent and all(self._fits(wiring, modes) for modes in _mixed_modes(flags)):
            return wiring
        return merge_modes(training, evaluation, tied=flags)

    def _fits(self, wiring: Wiring, modes: dict[str, bool]) -> bool:
        """Tell whether the wiring does what the model does, with its modules in these modes."""

        def mode_of(path: str) -> bool:
            return modes.get(path, False)

        try:
            with _kept_as_it_is(self._model):
                recording = self._record(mode_of)
        except GraphserError:
            return False
        recording = self._with_forced_gradients(recording, mode_of)
        reads_the_same = set(recording.flags_read) == modes.keys()
        return reads_the_same and calls_made(wiring, modes) == calls_made(recording, modes)

    def _record_faithfully(self, mode_of: _ModeOf) -> Recording:
        """Record one mode several times, to find what a single run would silently take for a constant."""
        model = self._model
        with _kept_as_it_is(model) as snapshot:
            first = self._record(mode_of)
            for path, value in snapshot.changes():
                is_activation = isinstance(value, fx.Proxy)
                if not is_activation or path in dict(model.named_buffers(remove_duplicate=False)):
                    raise refusal(model, f"its forward changes the attribute {path!r}")
            again = self._record(mode_of)
        if calls_made(first, {}) != calls_made(again, {}):
            raise refusal(model, "it does something else on each call", _first_change(first, again))
        return self._with_forced_gradients(first, mode_of)

    def _with_forced_gradients(self, recording: Recording, mode_of: _ModeOf) -> Recording:
        """Add the effect of `torch.enable_grad()`, which shows only if the caller has gradients off."""
        try:
            with _kept_as_it_is(self._model):
                under_no_grad = self._record(mode_of, grad_enabled=False)
        except GraphserError:
            under_no_grad = None
        if under_no_grad is None or _without_grad_modes(under_no_grad) != _without_grad_modes(recording):
            self.branches_on_grad_mode = True
            return recording
        steps = dict(recording.steps)
        for name, step in under_no_grad.steps.items():
            if step.conditions().grad:
                self.branches_on_grad_mode |= steps[name].no_grad
                steps[name] = step
        return recording._replace(steps=steps)

    def _record(self, mode_of: _ModeOf, grad_enabled: bool = True) -> Recording:
        recorder = Recorder(self._model, self.constants, grad_enabled)
        try:
            return recorder.record(self._inputs, self._call, mode_of)
        except Exception as error:
            where = f"\nIn the module {recorder.inside[-1]!r}" if recorder.inside[-1] else "\nIn the model"
            raise refusal(self._model, str(error).rstrip("."), where + _users_line(error)) from error


def _mixed_modes(flags: list[str]) -> Iterator[dict[str, bool]]:
    """Yield few mixes in which any two flags differ, both ways: two for each bit of their positions."""
    for bit in range(max(len(flags) - 1, 0).bit_length()):
        for digit in (0, 1):
            yield {path: (position >> bit) % 2 == digit for position, path in enumerate(flags)}


def _without_grad_modes(recording: Recording) -> str:
    steps = recording.steps.items()
    bare = {name: call_step(step.kind, step.target, step.args, step.kwargs) for name, step in steps}
    return repr((bare, recording.result))


@contextlib.contextmanager
def _kept_as_it_is(model: nn.Module) -> Iterator[Snapshot]:
    snapshot = Snapshot(model)
    python_state = random.getstate()
    numpy_state: Any = np.random.get_state()
    with Undo() as undo:
        undo.add(snapshot.restore)
        undo.add(random.setstate, python_state)
        undo.add(np.random.set_state, numpy_state)
        undo.add(torch.set_rng_state, torch.get_rng_state())
        yield snapshot
        numpy_has_drawn = not all(map(np.array_equal, np.random.get_state(), numpy_state))
        if numpy_has_drawn or random.getstate() != python_state:
            raise refusal(model, "it draws from `random` or `numpy.random`; draw from torch instead")


def _users_line(error: Exception) -> str:
    ours = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(ours):
            return f", at {frame.filename}:{frame.lineno}:\n    {frame.line}"
    return "."


def _first_change(one: Recording, other: Recording) -> str:
    names = [name for name in {**one.steps, **other.steps} if one.steps.get(name) != other.steps.get(name)]
    return f"\nThe first node that differs is {names[0]!r}." if names else ""
