"""Gives the dense form of each kind of layer and function, or refuses it. `dense.py` explains the method.

| kind | dense form |
|---|---|
| convolution, pool | the same at stride 1, with its dilation multiplied by the grid's spacing |
| adaptive pool | that of the ordinary pool which has the same bins |
| Flatten | nothing: the positions stay apart, and the grid notes that the model has flattened them |
| Linear | a convolution over all positions of a patch |
| activation, dropout, arithmetic | itself, since it is *pointwise*: it treats each position on its own |
| batch norm, softmax, split, concatenation | itself along dimension 1, if it works on the channels |

The layers that are passed in are never changed.
"""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from torch import nn

from graphser._core import RECORDING
from graphser.errors import RestoreError
from graphser.network.leaves import needs_source
from graphser.network.split import Split
from graphser.network.steps import Step, nodes_in
from graphser.network.windows import DilatedAvgPool
from graphser.transforms import modes

# Each has its classes for one, two and three spatial dimensions, in that order.
_CONVS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_MAX_POOLS = nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d
_AVG_POOLS = nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d
_ADAPTIVE_MAX_POOLS = nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d, nn.AdaptiveMaxPool3d
_ADAPTIVE_AVG_POOLS = nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d

_ADAPTIVE_POOLS = *_ADAPTIVE_MAX_POOLS, *_ADAPTIVE_AVG_POOLS
SLIDING_LAYERS: dict[type, int] = {
    cls: rank for family in (_CONVS, _MAX_POOLS, _AVG_POOLS) for rank, cls in enumerate(family, start=1)
}
"""The layers that slide a kernel over their input, each with its number of spatial dimensions."""

_POINTWISE_NAMES = """Identity ReLU ReLU6 LeakyReLU RReLU ELU SELU CELU GELU SiLU Mish Sigmoid LogSigmoid Tanh
    Hardtanh Hardsigmoid Hardswish Hardshrink Softshrink Tanhshrink Softplus Softsign Threshold
    Dropout Dropout1d Dropout2d Dropout3d AlphaDropout FeatureAlphaDropout"""
_POINTWISE_LAYERS = tuple(getattr(nn, name) for name in _POINTWISE_NAMES.split())
_CHANNEL_LAYERS = *_BATCH_NORMS, nn.PReLU, nn.Softmax, nn.LogSoftmax, Split


@dataclass(frozen=True)
class Grid:
    """Says how the model's value for one patch lies within the dense model's value for the whole image.

    Each array has one entry for each spatial dimension.

    Attributes:
        spacing: How far apart the patch's neighbouring positions lie: the product of the strides so far.
        receptive_field: How many positions of the input one position depends on.
        size: How many positions the value has for a patch, or None if the size of a patch is unknown.
        is_flat: Whether the model has flattened these positions into the channels. The dense one does not.
    """

    spacing: np.ndarray
    receptive_field: np.ndarray
    size: np.ndarray | None
    is_flat: bool = False

    @classmethod
    def of_input(cls, rank: int, size: np.ndarray | None) -> Self:
        """Return the grid of a model's input, which has `rank` spatial dimensions."""
        ones = np.ones(rank, int)
        return cls(spacing=ones, receptive_field=ones, size=size)

    @property
    def rank(self) -> int:
        """The number of spatial dimensions."""
        return len(self.spacing)

    @property
    def has_several_positions(self) -> bool:
        """Whether the value is known to have more than one position for a patch."""
        return self.size is not None and bool((self.size > 1).any())

    @property
    def mixes_channels_and_positions(self) -> bool:
        """Whether the model's dimension 1 holds several positions here, and so is not the dense model's."""
        return self.is_flat and self.has_several_positions

    def after_kernel(self, kernel_size: Any, stride: Any = 1, dilation: Any = 1) -> "Grid":
        """Return the grid of the output of a layer that slides a kernel over this one, with no padding."""
        span = np.multiply(dilation, np.subtract(kernel_size, 1))  # from its first position to its last
        return Grid(
            spacing=self.spacing * stride,
            receptive_field=self.receptive_field + self.spacing * span,
            size=None if self.size is None else (self.size - span - 1) // stride + 1,
            is_flat=self.is_flat,
        )

    def is_channel_dim(self, dim: Any) -> bool:
        """Tell whether `dim` means the channels, and only those, in the model's value."""
        from_the_end = -1 if self.is_flat else -1 - self.rank
        return dim in (1, from_the_end) and not self.mixes_channels_and_positions

    def lines_up_with(self, other: "Grid") -> bool:
        """Tell whether two dense values can be combined position by position, as the model's values are."""
        if self.is_flat != other.is_flat:
            return False
        is_spaced_alike = np.array_equal(self.spacing, other.spacing)
        if self.size is None or other.size is None:
            return is_spaced_alike and np.array_equal(self.receptive_field, other.receptive_field)
        return np.array_equal(self.size, other.size) and (is_spaced_alike or not self.has_several_positions)


