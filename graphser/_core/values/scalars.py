"""Small immutable values: numbers, ranges, paths, enums, and torch's dtypes, devices and sizes."""

import enum
import pathlib
import re
from typing import Any

import torch

from graphser._core.expansion import hashable
from graphser._core.values.codecs import decodes, encodes
from graphser._core.values.decoder import Decoder
from graphser._core.values.encoder import Encoder
from graphser.errors import FormatError, Unstorable
from graphser.graph import Name, Term
from graphser.graph.entries import Entry

_TORCH_CONSTANTS = torch.dtype, torch.layout, torch.memory_format, torch.qscheme
_PATHS = {
    "Path": pathlib.Path,
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
}


@encodes(complex)
def encode_complex(encoder: Encoder, value: complex) -> Entry:
    return "complex", value.real, value.imag


@decodes("complex")
def decode_complex(decoder: Decoder, real: float, imag: float) -> complex:
    return complex(real, imag)


@encodes(range, slice)
def encode_range(encoder: Encoder, value: range | slice) -> Entry:
    return type(value).__name__, *encoder.each([value.start, value.stop, value.step])


@decodes("range")
def decode_range(decoder: Decoder, start: int, stop: int, step: int) -> range:
    return range(start, stop, step)


@decodes("slice")
def decode_slice(decoder: Decoder, *bounds: Term) -> slice:
    return slice(*decoder.each(bounds))


@encodes(type(...))
def encode_ellipsis(encoder: Encoder, value: Any) -> Entry:
    return ("ellipsis",)


@decodes("ellipsis")
def decode_ellipsis(decoder: Decoder) -> Any:
    return ...


@encodes(type(NotImplemented))
def encode_not_implemented(encoder: Encoder, value: Any) -> Entry:
    return ("not_implemented",)


@decodes("not_implemented")
def decode_not_implemented(decoder: Decoder) -> Any:
    return NotImplemented


@encodes(re.Pattern)
def encode_pattern(encoder: Encoder, value: re.Pattern[Any]) -> Entry:
    return "pattern", encoder.encode(value.pattern), value.flags


@decodes("pattern")
def decode_pattern(decoder: Decoder, text: Term, flags: int) -> re.Pattern[Any]:
    return re.compile(decoder.decode(text), flags & ~re.DEBUG)  # that flag prints


@encodes(pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.PosixPath, pathlib.WindowsPath)
def encode_path(encoder: Encoder, value: pathlib.PurePath) -> Entry:
    """Store a path as text. A concrete one comes back as a path of the system that loads it."""
    flavour = "Path" if isinstance(value, pathlib.Path) else type(value).__name__
    return "path", flavour, value.as_posix()


@decodes("path")
def decode_path(decoder: Decoder, flavour: str, text: str) -> pathlib.PurePath:
    return _PATHS[flavour](text)


@encodes(enum.Enum, subclasses=True)
def encode_enum(encoder: Encoder, value: enum.Enum) -> Entry:
    """Store a member by its name, and a combination of flags by its number.

    Any other, which `_missing_` has made, is stored as a tuple of its value.
    """
    cls = encoder.name(type(value))
    if type(value).__members__.get(value.name) is value:
        return "enum", cls, value.name
    return "enum", cls, value.value if type(value.value) is int else encoder.encode((value.value,))


@decodes("enum")
def decode_enum(decoder: Decoder, name: Name, member: Term) -> enum.Enum:
    cls = decoder.names.resolve(name)
    if not isinstance(cls, enum.EnumType):
        raise FormatError(f"The file takes {name} for an enum, which it is not.")
    if isinstance(member, str):
        return cls[member]
    if type(member) is int:
        return cls(member)
    (value,) = hashable(decoder.each(member))
    return cls(value)


@encodes(*_TORCH_CONSTANTS)
def encode_torch_constant(encoder: Encoder, value: Any) -> Entry:
    return "torch", str(value).removeprefix("torch.")


@decodes("torch")
def decode_torch_constant(decoder: Decoder, name: str) -> Any:
    value = vars(torch).get(name)
    if not isinstance(value, _TORCH_CONSTANTS):
        raise FormatError(f"The file uses torch.{name}, which this torch does not have. Upgrade torch.")
    return value


@encodes(torch.finfo, torch.iinfo)
def encode_limits(encoder: Encoder, value: torch.finfo | torch.iinfo) -> Entry:
    try:
        return "limits", value.dtype
    except NotImplementedError as error:
        raise Unstorable("it does not tell its quantized dtype. Keep the dtype instead") from error


@decodes("limits")
def decode_limits(decoder: Decoder, dtype_name: str) -> torch.finfo | torch.iinfo:
    dtype = decode_torch_constant(decoder, dtype_name)
    return torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)


@encodes(torch.device)
def encode_device(encoder: Encoder, value: torch.device) -> Entry:
    return "device", str(value)


@decodes("device")
def decode_device(decoder: Decoder, text: str) -> torch.device:
    """Return the device of this load, where the tensors are. The saved one may not exist here."""
    return decoder.device(torch.device("meta" if text == "meta" else "cpu"))


@encodes(torch.Size)
def encode_size(encoder: Encoder, value: torch.Size) -> Entry:
    return "size", *value


@decodes("size")
def decode_size(decoder: Decoder, *sizes: int) -> torch.Size:
    return torch.Size(sizes)
