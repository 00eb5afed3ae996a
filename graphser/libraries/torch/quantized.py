"""Quantized layers. Their weights are packed for one engine, in TorchScript objects that hold no code."""

import copyreg
from typing import Any

import torch
from torch import Tensor
from torch.ao.nn.quantized.modules.conv import _ConvNd
from torch.ao.nn.sparse.quantized.linear import LinearPackedParams

from graphser.rules import Pinned, Unstorable, reduces, replace_pickling

_PACKED_WEIGHTS = {
    "__torch__.torch.classes.quantized.LinearPackedParamsBase",
    "__torch__.torch.classes.quantized.Conv2dPackedParamsBase",
    "__torch__.torch.classes.quantized.Conv3dPackedParamsBase",
    "__torch__.torch.classes.quantized.EmbeddingPackedParamsBase",
    "__torch__.torch.classes.rnn.CellParamsBase",
    "__torch__.torch.classes.sparse.LinearPackedParamsBase",
}

replace_pickling(_ConvNd, LinearPackedParams)  # which drop all that a module has beside its settings


@reduces(torch.ScriptObject)
def unpack_weights(packed: Any) -> tuple[Any, ...]:
    """Store the unpacked tensors. At load, torch packs them for the engine that is in use then."""
    if packed._type().qualified_name() not in _PACKED_WEIGHTS:
        raise Unstorable("it is a TorchScript object. Save the model as it was before", skippable=False)
    return vars(copyreg)["__newobj__"], (torch.ScriptObject,), _pinned(packed.__getstate__())


def _pinned(state: Any) -> Any:
    """The engines run only on the CPU, and take only single precision."""
    if isinstance(state, tuple | list):
        return type(state)(map(_pinned, state))
    return Pinned(state) if isinstance(state, Tensor) else state
