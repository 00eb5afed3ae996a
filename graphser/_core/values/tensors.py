"""Tensors of every layout and class, and torch's random generators.

A *plain* tensor is a strided `Tensor` or `Parameter` without attributes or hooks, and is just a row of the
graph's table of tensors. Any other is a `TensorEntry`, whose values lie in such rows.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from graphser._core.expansion import check_fully_stored
from graphser._core.tensors.memory import dtype_name
from graphser._core.values.codecs import decodes, encodes
from graphser._core.values.decoder import Decoder
from graphser._core.values.encoder import Encoder
from graphser._core.values.hooks import encode_hooks
from graphser._core.values.objects import refuse_dunders, set_attributes
from graphser.errors import FormatError, Unstorable
from graphser.graph import Term
from graphser.graph.blocks import PARAMETER, PINNED, REQUIRES_GRAD
from graphser.graph.entries import Entry, TensorEntry

_FLAGS_OF_PLAIN_CLASS = {Tensor: 0, Parameter: PARAMETER}
_QUANTIZED_DTYPES = torch.qint8, torch.quint8, torch.qint32


@dataclass(frozen=True)
class Pinned:
    """For an `on_save` rule: store this tensor so that `dtype=` and `device=` leave it as it is."""

    tensor: Tensor


@encodes(Pinned, direct=True)
def encode_pinned(encoder: Encoder, value: Pinned) -> Term:
    known = encoder.memo.get(id(value.tensor))
    return encode_tensor(encoder, value.tensor, PINNED) if known is None else known


@encodes(Tensor, subclasses=True, direct=True)
def encode_tensor(encoder: Encoder, tensor: Tensor, flags: int = 0) -> Term:
    term = encode_plain(encoder, tensor, flags)
    return encoder.entry(tensor, _encode_unusual) if term is None else term


def encode_plain(encoder: Encoder, tensor: Tensor, flags: int = 0) -> Term | None:
    """Return the term for a plain tensor, and None for any other."""
    class_flags = _FLAGS_OF_PLAIN_CLASS.get(type(tensor))
    if (
        class_flags is None
        or tensor.layout is not torch.strided
        or tensor.__dict__
        or tensor._backward_hooks
        or tensor._post_accumulate_grad_hooks
        or tensor.is_quantized
        or tensor.is_nested
    ):
        return None
    flags |= class_flags
    if tensor.requires_grad:
        flags |= REQUIRES_GRAD
    ref = encoder.tensors.add(tensor, flags, only_held=encoder.only_held)
    return encoder.remember(tensor, ref)


def add_tensor(encoder: Encoder, tensor: Tensor, flags: int = 0) -> Term:
    """Add a row for a tensor that only holds the values of something else, and has no identity."""
    return encoder.tensors.add(tensor, flags, only_held=encoder.only_held)


def _encode_unusual(encoder: Encoder, tensor: Tensor) -> Entry:
    cls = type(tensor)
    if cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise Unstorable(
            f"a {cls.__name__} keeps its values in a way of its own. Turn it into an ordinary tensor; "
            "for a sharded model, use graphser.distributed.save"
        )
    with torch._C.DisableTorchFunctionSubclass():  # a subclass may give these another meaning
        detached = Tensor.detach(tensor)
        requires_grad = tensor.requires_grad
        backward_hooks = tensor._backward_hooks
        accumulate_hooks = tensor._post_accumulate_grad_hooks
    data = _encode_data(encoder, detached)
    attributes = encoder.prepare(tensor, vars(tensor))
    refuse_dunders(attributes)
    entry = TensorEntry(
        kind="tensor",
        dtype=dtype_name(detached.dtype),
        shape=tuple(detached.shape),
        requires_grad=requires_grad,
        cls=None if cls is Tensor else encoder.name(cls),
        data=data,
        attributes=tuple(encoder.entries(attributes)),
        backward_hooks=encode_hooks(encoder, backward_hooks, "_backward_hooks"),
        accumulate_hooks=encode_hooks(encoder, accumulate_hooks, "_post_accumulate_grad_hooks"),
    )
    return tuple(entry)


@decodes("tensor")
def decode_unusual(decoder: Decoder, *fields: Term) -> Tensor:
    entry = TensorEntry("tensor", *fields)
    cls = Tensor if entry.cls is None else decoder.names.resolve(entry.cls)
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise FormatError(f"The file takes {entry.cls} for a class of tensors, which it is not.")
    data = decode_data(decoder, entry.shape, *entry.data)
    tensor = decoder.remember(Tensor._make_subclass(cls, data, entry.requires_grad))
    set_attributes(tensor, dict(decoder.pairs(entry.attributes)))
    if entry.backward_hooks is not None:
        tensor._backward_hooks = decoder.decode(entry.backward_hooks)
    if entry.accumulate_hooks is not None:
        tensor._post_accumulate_grad_hooks = decoder.decode(entry.accumulate_hooks)
    return tensor


def _encode_data(encoder: Encoder, data: Tensor) -> tuple[Term, ...]:
    """Return a tensor's layout, followed by the strided tensors and numbers that make up its values."""
    layout = str(data.layout).removeprefix("torch.")
    if data.is_nested or data.is_mkldnn or (data.is_quantized and data.dtype not in _QUANTIZED_DTYPES):
        raise Unstorable("nested, MKL-DNN and 4-bit quantized tensors are not supported. Use ordinary ones")
    if data.is_quantized:
        return "quantized", *_encode_quantized(encoder, data)
    if layout == "strided":
        return layout, add_tensor(encoder, data)
    if layout == "sparse_coo":
        indices = add_tensor(encoder, data._indices())
        values = add_tensor(encoder, data._values())
        return layout, indices, values, data.is_coalesced()
    if layout in ("sparse_csr", "sparse_bsr"):
        parts = data.crow_indices(), data.col_indices(), data.values()
    else:
        parts = data.ccol_indices(), data.row_indices(), data.values()
    return layout, *[add_tensor(encoder, part) for part in parts]


