"""Tensors of every layout and class, and torch's random generators.

A *plain* tensor is a strided `Tensor` or `Parameter` without attributes or hooks, and is just a row of the
graph's table of tensors. Any other is a `TensorEntry`, whose values lie in such rows.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import NestedTensor
from torch.nn import Parameter
from xxhash import xxh3_64_intdigest

from graphser._core.expansion import check_fully_stored
from graphser._core.state import slots_of
from graphser._core.tensors.memory import dtype_name, dtype_named
from graphser._core.tensors.placement import Pinned, Placement
from graphser._core.trust.checks import check_to_save
from graphser._core.values.attributes import (
    note_dunders,
    refuse_unsettable_state,
    set_attributes,
    set_pickled_state,
)
from graphser._core.values.codecs import decodes, encodes
from graphser._core.values.decoder import Decoder
from graphser._core.values.encoder import Encoder
from graphser._core.values.hooks import encode_hooks
from graphser._core.values.objects import reduction_entry
from graphser._core.values.reducing import Reduction, ask, own_pickle_methods, reduction_of
from graphser._core.values.tensor_data import add_tensor, decode_data, encode_data
from graphser._terminal import warn
from graphser.errors import FormatError, Unstorable
from graphser.graph import Term
from graphser.graph.blocks import PARAMETER, PINNED, REQUIRES_GRAD
from graphser.graph.entries import Entry, TensorEntry, without_defaults

_FLAGS_OF_PLAIN_CLASS = {Tensor: 0, Parameter: PARAMETER}
# What torch's own `__reduce_ex__` gives. The fourth argument of each, if there is one, is the state.
_BUILDERS_OF_TORCH = (
    torch._tensor._rebuild_from_type_v2,
    torch._utils._rebuild_parameter,
    torch._utils._rebuild_parameter_with_state,
)
_JAGGED_ATTRIBUTES = {
    "_values",
    "_offsets",
    "_lengths",
    "_ragged_idx",
    "_size",
    "_strides",
    "_metadata_cache",
}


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


def _encode_unusual(encoder: Encoder, tensor: Tensor) -> Entry:
    check_to_save(tensor)
    cls = type(tensor)
    with _as_plain_tensor():
        requires_grad = tensor.requires_grad
        backward_hooks = tensor._backward_hooks
        accumulate_hooks = tensor._post_accumulate_grad_hooks
        dtype = tensor.dtype
        shape = (0,) if tensor.is_nested else tuple(Tensor.size(tensor))  # a nested one has no one shape
    attributes = encoder.prepare(tensor, vars(tensor))
    data = _encode_data(encoder, tensor)
    state: tuple[Term, ...] = ()
    reduction = None
    if cls is NestedTensor:  # it is torch's own, and its data say all that its attributes do
        attributes = {key: value for key, value in attributes.items() if key not in _JAGGED_ATTRIBUTES}
    else:
        state, reduction = _encode_pickled(encoder, tensor)
    if state or reduction is not None:
        attributes = {}
    note_dunders(encoder, attributes)
    entry = TensorEntry(
        kind="tensor",
        dtype=dtype_name(dtype),
        shape=shape,
        requires_grad=requires_grad,
        cls=None if cls in (Tensor, NestedTensor) else encoder.name(cls),
        data=data,
        attributes=tuple(encoder.entries(attributes.items())),
        backward_hooks=encode_hooks(encoder, backward_hooks, "_backward_hooks"),
        accumulate_hooks=encode_hooks(encoder, accumulate_hooks, "_post_accumulate_grad_hooks"),
        state=state,
        reduction=reduction,
    )
    return without_defaults(entry)


@contextlib.contextmanager
def _as_plain_tensor() -> Iterator[None]:
    """Bypass a subclass, which may give any method or operator another meaning."""
    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
        yield


def _encode_pickled(encoder: Encoder, tensor: Tensor) -> tuple[tuple[Term, ...], Term]:
    """Return the `state` and the `reduction` of a tensor's entry. Both are empty if its attributes do."""
    cls: Any = type(tensor)
    methods = own_pickle_methods(cls)
    if not methods and not slots_of(cls):
        return (), None
    try:
        reduction = reduction_of(tensor, encoder.edits) if "__reduce_ex__" in methods else None
        state = None if isinstance(reduction, Reduction) else ask(tensor, cls.__getstate__, encoder.edits)
    except Unstorable:
        return (), None
    if isinstance(reduction, Reduction):
        if reduction.builder not in _BUILDERS_OF_TORCH:
            return (), reduction_entry(encoder, tensor, reduction)
        state = reduction.args[3] if len(reduction.args) > 3 else None
    if type(state) is dict:
        state = encoder.prepare(tensor, state)
    refuse_unsettable_state(encoder, tensor, state)
    return (encoder.encode(state),), None


@decodes("tensor")
def decode_unusual(decoder: Decoder, *fields: Term) -> Tensor:
    entry = TensorEntry("tensor", *fields)
    tensor = decoder.remember(_make_tensor(decoder, entry))
    set_attributes(tensor, dict(decoder.pairs(entry.attributes)))
    for state in decoder.each(entry.state):
        set_pickled_state(tensor, state, stock=entry.cls is None or decoder.names.is_stock(entry.cls))
    if entry.backward_hooks is not None:
        tensor._backward_hooks = decoder.decode(entry.backward_hooks)
    if entry.accumulate_hooks is not None:
        tensor._post_accumulate_grad_hooks = decoder.decode(entry.accumulate_hooks)
    decoder.objects.append(tensor)
    if entry.is_wrapper:
        return decoder.replace(_converted_by_class(tensor, decoder.tensors.placement.dtype))
    return tensor