class DenseForm(NamedTuple):
    """Holds the module that takes another's place in the dense model, and the grid of its output."""

    module: nn.Module
    grid: Grid


class Part(NamedTuple):
    """Names a module or step of the model, for the error that refuses it."""

    name: str
    kind: str  # its class or function

    @classmethod
    def of(cls, name: str, module: nn.Module) -> Self:
        return cls(name, type(module).__name__)

    def refusal(self, why: str) -> RestoreError:
        """Make the error. `why` goes on with a sentence whose subject is this part."""
        return RestoreError(f"dense=True: {self.name or 'the model'!r} ({self.kind}) {why}.")

    def require(self, condition: bool, why_not: str) -> None:
        """Refuse this part unless the condition holds."""
        if not condition:
            raise self.refusal(why_not)


def as_ints(array: Any) -> Any:
    """Return an array as a tuple of Python's ints, as a layer's constructor would have stored it."""
    return tuple(map(int, array))


def shallow_copy(module: Any, **changes: Any) -> Any:
    """Copy a module, with some attributes changed. It shares tensors and children, but not their tables."""
    duplicate = object.__new__(type(module))
    for name, value in vars(module).items():
        if name != RECORDING:  # the recorded call would not make the changed module
            vars(duplicate)[name] = copy.copy(value) if isinstance(value, dict | set) else value
    vars(duplicate).update(changes)
    return duplicate


def refuse_hooks(part: Part, module: nn.Module) -> None:
    """Refuse a module with a `forward` of its own, or with any forward hook but a batch norm's mode."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    if "forward" in vars(module) or any(hook not in (modes.predict, modes.const) for hook in hooks):
        raise part.refusal("has a hook, which expects a patch; remove it first")


# Layers.


def dense_layer(name: str, layer: Any, grid: Grid) -> DenseForm:
    """Return the dense form of a layer whose input has this grid."""
    refuse_hooks(Part.of(name, layer), layer)
    cls = nn.utils.parametrize.type_before_parametrizations(layer)
    part = Part(name, cls.__name__)
    part.require(not getattr(layer, "return_indices", False), "returns indices")
    if cls in _POINTWISE_LAYERS or (cls is nn.PReLU and layer.num_parameters == 1):
        return DenseForm(layer, grid)
    if cls in SLIDING_LAYERS:
        return _dense_sliding_layer(part, cls, layer, grid)
    if cls in _CHANNEL_LAYERS:
        return DenseForm(_dense_channel_layer(part, cls, layer, grid), grid)
    if cls in _ADAPTIVE_POOLS:
        pool = _as_ordinary_pool(part, cls, layer, grid)
        return _dense_sliding_layer(part, type(pool), pool, grid)
    if cls is nn.Flatten:
        return _dense_flatten(part, layer, grid)
    if cls is nn.Linear:
        return _dense_linear(part, layer, grid)
    raise part.refusal(
        "is not known to treat each position on its own, so a window could differ from a lone patch"
    )


def _dense_sliding_layer(part: Part, cls: type, layer: Any, grid: Grid) -> DenseForm:
    """Give a convolution or pool stride 1, and a dilation that reaches the positions of one patch."""
    fits_grid = not grid.is_flat and SLIDING_LAYERS[cls] == grid.rank
    part.require(fits_grid, f"does not get {grid.rank}-D positions")
    part.require(not _pads(layer), "pads, so a window differs from a lone patch")
    part.require(not getattr(layer, "ceil_mode", False), "has ceil_mode=True, which pads")

    stride = np.array(layer.stride or layer.kernel_size)  # a pool's default
    dilation = getattr(layer, "dilation", 1)
    output_grid = grid.after_kernel(layer.kernel_size, stride, dilation)
    if cls in _AVG_POOLS:  # torch's have no dilation
        kernel_size = as_ints(np.broadcast_to(layer.kernel_size, grid.rank))
        divisor = getattr(layer, "divisor_override", None) or math.prod(kernel_size)
        return DenseForm(DilatedAvgPool(kernel_size, as_ints(grid.spacing), divisor), output_grid)
    dense = shallow_copy(layer, stride=(1,) * grid.rank, dilation=as_ints(grid.spacing * dilation))
    return DenseForm(dense, output_grid)


def _pads(layer: Any) -> bool:
    if layer.padding == "valid":
        return False
    if layer.padding == "same":
        return bool(np.any(np.not_equal(layer.kernel_size, 1)))
    return bool(np.any(layer.padding))


def _as_ordinary_pool(part: Part, cls: type, layer: Any, grid: Grid) -> nn.Module:
    """Return the pool with a fixed kernel that does to a patch what an adaptive pool does."""
    size = _require_size(part, grid)
    bins = np.array(layer.output_size)
    are_all_given = bins.dtype != object  # a dimension may be None
    part.require(are_all_given and not (size % bins).any(), "has bins of unequal sizes")
    family = _MAX_POOLS if cls in _ADAPTIVE_MAX_POOLS else _AVG_POOLS
    return family[grid.rank - 1](as_ints(size // bins))


def _dense_flatten(part: Part, layer: Any, grid: Grid) -> DenseForm:
    """Leave the positions as they are, for the Linear that follows to gather."""
    _require_size(part, grid)
    flattens_all = layer.start_dim == 1 and layer.end_dim in (-1, grid.rank + 1)
    part.require(flattens_all, "does not flatten all but the batch")
    return DenseForm(nn.Identity(), replace(grid, is_flat=True))


def _dense_linear(part: Part, linear: nn.Linear, grid: Grid) -> DenseForm:
    """Turn a Linear into a convolution whose kernel covers a patch. The two share their memory."""
    size = _require_size(part, grid)
    part.require(grid.is_flat, "does not follow a Flatten")
    part.require(type(linear) is nn.Linear, "has a parametrization; remove it first")
    weight = linear.weight.detach().reshape(linear.out_features, -1, *as_ints(size))
    conv = _CONVS[grid.rank - 1](
        in_channels=weight.shape[1],
        out_channels=linear.out_features,
        kernel_size=as_ints(size),
        dilation=as_ints(grid.spacing),
        bias=linear.bias is not None,
        device="meta",
    )
    conv.weight = nn.Parameter(weight, linear.weight.requires_grad)
    conv.bias = linear.bias
    return DenseForm(conv, grid.after_kernel(size))


def _require_size(part: Part, grid: Grid) -> np.ndarray:
    """Return the size of a layer's input for one patch, and refuse the layer if that is unknown."""
    if grid.size is None:
        raise part.refusal("needs the size of a patch; pass example_inputs=(patch,)")
    return grid.size


