"""Joins what a model does in training and in evaluation mode into one list of steps.

A call that both modes make becomes one step, with a choice for each argument that differs. Any other call
becomes a step that is skipped in the other mode.
"""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from graphser.network import ops
from graphser.network.steps import Step, Value, call_step, nodes_in, substitute, unused_name


class Origin(NamedTuple):
    """Where in `forward` a step came from."""

    label: str  # its name, without the number of a repeated call
    flag: str  # the path of the module whose `training` most likely led to it


class Recording(NamedTuple):
    """What a model does with each of its modules in one given mode."""

    steps: dict[str, Step]
    result: Any
    origins: dict[str, Origin]
    flags_read: list[str]  # the paths of the modules whose `training` was read, in the order of reading


class Wiring(NamedTuple):
    """The steps and the result of a Network."""

    steps: dict[str, Step]
    result: Any


def merge_modes(training: Recording, evaluation: Recording, tied: Sequence[str] = ()) -> Wiring:
    """Return wiring that repeats either recording, according to the modes of the modules.

    Each difference follows the flag that its `Origin` names, which is a guess for the caller to check. With
    `tied` modules there is no guess: they must all be in one mode, and every difference follows that.
    """
    return _Merge(training, evaluation, tied).wiring()


def calls_made(wiring: Wiring | Recording, modes: Mapping[str, bool]) -> list[Any]:
    """List the calls that run in these modes, and then the result, with no regard to the names of nodes."""
    calls: list[Any] = []
    values: dict[str, Any] = {}

    def resolved(nest: Any) -> Any:
        return substitute(nest, lambda value: values[value.node])

    for name, step in wiring.steps.items():
        when, grad = map(resolved, step.conditions())
        if step.kind == "training":
            values[name] = modes[step.target]
        elif not _is_call(step):
            values[name] = Value(f"tensor {step.target}" if step.kind == "tensor" else f"input {name}")
        elif step.target is ops.choose:
            values[name] = ops.choose(*resolved(step.args))
        elif when:
            values[name] = Value("call", len(calls))
            calls.append((step.target, _exactly(resolved((step.args, step.kwargs))), grad))
        else:
            values[name] = None
    return [*calls, _exactly(resolved(wiring.result))]


def _is_call(step: Step) -> bool:
    return step.kind in ("module", "function")


def _exactly(nest: Any) -> str:
    """Return a form to compare arguments by. Unlike `==`, it tells 1 from 1.0, and takes NaN for NaN."""
    return repr(nest)


