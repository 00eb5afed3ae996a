"""`trace`: from a model to a Network that does the same, or an error that says why not."""

import copy
from typing import Any

import torch
from torch import nn

from graphser._core import Undo, fork_safe_lock, interruptible, signature_of
from graphser._terminal import warn
from graphser.errors import GraphserError, InvalidValueError
from graphser.network import leaves, ops
from graphser.network.capturing import Capture, refusal
from graphser.network.example_runs import Snapshot, as_arguments, difference, tensors_in, trial
from graphser.network.merging import Wiring
from graphser.network.network import Network
from graphser.network.recorder import ModelCall
from graphser.network.scope import mirror
from graphser.network.steps import Step, items_in, nodes_in

_patching = fork_safe_lock()  # Two threads that patch torch at once would restore each other's patches.


@interruptible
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
    if not isinstance(model, nn.Module):
        raise GraphserError(f"trace takes an nn.Module, not a {type(model).__name__}.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise InvalidValueError(
            "trace cannot follow TorchScript. Trace the model as it was before scripting."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise refusal(model, "it has lazy layers that have no weights yet; call it once first")
    if type(model) is Network and leaves.is_leaf(model) and not leaves.has_foreign_hooks(model):
        with torch.inference_mode(False):
            return _copy(model)
    examples = None if example_inputs is None else as_arguments(example_inputs)
    with Undo() as locked, torch.inference_mode(False):
        locked.hold(_patching)
        _check_train(model)
        capture = Capture(model, *_inputs(model, examples))
        net = _assemble(model, capture.wiring(), capture.constants.by_name)
        if examples is not None:
            _compare(model, net, examples)
    if capture.branches_on_grad_mode:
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
            raise refusal(model, f"it overrides `train`, which treats {paths[0]!r} in its own way")


def _inputs(model: nn.Module, examples: tuple[Any, ...] | None) -> tuple[dict[str, Step], ModelCall]:
    """Return the input steps, and a function that calls the model, hooks and all, with their values."""
    parameters = list(signature_of(model.forward).parameters.values())
    by_position = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    by_name = [p.name for p in parameters if p.kind == p.KEYWORD_ONLY]
    for rest in (p.name for p in parameters if p.kind == p.VAR_POSITIONAL):
        if examples is None:
            raise refusal(model, f"its forward takes *{rest}, so example_inputs must say how many")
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


def _assemble(model: nn.Module, wiring: Wiring, constants: dict[str, torch.Tensor]) -> Network:
    if not nodes_in(wiring.result):
        raise refusal(model, "its forward returns no tensor")
    net = Network()
    mirror(model, net, lambda path: True, lambda path, module: leaves.is_leaf(module))
    for step in wiring.steps.values():
        if step.kind == "tensor" and step.target in constants:
            net.register_buffer(step.target, constants[step.target].detach(), persistent=False)
    net._steps, net._result = wiring
    with Undo() as undo:
        undo.add(Snapshot(net).restore)  # until they are copied, the layers are the model's own
        for module in net.modules():
            leaves.keep_hooks(module, portable=True)
        return _copy(net)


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
            raise refusal(model, f"on example_inputs in {mode} mode, {problem}")