def _dense_channel_layer(part: Part, cls: type, layer: Any, grid: Grid) -> nn.Module:
    """Return the dense form of a layer that works on the channels of each position."""
    why = "works on flattened positions; put it after the Linear"
    part.require(not grid.mixes_channels_and_positions, why)
    if cls is nn.PReLU:
        return layer
    if cls is Split:
        is_on_channels = layer.source is None and grid.is_channel_dim(layer.kwargs.get("dim"))
        part.require(is_on_channels, "is not along dim=1")
        return shallow_copy(layer, kwargs=layer.kwargs | {"dim": 1})
    if cls in (nn.Softmax, nn.LogSoftmax):
        part.require(grid.is_channel_dim(layer.dim), "is not along dim=1")
        return shallow_copy(layer, dim=1)

    part.require(layer.running_mean is not None, "keeps no statistics, so it mixes positions")
    norm = shallow_copy(layer)
    dense_class = _BATCH_NORMS[grid.rank - 1]  # after a Linear, a BatchNorm1d now gets positions
    if cls is not dense_class:
        part.require(type(layer) is cls, "has a parametrization; remove it first")
        norm.__class__ = dense_class
    return norm


# The functions that a Network's steps call. They are known by their `_plain_name`.

_ARITHMETIC = "add sub mul div truediv iadd isub imul itruediv neg abs exp log sqrt pow clamp maximum minimum"
_KEEPING_VALUES = "identity snapshot clone contiguous requiretensor"
_POINTWISE_FUNCTIONS = {*_ARITHMETIC.split(), *_KEEPING_VALUES.split(), *_POINTWISE_NAMES.lower().split()}
_POOL_FUNCTIONS: dict[str, Any] = {
    cls.__name__.lower(): cls for cls in (*_MAX_POOLS, *_AVG_POOLS, *_ADAPTIVE_POOLS)
}
# The functions that work along one dimension, each with the position of `dim` among its arguments.
_DIM_POSITIONS = {"cat": 1, "concat": 1, "softmax": 1, "logsoftmax": 1, "chunk": 2, "split": 2}
# The parameters of the functions that a layer replaces, in their order and without the input. A pool's class
# has the same names, but not always in this order.
_POOL_PARAMETERS: dict[Any, list[str]] = {
    **dict.fromkeys(
        _MAX_POOLS, ["kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices"]
    ),
    **dict.fromkeys(
        _AVG_POOLS, ["kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"]
    ),
    **dict.fromkeys(_ADAPTIVE_MAX_POOLS, ["output_size", "return_indices"]),
    **dict.fromkeys(_ADAPTIVE_AVG_POOLS, ["output_size"]),
}


