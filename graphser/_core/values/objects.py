"""Any other object: by its own `__reduce__` or `__getstate__`, or by its attributes.

This follows pickle's protocol, and stores what that gives as an `ObjectEntry`. Unlike pickle, a load audits
every name before it is called, and sets no dunder attribute.
"""

import copyreg
import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from graphser._core.expansion import check_expansion_limit
from graphser._core.names import name_of
from graphser._core.registry import rules_for
from graphser._core.values.codecs import decodes, encodes
from graphser._core.values.decoder import Decoder
from graphser._core.values.encoder import Encoder
from graphser.errors import FormatError, Unstorable
from graphser.graph import Name, Term
from graphser.graph.entries import Entry, ObjectEntry
from graphser.graph.terms import is_dunder

_REFUSED_CLASSES = {
    types.ModuleType: "it is a Python module. Import it where it is used",
    types.CodeType: "it is code, which a file never holds",
    torch.ScriptObject: "it is a TorchScript object, as in a quantized layer. Save the unquantized model",
    torch.UntypedStorage: "it is a bare storage. Keep a tensor instead",
    torch.TypedStorage: "it is a bare storage. Keep a tensor instead",
}


class _Reduction(NamedTuple):
    """What `__reduce__` returns."""

    builder: Callable[..., Any]
    args: tuple[Any, ...]
    state: Any = None
    items: Iterable[Any] | None = None
    pairs: Iterable[tuple[Any, Any]] | None = None


@encodes(object, subclasses=True, direct=True)
def encode_any(encoder: Encoder, value: Any) -> Term:
    """Encode a value that has no codec of its own. Ufuncs, cached functions and the like have a name."""
    if callable(value) and name_of(value):
        return encoder.name(value)
    return encoder.entry(value, encode_object)


def encode_object(encoder: Encoder, value: Any) -> Entry:
    reduce = rules_for(type(value)).reduce or _reduce
    reduction = _Reduction(*reduce(value)[:5])
    kind, builder, args = _construction(reduction.builder, reduction.args)
    encoder.building.add(id(value))  # its arguments cannot hold it, since a load needs them to make it
    try:
        builder_name = encoder.name(builder)
        args_term = encoder.encode(tuple(args))
    finally:
        encoder.building.discard(id(value))
    entry = ObjectEntry(
        kind,
        builder_name,
        args_term,
        state=encoder.encode(_state_to_store(encoder, value, reduction.state)),
        items=tuple(encoder.each(reduction.items or ())),
        pairs=tuple(encoder.pairs(reduction.pairs or ())),
    )
    return tuple(entry)


def _construction(builder: Any, args: tuple[Any, ...]) -> tuple[str, Any, tuple[Any, ...]]:
    """Return the kind of entry for a `__reduce__` call, with the builder to name and its arguments.

    copyreg's helpers only call `cls.__new__`, so the class is named in their place. They could make an
    instance of anything, and so could never be trusted.
    """
    if builder is copyreg.__newobj_ex__:  # type: ignore[attr-defined]
        cls, positional, keywords = args
        if not keywords:
            builder = copyreg.__newobj__  # type: ignore[attr-defined]
            args = cls, *positional
    kind = "call"
    if builder is copyreg.__newobj__:  # type: ignore[attr-defined]
        builder = args[0]
        args = args[1:]
        kind = "new" if args else "object"
    if isinstance(builder, types.MethodType) and isinstance(builder.__self__, type):  # a class method
        return kind, builder.__func__, (builder.__self__, *args)
    return kind, builder, args


def _state_to_store(encoder: Encoder, value: Any, state: Any) -> Any:
    """Apply the libraries' rules to a dict of attributes, and check that a load could set them."""
    if type(state) is not dict:
        return state
    state = encoder.prepare(value, state)
    if hasattr(type(value), "__setstate__"):
        return state
    state.pop("__orig_class__", None)  # what typing notes on an instance of Generic[T]
    refuse_dunders(state)
    items_are_attributes = isinstance(value, dict) and getattr(value, "__dict__", None) is value
    return value if items_are_attributes else state


def _reduce(value: Any) -> tuple[Any, ...]:
    """Call an object's `__reduce_ex__`, and refuse what a file cannot express."""
    cls = type(value)
    for refused, reason in _REFUSED_CLASSES.items():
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
    if isinstance(parts, str) or any(parts[5:]):  # the name of a global, or a function that sets the state
        raise Unstorable(f"a {cls.__module__}.{cls.__qualname__} can only be rebuilt by pickle")
    return parts


@decodes("object")
def decode_object(decoder: Decoder, name: Name, args: Term, *contents: Term) -> Any:
    cls = _plain_class(decoder.names.resolve(name), name)
    return _fill(decoder, name, cls.__new__(cls), *contents)


