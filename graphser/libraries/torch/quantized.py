"""Quantized layers. Their weights are packed for one engine, in TorchScript objects that hold no code.

A file holds the unpacked tensors, and names the function of `packing.py` that packs them again.
"""

import contextlib
import copyreg
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.ao.nn.quantized.modules.conv import _ConvNd
from torch.ao.nn.sparse.quantized.linear import LinearPackedParams
from torch.ao.quantization import QConfig

from graphser._core import is_stock_class, signature_of
from graphser.libraries.torch import packing
from graphser.rules import Call, Pinned, Unstorable, guards, reduces, replace_pickling

replace_pickling(_ConvNd, LinearPackedParams)  # which drop all that a module has beside its settings


@reduces(torch.ScriptObject)
def unpack_weights(packed: Any) -> tuple[Any, ...]:
    """Return the call that packs the same weights, for the engine that is in use at the load."""
    match packed._type().qualified_name().removeprefix("__torch__.torch.classes."):
        case "quantized.LinearPackedParamsBase":
            return packing.pack_linear, _weight_and_bias(packed)
        case "quantized.Conv2dPackedParamsBase" | "quantized.Conv3dPackedParamsBase":
            by_axis = packed.stride(), packed.padding(), packed.output_padding(), packed.dilation()
            settings = *map(tuple, by_axis), packed.groups(), packed.transpose()
            return packing.pack_convolution, (*_weight_and_bias(packed), *settings)
        case "quantized.EmbeddingPackedParamsBase":
            return packing.pack_embedding, (_weight(torch.ops.quantized.embedding_bag_unpack(packed)),)
        case "rnn.CellParamsBase":
            return _unpack_cell(packed)
        case "sparse.LinearPackedParamsBase":
            return _by_own_state(packed)
    raise Unstorable("it is a TorchScript object. Save the model as it was before", skippable=False)


def _weight_and_bias(packed: Any) -> tuple[Any, ...]:
    weight, bias = packed.unpack()
    return _weight(weight), None if bias is None else Pinned(bias.contiguous())


def _weight(weight: Tensor) -> Pinned:
    if not weight.numel():  # a load refuses it, since its other axes could be of any length
        raise Unstorable("it is a quantized layer without weights. Leave it unquantized", skippable=False)
    return Pinned(weight)


def _unpack_cell(packed: Any) -> tuple[Any, ...]:
    (kind, biases, _, flags, layers), _ = packed.__getstate__()
    if kind == "quantized_dynamic":
        reduce_range = bool(flags[0])
        return packing.pack_cell, (*layers, *_pinned(biases), reduce_range)
    if kind == "quantized_fp16":
        return packing.pack_half_cell, tuple(layers)
    return _by_own_state(packed)


def _by_own_state(packed: Any) -> tuple[Any, ...]:
    """Leave the packing to `torch.ScriptObject`, which needs trust: it makes any class of TorchScript's."""
    return vars(copyreg)["__newobj__"], (torch.ScriptObject,), _pinned(packed.__getstate__())


def _pinned(state: Any) -> Any:
    """The engines run only on the CPU, and take only single precision."""
    if isinstance(state, tuple | list):
        return type(state)(map(_pinned, state))
    return Pinned(state) if isinstance(state, Tensor) else state


@guards(_ConvNd)
@contextlib.contextmanager
def check_settings(module: Any, call: Call, result_is_kept: bool) -> Iterator[None]:
    """The constructor of a quantized convolution hands its settings to the engine as they are."""
    if isinstance(module, _ConvNd) and is_stock_class(type(module)):
        arguments = signature_of(type(module)).bind(*call.args, **call.kwargs).arguments
        packing.check_convolution_settings(arguments)
    yield


def make_qconfig(factories: tuple[Any, Any]) -> QConfig:
    """Files name this function. It only keeps the two factories of observers, and calls neither."""
    return QConfig(*factories)


@reduces(QConfig)
def factories_of(config: QConfig) -> tuple[Any, ...]:
    """Pass the factories in a tuple, since what the default table calls gets no callable argument."""
    return make_qconfig, (tuple(config),)
