"""`batchnorm="fold"`: merges each batch norm into the layer before it, where that keeps the outputs.

With fixed statistics, a batch norm scales and shifts each channel. A convolution or Linear that feeds it can
do the same through its own weight and bias. But then everyone who uses that layer sees the change. So:

1. Make the batch norms const, so that they use their statistics in either mode.
2. Watch each model run on its example, to learn which layer feeds each batch norm, and what else touches that
   layer's output and the tensors of the two. The model need not be traceable.
3. Merge each batch norm that has no obstacle, and turn it into an Identity. The others stay const.
4. Run each model again, and compare its outputs with those from before.

In this file, a *layer* is a convolution or a Linear.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.utils._python_dispatch import TorchDispatchMode

from graphser._core import RECORDING, Undo, own_tensors, undoing_member_changes
from graphser._terminal import warn
from graphser.errors import RestoreError
from graphser.network import ops
from graphser.network.example_runs import (
    describe_difference,
    has_plain_memory,
    tensors_in,
    trial_outputs,
    trial_run,
)
from graphser.network.steps import items_in
from graphser.rewrite.targets import Target, find_targets, holders_outside
from graphser.transforms import batchnorm, modes
from graphser.transforms.patterns import Index

_CONVS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_FOLDABLE = nn.Linear, *_CONVS
_WATCHED = nn.Linear, _ConvNd, _BatchNorm


def fold(index: Index, names: list[str], example_inputs: Any) -> None:
    """Fold the named batch norms in place. Those that cannot be folded become const, with one warning."""
    norms = {name: index.modules[name] for name in names}
    with torch.inference_mode(False):  # tensors made in inference mode have no version, and cannot train
        for norm in norms.values():
            if batchnorm.has_statistics(norm):
                modes.set_mode(norm, "const")

        targets = find_targets(index, example_inputs, is_relevant=lambda module: module in norms.values())
        flow = _DataFlow()
        outputs_before = [_observe(target, flow) for target in targets]

        sharing = _find_sharing(index, targets)
        obstacles = {name: _find_obstacle(norm, flow, sharing) for name, norm in norms.items()}
        for name, norm in norms.items():
            if obstacles[name] is None:
                (layer,) = flow.layers_before(norm)
                _merge(layer, norm)
                batchnorm.remove(norm)

        for target, expected in zip(targets, outputs_before):
            _check_outputs(target, expected)

    if reasons := [f"  {name}: {obstacle}" for name, obstacle in obstacles.items() if obstacle]:
        warn("These batch norms cannot be folded. Those that keep statistics are const instead:", *reasons)


# Watching a model run.


class _TensorState(NamedTuple):
    """Tells a tensor from another view of its memory, and from itself after a write in place."""

    shape: torch.Size
    strides: tuple[int, ...]
    version: int


def _state_of(tensor: torch.Tensor) -> _TensorState:
    return _TensorState(tensor.shape, tensor.stride(), tensor._version)


def _memory_of(tensor: torch.Tensor) -> StorageWeakRef | None:
    """Return a key that a tensor and its views share, or None for a sparse or lazy tensor.

    The key keeps no data alive. Unlike an address, it does not pass to a later tensor once this one is freed.
    """
    return StorageWeakRef(tensor.untyped_storage()) if has_plain_memory(tensor) else None


@dataclass
class _LayerOutput:
    """Says what became of the output of one call of a layer."""

    layer: nn.Module
    state: _TensorState  # as the layer returned it
    readers: set[nn.Module | None] = field(default_factory=set)  # None is code outside the watched modules
    outlives_the_run: bool = False  # because the model returns it or keeps it


@dataclass
class _DataFlow:
    """Holds what was seen in one or several runs.

    Attributes:
        outputs: For each layer, the output of each of its calls.
        inputs: For each batch norm, the input of each of its calls: a layer's output just as that returned
            it, or None for anything else.
        read_directly: The layers and batch norms whose tensors were used outside their own calls.
    """

    outputs: dict[nn.Module, list[_LayerOutput]] = field(default_factory=lambda: defaultdict(list))
    inputs: dict[nn.Module, list[_LayerOutput | None]] = field(default_factory=lambda: defaultdict(list))
    read_directly: set[nn.Module] = field(default_factory=set)

    def include(self, other: "_DataFlow") -> None:
        """Add what was seen in another run."""
        for layer, outputs in other.outputs.items():
            self.outputs[layer] += outputs
        for norm, inputs in other.inputs.items():
            self.inputs[norm] += inputs
        self.read_directly |= other.read_directly

    def layers_before(self, norm: nn.Module) -> set[nn.Module]:
        """Return the layers whose outputs went straight into a batch norm."""
        return {output.layer for output in self.inputs[norm] if output is not None}


class _Watcher(TorchDispatchMode):
    """Notes the data flow of one run in `flow`.

    Hooks on the layers and batch norms tell which of them is running. As a dispatch mode, the watcher also
    sees every operation on a tensor, and knows the tensor by its memory.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.flow = _DataFlow()
        self._watched = [module for module in model.modules() if isinstance(module, _WATCHED)]
        self._running: list[nn.Module | None] = [None]  # the innermost last; None is all other code
        self._output_in: dict[StorageWeakRef | None, _LayerOutput] = {}
        self._owner_of: dict[StorageWeakRef | None, nn.Module] = {}
        for module in self._watched:
            for tensor in own_tensors(module):
                self._owner_of[_memory_of(tensor)] = module

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the block. It must keep the model's outputs, which are known by being alive at its end."""
        with undoing_member_changes(self._watched), Undo() as undo:
            for module in self._watched:
                module.register_forward_pre_hook(self._before_call, with_kwargs=True)
                module.register_forward_hook(self._after_call, prepend=True, always_call=True)
            undo.enter_mode(self)
            yield
        for memory, output in self._output_in.items():
            output.outlives_the_run = memory is None or not memory.expired()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reader = self._running[-1]
        for tensor in items_in((args, kwargs), torch.Tensor):
            memory = _memory_of(tensor)
            if memory in self._output_in:
                self._output_in[memory].readers.add(reader)
            owner = self._owner_of.get(memory)
            if owner is not None and owner is not reader:
                self.flow.read_directly.add(owner)
        return func(*args, **(kwargs or {}))

    def _before_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._running.append(module)
        tensors = items_in((args, kwargs), torch.Tensor)
        if isinstance(module, _BatchNorm) and tensors:
            self.flow.inputs[module].append(self._as_layer_output(tensors[0]))

    def _after_call(self, module: nn.Module, args: Any, result: Any) -> None:
        if self._running[-1] is module:  # `_before_call` has not run if an earlier pre-hook failed
            self._running.pop()
        if not isinstance(module, _BatchNorm) and isinstance(result, torch.Tensor):
            output = _LayerOutput(module, _state_of(result))
            self._output_in[_memory_of(result)] = output
            self.flow.outputs[module].append(output)

    def _as_layer_output(self, tensor: torch.Tensor) -> _LayerOutput | None:
        """Return the layer's output that a tensor is. A view of one, or one overwritten, gives None too."""
        output = self._output_in.get(_memory_of(tensor))
        if output is None or output.state != _state_of(tensor):
            return None
        return output


