"""Any other object: by its own `__reduce__` or `__getstate__`, or by its attributes."""

import copyreg
import dataclasses
import functools
import types
from collections.abc import Iterable
from typing import Any

import torch

from graphser._core.expansion import check_expansion_limit
from graphser._core.names import name_of
from graphser._core.values.codecs import decodes, encodes
from graphser._core.values.decoder import Decoder
from graphser._core.values.encoder import Encoder
from graphser.errors import FormatError, Unstorable
from graphser.graph import Name, Term
from graphser.graph.entries import Entry
from graphser.graph.terms import is_dunder

_NEVER = {
    types.ModuleType: "it is a Python module. Import it where it is used",
    types.CodeType: "it is code, which a file never holds",
    torch.ScriptObject: "it is a TorchScript object, as in a quantized layer. Save the unquantized model",
    torch.UntypedStorage: "it is a bare storage. Keep a tensor instead",
    torch.TypedStorage: "it is a bare storage. Keep a tensor instead",
}


@encodes(object, subclasses=True, direct=True)
def encode_any(encoder: Encoder, value: Any) -> Term:
    """Ufuncs, cached functions and the like have a name; all else is an object."""
    if callable(value) and name_of(value):
        return encoder.name(value)
    return encoder.entry(value, encode_object)


def encode_object(encoder: Encoder, value: Any) -> Entry:
    reduce = encoder.reducer(type(value)) or _reduce
    parts: list[Any] = [*reduce(value), None, None, None]
    build, args, state, items, pairs = parts[:5]
    if build is copyreg.__newobj_ex__ and not args[2]:  # type: ignore[attr-defined]
        build, args = copyreg.__newobj__, (args[0], *args[1])  # type: ignore[attr-defined]
    if build is copyreg.__newobj__:  # type: ignore[attr-defined]
        kind, build, args = "new" if args[1:] else "object", args[0], args[1:]
    else:
        kind = "call"
    if isinstance(build, types.MethodType) and isinstance(build.__self__, type):
        args, build = (build.__self__, *args), build.__func__
    encoder.building.add(id(value))
    try:
        head = kind, encoder.name(build), encoder.encode(tuple(args))
    finally:
        encoder.building.discard(id(value))
    if type(state) is dict:
        state = encoder.prepare(value, state)
        if not hasattr(type(value), "__setstate__"):
            state.pop("__orig_class__", None)  # what typing notes on an instance of Generic[T]
            refuse_dunders(state)
            if isinstance(value, dict) and getattr(value, "__dict__", None) is value:
                state = value  # its items are its attributes
    return *head, encoder.encode(state), tuple(encoder.each(items or ())), tuple(encoder.pairs(pairs or ()))


def _reduce(value: Any) -> tuple[Any, ...]:
    cls = type(value)
    for refused, reason in _NEVER.items():
        if isinstance(value, refused):
            raise Unstorable(reason)
    if cls is object:
        raise Unstorable("it is a bare object(), which only its identity tells apart. Use None or an enum")
    if isinstance(value, functools.partial):
        vars(value)  # it gives None for its dict until that is first looked at, and the bytes must not vary
    try:
        parts = value.__reduce_ex__(4)
    except Exception as error:
        # A TypeError only says that it cannot be pickled.
        why = "" if isinstance(error, TypeError) else f": {error}".rstrip(".")
        raise Unstorable(
            f"a {cls.__module__}.{cls.__qualname__} has no state that can be stored{why}"
        ) from error
    if isinstance(parts, str) or any(parts[5:]):
        raise Unstorable(f"a {cls.__module__}.{cls.__qualname__} can only be rebuilt by pickle")
    return parts


def refuse_dunders(keys: Iterable[str]) -> None:
    for key in keys:
        if type(key) is not str or is_dunder(key):
            raise Unstorable(f"it has the attribute {key!r}, which a file may not set")


@decodes("object")
def decode_object(decoder: Decoder, name: Name, args: Term, *contents: Term) -> Any:
    cls = _plain_class(decoder.names.resolve(name), name)
    return _fill(decoder, name, cls.__new__(cls), *contents)


@decodes("new")
def decode_new(decoder: Decoder, name: Name, args: Term, *contents: Term) -> Any:
    cls = _plain_class(decoder.names.resolve_callable(name), name)
    return _fill(decoder, name, cls.__new__(cls, *_arguments(decoder, name, args)), *contents)


@decodes("call")
def decode_call(decoder: Decoder, name: Name, args: Term, *contents: Term) -> Any:
    build = decoder.names.resolve_callable(name)
    return _fill(decoder, name, build(*_arguments(decoder, name, args)), *contents)


def _arguments(decoder: Decoder, name: Name, term: Term) -> tuple[Any, ...]:
    args = decoder.decode(term)
    decoder.names.check_call(name, args)
    return args


def _plain_class(cls: Any, name: Name) -> Any:
    if not isinstance(cls, type) or issubclass(cls, torch.nn.Module | torch.Tensor):
        raise FormatError(f"The file takes {name} for the class of a plain object, which it is not.")
    return cls


def _fill(
    decoder: Decoder, name: Name, obj: Any, state: Term, items: tuple[Term, ...], pairs: tuple[Term, ...]
) -> Any:
    decoder.remember(obj)
    if (state is not None or items or pairs) and isinstance(
        obj, type | types.FunctionType | types.ModuleType
    ):
        raise FormatError("The file tries to change a class, a function or a module.")
    for item in decoder.each(items):
        obj.append(item)
    for key, value in decoder.pairs(pairs):
        obj[key] = value
    if state is not None:
        _set_state(obj, decoder.decode(state), stock=decoder.names.is_stock(name))
    decoder.objects.append(obj)
    return obj


def _set_state(obj: Any, state: Any, *, stock: bool) -> None:
    """A user's class may give itself dunder attributes. None that is `stock`, in the default table, does."""
    if hasattr(type(obj), "__setstate__"):
        if stock:
            check_expansion_limit(state, f"the state of {type(obj).__name__}")
        obj.__setstate__(state)
        keys = getattr(obj, "__dict__", {}).keys()
        _check_keys(keys if stock else keys & state if isinstance(state, dict) else ())
        return
    if state is obj and isinstance(obj, dict) and not stock:
        _check_keys(obj)
        object.__setattr__(obj, "__dict__", obj)
        return
    attributes, slots = state if type(state) is tuple else (state, {})
    if not (isinstance(attributes, dict | None) and isinstance(slots, dict)):
        raise FormatError(f"The file gives a {type(obj).__name__} attributes that are not a dict.")
    if attributes:
        set_attributes(obj, attributes)
    _check_keys(slots)
    for key, value in slots.items():
        object.__setattr__(obj, key, value)
    if dataclasses.is_dataclass(obj):  # a field that the class has gained since
        for field in dataclasses.fields(obj):
            if field.default_factory is not dataclasses.MISSING and not hasattr(obj, field.name):
                object.__setattr__(obj, field.name, field.default_factory())


def set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    _check_keys(attributes)
    vars(obj).update(attributes)


def _check_keys(keys: Any) -> None:
    for key in keys:
        if type(key) is not str:
            raise FormatError(f"The file names an attribute with a {type(key).__name__}, which is not text.")
        if is_dunder(key):
            raise FormatError(f"The file tries to set the attribute {key!r}, which is never allowed.")
