"""Packs the weights of quantized layers for the engine in use. Any file may call these functions.

torch's engines are written in C++ and rely on what they are given: a stride of 0 ends the process, and too
few scales are read past their end. So each function first checks its arguments.
"""

from typing import Any

import torch
from torch import Tensor, nn

from graphser.errors import FormatError

_LARGEST_SETTING = torch.iinfo(torch.int16).max  # as in torch's own serialization of a convolution
_LEAST_SETTINGS = {
    "kernel_size": 1,
    "stride": 1,
    "padding": 0,
    "output_padding": 0,
    "dilation": 1,
    "groups": 1,
}


def pack_linear(weight: Tensor, bias: Tensor | None) -> Any:
    """Pack a linear layer: in 8 bits if its weight is quantized, and else in half precision."""
    plain = _checked_tensor(weight, "weight", 2, torch.qint8, torch.float32)
    _check_output_channels(plain, bias, len(plain))
    if plain.is_quantized:
        return torch.ops.quantized.linear_prepack(weight, bias)
    return torch.ops.quantized.linear_prepack_fp16(weight, bias)


def pack_convolution(
    weight: Tensor,
    bias: Tensor | None,
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    output_padding: tuple[int, ...],
    dilation: tuple[int, ...],
    groups: int,
    is_transposed: bool,
) -> Any:
    """Pack a convolution over two or three axes. torch gives one over a single axis a second."""
    by_axis = {"stride": stride, "padding": padding, "output_padding": output_padding, "dilation": dilation}
    for name, values in by_axis.items():
        _require(type(values) is tuple and len(values) == len(stride) in (2, 3), f"{name} has wrong axes")
    _require(type(groups) is int and type(is_transposed) is bool, "groups or direction is of a wrong type")
    check_convolution_settings(by_axis | {"groups": groups})
    plain = _checked_tensor(weight, "weight", 2 + len(stride), torch.qint8)
    _require(len(plain) % groups == 0, "groups do not divide the channels")
    _check_output_channels(plain, bias, plain.shape[1] * groups if is_transposed else len(plain))

    operators = torch.ops.quantized
    if is_transposed:
        pack = operators.conv_transpose2d_prepack if len(stride) == 2 else operators.conv_transpose3d_prepack
        return pack(weight, bias, stride, padding, output_padding, dilation, groups)
    pack = operators.conv2d_prepack if len(stride) == 2 else operators.conv3d_prepack
    return pack(weight, bias, stride, padding, dilation, groups)


def pack_embedding(weight: Tensor) -> Any:
    """Pack a table of embeddings, with a scale for each row."""
    plain = _checked_tensor(weight, "weight", 2, torch.quint8, torch.quint4x2)
    _check_output_channels(plain, None, len(plain))
    return torch.ops.quantized.embedding_bag_prepack(weight)


def pack_cell(packed_ih: Any, packed_hh: Any, bias_ih: Tensor, bias_hh: Tensor, reduce_range: bool) -> Any:
    """Join the two packed linear layers of an 8-bit recurrent cell. torch checks the types of all five."""
    return torch.ops.quantized.make_quantized_cell_params_dynamic(
        packed_ih, packed_hh, bias_ih, bias_hh, reduce_range
    )


def pack_half_cell(packed_ih: Any, packed_hh: Any) -> Any:
    """As `pack_cell`, in half precision."""
    return torch.ops.quantized.make_quantized_cell_params_fp16(packed_ih, packed_hh)


def check_convolution_settings(arguments: dict[str, Any]) -> None:
    """Refuse a stride, a padding or the like that is out of range. Each is a number, or one for each axis."""
    for name in _LEAST_SETTINGS.keys() & arguments.keys():
        given = arguments[name]
        for value in given if isinstance(given, tuple | list) else [given]:
            is_in_range = type(value) is int and _LEAST_SETTINGS[name] <= value <= _LARGEST_SETTING
            _require(is_in_range, f"{name} is out of range")


def _checked_tensor(tensor: Any, role: str, ndim: int, *dtypes: torch.dtype) -> Tensor:
    """Check a weight or a bias. Return it without its attributes, which could hide its methods."""
    _require(type(tensor) in (Tensor, nn.Parameter), f"{role} is no plain tensor")
    plain = torch.detach(tensor)
    _require(plain.is_cpu and plain.layout is torch.strided, f"{role} is not dense, or not on the CPU")
    _require(plain.dtype in dtypes, f"{role} is of {plain.dtype}")
    _require(plain.ndim == ndim and plain.numel() > 0, f"{role} has a wrong shape")
    # An expanded tensor costs a file nothing. A quantized one has been checked for that as it was made.
    _require(plain.is_quantized or plain.is_contiguous(), f"{role} is not contiguous")
    return plain


def _check_output_channels(weight: Tensor, bias: Any, count: int) -> None:
    """Check that there are as many biases, scales and zero points as an engine is going to read."""
    if bias is not None:
        _require(len(_checked_tensor(bias, "bias", 1, torch.float32)) == count, "bias has a wrong length")
    if weight.is_quantized and weight.qscheme() is not torch.per_tensor_affine:
        shapes = {weight.q_per_channel_scales().shape, weight.q_per_channel_zero_points().shape}
        _require(shapes == {(count,)}, "scales are not one for each channel")


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise FormatError(f"The file holds a malformed quantized layer: its {fault}.")