def _observe(target: Target, flow: _DataFlow) -> list[torch.Tensor]:
    """Watch a model in both modes, add what is seen to `flow`, and return its outputs in evaluation mode."""
    name = target.name or "the model"
    try:
        outputs = _watch_run(target, flow, training=False)
    except Exception as error:
        raise RestoreError(f"fold: {name} fails on example_inputs: {error}") from error
    if not outputs:
        raise RestoreError(f"fold: {name} returns no tensor by which to check the result.")
    # Dropout and auxiliary heads show only in training mode. That run may fail for want of labels, or of a
    # larger batch, and then it does not count.
    with contextlib.suppress(Exception):
        _watch_run(target, flow, training=True)
    return outputs


def _watch_run(target: Target, flow: _DataFlow, *, training: bool) -> list[torch.Tensor]:
    """Watch one trial run. If it succeeds, add what was seen to `flow`, and return the outputs."""
    watcher = _Watcher(target.model)
    with trial_run(target.model), watcher.watching():
        target.model.train(training)
        outputs = tensors_in(target.model(*ops.snapshot(target.example)))
    flow.include(watcher.flow)
    return outputs


# Deciding what may be folded.


class _Sharing(NamedTuple):
    """Says what the loaded object holds in several places, whether or not a run shows it."""

    tensor_counts: Counter[StorageWeakRef | None]  # how many parameters and buffers lie in each memory
    holders_outside: dict[int, list[str]]  # for the id of a module or parameter: who else holds it


def _find_sharing(index: Index, targets: list[Target]) -> _Sharing:
    tensors = [tensor for module in index.modules.values() for tensor in own_tensors(module)]
    return _Sharing(Counter(map(_memory_of, tensors)), holders_outside(index, targets))


