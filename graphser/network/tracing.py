"""`trace`: turns a model into a Network that does the same, or says why it cannot.

1. Record the model with all modules in evaluation mode, and with all in training mode (`recorder.py`). Each
   mode is recorded twice, to see that it does the same again, and once more under `no_grad`.
2. Merge the two into one wiring (`merging.py`). That guesses which module's `training` flag each difference
   follows.
3. Check the guess against recordings in mixed modes. If it fails, merge again with the modes tied: the
   Network then insists that all modules whose flags were read are in one mode.
4. Build the Network from the wiring and from copies of the model's layers and tensors.
5. Run both on the example inputs, in both modes, and compare their outputs.
"""

import contextlib
import copy
import random
import traceback
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.fx.proxy import TraceError

from graphser._core import Undo, fork_safe_lock, interruptible, signature_of, undoing_member_changes
from graphser._recursion import explains_recursion_error
from graphser._terminal import warn
from graphser.errors import GraphserError, InvalidValueError
from graphser.network import leaves
from graphser.network.example_runs import (
    SavedAttributes,
    as_arguments,
    describe_difference,
    trial_outputs,
    trial_run,
)
from graphser.network.merging import do_the_same, merge_modes
from graphser.network.network import Network
from graphser.network.recorder import Arguments, Constants, Recorder, Recording
from graphser.network.scope import module_at, share_members
from graphser.network.steps import Step, Wiring, items_in, make_step, nodes_in

_patching = fork_safe_lock()  # Two threads that patch torch at once would restore each other's patches.


@interruptible
@explains_recursion_error
def trace(
    model: nn.Module, example_inputs: torch.Tensor | tuple[Any, ...] | list[Any] | None = None
) -> Network:
    """Turn a model into a `Network` that computes the same, and loads without the model's source.

    The model is traced in training and in evaluation mode, so `forward` may branch on `self.training`. It
    is left as it was. Meanwhile other threads should neither use it nor draw random numbers.

    Args:
        model: The module to trace.
        example_inputs: The arguments of one call, or a lone tensor. Given these, the Network is compared
            with the model in training and in evaluation mode; without them, a warning says that it is
            unchecked. An argument that is not a tensor is fixed at its value here, or else at its default.

    Returns:
        A Network with copies of the model's tensors, under the same `state_dict` keys.

    Raises:
        GraphserError: The model fails on `example_inputs`, or cannot be traced faithfully, as when it
            branches on an input's value. docs/reference/networks.md lists the causes and their remedies.

    Example:
        >>> graphser.save(graphser.trace(model, (x,)), "model.gser")
    """
    _check_model(model)
    if type(model) is Network and leaves.is_leaf(model) and not leaves.has_user_hooks(model):
        with torch.inference_mode(False):
            return _deep_copy(model)

    examples = None if example_inputs is None else as_arguments(example_inputs)
    with Undo() as locked, torch.inference_mode(False):
        locked.hold(_patching)
        _check_train_method(model)
        tracer = _Tracer(model, _argument_steps(model, examples))
        wiring = tracer.find_wiring()
        net = _build_network(model, wiring, tracer.constants.by_name)
        if examples is not None:
            _compare_outputs(model, net, examples)

    if tracer.branches_on_grad_mode:
        warn(
            f"{type(model).__name__} takes another path under `torch.no_grad()`. The Network always takes "
            "the one for gradients. Check that both compute the same."
        )
    if examples is None:
        warn(
            f"The traced {type(model).__name__} is unchecked, and tracing cannot see all that Python code "
            "does. Pass example_inputs=(x,) to have it compared with the model."
        )
    return net


def _refusal(model: nn.Module, cause: str, where: str = "") -> GraphserError:
    """Make the error that says why a model cannot be traced."""
    return GraphserError(
        f"{type(model).__name__} cannot be traced faithfully: {cause}.{where}\n"
        "Change that, or save the model as it is and load it with its source and `trust`."
    )


# Before the first recording.