def _converted_by_class(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Apply `dtype=` to a tensor whose values only its class knows. Warn if the class does not follow."""
    if dtype is None or tensor.dtype == dtype or not tensor.is_floating_point():
        return tensor
    with contextlib.suppress(NotImplementedError), torch.no_grad():
        converted = tensor.to(dtype)
        if type(converted) is type(tensor) and converted.dtype == dtype:
            vars(converted).update(vars(tensor) | vars(converted))
            return converted.requires_grad_(tensor.requires_grad)
    warn(f"dtype= does not apply to a {type(tensor).__name__}, which stays {tensor.dtype}.")
    return tensor


def _make_tensor(decoder: Decoder, entry: TensorEntry) -> Tensor:
    """Make the tensor of an entry, with its class and its values."""
    if entry.reduction is not None:
        tensor = decoder.decode(entry.reduction)
        if not isinstance(tensor, Tensor):
            raise FormatError(f"The file rebuilds a {type(tensor).__name__} in place of a tensor.")
        if decoder.tensors.placement.moves and entry.data[0] != "wrapper":
            tensor = _placed(tensor, decoder.tensors.placement)
        return tensor.requires_grad_(entry.requires_grad) if tensor.is_leaf else tensor
    cls = Tensor if entry.cls is None else decoder.names.resolve(entry.cls)
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise FormatError(f"The file takes {entry.cls} for a class of tensors, which it is not.")
    if entry.is_wrapper:
        return _make_wrapper(decoder, cls, entry)
    data = decode_data(decoder, entry.shape, *entry.data)
    if type(data) is NestedTensor:
        return data.detach().requires_grad_(entry.requires_grad)
    return Tensor._make_subclass(cls, data, entry.requires_grad)


def _placed(tensor: Tensor, placement: Placement) -> Tensor:
    """Apply `device=` and `dtype=` to a tensor of any class, which keeps its class and its attributes."""
    with _as_plain_tensor():
        dtype = placement.dtype if tensor.is_floating_point() else None
        data = Tensor.detach(tensor).to(placement.device, dtype)
    placed = Tensor._make_subclass(type(tensor), data)
    vars(placed).update(vars(tensor))
    return placed


def _make_wrapper(decoder: Decoder, cls: type[Tensor], entry: TensorEntry) -> Tensor:
    """Make a tensor that has no memory of its own. Its class keeps the values among its attributes."""
    _, strides, offset, layout, device = entry.data
    if cls.__torch_dispatch__ is Tensor.__torch_dispatch__:  # torch itself would read the missing memory
        raise FormatError(f"The file takes {entry.cls} for a wrapper around other tensors, which it is not.")
    return Tensor._make_wrapper_subclass(
        cls,
        entry.shape,
        strides=strides,
        storage_offset=offset,
        dtype=dtype_named(entry.dtype),
        layout=decoder.decode(layout),
        device=decoder.decode(device),
        requires_grad=entry.requires_grad,
    )


def _encode_data(encoder: Encoder, tensor: Tensor) -> tuple[Term, ...]:
    if type(tensor) is NestedTensor:
        return encode_data(encoder, tensor)
    with _as_plain_tensor():
        if not _is_wrapper(tensor):
            return encode_data(encoder, Tensor.detach(tensor))
        where = tensor.layout, tensor.device
        return "wrapper", tensor.stride(), tensor.storage_offset(), *encoder.each(where)


def _is_wrapper(tensor: Tensor) -> bool:
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return False
    return not torch._C._has_storage(tensor) or tensor.data_ptr() == 0


@encodes(torch.UntypedStorage, torch.TypedStorage)
def encode_storage(encoder: Encoder, storage: Any) -> Entry:
    """Store a bare storage as a tensor of all its bytes, which other tensors may then share."""
    is_typed = isinstance(storage, torch.TypedStorage)
    untyped = storage._untyped_storage if is_typed else storage
    memory = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)
    return "storage", add_tensor(encoder, memory, PINNED), encoder.encode(storage.dtype if is_typed else None)


@decodes("storage")
def decode_storage(decoder: Decoder, memory: Term, dtype: Term) -> Any:
    untyped = decoder.decode(memory).untyped_storage()
    if dtype is None:
        return untyped
    return torch.TypedStorage(wrap_storage=untyped, dtype=decoder.decode(dtype), _internal=True)


@encodes(torch.Generator)
def encode_generator(encoder: Encoder, value: torch.Generator) -> Entry:
    state = encoder.tensors.add(value.get_state(), PINNED, only_held=False)  # never a stand-in
    return "generator", str(value.device), state


@decodes("generator")
def decode_generator(decoder: Decoder, device: str, state: Term) -> torch.Generator:
    """Restore a generator on its own type of device, since its state fits no other.

    Without such a device, a generator of the CPU takes its place. It is seeded from the saved state, so that
    generators which differed still do.
    """
    saved_state = decoder.decode(state)
    home = _generator_device(torch.device(device), decoder.tensors.placement.device)
    if home is not None:
        return torch.Generator(home).set_state(saved_state)
    warn(
        f"A random generator was saved on {device}, which is absent. "
        "One on the CPU takes its place, and draws other numbers."
    )
    check_fully_stored(saved_state, "the state of a random generator")
    return torch.Generator().manual_seed(xxh3_64_intdigest(bytes(saved_state.tolist())))


def _generator_device(saved: torch.device, of_load: torch.device) -> torch.device | None:
    """Choose a device of the saved type: that of the load, else the saved one, else the current one."""
    if saved.type == "cpu":
        return saved
    if saved.type == of_load.type:
        return of_load
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != saved.type:
        return None
    return saved if saved.index in range(torch.accelerator.device_count()) else accelerator