@decodes("new")
def decode_new(decoder: Decoder, name: Name, args: Term, *contents: Term) -> Any:
    cls = _plain_class(decoder.names.resolve_callable(name), name)
    obj = cls.__new__(cls, *_arguments(decoder, name, args))
    return _fill(decoder, name, obj, *contents)


@decodes("call")
def decode_call(decoder: Decoder, name: Name, args: Term, *contents: Term) -> Any:
    builder = decoder.names.resolve_callable(name)
    obj = builder(*_arguments(decoder, name, args))
    return _fill(decoder, name, obj, *contents)


def _arguments(decoder: Decoder, name: Name, term: Term) -> tuple[Any, ...]:
    """Decode the arguments for a builder, and check that it may be called with them."""
    args = decoder.decode(term)
    decoder.names.check_call(name, args)
    return args


def _plain_class(cls: Any, name: Name) -> Any:
    """Return a class, unless it is one of modules or tensors, which have checks of their own to pass."""
    if not isinstance(cls, type) or issubclass(cls, torch.nn.Module | torch.Tensor):
        raise FormatError(f"The file takes {name} for the class of a plain object, which it is not.")
    return cls


def _fill(
    decoder: Decoder, name: Name, obj: Any, state: Term, items: tuple[Term, ...], pairs: tuple[Term, ...]
) -> Any:
    """Give a new object its items, its pairs and its state, in pickle's order."""
    decoder.remember(obj)
    has_contents = state is not None or items or pairs
    # A trusted call may return what exists already, and what the whole process shares.
    if has_contents and isinstance(obj, type | types.FunctionType | types.ModuleType):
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
    """Give an object its state. It is `stock` if its builder is in the default table."""
    if hasattr(type(obj), "__setstate__"):
        _call_setstate(obj, state, stock=stock)
    elif state is obj and isinstance(obj, dict) and not stock:  # its items are its attributes
        _check_stored_keys(obj)
        object.__setattr__(obj, "__dict__", obj)
    else:
        _set_attributes_and_slots(obj, state)
        if dataclasses.is_dataclass(obj):
            _fill_new_fields(obj)


def _call_setstate(obj: Any, state: Any, *, stock: bool) -> None:
    """Call `__setstate__`, and check that the file has set no dunder attribute through it.

    A user's class may give itself one, so there only the keys of the state count. No stock class does.
    """
    if stock:
        check_expansion_limit(state, f"the state of {type(obj).__name__}")
    obj.__setstate__(state)
    keys = getattr(obj, "__dict__", {}).keys()
    if stock:
        _check_stored_keys(keys)
    elif isinstance(state, dict):
        _check_stored_keys(keys & state)


def _set_attributes_and_slots(obj: Any, state: Any) -> None:
    attributes, slots = state if type(state) is tuple else (state, {})
    if not (isinstance(attributes, dict | None) and isinstance(slots, dict)):
        raise FormatError(f"The file gives a {type(obj).__name__} attributes that are not a dict.")
    if attributes:
        set_attributes(obj, attributes)
    _check_stored_keys(slots)
    for key, value in slots.items():
        object.__setattr__(obj, key, value)


def _fill_new_fields(obj: Any) -> None:
    """Set the fields with a default factory that a dataclass has gained since the save.

    A field with a plain default needs nothing, since that lies on the class.
    """
    for field in dataclasses.fields(obj):
        if field.default_factory is not dataclasses.MISSING and not hasattr(obj, field.name):
            object.__setattr__(obj, field.name, field.default_factory())


def set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    """Put attributes from a file into an object's dict, past any `__setattr__`."""
    _check_stored_keys(attributes)
    vars(obj).update(attributes)


def _forbidden_keys(keys: Iterable[Any]) -> Iterator[Any]:
    """Yield the names of attributes that a file may not set. Save and load both ask this, and so agree.

    A dunder attribute, such as `__class__` or `__dict__`, would change what an object is.
    """
    for key in keys:  # one by one, since a file may give an endless range in place of a dict
        if type(key) is not str or is_dunder(key):
            yield key


def refuse_dunders(keys: Iterable[str]) -> None:
    """In a save, refuse an object with an attribute that a file may not set."""
    for key in _forbidden_keys(keys):
        raise Unstorable(f"it has the attribute {key!r}, which a file may not set")


def _check_stored_keys(keys: Iterable[Any]) -> None:
    """In a load, refuse a file that sets such an attribute."""
    for key in _forbidden_keys(keys):
        if type(key) is not str:
            raise FormatError(f"The file names an attribute with a {type(key).__name__}, which is not text.")
        raise FormatError(f"The file tries to set the attribute {key!r}, which is never allowed.")
