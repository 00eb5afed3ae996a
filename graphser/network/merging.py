"""Merges the recordings of a model in training and in evaluation mode into one wiring.

The calls of the two are aligned, as a diff aligns lines. A call that both make becomes one step, with a
*choice* for each argument that differs. Any other call becomes a step that is skipped in the other mode.
Each choice and each skipped step follows the mode of one module, whose path is called its `mode_path`. A node
of its own reads that module's `training`. For example, where the path is that of the model itself:

    training          evaluation       merged
    a = self.a(x)     a = self.a(x)    a = self.a(x)
                                       training = self.training
    neg = -a                           neg = -a, when training
                                       b.choice = neg if training else a
    b = self.b(neg)   b = self.b(a)    b = self.b(b.choice)
"""

import difflib
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from graphser._core import join_path
from graphser.network import ops
from graphser.network.recorder import Recording
from graphser.network.steps import Step, Value, Wiring, make_step, nodes_in, substitute, unused_name


def merge_modes(training: Recording, evaluation: Recording, tied: Sequence[str] = ()) -> Wiring:
    """Return wiring that repeats either recording, according to the modes of the modules.

    Args:
        training: The recording with all modules in training mode.
        evaluation: The recording with all in evaluation mode.
        tied: The paths of modules that must all be in one mode, which every difference then follows. With
            none, each follows the module that its `Origin` names: a guess, for the caller to check.
    """
    return _Merger(training, evaluation, tied).merge()


class _Signature(NamedTuple):
    """Holds what two calls must have in common to become one step."""

    label: str
    target: Any
    argument_count: int
    keywords: tuple[str, ...]


class _Side:
    """Holds one of the two recordings while it is merged.

    Attributes:
        calls: The names of its nodes that call something, in order. Only these are aligned.
        merged: For the name of one of its nodes, the value that this has become in the merged wiring.
    """

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.calls = [name for name, step in recording.steps.items() if step.is_call()]
        self.merged: dict[str, Value] = {}

    def signatures(self) -> list[_Signature]:
        """List the signature of each of `calls`."""
        found = []
        for name in self.calls:
            step = self.recording.steps[name]
            label = self.recording.origins[name].label
            found.append(_Signature(label, step.target, len(step.args), tuple(step.kwargs)))
        return found