class _Side:
    """One of the two recordings, while it is merged."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.calls = [name for name, step in recording.steps.items() if _is_call(step)]
        self.merged: dict[str, Value] = {}  # by the name that a node has in the recording

    def signatures(self) -> list[Any]:
        """List what each call must have in common with one of the other side, to be merged with it."""
        steps, origins = self.recording.steps, self.recording.origins
        return [
            (origins[name].label, steps[name].target, len(steps[name].args), *steps[name].kwargs)
            for name in self.calls
        ]


class _Merge:
    """Aligns the calls of two recordings, as a diff aligns lines, and writes the merged steps."""

    def __init__(self, training: Recording, evaluation: Recording, tied: Sequence[str]) -> None:
        self._training = _Side(training)
        self._evaluation = _Side(evaluation)
        self._tied = tied
        self._steps: dict[str, Step] = {}
        # The inputs and the calls of evaluation mode keep their names.
        self._taken = {name for name, step in evaluation.steps.items() if step.kind != "tensor"}
        self._shared: dict[str, Value] = {}  # the steps that are added only once
        self._skipped_by: dict[str, str] = {}  # for each node that runs in one mode: the flag that decides

    def wiring(self) -> Wiring:
        training, evaluation = self._training, self._evaluation
        for name, step in evaluation.recording.steps.items():
            if step.kind in ("input", "fixed"):
                self._steps[name] = step
                training.merged[name] = evaluation.merged[name] = Value(name)
        if self._tied:
            self._flag("")  # its check is due even if nothing differs

        matcher = difflib.SequenceMatcher(a=training.signatures(), b=evaluation.signatures(), autojunk=False)
        for tag, start, end, other_start, other_end in matcher.get_opcodes():
            in_training = training.calls[start:end]
            in_evaluation = evaluation.calls[other_start:other_end]
            if tag == "equal":
                for names in zip(in_training, in_evaluation):
                    self._add_for_both(*names)
                continue
            for name in in_training:
                self._add_for_one(training, name)
            for name in in_evaluation:
                self._add_for_one(evaluation, name)

        results = [self._renamed(side, side.recording.result) for side in (training, evaluation)]
        last_flag = ["", *evaluation.recording.flags_read][-1]
        result = self._choice("output", last_flag, *results)
        return Wiring(self._steps, result)

    def _add_for_both(self, training_name: str, name: str) -> None:
        flag = self._evaluation.recording.origins[name].flag

        def either(if_training: Any, otherwise: Any) -> Any:
            if_training = self._renamed(self._training, if_training)
            otherwise = self._renamed(self._evaluation, otherwise)
            return self._choice(name, flag, if_training, otherwise)

        other = self._training.recording.steps[training_name]
        step = self._evaluation.recording.steps[name]
        args = tuple(map(either, other.args, step.args))
        kwargs = {key: either(other.kwargs[key], value) for key, value in step.kwargs.items()}
        grad = either(other.conditions().grad, step.conditions().grad)
        self._steps[name] = call_step(step.kind, step.target, args, kwargs, grad=grad)
        self._training.merged[training_name] = self._evaluation.merged[name] = Value(name)

    def _add_for_one(self, side: _Side, name: str) -> None:
        step = side.recording.steps[name]
        label, flag = side.recording.origins[name]
        is_training = side is self._training
        when = self._choice(name, flag, is_training, not is_training)
        args, kwargs = self._renamed(side, (step.args, step.kwargs))
        node = self._new_name(label) if is_training else name
        self._steps[node] = call_step(step.kind, step.target, args, kwargs, when, step.conditions().grad)
        self._skipped_by[node] = flag
        side.merged[name] = Value(node)

    def _renamed(self, side: _Side, nest: Any) -> Any:
        """Put the merged nodes in place of a recording's. A tensor gets its step when it is first used."""

        def merged(value: Value) -> Value:
            step = side.recording.steps[value.node]
            return self._shared_step(step.target, step) if step.kind == "tensor" else side.merged[value.node]

        return substitute(nest, merged)

    def _choice(self, user: str, flag: str, if_training: Any, otherwise: Any) -> Any:
        """Return an argument for the node `user` that has one of two values, according to a flag."""
        if _exactly(if_training) == _exactly(otherwise):
            return otherwise
        for node in nodes_in((if_training, otherwise)):
            flag = self._skipped_by.get(node, flag)  # which is surer than a guess
        mode = self._flag(flag)
        if if_training is True and otherwise is False:
            return mode
        choice = Step("function", ops.choose, (mode, if_training, otherwise))
        return self._shared_step(f"{user}.choice", choice)

    def _flag(self, path: str) -> Value:
        """Return the node that tells whether a module is in training mode."""
        if not self._tied:
            return self._own_flag(path)
        modes = {each: self._own_flag(each) for each in self._tied}
        return self._shared_step("common_mode", Step("function", ops.common_mode, (modes,)))

    def _own_flag(self, path: str) -> Value:
        return self._shared_step(f"{path}.training".lstrip("."), Step("training", path))

    def _shared_step(self, name: str, step: Step) -> Value:
        """Add a step under this name or a free one like it, unless an equal step is there already."""
        key = _exactly(step)
        if key not in self._shared:
            node = self._new_name(name)
            self._steps[node] = step
            self._shared[key] = Value(node)
        return self._shared[key]

    def _new_name(self, label: str) -> str:
        name = unused_name(label, self._taken)
        self._taken.add(name)
        return name
