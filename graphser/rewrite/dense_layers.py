"""The dense form of each kind of layer. The layers given are never changed."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from graphser._core import RECORDING
from graphser.errors import RestoreError
from graphser.network.split import Split
from graphser.network.windows import DilatedAvgPool
from graphser.transforms import modes

CONVS = nn.Conv1d, nn.Conv2d, nn.Conv3d
MAX_POOLS = nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d
AVG_POOLS = nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d
_GLOBAL_MAX = nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d, nn.AdaptiveMaxPool3d
_GLOBAL_AVG = nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d
_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
_POINTWISE = """Identity ReLU ReLU6 LeakyReLU RReLU ELU SELU CELU GELU SiLU Mish Sigmoid LogSigmoid Tanh
    Hardtanh Hardsigmoid Hardswish Hardshrink Softshrink Tanhshrink Softplus Softsign Threshold
    Dropout Dropout1d Dropout2d Dropout3d AlphaDropout FeatureAlphaDropout"""
POINTWISE = tuple(getattr(nn, name) for name in _POINTWISE.split())


@dataclass(frozen=True)
class Field:
    """How a value for one patch lies in the dense value. Each array has an entry per spatial dimension."""

    gap: np.ndarray  # between its neighbouring positions: the product of the strides so far
    reach: np.ndarray  # the number of input positions that one of its positions depends on
    size: np.ndarray | None  # its own size, if the size of the patch is known
    flat: bool = False

    @property
    def is_spread(self) -> bool:
        """Whether it has several positions."""
        return self.size is not None and bool((self.size > 1).any())

    def after(self, kernel: Any, stride: Any = 1, dilation: Any = 1) -> "Field":
        span = np.multiply(dilation, np.subtract(kernel, 1))
        size = None if self.size is None else (self.size - span - 1) // stride + 1
        return Field(self.gap * stride, self.reach + self.gap * span, size, self.flat)


def refusal(name: str, what: str, why: str) -> RestoreError:
    return RestoreError(f"dense=True: {name or 'the model'!r} ({what}) {why}.")


def ints(array: Any) -> Any:
    return tuple(map(int, array))


def altered(module: Any, **attributes: Any) -> Any:
    """A twin that shares the module's tensors and children."""
    twin = object.__new__(type(module))
    vars(twin).update({k: copy.copy(v) if isinstance(v, dict | set) else v for k, v in vars(module).items()})
    vars(twin).pop(RECORDING, None)
    vars(twin).update(attributes)
    return twin


def check_hooks(name: str, module: nn.Module) -> None:
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    if "forward" in vars(module) or any(hook not in (modes.predict, modes.const) for hook in hooks):
        raise refusal(name, type(module).__name__, "has a hook, which expects a patch; remove it first")


def densify(name: str, layer: Any, field: Field) -> tuple[nn.Module, Field]:
    """Return the layer's dense form, and the field of its output."""
    kind, rank = nn.utils.parametrize.type_before_parametrizations(layer), len(field.gap)

    def require(condition: Any, why: str) -> None:
        if not condition:
            raise refusal(name, kind.__name__, why)

    check_hooks(name, layer)
    if kind in POINTWISE or (kind is nn.PReLU and layer.num_parameters == 1):
        return layer, field
    if kind in (*CONVS, *MAX_POOLS, *AVG_POOLS):
        require(not field.flat and kind.__name__[-2] == str(rank), f"does not get {rank}-D positions")
        require(layer.padding == "valid" or not _pads(layer), "pads, so a window differs from a lone patch")
        require(not getattr(layer, "ceil_mode", False), "has ceil_mode=True, which pads")
        require(not getattr(layer, "return_indices", False), "returns indices")
        dilation = getattr(layer, "dilation", 1)
        after = field.after(layer.kernel_size, np.array(layer.stride or layer.kernel_size), dilation)
        if kind in AVG_POOLS:
            kernel = ints(np.broadcast_to(layer.kernel_size, rank))
            divisor = getattr(layer, "divisor_override", None) or math.prod(kernel)
            return DilatedAvgPool(kernel, ints(field.gap), divisor), after
        return altered(layer, stride=(1,) * rank, dilation=ints(field.gap * dilation)), after
    if kind in (nn.Flatten, nn.Linear, *_GLOBAL_AVG, *_GLOBAL_MAX):
        require(field.size is not None, "needs the size of a patch; pass example_inputs=(patch,)")
        size: Any = field.size
        if kind is nn.Flatten:
            require(
                layer.start_dim == 1 and layer.end_dim in (-1, rank + 1), "does not flatten all but the batch"
            )
            return nn.Identity(), replace(field, flat=True)
        if kind is nn.Linear:
            require(field.flat, "does not follow a Flatten")
            require(type(layer) is nn.Linear, "has a parametrization; remove it first")
            return _as_conv(layer, ints(size), ints(field.gap)), field.after(size)
        bins = np.array(layer.output_size)
        require(bins.dtype != object and not (size % bins).any(), "has bins of unequal sizes")
        kernel = ints(size // bins)
        pool = MAX_POOLS[rank - 1] if kind in _GLOBAL_MAX else AVG_POOLS[rank - 1]
        return densify(name, pool(kernel), field)
    mixes = "is not known to treat each position on its own, so a window could differ from a lone patch"
    require(kind in (*_NORMS, nn.PReLU, nn.Softmax, nn.LogSoftmax, Split), mixes)
    require(not (field.flat and field.is_spread), "works on flattened positions; put it after the Linear")
    if kind in _NORMS:
        require(layer.running_mean is not None, "keeps no statistics, so it mixes positions")
        twin = altered(layer)
        if kind is not _NORMS[rank - 1]:
            require(type(layer) is kind, "has a parametrization; remove it first")
            twin.__class__ = _NORMS[rank - 1]
        return twin, field
    if kind is Split:
        require(layer.source is None and on_channels(layer.kwargs.get("dim"), field), "is not along dim=1")
        return altered(layer, kwargs=layer.kwargs | {"dim": 1}), field
    if kind is not nn.PReLU:
        require(on_channels(layer.dim, field), "is not along dim=1")
        return altered(layer, dim=1), field
    return layer, field


def on_channels(dim: Any, field: Field) -> bool:
    return dim in (1, -1 if field.flat else -1 - len(field.gap)) and not (field.flat and field.is_spread)


def _pads(layer: Any) -> bool:
    return bool(np.any(np.subtract(layer.kernel_size, 1) if layer.padding == "same" else layer.padding))


def _as_conv(linear: nn.Linear, kernel: Any, dilation: Any) -> nn.Module:
    """The weight is a view of the Linear's. The bias is the same object."""
    weight = linear.weight.detach().reshape(linear.out_features, -1, *kernel)
    has_bias = linear.bias is not None
    conv = CONVS[len(kernel) - 1](
        weight.shape[1], len(weight), kernel, 1, 0, dilation, 1, has_bias, device="meta"
    )
    conv.weight, conv.bias = nn.Parameter(weight, linear.weight.requires_grad), linear.bias
    return conv
