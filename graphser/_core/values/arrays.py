"""NumPy's arrays, scalars and dtypes, and bytes.

Their contents are stored as tensors, which are pinned so that `dtype=` and `device=` leave them alone.
"""

import contextlib
import math
import operator
import types
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy

from graphser._core.expansion import check_expansion_limit
from graphser._core.values.codecs import decodes, encodes
from graphser._core.values.decoder import Decoder
from graphser._core.values.encoder import Encoder
from graphser._core.values.tensor_data import add_tensor
from graphser.errors import FormatError, Unstorable
from graphser.graph import Term
from graphser.graph.blocks import PINNED
from graphser.graph.entries import Entry

_MOST_BYTES_IN_PLACE = 1024  # more go to a block, to keep the header small
_LARGEST_LISTED_ITEM = 4096  # bytes, which a load allocates however short the stored item is
_DTYPES_OF_TORCH = set(
    map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"])
)


@encodes(bytes, direct=True)
def encode_bytes(encoder: Encoder, value: bytes) -> Term:
    return value if len(value) <= _MOST_BYTES_IN_PLACE else encoder.entry(value, encode_long_bytes)


@encodes(bytearray)
def encode_long_bytes(encoder: Encoder, value: bytes | bytearray) -> Entry:
    return type(value).__name__, _add_bytes(encoder, value)


@decodes("bytes")
def decode_bytes(decoder: Decoder, contents: Term) -> bytes:
    return _read_bytes(decoder, contents).tobytes()


@decodes("bytearray")
def decode_bytearray(decoder: Decoder, contents: Term) -> bytearray:
    return bytearray(decode_bytes(decoder, contents))


@encodes(np.dtype, subclasses=True)
def encode_dtype(encoder: Encoder, dtype: np.dtype[Any]) -> Entry:
    return "dtype", _describe(encoder, dtype)


@decodes("dtype")
def decode_dtype(decoder: Decoder, description: Term) -> np.dtype[Any]:
    described = decoder.decode(description)
    check_expansion_limit(described, "a NumPy dtype")
    if type(described) is not dict:
        return npy.descr_to_dtype(described)
    dtype: np.dtype[Any] = np.dtype(described["layout"])
    if described["is_record"]:
        dtype = np.dtype((np.record, dtype))
    return dtype if described["metadata"] is None else np.dtype(dtype, metadata=described["metadata"])


def _describe(encoder: Encoder, dtype: np.dtype[Any]) -> Term:
    """Return the term for a dtype's description: as in a .npy file if that says all, and else a dict."""
    if dtype.kind == "T" and dtype == np.dtype("T"):  # variable strings, whose `str` is no description
        return "T"
    parts = [dtype[name] for name in dtype.names or ()]
    has_extras = any(map(_has_extras, [dtype, *parts]))
    with contextlib.suppress(ValueError, TypeError):  # fields that overlap have no such description
        description: Any = dtype.descr if dtype.names else dtype.str
        if not has_extras and npy.descr_to_dtype(description) == dtype:
            return encoder.encode(description)
    metadata = None if dtype.metadata is None else dict(dtype.metadata)
    description = {"layout": _layout(dtype), "is_record": dtype.type is np.record, "metadata": metadata}
    return encoder.encode(description)


def _has_extras(dtype: np.dtype[Any]) -> bool:
    """Tell whether a dtype has a trait that comparing it with another overlooks."""
    return bool(dtype.metadata) or dtype.isalignedstruct or dtype.type is np.record


def _layout(dtype: np.dtype[Any]) -> Any:
    """Return what `np.dtype` takes to make a dtype again, but for its metadata."""
    if dtype.subdtype:
        return dtype.subdtype
    if dtype.names is None or dtype.fields is None:
        if dtype.kind == "T" or dtype.isbuiltin == 2 or np.dtype(dtype.str) != dtype:  # 2: a library's own
            raise Unstorable(f"the NumPy dtype {dtype} is not supported. Convert it with astype")
        return dtype.str
    fields = [(*dtype.fields[name], None) for name in dtype.names]  # each a dtype, an offset and any title
    formats, offsets, titles = ([field[index] for field in fields] for index in range(3))
    return {
        "names": list(dtype.names),
        "formats": formats,
        "offsets": offsets,
        "titles": titles,
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    }


@encodes(np.generic, subclasses=True)
def encode_scalar(encoder: Encoder, value: np.generic) -> Entry:
    if value.dtype.hasobject:
        raise Unstorable("it is a NumPy record with objects. Use a tuple")
    array = np.asarray(value)
    return "scalar", _describe(encoder, array.dtype), array.tobytes()


@decodes("scalar")
def decode_scalar(decoder: Decoder, description: Term, contents: bytes) -> np.generic:
    array = np.frombuffer(bytearray(contents), decode_dtype(decoder, description), count=1)
    return array[0]