def _find_obstacle(norm: nn.Module, flow: _DataFlow, sharing: _Sharing) -> str | None:
    """Say why folding this batch norm could change an output, or return None if it cannot."""
    if not batchnorm.has_statistics(norm):
        return "it keeps no statistics"
    if not batchnorm.is_plain(norm) or _is_hooked_or_parametrized(norm):
        return "it has a hook, a parametrization or a forward of its own"
    if not flow.inputs[norm]:
        return "example_inputs do not reach it"
    if None in flow.inputs[norm]:
        return "its input does not come straight from a convolution or Linear"
    if len(flow.layers_before(norm)) > 1:
        return "it follows more than one layer"

    (layer,) = flow.layers_before(norm)
    outputs = flow.outputs[layer]
    if not _is_plain_layer(layer) or _is_hooked_or_parametrized(layer):
        return "the layer before has a hook, a parametrization or a forward of its own"
    # A batch norm scales dimension 1. The layer's channels lie there only if its output has as many
    # dimensions as its weight: not so for a Linear on (batch, time, features), or a convolution on no batch.
    if any(len(output.state.shape) != layer.get_parameter("weight").ndim for output in outputs):
        return "the outputs of the layer before do not lie along dimension 1"
    if any(norm not in output.readers for output in outputs):
        return "the layer before is also called without it"
    if any(output.readers != {norm} or output.outlives_the_run for output in outputs):
        return "the output of the layer before is also used elsewhere"

    if any(sharing.tensor_counts[_memory_of(parameter)] > 1 for parameter in layer.parameters()):
        return "the layer before has a tied weight or bias"
    for member in (layer, norm, *layer.parameters()):
        if holders := sharing.holders_outside.get(id(member)):
            return f"it or the layer before is shared with {holders[0]!r}, which example_inputs do not run"
    if flow.read_directly & {layer, norm}:
        return "its tensors, or those of the layer before, are read directly"
    return None


def _is_plain_layer(layer: nn.Module) -> bool:
    """Tell whether a layer computes with torch's own code, and with an ordinary parameter as its weight."""

    def code_of(cls: type) -> list[Any]:
        return [getattr(cls, name, None) for name in ("forward", "_conv_forward")]

    has_torchs_code = code_of(type(layer)) in map(code_of, _FOLDABLE) and "forward" not in vars(layer)
    return has_torchs_code and type(layer._parameters.get("weight")) is nn.Parameter


def _is_hooked_or_parametrized(module: nn.Module) -> bool:
    """Tell whether a module has a parametrization, or any hook but the one that makes it const."""
    pre_hooks = [hook for hook in module._forward_pre_hooks.values() if hook is not modes.const]
    has_hooks = pre_hooks or module._forward_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(has_hooks) or nn.utils.parametrize.is_parametrized(module)


# Folding, and checking the result.


@torch.no_grad()
def _merge(layer: Any, norm: Any) -> None:
    """Change a layer's weight and bias, so that it computes `norm(layer(x))` by itself.

    That is `(weight @ x + bias - mean) * scale + norm.bias`, where `scale = norm.weight / sqrt(var + eps)`.
    It is worked out in double precision on the CPU, so that each value is rounded once.
    """

    def precise(tensor: torch.Tensor | None, if_absent: float = 0.0) -> Any:
        return if_absent if tensor is None else tensor.cpu().double()

    scale = precise(norm.weight, if_absent=1.0) / (precise(norm.running_var) + norm.eps).sqrt()
    weight = precise(layer.weight) * _shaped_for_weight(scale, layer)
    bias = (precise(layer.bias) - precise(norm.running_mean)) * scale + precise(norm.bias)

    layer.weight.data = torch.empty_like(layer.weight).copy_(weight)  # in the same dtype, device and layout
    if layer.bias is None:
        layer.bias = nn.Parameter(bias.to(layer.weight), layer.weight.requires_grad)
        vars(layer).pop(RECORDING, None)  # its recorded call says `bias=False`
    else:
        layer.bias.data = bias.to(layer.bias)


def _shaped_for_weight(scale: torch.Tensor, layer: Any) -> torch.Tensor:
    """Shape one factor for each output channel so that it broadcasts over the layer's weight."""
    if getattr(layer, "transposed", False):  # its weight is (inputs, outputs / groups, *kernel)
        inputs_per_group = len(layer.weight) // layer.groups
        scale = scale.view(layer.groups, -1).repeat_interleave(inputs_per_group, dim=0)
    ones = [1] * (layer.weight.ndim - scale.ndim)
    return scale.view(*scale.shape, *ones)


def _check_outputs(target: Target, expected: list[torch.Tensor]) -> None:
    """Raise an error unless the folded model gives the outputs that it gave before, but for rounding."""
    try:
        outputs = trial_outputs(target.model, target.example or (), training=False)
        problem = describe_difference(expected, outputs)
    except Exception as error:
        problem = f"the model fails: {error}"
    if problem:
        raise RestoreError(f'After folding, {problem}. Use batchnorm="const", or choose layers with a dict.')