def _check_model(model: nn.Module) -> None:
    """Refuse what is no module, and what has no Python code to follow or no weights to copy."""
    if not isinstance(model, nn.Module):
        raise GraphserError(f"trace takes an nn.Module, not a {type(model).__name__}.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise InvalidValueError(
            "trace cannot follow TorchScript. Trace the model as it was before scripting."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise _refusal(model, "it has lazy layers that have no weights yet; call it once first")


def _check_train_method(model: nn.Module) -> None:
    """Refuse a model whose `train` does more or less than a Network's, which sets every module's flag."""
    if not any(leaves.needs_source(module.train) for module in model.modules()):
        return
    for training in (True, False):
        with trial_run(model):
            nn.Module.train(model, not training)
            saved = SavedAttributes(model)
            model.train(training)
            left_out = [path for path, module in model.named_modules() if module.training != training]
            changed = [path for path, _ in saved.changes() if path.rpartition(".")[2] != "training"]
        if paths := left_out + changed:
            raise _refusal(model, f"it overrides `train`, which treats {paths[0]!r} in its own way")


def _argument_steps(model: nn.Module, examples: tuple[Any, ...] | None) -> Arguments:
    """Make a step for each argument of `forward`: an input, unless its example or default holds no tensor."""
    positional_names = []
    keyword_names = []
    known_values = {}
    for name, parameter in signature_of(model.forward).parameters.items():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            positional_names.append(name)
        elif parameter.kind == parameter.KEYWORD_ONLY:
            keyword_names.append(name)
        elif parameter.kind == parameter.VAR_POSITIONAL:
            if examples is None:
                raise _refusal(model, f"its forward takes *{name}, so example_inputs must say how many")
            count = len(examples) - len(positional_names)
            positional_names += [f"{name}_{index}" for index in range(count)]
        if parameter.default is not parameter.empty:
            known_values[name] = parameter.default
    known_values.update(zip(positional_names, examples or ()))

    def step_for(name: str) -> Step:
        if name in known_values and not items_in(known_values[name], torch.Tensor):
            return Step("fixed", known_values[name])
        return Step("input")

    return Arguments(
        positional={name: step_for(name) for name in positional_names},
        keyword={name: step_for(name) for name in keyword_names},
    )


# Steps 1 to 3: finding the wiring.


class _Tracer:
    """Records a model as often as it takes to find wiring that is right in every mode.

    Throughout, `in_training` has the paths of the modules that are in training mode for a recording.

    Attributes:
        constants: The tensors that the wiring uses, other than parameters and buffers.
        branches_on_grad_mode: Whether the model makes other calls under `torch.no_grad()`. The wiring
            has those that it makes with gradients on.
    """

    def __init__(self, model: nn.Module, arguments: Arguments) -> None:
        self._model = model
        self._arguments = arguments
        self.constants = Constants(model)
        self.branches_on_grad_mode = False

    def find_wiring(self) -> Wiring:
        """Record and merge both modes. Each module follows its own flag, if mixed modes bear that out."""
        every_path = {path for path, _ in self._model.named_modules()}
        evaluation = self._record_and_check(in_training=set())
        training = self._record_and_check(in_training=every_path)

        wiring = merge_modes(training, evaluation)
        flag_paths = list(dict.fromkeys(evaluation.flags_read + training.flags_read))
        # If one flag decides whether another is read, some mix of the two runs code that was never seen.
        are_independent = set(training.flags_read) == set(evaluation.flags_read)
        mixes = _mixed_modes(flag_paths)
        if are_independent and all(self._matches_model(wiring, flag_paths, mix) for mix in mixes):
            return wiring
        return merge_modes(training, evaluation, tied=flag_paths)

    def _record_and_check(self, in_training: Container[str]) -> Recording:
        """Record one mode, and refuse a model that would do something else in a later call."""
        model = self._model
        with _undoing_side_effects(model) as saved:
            first = self._record(in_training)
            for path, value in saved.changes():
                # A kept activation does no harm unless it is read again, which the second recording finds.
                is_activation = isinstance(value, fx.Proxy)
                if not is_activation or path in dict(model.named_buffers(remove_duplicate=False)):
                    raise _refusal(model, f"its forward changes the attribute {path!r}")
            second = self._record(in_training)
        if not do_the_same(first, second, in_training):
            raise _refusal(model, "it does something else on each call", _first_difference(first, second))
        return self._mark_enable_grad_steps(first, in_training)

    def _matches_model(self, wiring: Wiring, flag_paths: list[str], in_training: Container[str]) -> bool:
        """Tell whether the model, in a mix of modes, reads these flags and does what the wiring does."""
        recording = self._try_to_record(in_training)
        if recording is None:
            return False
        recording = self._mark_enable_grad_steps(recording, in_training)
        return set(recording.flags_read) == set(flag_paths) and do_the_same(wiring, recording, in_training)

    def _mark_enable_grad_steps(self, recording: Recording, in_training: Container[str]) -> Recording:
        """Return the recording with `grad=True` on each step that `forward` runs under `torch.enable_grad()`.

        Such a block cannot be seen in `recording`, which was made with gradients on. So record once more
        with gradients off, and see which steps have them all the same. If that recording makes other calls,
        only set `branches_on_grad_mode`.
        """
        under_no_grad = self._try_to_record(in_training, grad_enabled=False)
        if under_no_grad is None or _text_without_grad(under_no_grad) != _text_without_grad(recording):
            self.branches_on_grad_mode = True
            return recording
        steps = dict(recording.steps)
        for name, step in under_no_grad.steps.items():
            if not step.conditions().grad:
                continue
            if recording.steps[name].no_grad:
                # It has gradients just when its caller has none, which a step's grad mode cannot express.
                self.branches_on_grad_mode = True
            steps[name] = step
        return recording._replace(steps=steps)

    def _try_to_record(self, in_training: Container[str], grad_enabled: bool = True) -> Recording | None:
        """Make one recording that leaves the model as it was, or return None if it is refused."""
        try:
            with _undoing_side_effects(self._model):
                return self._record(in_training, grad_enabled)
        except GraphserError:
            return None

    def _record(self, in_training: Container[str], grad_enabled: bool = True) -> Recording:
        """Make one recording. Any error becomes a refusal that names the module and the line."""
        recorder = Recorder(self._model, self.constants, grad_enabled)
        try:
            return recorder.record(self._arguments, in_training)
        except Exception as error:
            where = _describe_place(recorder.running[-1], error)
            cause = str(error) if isinstance(error, TraceError) else f"{type(error).__name__}: {error}"
            raise _refusal(self._model, cause.rstrip("."), where) from error


def _mixed_modes(flag_paths: list[str]) -> Iterator[set[str]]:
    """Yield a few sets of modules to put in training mode. Of any two, each is in some set without the other.

    Any two positions in the list differ in some bit. So each bit gives two sets: the paths in whose position
    it is 0, and those in whose position it is 1.
    """
    last_position = max(len(flag_paths) - 1, 0)
    for bit in range(last_position.bit_length()):
        for digit in (0, 1):
            yield {path for position, path in enumerate(flag_paths) if (position >> bit) % 2 == digit}


@contextlib.contextmanager
def _undoing_side_effects(model: nn.Module) -> Iterator[SavedAttributes]:
    """Put the model's attributes and the random generators back after a block of recordings.

    A model that draws from a generator other than torch's is refused: the number would become a constant.
    """
    saved = SavedAttributes(model)
    python_state = random.getstate()
    numpy_state: Any = np.random.get_state()
    with Undo() as undo:
        undo.add(saved.restore)
        undo.add(random.setstate, python_state)
        undo.add(np.random.set_state, numpy_state)
        undo.add(torch.set_rng_state, torch.get_rng_state())
        yield saved
        numpy_has_drawn = not all(map(np.array_equal, np.random.get_state(), numpy_state))
        if numpy_has_drawn or random.getstate() != python_state:
            raise _refusal(model, "it draws from `random` or `numpy.random`; draw from torch instead")


def _text_without_grad(recording: Recording) -> str:
    """Return a text that two recordings share if they differ only in the grad modes of their steps."""
    steps = {}
    for name, step in recording.steps.items():
        steps[name] = make_step(step.kind, step.target, step.args, step.kwargs)
    return repr(Wiring(steps, recording.result))


def _describe_place(module_path: str, error: Exception) -> str:
    """Say in which module an error arose, and at which line of the user's code."""
    module = f"the module {module_path!r}" if module_path else "the model"
    library_folders = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(library_folders):
            return f"\nIn {module}, at {frame.filename}:{frame.lineno}:\n    {frame.line}"
    return f"\nIn {module}."


def _first_difference(one: Recording, other: Recording) -> str:
    """Name the first node in which two recordings differ, if there is one."""
    for name in one.steps | other.steps:
        if repr(one.steps.get(name)) != repr(other.steps.get(name)):  # as text, NaN equals NaN
            return f"\nThe first node that differs is {name!r}."
    return ""


# Steps 4 and 5: building the Network, and checking it.


def _build_network(model: nn.Module, wiring: Wiring, constants: dict[str, torch.Tensor]) -> Network:
    """Make a Network with this wiring, and with copies of the model's leaves and tensors at their paths."""
    if not nodes_in(wiring.result):
        raise _refusal(model, "its forward returns no tensor")
    net = Network()
    net._steps = wiring.steps
    net._result = wiring.result
    share_members(model, net, is_whole=lambda path: leaves.is_leaf(module_at(model, path)))
    for step in wiring.steps.values():
        if step.kind == "tensor" and step.target in constants:
            net.register_buffer(step.target, constants[step.target].detach(), persistent=False)
    # The user's hooks have become steps, so the copies go without them. The model's own layers keep them.
    with undoing_member_changes(net.modules()):
        for module in net.modules():
            leaves.drop_hooks(module, leaves.needs_source)
        return _deep_copy(net)


def _deep_copy(net: Network) -> Network:
    """Copy a Network. `deepcopy` refuses a computed tensor, like a pruned weight, unless its memo has it."""
    tensors = SavedAttributes(net).tensors.values()
    memo = {id(tensor): tensor.detach().clone() for tensor in tensors if not tensor.is_leaf}
    return copy.deepcopy(net, memo)


def _compare_outputs(model: nn.Module, net: Network, examples: tuple[Any, ...]) -> None:
    """Refuse the model unless the Network gives its outputs, in both modes and under the same seed."""
    for mode in ("evaluation", "training"):
        training = mode == "training"
        try:
            expected = trial_outputs(model, examples, training=training)
        except Exception as error:
            hint = " Batch norm needs a batch of at least two." if training else ""
            raise GraphserError(
                f"The model fails on example_inputs in {mode} mode: {error}.{hint}"
            ) from error
        try:
            problem = describe_difference(expected, trial_outputs(net, examples, training=training))
        except Exception as error:
            notes = getattr(error, "__notes__", ())  # one names the node
            problem = " ".join([str(error), *notes]).rstrip(".")
        if problem:
            raise _refusal(model, f"on example_inputs in {mode} mode, {problem}")