@encodes(np.ndarray)
def encode_array(encoder: Encoder, array: np.ndarray) -> Entry:
    """Store an array item by item if it holds objects, and else as a tensor that looks at the same memory.

    So it keeps its strides, and whatever it shares with other arrays and tensors stays shared.
    """
    dtype = array.dtype
    writable = array.flags.writeable
    if dtype.kind == "O":
        return "objects", array.shape, *encoder.each(array.flat)
    if dtype.hasobject:  # its items lie elsewhere: it holds records with objects, or variable strings
        if dtype.itemsize > _LARGEST_LISTED_ITEM:
            raise Unstorable(
                "its records hold objects beside long fields. Keep those in an array of their own"
            )
        return "listed", _describe(encoder, dtype), array.shape, *encoder.each(array.reshape(-1).tolist())
    if not array.nbytes and dtype not in _DTYPES_OF_TORCH:
        return "records", _add_bytes(encoder, b""), writable, _describe(encoder, dtype), array.shape

    reversed_axes = tuple(axis for axis, step in enumerate(array.strides) if step < 0)
    forward = np.flip(array, reversed_axes) if reversed_axes else array
    if dtype in _DTYPES_OF_TORCH and not dtype.metadata and _has_whole_steps(forward):
        contents = add_tensor(encoder, _as_tensor(forward), PINNED)
        if reversed_axes:
            return "view", contents, writable, reversed_axes, None
        return "array", contents, writable
    description = _describe(encoder, dtype)
    as_bytes = forward[..., np.newaxis].view(np.uint8)  # with a last axis for the bytes of an item
    contents = encoder.tensors.add(_as_tensor(as_bytes), PINNED, only_held=False)
    return "view", contents, writable, reversed_axes, description


def _has_whole_steps(array: np.ndarray) -> bool:
    return array.flags.aligned and all(step % array.itemsize == 0 for step in array.strides)


def _as_tensor(array: np.ndarray) -> torch.Tensor:
    """View an array as a tensor. torch takes only writable memory, and a save only reads it."""
    if array.flags.writeable:
        return torch.from_numpy(array)
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False), "strides": array.strides}
    return torch.from_numpy(np.asarray(types.SimpleNamespace(__array_interface__=interface, base=array)))


@decodes("view")
def decode_view(
    decoder: Decoder, contents: Term, writable: bool, reversed_axes: tuple[int, ...], description: Term
) -> np.ndarray:
    array = _as_array(decoder.decode(contents))
    if description is not None:
        array = array.view(_dtype_of_raw_bytes(decoder, description))[..., 0]
    if reversed_axes:
        array = np.flip(array, reversed_axes)
    if not writable:
        array.flags.writeable = False
    return array


def _dtype_of_raw_bytes(decoder: Decoder, description: Term) -> np.dtype[Any]:
    dtype = decode_dtype(decoder, description)
    if dtype.hasobject:  # the bytes would be taken for pointers
        raise FormatError("The file gives raw bytes for an array of objects.")
    return dtype


@decodes("listed")
def decode_listed(decoder: Decoder, description: Term, shape: tuple[int, ...], *items: Term) -> np.ndarray:
    dtype = decode_dtype(decoder, description)
    values = decoder.each(items)
    check_expansion_limit(values, "the items of an array")
    if dtype.itemsize > _LARGEST_LISTED_ITEM:
        raise FormatError("The file holds records with objects that are far larger than what it stores.")
    array = np.empty(len(values), dtype)
    for index, value in enumerate(values):
        array[index] = value
    return array.reshape(shape)


@decodes("array")
def decode_array(decoder: Decoder, contents: Term, writable: bool) -> np.ndarray:
    array = _as_array(decoder.decode(contents))
    if not writable:
        array.flags.writeable = False
    return array


@decodes("records")
def decode_records(
    decoder: Decoder, contents: Term, writable: bool, description: Term, shape: Any
) -> np.ndarray:
    array = np.ndarray(shape, _dtype_of_raw_bytes(decoder, description), _read_bytes(decoder, contents))
    if not writable:
        array.flags.writeable = False
    return array


@decodes("objects")
def decode_objects(decoder: Decoder, shape: tuple[int, ...], *items: Term) -> np.ndarray:
    if math.prod(map(operator.index, shape)) != len(items):
        raise FormatError("The file holds an array of objects that does not fit its shape.")
    array = decoder.remember(np.empty(shape, object))
    flat = array.reshape(-1)
    for index, item in enumerate(decoder.each(items)):
        flat[index] = item
    return array


def _add_bytes(encoder: Encoder, data: bytes | bytearray) -> Term:
    """Store bytes as a tensor. It is a copy that no model holds, and yet must not become a stand-in."""
    tensor = torch.from_numpy(np.frombuffer(data, np.uint8).copy())
    return encoder.tensors.add(tensor, PINNED, only_held=False)


def _read_bytes(decoder: Decoder, contents: Term) -> np.ndarray:
    array = _as_array(decoder.decode(contents))
    if array.size > 1 and array.strides != (1,):
        raise FormatError("The file holds bytes that are not one plain run.")
    return array


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    if tensor.is_meta:  # a stand-in, in a loaded model's recording
        tensor = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
    return tensor.numpy()
