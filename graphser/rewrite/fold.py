"""`batchnorm="fold"`: merge each batch norm into the layer before it, where that keeps the outputs."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from graphser._core import RECORDING
from graphser._terminal import warn
from graphser.errors import RestoreError
from graphser.network.example_runs import difference, tensors_in, trial
from graphser.network.ops import snapshot
from graphser.rewrite.examples import models_with_examples
from graphser.rewrite.fold_watch import Watch, memory_of
from graphser.rewrite.sharing import holders_outside
from graphser.transforms import batchnorm, modes
from graphser.transforms.patterns import Index

_CONVS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


def fold(index: Index, names: list[str], example_inputs: Any) -> None:
    """Fold these batch norms in place. Those that cannot be folded become const."""
    with torch.inference_mode(False):
        obstacles = _fold(index, names, example_inputs)
    if kept := [f"  {name}: {why}" for name, why in obstacles.items() if why]:
        warn("These batch norms cannot be folded. Those that keep statistics are const instead:", *kept)


def _fold(index: Index, names: list[str], example_inputs: Any) -> dict[str, str | None]:
    """Return for each batch norm why it was not folded, or None."""
    norms = {name: index.modules[name] for name in names}
    for norm in filter(batchnorm.has_statistics, norms.values()):
        modes.set_mode(norm, "const")
    models = models_with_examples(index, example_inputs, lambda module: module in norms.values())
    observed = [_observe(name, model, inputs) for name, (model, inputs) in models.items()]
    watches = [watch for _, seen in observed for watch in seen]
    holders = Counter(
        memory_of(tensor)
        for module in index.modules.values()
        for tensor in (*module._parameters.values(), *module._buffers.values())
        if tensor is not None
    )
    outsiders = holders_outside(index, [model for model, _ in models.values()])
    obstacles = {name: _obstacle(norm, watches, holders, outsiders) for name, norm in norms.items()}
    for name, norm in norms.items():
        if not obstacles[name]:
            _merge(next(p.layer for watch in watches for p in watch.feeds[norm] if p), norm)
            batchnorm.remove(norm)
    for (model, inputs), (expected, _) in zip(models.values(), observed):
        _verify(model, inputs, expected)
    return obstacles


def _observe(name: str, model: nn.Module, inputs: tuple[Any, ...]) -> tuple[list[torch.Tensor], list[Watch]]:
    """Training mode is watched too, as dropout and auxiliary heads do nothing in evaluation mode."""
    expected: list[torch.Tensor] = []
    watches = []
    for training in (False, True):
        watch = Watch(model)
        try:
            with trial(model), watch.watching():
                outputs = tensors_in(model.train(training)(*snapshot(inputs)))
        except Exception as error:
            if training:  # It may need targets, or a larger batch.
                break
            raise RestoreError(f"fold: {name or 'the model'} fails on example_inputs: {error}") from error
        expected = expected or outputs
        watches.append(watch)
    if not expected:
        raise RestoreError(f"fold: {name or 'the model'} returns no tensor by which to check the result.")
    return expected, watches


def _obstacle(
    norm: nn.Module, watches: list[Watch], holders: Counter[Any], outsiders: dict[int, list[str]]
) -> str | None:
    """Say why folding this batch norm could change an output."""
    feeds = [product for watch in watches for product in watch.feeds[norm]]
    if not batchnorm.has_statistics(norm):
        return "it keeps no statistics"
    if not batchnorm.is_plain(norm) or _has_hooks(norm):
        return "it has a hook, a parametrization or a forward of its own"
    if not feeds:
        return "example_inputs do not reach it"
    if None in feeds:
        return "its input does not come straight from a convolution or Linear"
    if len(layers := {product.layer for product in feeds if product}) > 1:
        return "it follows more than one layer"
    (layer,) = layers
    products = [p for watch in watches for p in watch.products.values() if p.layer is layer]
    if not _is_plain(layer) or _has_hooks(layer):
        return "the layer before has a hook, a parametrization or a forward of its own"
    if any(len(p.form[0]) != layer.get_parameter("weight").ndim for p in products):
        return "the outputs of the layer before do not lie along dimension 1"
    if any(norm not in p.readers for p in products):
        return "the layer before is also called without it"
    if any(p.readers != {norm} or p.outlives_the_run for p in products):
        return "the output of the layer before is also used elsewhere"
    if any(holders[memory_of(parameter)] > 1 for parameter in layer.parameters()):
        return "the layer before has a tied weight or bias"
    for member in (layer, norm, *layer.parameters()):
        if names := outsiders.get(id(member)):
            return f"it or the layer before is shared with {names[0]!r}, which example_inputs do not run"
    if any(watch.read_directly & {layer, norm} for watch in watches):
        return "its tensors, or those of the layer before, are read directly"
    return None


def _is_plain(layer: nn.Module) -> bool:
    def code(cls: type) -> tuple[Any, ...]:
        return tuple(getattr(cls, name, None) for name in ("forward", "_conv_forward"))

    stock = code(type(layer)) in map(code, (nn.Linear, *_CONVS))
    return stock and "forward" not in vars(layer) and type(layer._parameters.get("weight")) is nn.Parameter


def _has_hooks(module: nn.Module) -> bool:
    before = [hook for hook in module._forward_pre_hooks.values() if hook is not modes.const]
    after = module._forward_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(before or after or nn.utils.parametrize.is_parametrized(module))


@torch.no_grad()
def _merge(layer: Any, norm: Any) -> None:
    """Computed in double precision on the CPU, so that each value is rounded once."""

    def exact(tensor: torch.Tensor | None, absent: float = 0.0) -> Any:
        return absent if tensor is None else tensor.cpu().double()

    scale = exact(norm.weight, 1.0) / (exact(norm.running_var) + norm.eps).sqrt()
    bias = (exact(layer.bias) - exact(norm.running_mean)) * scale + exact(norm.bias)
    weight = exact(layer.weight)
    if getattr(layer, "transposed", False):  # Its weight is (inputs, outputs / groups, *kernel).
        scale = scale.view(layer.groups, -1).repeat_interleave(len(weight) // layer.groups, 0)
    scale = scale.view(*scale.shape, *[1] * (weight.ndim - scale.ndim))
    layer.weight.data = torch.empty_like(layer.weight).copy_(weight * scale)
    if layer.bias is None:
        layer.bias = nn.Parameter(bias.to(layer.weight), layer.weight.requires_grad)
        vars(layer).pop(RECORDING, None)
    else:
        layer.bias.data = bias.to(layer.bias)


def _verify(model: nn.Module, inputs: tuple[Any, ...], expected: list[torch.Tensor]) -> None:
    try:
        with trial(model):
            problem = difference(expected, tensors_in(model.eval()(*snapshot(inputs))))
    except Exception as error:
        problem = f"the model fails: {error}"
    if problem:
        raise RestoreError(f'After folding, {problem}. Use batchnorm="const", or choose layers with a dict.')
