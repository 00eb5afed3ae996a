"""The values of a tensor that is sparse, quantized or nested, as strided tensors and numbers.

This is the `data` of a `TensorEntry`: the name of a layout, and then its parts.
"""

from typing import Any

import torch
from torch import Tensor

from graphser._core.expansion import check_fully_stored
from graphser._core.values.decoder import Decoder
from graphser._core.values.encoder import Encoder
from graphser.errors import FormatError, Unstorable
from graphser.graph import Term
from graphser.graph.blocks import PINNED

_SUB_BYTE_DTYPES = {4: torch.quint4x2, 2: torch.quint2x4}  # by their bits


def add_tensor(encoder: Encoder, tensor: Tensor, flags: int = 0) -> Term:
    """Add a row for a tensor that only holds the values of something else, and has no identity."""
    return encoder.tensors.add(tensor, flags, only_held=encoder.only_held)


def encode_data(encoder: Encoder, data: Tensor) -> tuple[Term, ...]:
    """Return the layout and the parts of a detached tensor."""
    layout = str(data.layout).removeprefix("torch.")
    if data.is_mkldnn:
        raise Unstorable("it is an MKL-DNN tensor. Convert it with to_dense()", skippable=False)
    if layout == "jagged":
        return layout, *_encode_jagged(encoder, data)
    if data.is_nested:
        return "nested", *_encode_nested(encoder, data)
    if data.is_quantized:
        return _encode_quantized(encoder, data)
    if layout == "strided":
        return layout, add_tensor(encoder, data)
    return layout, *_encode_sparse(encoder, data, layout)


def decode_data(decoder: Decoder, shape: tuple[int, ...], layout: str, *terms: Term) -> Tensor:
    """Return the values of a `TensorEntry` as a bare tensor, given its shape and its `data`."""
    parts = decoder.each(terms)
    if layout == "strided":
        return parts[0]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    if any(tensor.is_meta for tensor in tensors):
        return torch.empty(shape, device="meta")
    for tensor in tensors:
        check_fully_stored(tensor, f"part of a {layout} tensor")
    try:
        if layout == "jagged":
            return _make_jagged(*parts)
        if layout == "nested":
            return _make_nested(*parts)
        if layout == "quantized":
            return _make_quantized(*parts)
        if layout == "sub_byte":
            return _make_sub_byte(shape, *parts)
        return _make_sparse(shape, layout, parts)
    except RuntimeError as error:
        raise FormatError(f"The file holds a malformed {layout} tensor: {error}") from error


# Sparse tensors.


def _encode_sparse(encoder: Encoder, data: Tensor, layout: str) -> list[Term]:
    if layout == "sparse_coo":
        return [
            add_tensor(encoder, data._indices()),
            add_tensor(encoder, data._values()),
            data.is_coalesced(),
        ]
    if layout in ("sparse_csr", "sparse_bsr"):
        parts = data.crow_indices(), data.col_indices(), data.values()
    else:
        parts = data.ccol_indices(), data.row_indices(), data.values()
    return [add_tensor(encoder, part) for part in parts]


def _make_sparse(shape: tuple[int, ...], layout: str, parts: list[Any]) -> Tensor:
    """Make a sparse tensor, with its indices checked: torch would read and write wherever they point."""
    if layout == "sparse_coo":
        indices, values, is_coalesced = parts[:3]
        return torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=is_coalesced, check_invariants=True
        )
    compressed_indices, plain_indices, values = parts
    return torch.sparse_compressed_tensor(
        compressed_indices, plain_indices, values, shape, layout=vars(torch)[layout], check_invariants=True
    )


# Quantized tensors.


def _encode_quantized(encoder: Encoder, data: Tensor) -> tuple[Term, ...]:
    terms = [add_tensor(encoder, data.int_repr(), PINNED)]
    if data.qscheme() is torch.per_tensor_affine:
        terms += [data.q_scale(), data.q_zero_point()]
    else:
        terms.append(add_tensor(encoder, data.q_per_channel_scales(), PINNED))
        terms.append(add_tensor(encoder, data.q_per_channel_zero_points(), PINNED))
        terms.append(data.q_per_channel_axis())
    for bits, dtype in _SUB_BYTE_DTYPES.items():
        if data.dtype is dtype:
            return "sub_byte", bits, *terms
    return "quantized", *terms


def _make_quantized(integers: Tensor, scale: Any, zero_point: Any, axis: int | None = None) -> Tensor:
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(integers, scale, zero_point)
    return torch._make_per_channel_quantized_tensor(integers, scale, zero_point, axis)


def _make_sub_byte(
    shape: tuple[int, ...], bits: int, packed: Tensor, scale: Any, zero_point: Any, axis: int | None = None
) -> Tensor:
    """Make a quantized tensor with several values to a byte. torch has no call that takes those bytes."""
    dtype = _SUB_BYTE_DTYPES[bits]
    if torch.Size(shape).numel() * bits > 8 * packed.nbytes:
        raise RuntimeError("it has fewer bytes than values")
    if axis is None:
        tensor = torch._empty_affine_quantized(shape, scale=scale, zero_point=zero_point, dtype=dtype)
    else:
        tensor = torch._empty_per_channel_affine_quantized(
            shape, scales=scale, zero_points=zero_point, axis=axis, dtype=dtype
        )
    memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
    memory.zero_()[: len(packed)] = packed
    return tensor


# Nested tensors.


def _encode_nested(encoder: Encoder, data: Tensor) -> list[Term]:
    geometry = (
        data._nested_tensor_size(),
        data._nested_tensor_strides(),
        data._nested_tensor_storage_offsets(),
    )
    buffer = torch.empty(0, dtype=data.dtype, device=data.device).set_(data.untyped_storage())
    return [add_tensor(encoder, buffer), *(add_tensor(encoder, each, PINNED) for each in geometry)]


def _make_nested(buffer: Tensor, sizes: Tensor, strides: Tensor, offsets: Tensor) -> Tensor:
    if not offsets.numel():
        return torch.nested.nested_tensor([], dtype=buffer.dtype, device=buffer.device)
    buffer = buffer.clone()  # into a storage of its own, since that is what the offsets count from
    for size, stride, offset in zip(sizes.tolist(), strides.tolist(), offsets.tolist(), strict=True):
        buffer.as_strided(size, stride, offset)  # raises if the piece reaches outside the buffer
    return torch._nested_view_from_buffer(buffer, sizes, strides, offsets)


def _encode_jagged(encoder: Encoder, data: Any) -> list[Term]:
    """The offsets keep their identity, by which torch tells that two jagged tensors fit together."""
    values = add_tensor(encoder, data._values.detach())
    rows = encoder.each([data._offsets, data._lengths])
    return [values, *rows, data._ragged_idx, data._maybe_min_seqlen, data._maybe_max_seqlen]


def _make_jagged(values: Tensor, offsets: Tensor, lengths: Tensor | None, axis: int, *bounds: Any) -> Tensor:
    starts = offsets[:-1]
    ends = offsets[1:] if lengths is None else starts + lengths
    if ((starts < 0) | (ends < starts) | (ends > values.shape[axis - 1])).any():
        raise RuntimeError("its rows reach outside its values")
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, axis, *bounds)
