"""`trace`: from a model to a Network that does the same, or an error that says why not."""

import contextlib
import copy
import random
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from graphser._core import signature_of
from graphser.errors import GraphserError
from graphser.network import leaves, ops
from graphser.network.example_runs import Snapshot, as_arguments, difference, tensors_in, trial
from graphser.network.network import Network
from graphser.network.recorder import Recorder
from graphser.network.scope import mirror
from graphser.network.steps import Step, items_in, nodes_in

_Call = Callable[[dict[str, Any]], Any]
_patching = threading.RLock()  # Two threads that patch torch at once would restore each other's patches.


@torch.inference_mode(False)
def trace(
    model: nn.Module, example_inputs: torch.Tensor | tuple[Any, ...] | list[Any] | None = None
) -> Network:
    """Turn a model into a `Network` that computes the same, and loads without the model's source.

    The model is traced with torch.fx and left as it was. Meanwhile other threads should neither use it nor
    draw random numbers.

    Args:
        model: The module to trace.
        example_inputs: The arguments of one call, or a lone tensor. Given these, the Network is compared
            with the model in training and in evaluation mode. An argument that is not a tensor is fixed
            at its value here, or else at its default.

    Returns:
        A Network with copies of the model's tensors, under the same `state_dict` keys.

    Raises:
        GraphserError: The model fails on `example_inputs`, or cannot be traced faithfully, as when it
            branches on an input's value. docs/networks.md lists the causes and their remedies.

    Example:
        >>> graphser.save(graphser.trace(model, (x,)), "model.gser")
    """
    if not isinstance(model, nn.Module):
        raise GraphserError(f"trace takes an nn.Module, not a {type(model).__name__}.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise _refusal(model, "it has lazy layers that have no weights yet; call it once first")
    if type(model) is Network and leaves.is_leaf(model) and not leaves.has_foreign_hooks(model):
        return _copy(model)
    examples = None if example_inputs is None else as_arguments(example_inputs)
    with _patching:
        _check_train(model)
        net = _assemble(model, _record_faithfully(model, *_inputs(model, examples)))
        if examples is not None:
            _compare(model, net, examples)
    return net


def _refusal(model: nn.Module, cause: str, where: str = "") -> GraphserError:
    return GraphserError(
        f"{type(model).__name__} cannot be traced faithfully: {cause}.{where}\n"
        "Change that, or save the model as it is and load it with its source and `trust`."
    )


def _check_train(model: nn.Module) -> None:
    """A Network's `train` sets every module's flag, so the model's own may do no more and no less."""
    if all(leaves.is_portable(module.train) for module in model.modules()):
        return
    for training in (True, False):
        with trial(model):
            nn.Module.train(model, not training)
            snapshot = Snapshot(model)
            model.train(training)
            paths = [path for path, module in model.named_modules() if module.training != training]
            paths += [path for path, _ in snapshot.changes() if path.rpartition(".")[2] != "training"]
        if paths:
            raise _refusal(model, f"it overrides `train`, which treats {paths[0]!r} in its own way")


def _inputs(model: nn.Module, examples: tuple[Any, ...] | None) -> tuple[dict[str, Step], _Call]:
    """Return the input steps, and a function that calls the model, hooks and all, with their values."""
    parameters = list(signature_of(model.forward).parameters.values())
    by_position = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    by_name = [p.name for p in parameters if p.kind == p.KEYWORD_ONLY]
    for rest in (p.name for p in parameters if p.kind == p.VAR_POSITIONAL):
        if examples is None:
            raise _refusal(model, f"its forward takes *{rest}, so example_inputs must say how many")
        by_position += [f"{rest}_{index}" for index in range(len(examples) - len(by_position))]
    known = {p.name: p.default for p in parameters if p.default is not p.empty}
    known |= dict(zip(by_position, examples or ()))
    steps = {
        name: Step("fixed", known[name])
        if name in known and not items_in(known[name], torch.Tensor)
        else Step("input")
        for name in by_position + by_name
    }
    return steps, lambda given: model(*(given[n] for n in by_position), **{n: given[n] for n in by_name})


def _record_faithfully(model: nn.Module, inputs: dict[str, Step], call: _Call) -> Recorder:
    """Record several times, to find what one symbolic run would silently take for a constant."""
    with _kept_as_it_is(model) as snapshot:
        first = _record(Recorder(model), inputs, call)
        for path, value in snapshot.changes():
            if not isinstance(value, fx.Proxy) or path in dict(model.named_buffers(remove_duplicate=False)):
                raise _refusal(model, f"its forward changes the attribute {path!r}")
        again = _record(Recorder(model), inputs, call)
    constants = [list(recorder.constants.values()) for recorder in (first, again)]
    if first.steps != again.steps or first.result != again.result or difference(*constants):
        raise _refusal(model, "it does something else on each call", _first_change(first, again))
    for training in (True, False):
        with _kept_as_it_is(model):
            in_one_mode = _record(Recorder(model, training), inputs, call)
        if _operations(first) != _operations(in_one_mode):
            raise _refusal(model, "it branches on `self.training`", _first_change(first, in_one_mode))
    return first


@contextlib.contextmanager
def _kept_as_it_is(model: nn.Module) -> Iterator[Snapshot]:
    snapshot, python_state, numpy_state = Snapshot(model), random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            yield snapshot
        if random.getstate() != python_state or not all(
            map(np.array_equal, np.random.get_state(), numpy_state)
        ):
            raise _refusal(model, "it draws from `random` or `numpy.random`; draw from torch instead")
    finally:
        snapshot.restore()
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _record(recorder: Recorder, inputs: dict[str, Step], call: _Call) -> Recorder:
    modes = {module: module.training for module in recorder.model.modules()}
    try:
        recorder.record(inputs, call)
    except Exception as error:
        where = f"\nIn the module {recorder.inside[-1]!r}" if recorder.inside[-1] else "\nIn the model"
        raise _refusal(recorder.model, str(error).rstrip("."), where + _users_line(error)) from error
    finally:
        for module, training in modes.items():
            module.training = training
    return recorder


def _users_line(error: Exception) -> str:
    ours = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(ours):
            return f", at {frame.filename}:{frame.lineno}:\n    {frame.line}"
    return "."


def _operations(recorder: Recorder) -> list[Any]:
    """What is called, apart from arithmetic on the training flags alone."""
    flags: set[str] = set()
    for name, step in recorder.steps.items():
        if step.kind == "training" or (step.reads() and flags.issuperset(step.reads())):
            flags.add(name)
    return [step.target for name, step in recorder.steps.items() if name not in flags]


def _first_change(one: Recorder, other: Recorder) -> str:
    names = [name for name in {**one.steps, **other.steps} if one.steps.get(name) != other.steps.get(name)]
    return f"\nThe first node that differs is {names[0]!r}." if names else ""


def _assemble(model: nn.Module, recorder: Recorder) -> Network:
    net = Network()
    mirror(model, net, lambda path: True, lambda path, module: leaves.is_leaf(module))
    for name, tensor in recorder.constants.items():
        net.register_buffer(name, tensor.detach(), persistent=False)
    used = {*nodes_in(recorder.result), *(node for step in recorder.steps.values() for node in step.reads())}
    net._steps = {name: s for name, s in recorder.steps.items() if s.kind != "training" or name in used}
    net._result = recorder.result
    if not nodes_in(net._result):
        raise _refusal(model, "its forward returns no tensor")
    snapshot = Snapshot(net)
    try:
        for module in net.modules():
            leaves.keep_hooks(module, portable=True)
        return _copy(net)
    finally:
        snapshot.restore()


def _copy(net: Network) -> Network:
    """deepcopy refuses computed tensors, such as a pruned layer's weight, unless it is given their copies."""
    computed = {key: t.detach().clone() for key, t in Snapshot(net).tensors.items() if not t.is_leaf}
    return copy.deepcopy(net, computed)


def _compare(model: nn.Module, net: Network, examples: tuple[Any, ...]) -> None:
    def outputs(module: nn.Module, training: bool) -> list[torch.Tensor]:
        with trial(module):
            module.train(training)
            return ops.snapshot(tensors_in(module(*ops.snapshot(examples))))

    for training, mode in ((False, "evaluation"), (True, "training")):
        try:
            expected = outputs(model, training)
        except Exception as error:
            hint = " Batch norm needs a batch of at least two." if training else ""
            raise GraphserError(
                f"The model fails on example_inputs in {mode} mode: {error}.{hint}"
            ) from error
        try:
            problem = difference(expected, outputs(net, training))
        except Exception as error:
            problem = " ".join([str(error), *getattr(error, "__notes__", ())]).rstrip(".")
        if problem:
            raise _refusal(model, f"on example_inputs in {mode} mode, {problem}")