def _plain_name(function: Any) -> str:
    """Return a function's name without underscores, or "" for one of the user's, which may do anything.

    So `torch.relu`, `F.relu` and `Tensor.relu_` have one name, which is that of `nn.ReLU` in lower case.
    """
    if needs_source(function):
        return ""
    return getattr(function, "__name__", "").replace("_", "")


def asks_for_size(step: Step) -> bool:
    """Tell whether a step is `x.size(...)` or `x.shape`."""
    function = _plain_name(step.target)
    return function == "size" or (function == "getattribute" and step.args[1] == "shape")


def layer_for_function(part: Part, step: Step, grid: Grid) -> nn.Module | None:
    """Return a layer that does what a step's function does, if that pools or flattens positions."""
    function = _plain_name(step.target)
    args = step.args[1:]  # after the input
    if function in _POOL_FUNCTIONS and not nodes_in((args, step.kwargs)):
        cls = _POOL_FUNCTIONS[function]
        return cls(**_layer_arguments(part, step, _POOL_PARAMETERS[cls]))
    if function == "flatten":
        given = _layer_arguments(part, step, ["start_dim", "end_dim"])
        return nn.Flatten(**{"start_dim": 0} | given)  # the layer's default is 1, and the function's is 0
    if function in ("view", "reshape"):
        shape = args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args
        # Two dimensions are taken for (batch, -1). The comparison with single patches finds any other use.
        return nn.Flatten() if len(shape) == 2 else None
    if function == "mean" and not grid.is_flat:
        given = _layer_arguments(part, step, ["dim", "keepdim"])
        return _global_mean_layer(given.get("dim"), bool(given.get("keepdim")), grid.rank)
    return None


def _layer_arguments(part: Part, step: Step, names: list[str]) -> dict[str, Any]:
    """Name a step's arguments after its input. One that is not among `names` is refused, not lost."""
    args = step.args[1:]
    part.require(len(args) <= len(names), f"has more arguments than {names}")
    for name in step.kwargs:
        part.require(name in names, f"has the argument {name!r}, but only {names} can be made dense")
    return dict(zip(names, args)) | step.kwargs


def _global_mean_layer(dim: Any, keepdim: bool, rank: int) -> nn.Module | None:
    """Return a layer for a mean over exactly the spatial dimensions, or None for any other mean."""
    ndim = rank + 2
    dims = np.ravel(dim or 0) % ndim
    if sorted(dims) != list(range(2, ndim)):
        return None
    pool = _ADAPTIVE_AVG_POOLS[rank - 1](1)
    return pool if keepdim else nn.Sequential(pool, nn.Flatten())


def pointwise_step(part: Part, step: Step, grid: Grid, all_steps: dict[str, Step]) -> Step:
    """Return the dense form of a step whose function treats each position on its own, and refuse any other.

    Args:
        part: The step's name, for errors.
        step: The step.
        grid: The grid of its first input.
        all_steps: All steps of its Network.
    """
    function = _plain_name(step.target)
    if function in _DIM_POSITIONS:
        return _along_channels(part, step, grid, _DIM_POSITIONS[function])
    if function in _POINTWISE_FUNCTIONS:
        return step
    if function == "getitem":  # it may take one part of a split, but not index a tensor
        source = all_steps[step.args[0].node]
        if getattr(source.target, "__name__", "") in ("chunk", "split"):
            return step
    raise part.refusal("is not known to treat each position on its own")


def _along_channels(part: Part, step: Step, grid: Grid, dim_position: int) -> Step:
    """Return a step with its `dim` spelled as 1, and refuse it unless that `dim` meant the channels."""
    args = list(step.args)
    kwargs = dict(step.kwargs)
    if dim_position < len(args):
        dim = args[dim_position]
        args[dim_position] = 1
    else:
        dim = kwargs.get("dim")
        kwargs["dim"] = 1
    part.require(grid.is_channel_dim(dim), "is not along dim=1")
    return replace(step, args=tuple(args), kwargs=kwargs)