def _encode_quantized(encoder: Encoder, data: Tensor) -> tuple[Term, ...]:
    integers = add_tensor(encoder, data.int_repr(), PINNED)
    if data.qscheme() is torch.per_tensor_affine:
        return integers, data.q_scale(), data.q_zero_point()
    scales = add_tensor(encoder, data.q_per_channel_scales(), PINNED)
    zero_points = add_tensor(encoder, data.q_per_channel_zero_points(), PINNED)
    return integers, scales, zero_points, data.q_per_channel_axis()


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
    if layout == "quantized":
        has_axis = len(parts) != 3
        if has_axis:
            return torch._make_per_channel_quantized_tensor(*parts)
        return torch._make_per_tensor_quantized_tensor(*parts)
    try:
        return _make_sparse(shape, layout, parts)
    except RuntimeError as error:
        raise FormatError(f"The file holds a malformed sparse tensor: {error}") from error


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


@encodes(torch.Generator)
def encode_generator(encoder: Encoder, value: torch.Generator) -> Entry:
    state = encoder.tensors.add(value.get_state(), PINNED, only_held=False)  # never a stand-in
    return "generator", str(value.device), state


@decodes("generator")
def decode_generator(decoder: Decoder, device: str, state: Term) -> torch.Generator:
    """Restore a generator on its own device. Its state fits no other, so without that one it starts anew."""
    saved = torch.device(device)
    if _is_available(saved):
        return torch.Generator(saved).set_state(decoder.decode(state))
    warnings.warn(
        f"A random generator was saved on {device}, which is absent. A new one takes its place.", stacklevel=2
    )
    return torch.Generator()


def _is_available(device: torch.device) -> bool:
    if device.type == "cpu":
        return True
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is not None and accelerator.type == device.type
