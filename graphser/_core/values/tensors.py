"""Tensors of every layout and class, and torch's random generators."""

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
from graphser.graph import Name, Term
from graphser.graph.blocks import PARAMETER, PINNED, REQUIRES_GRAD
from graphser.graph.entries import Entry

_HOOK_TABLES = "_backward_hooks", "_post_accumulate_grad_hooks"
_PLAIN_FLAGS = {Tensor: 0, Parameter: PARAMETER}
_QUANTIZED = torch.qint8, torch.quint8, torch.qint32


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
    """An ordinary tensor is one row of the graph's table. Any other is an entry that wraps such rows."""
    term = encode_plain(encoder, tensor, flags)
    return encoder.entry(tensor, _encode_unusual) if term is None else term


def encode_plain(encoder: Encoder, tensor: Tensor, flags: int = 0) -> Term | None:
    plain = _PLAIN_FLAGS.get(type(tensor))
    if (
        plain is None
        or tensor.layout is not torch.strided
        or tensor.__dict__
        or tensor._backward_hooks
        or tensor._post_accumulate_grad_hooks
        or tensor.is_quantized
        or tensor.is_nested
    ):
        return None
    flags |= plain | (REQUIRES_GRAD if tensor.requires_grad else 0)
    return encoder.remember(tensor, encoder.tensors.add(tensor, flags, only_held=encoder.only_held))


def add(encoder: Encoder, tensor: Tensor, flags: int = 0) -> Term:
    return encoder.tensors.add(tensor, flags, only_held=encoder.only_held)


def _encode_unusual(encoder: Encoder, tensor: Tensor) -> Entry:
    cls = type(tensor)
    if cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise Unstorable(
            f"a {cls.__name__} keeps its values in a way of its own. Turn it into an ordinary tensor; "
            "for a sharded model, use graphser.distributed.save"
        )
    with torch._C.DisableTorchFunctionSubclass():
        data, trains = Tensor.detach(tensor), tensor.requires_grad
        tables = [getattr(tensor, table) for table in _HOOK_TABLES]
    values = _encode_data(encoder, data)
    attributes = encoder.prepare(tensor, vars(tensor))
    refuse_dunders(attributes)
    return (
        *("tensor", dtype_name(data.dtype), tuple(data.shape), trains),
        None if cls is Tensor else encoder.name(cls),
        values,
        tuple(encoder.entries(attributes)),
        *[encode_hooks(encoder, table, step) for table, step in zip(tables, _HOOK_TABLES)],
    )


@decodes("tensor")
def decode_unusual(
    decoder: Decoder,
    dtype: str,
    shape: Any,
    trains: bool,
    name: Name | None,
    values: Term,
    attributes: Any,
    *hooks: Term,
) -> Tensor:
    cls = Tensor if name is None else decoder.names.resolve(name)
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise FormatError(f"The file takes {name} for a class of tensors, which it is not.")
    tensor = decoder.remember(Tensor._make_subclass(cls, decode_data(decoder, shape, *values), trains))
    set_attributes(tensor, dict(decoder.pairs(attributes)))
    for table, term in zip(_HOOK_TABLES, hooks, strict=True):
        if term is not None:
            setattr(tensor, table, decoder.decode(term))
    return tensor


def _encode_data(encoder: Encoder, data: Tensor) -> Entry:
    layout = str(data.layout).removeprefix("torch.")
    if data.is_nested or data.is_mkldnn or (data.is_quantized and data.dtype not in _QUANTIZED):
        raise Unstorable("nested, MKL-DNN and 4-bit quantized tensors are not supported. Use ordinary ones")
    if data.is_quantized:
        if data.qscheme() is torch.per_tensor_affine:
            return "quantized", add(encoder, data.int_repr(), PINNED), data.q_scale(), data.q_zero_point()
        parts = data.int_repr(), data.q_per_channel_scales(), data.q_per_channel_zero_points()
        return "quantized", *[add(encoder, part, PINNED) for part in parts], data.q_per_channel_axis()
    if layout == "strided":
        return layout, add(encoder, data)
    if layout == "sparse_coo":
        return layout, add(encoder, data._indices()), add(encoder, data._values()), data.is_coalesced()
    by_row = layout in ("sparse_csr", "sparse_bsr")
    indices = (
        (data.crow_indices(), data.col_indices()) if by_row else (data.ccol_indices(), data.row_indices())
    )
    return layout, *[add(encoder, part) for part in (*indices, data.values())]


def decode_data(decoder: Decoder, shape: tuple[int, ...], layout: str, *terms: Term) -> Tensor:
    parts = decoder.each(terms)
    if layout == "strided":
        return parts[0]
    if any(isinstance(part, Tensor) and part.is_meta for part in parts):
        return torch.empty(shape, device="meta")
    for part in parts:
        if isinstance(part, Tensor):
            check_fully_stored(part, f"part of a {layout} tensor")
    if layout == "quantized":
        per_tensor = len(parts) == 3
        make = (
            torch._make_per_tensor_quantized_tensor
            if per_tensor
            else torch._make_per_channel_quantized_tensor
        )
        return make(*parts)
    try:
        if layout == "sparse_coo":
            return torch.sparse_coo_tensor(
                parts[0], parts[1], shape, is_coalesced=parts[2], check_invariants=True
            )
        compressed, plain, values = parts
        return torch.sparse_compressed_tensor(
            compressed, plain, values, shape, layout=vars(torch)[layout], check_invariants=True
        )
    except RuntimeError as error:
        raise FormatError(f"The file holds a malformed sparse tensor: {error}") from error


@encodes(torch.Generator)
def encode_generator(encoder: Encoder, value: torch.Generator) -> Entry:
    return "generator", str(value.device), encoder.tensors.add(value.get_state(), PINNED, only_held=False)


@decodes("generator")
def decode_generator(decoder: Decoder, device: str, state: Term) -> torch.Generator:
    """An accelerator's generator has a state of its own kind, so without that device it starts anew."""
    saved = torch.device(device)
    accelerator = (
        torch.accelerator.current_accelerator(check_available=True) if saved.type != "cpu" else saved
    )
    if accelerator is not None and accelerator.type == saved.type:
        return torch.Generator(saved).set_state(decoder.decode(state))
    warnings.warn(
        f"A random generator was saved on {device}, which is absent. A new one takes its place.", stacklevel=2
    )
    return torch.Generator()
