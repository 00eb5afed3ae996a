"""`dense=True`: make a patch classifier give the output for every window position in one pass.

Each layer runs at stride 1, with its dilation multiplied by the strides before it.
"""

from typing import Any

import numpy as np
import torch
from torch import nn

from graphser._core import recording_paused
from graphser.errors import RestoreError
from graphser.network.example_runs import difference, tensors_in, trial
from graphser.network.network import Network
from graphser.network.steps import Value, substitute, unused_name
from graphser.network.windows import Crop
from graphser.rewrite.dense_layers import (
    AVG_POOLS,
    CONVS,
    MAX_POOLS,
    Field,
    altered,
    check_hooks,
    densify,
    ints,
    refusal,
)
from graphser.rewrite.dense_steps import DenseNetwork
from graphser.rewrite.examples import models_with_examples
from graphser.rewrite.sharing import holders_outside, lies_in
from graphser.transforms.patterns import Index

_SPATIAL = *CONVS, *MAX_POOLS, *AVG_POOLS


@torch.inference_mode(False)
def make_dense(index: Index, example_inputs: Any) -> None:
    """Rewrite the outermost modules in place."""
    models = models_with_examples(index, example_inputs, lambda m: isinstance(m, (*_SPATIAL, nn.Linear)))
    if not models:
        raise RestoreError("dense=True: there is no convolution, pool or Linear to make dense.")
    _refuse_shared(index, {name: model for name, (model, _) in models.items()})
    with recording_paused():
        twins = [_dense_twin(name, model, inputs) for name, (model, inputs) in models.items()]
    for (model, _), twin in zip(models.values(), twins):
        model.__class__, model.__dict__ = type(twin), vars(twin)


def _refuse_shared(index: Index, models: dict[str, nn.Module]) -> None:
    """A model is changed in place, which no module may see but those that its name leads through."""
    outsiders = holders_outside(index, models.values())
    for name, model in models.items():
        for holder in outsiders.get(id(model), ()):
            if not lies_in(name, holder):
                why = f"is shared with {holder!r}, which would change too; load it alone, with only="
                raise refusal(name, type(model).__name__, why)


def _dense_twin(name: str, model: nn.Module, inputs: tuple[Any, ...] | None) -> nn.Module:
    if inputs is None:
        ranks = [n % 3 + 1 for m in model.modules() for n, kind in enumerate(_SPATIAL) if isinstance(m, kind)]
        ones = np.ones(min(ranks, default=1), int)
        return _rewrite(name, model, Field(ones, ones, None))[0]
    if len(inputs) != 1 or not isinstance(patch := inputs[0], torch.Tensor) or not 3 <= patch.ndim <= 5:
        raise RestoreError("dense=True: example_inputs is (patches,), of the shape (batch, channels, *size).")
    size = np.array(patch.shape[2:])
    try:
        with trial(model):
            model.eval()(patch.clone())
    except Exception as error:
        raise RestoreError(f"dense=True: {name or 'the model'} fails on example_inputs: {error}") from error
    twin, _ = _rewrite(name, model, Field(np.ones_like(size), np.ones_like(size), size), window=size)
    _verify(name, model, twin, patch)
    return twin


def _rewrite(name: str, module: Any, field: Field, window: Any = None) -> tuple[nn.Module, Field]:
    """Given a `window`, this is the whole model, whose strides may have left the end of a patch unread."""

    def excess(output: Field) -> np.ndarray:
        if output.is_spread:
            why = f"gives {ints(output.size)} positions for the example, which must be exactly one patch"
            raise refusal(name, type(module).__name__, why)
        return window - output.reach

    if type(module).forward is Network.forward:
        check_hooks(name, module)
        dense = DenseNetwork(name, module, field, _rewrite)

        def finish(value: Value) -> Value:
            if value.node not in dense.fields:
                raise refusal(name, "Network", f"returns {value.node!r}, which has no positions")
            fields.append(dense.fields[value.node])
            return value if window is None else dense.cropped(value, fields[-1].reach + excess(fields[-1]))

        fields: list[Field] = []
        dense.net._result = substitute(module._result, finish)
        return dense.net, fields[0]
    if type(module).forward is nn.Sequential.forward:
        check_hooks(name, module)
        twin = altered(module)
        for key, child in module._modules.items():
            twin._modules[key], field = _rewrite(f"{name}.{key}".lstrip("."), child, field)
        if window is not None and excess(field).any():
            twin._modules[unused_name(str(len(twin)), twin._modules)] = Crop(ints(excess(field))).train(
                twin.training
            )
        return twin, field
    if module._modules and not nn.utils.parametrize.is_parametrized(module):
        raise refusal(name, type(module).__name__, "is no Sequential or Network; graphser.trace makes it one")
    layer, field = densify(name, module, field)
    layer.training = module.training
    return layer, field


def _verify(name: str, model: nn.Module, twin: nn.Module, patch: torch.Tensor) -> None:
    """Compare the first and the last window of a slightly larger image with the model's own answers."""
    size, margin = patch.shape[2:], 3
    with trial(model), trial(twin):
        image = torch.randn(2, patch.shape[1], *(n + margin for n in size)).to(patch)
        outputs = tensors_in(twin.eval()(image.clone()))
        for start, place in ((0, 0), (margin, -1)):
            window = image[:, :, *(slice(start, start + n) for n in size)].clone()
            corner: list[Any] = [place] * len(size)
            expected = [output.flatten(1) for output in tensors_in(model.eval()(window))]
            if problem := difference(expected, [output[:, :, *corner] for output in outputs]):
                raise refusal(name, type(model).__name__, f"would be wrong: for a single window, {problem}")