class _Merger:
    """Aligns the calls of two recordings, and writes the merged steps."""

    def __init__(self, training: Recording, evaluation: Recording, tied: Sequence[str]) -> None:
        self._training = _Side(training)
        self._evaluation = _Side(evaluation)
        self._tied = tied
        self._steps: dict[str, Step] = {}
        # The arguments and the calls of evaluation mode keep their names.
        self._taken_names = {name for name, step in evaluation.steps.items() if step.kind != "tensor"}
        self._added_once: dict[str, Value] = {}  # the tensors, modes and choices, by the text of their steps
        self._skipped_by: dict[str, str] = {}  # for each node that runs in only one mode: its mode path

    def merge(self) -> Wiring:
        """Write the steps for the arguments, for the calls in their order, and for the result."""
        training = self._training
        evaluation = self._evaluation
        for name, step in evaluation.recording.steps.items():
            if step.is_argument():
                self._steps[name] = step
                training.merged[name] = evaluation.merged[name] = Value(name)
        if self._tied:
            self._common_mode_node()  # it refuses mixed modes, which it must do even if no step reads it

        matcher = difflib.SequenceMatcher(a=training.signatures(), b=evaluation.signatures(), autojunk=False)
        for tag, training_start, training_end, evaluation_start, evaluation_end in matcher.get_opcodes():
            training_calls = training.calls[training_start:training_end]
            evaluation_calls = evaluation.calls[evaluation_start:evaluation_end]
            if tag == "equal":
                for training_name, evaluation_name in zip(training_calls, evaluation_calls):
                    self._add_call_of_both(training_name, evaluation_name)
            else:
                for name in training_calls:
                    self._add_call_of_one(training, name)
                for name in evaluation_calls:
                    self._add_call_of_one(evaluation, name)

        result = self._merge_results(training.recording, evaluation.recording)
        return Wiring(self._steps, result)

    def _merge_results(self, training: Recording, evaluation: Recording) -> Any:
        """Return what the Network is to return. A difference follows the module whose mode was read last."""
        mode_path = evaluation.flags_read[-1] if evaluation.flags_read else ""
        return self._merge_nests("output", mode_path, training.result, evaluation.result)

    def _add_call_of_both(self, training_name: str, name: str) -> None:
        """Add one step for a call that both modes make. It gets `name`, which it has in evaluation mode."""
        training_step = self._training.recording.steps[training_name]
        step = self._evaluation.recording.steps[name]
        mode_path = self._evaluation.recording.origins[name].mode_path

        def merged(training_nest: Any, evaluation_nest: Any) -> Any:
            return self._merge_nests(name, mode_path, training_nest, evaluation_nest)

        args = tuple(map(merged, training_step.args, step.args))
        kwargs = {key: merged(training_step.kwargs[key], value) for key, value in step.kwargs.items()}
        grad = merged(training_step.conditions().grad, step.conditions().grad)
        self._steps[name] = make_step(step.kind, step.target, args, kwargs, grad=grad)
        self._training.merged[training_name] = self._evaluation.merged[name] = Value(name)

    def _add_call_of_one(self, side: _Side, name: str) -> None:
        """Add a step for a call that only one mode makes. It is skipped in the other."""
        step = side.recording.steps[name]
        origin = side.recording.origins[name]
        is_training = side is self._training
        when = self._choice(name, origin.mode_path, if_training=is_training, otherwise=not is_training)
        grad = step.conditions().grad
        args = self._translate(side, step.args)
        kwargs = self._translate(side, step.kwargs)
        node = self._take_name(origin.label) if is_training else name
        self._steps[node] = make_step(step.kind, step.target, args, kwargs, when=when, grad=grad)
        self._skipped_by[node] = origin.mode_path
        side.merged[name] = Value(node)

    def _merge_nests(self, for_node: str, mode_path: str, training_nest: Any, evaluation_nest: Any) -> Any:
        """Return one argument of a node, from the form that it has in each recording."""
        if_training = self._translate(self._training, training_nest)
        otherwise = self._translate(self._evaluation, evaluation_nest)
        return self._choice(for_node, mode_path, if_training, otherwise)

    def _translate(self, side: _Side, nest: Any) -> Any:
        """Put the merged nodes in place of a recording's. A tensor gets its step when it is first used."""

        def merged_value(value: Value) -> Value:
            step = side.recording.steps[value.node]
            if step.kind == "tensor":
                return self._add_once(step.target, step)
            return side.merged[value.node]

        return substitute(nest, merged_value)

    def _choice(self, for_node: str, mode_path: str, if_training: Any, otherwise: Any) -> Any:
        """Return an argument of a node that has one of two values, by the mode of the module at `mode_path`.

        If that takes a step, the step is named after `for_node`.
        """
        if _exact_text(if_training) == _exact_text(otherwise):
            return otherwise
        for node in nodes_in((if_training, otherwise)):
            # A node that may be skipped has to be chosen by the mode that skips it, whatever the guess was.
            mode_path = self._skipped_by.get(node, mode_path)
        is_training = self._common_mode_node() if self._tied else self._mode_node(mode_path)
        if if_training is True and otherwise is False:
            return is_training
        choice = Step("function", ops.choose, (is_training, if_training, otherwise))
        return self._add_once(f"{for_node}.choice", choice)

    def _mode_node(self, path: str) -> Value:
        """Return the node that tells whether the module at a path is in training mode."""
        return self._add_once(join_path(path, "training"), Step("training", path))

    def _common_mode_node(self) -> Value:
        """Return the node that tells the one mode of the tied modules, and fails if theirs differ."""
        modes = {path: self._mode_node(path) for path in self._tied}
        return self._add_once("common_mode", Step("function", ops.common_mode, (modes,)))

    def _add_once(self, label: str, step: Step) -> Value:
        """Add a step under its label, or a free name like it, unless an equal step is there already."""
        key = _exact_text(step)
        if key not in self._added_once:
            node = self._take_name(label)
            self._steps[node] = step
            self._added_once[key] = Value(node)
        return self._added_once[key]

    def _take_name(self, label: str) -> str:
        name = unused_name(label, self._taken_names)
        self._taken_names.add(name)
        return name


# Checking a merge, or one recording against another.


class _Call(NamedTuple):
    """Describes a call by what it does. Its arguments refer to earlier calls by number, and not by name."""

    target: Any
    arguments: str
    grad: bool | None


class _Behaviour(NamedTuple):
    """Describes what some steps do, with the modules in given modes."""

    calls: list[_Call]
    result: str


def do_the_same(one: Wiring | Recording, other: Wiring | Recording, in_training: Container[str]) -> bool:
    """Tell whether two sets of steps make the same calls and return the same, however their nodes are named.

    `in_training` has the paths of the modules that are in training mode.
    """
    return _behaviour(one, in_training) == _behaviour(other, in_training)


def _behaviour(wiring: Wiring | Recording, in_training: Container[str]) -> _Behaviour:
    """Go through the steps as a run would. Decide modes and choices, and only note the other calls."""
    calls: list[_Call] = []
    values: dict[str, Any] = {}  # for each node: its value if the modes decide it, or else a token for that

    def resolve(nest: Any) -> Any:
        return substitute(nest, lambda value: values[value.node])

    for name, step in wiring.steps.items():
        conditions = step.conditions()
        if step.is_argument():
            values[name] = Value(f"input {name}")
        elif step.kind == "tensor":
            values[name] = Value(f"tensor {step.target}")
        elif step.kind == "training":
            values[name] = step.target in in_training
        elif step.target is ops.choose:
            values[name] = ops.choose(*resolve(step.args))
        elif resolve(conditions.when):
            values[name] = Value(f"call {len(calls)}")
            arguments = _exact_text(resolve((step.args, step.kwargs)))
            calls.append(_Call(step.target, arguments, resolve(conditions.grad)))
        else:
            values[name] = None
    return _Behaviour(calls, _exact_text(resolve(wiring.result)))


def _exact_text(nest: Any) -> str:
    """Return a text to compare arguments by. Unlike `==`, it tells 1 from 1.0, and takes NaN for NaN."""
    return repr(nest)
