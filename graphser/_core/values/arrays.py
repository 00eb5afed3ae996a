"""NumPy's arrays, scalars and dtypes, and bytes.

Their contents are stored as tensors, which are pinned so that `dtype=` and `device=` leave them alone.
"""

import math
import operator
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy

from graphser._core.expansion import check_expansion_limit
from graphser._core.values.codecs import decodes, encodes
from graphser._core.values.decoder import Decoder
from graphser._core.values.encoder import Encoder
from graphser._core.values.tensors import add_tensor
from graphser.errors import FormatError, Unstorable
from graphser.graph import Term
from graphser.graph.blocks import PINNED
from graphser.graph.entries import Entry

_MOST_BYTES_IN_PLACE = 1024  # more go to a block, to keep the header small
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
    return npy.descr_to_dtype(described)


def _describe(encoder: Encoder, dtype: np.dtype[Any]) -> Term:
    """Return the term for a dtype's description, as in a .npy file, if that gives the same dtype again."""
    description: Any = dtype.descr if dtype.names else dtype.str
    is_variable_string = dtype.kind == "T"
    if is_variable_string or dtype.metadata or npy.descr_to_dtype(description) != dtype:
        raise Unstorable(f"the NumPy dtype {dtype} is not supported. Convert it with astype")
    return encoder.encode(description)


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
    """Store an array item by item if it holds objects, as a tensor if torch can, and else as raw bytes."""
    dtype = array.dtype
    writable = array.flags.writeable
    if dtype.kind == "O":
        return "objects", array.shape, *encoder.each(array.flat)
    if dtype.hasobject:
        raise Unstorable(f"an array of {dtype} is not supported. Convert it with astype(object)")
    if dtype in _DTYPES_OF_TORCH:  # as a tensor it keeps its strides, and its memory stays shared
        tensor = torch.from_numpy(array if _torch_can_view(array) else array.copy("K"))
        return "array", add_tensor(encoder, tensor, PINNED), writable
    contents = _add_bytes(encoder, array.tobytes())
    return "records", contents, writable, _describe(encoder, dtype), array.shape


def _torch_can_view(array: np.ndarray) -> bool:
    whole_forward_steps = all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
    return array.flags.writeable and array.flags.aligned and whole_forward_steps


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
    dtype = decode_dtype(decoder, description)
    if dtype.hasobject:  # the bytes would be taken for pointers
        raise FormatError("The file gives raw bytes for an array of objects.")
    array = np.ndarray(shape, dtype, _read_bytes(decoder, contents))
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
