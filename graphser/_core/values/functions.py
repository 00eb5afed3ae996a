"""Classes, functions, bound methods and partials. A file holds their names, and never their code."""

import functools
import types
from typing import Any

from graphser._core.names import follow_name, name_of
from graphser._core.values.codecs import decodes, encodes
from graphser._core.values.decoder import Decoder
from graphser._core.values.encoder import Encoder
from graphser._core.values.inner_functions import find_inner_function, identify_inner_function
from graphser._core.values.objects import set_attributes
from graphser.errors import FormatError, Unresolved, Unstorable
from graphser.graph import Name, Term
from graphser.graph.entries import Entry
from graphser.graph.terms import is_dunder


@encodes(type, types.MethodDescriptorType, subclasses=True, direct=True)
def encode_class(encoder: Encoder, value: Any) -> Term:
    return encoder.name(value)


@encodes(types.FunctionType, direct=True)
def encode_function(encoder: Encoder, value: types.FunctionType) -> Term:
    return encoder.name(value) if name_of(value) else encoder.entry(value, encode_inner)


def encode_inner(encoder: Encoder, function: types.FunctionType) -> Entry:
    if encoder.live:
        name, digest = encoder.alias(function), None
    else:
        name, digest = identify_inner_function(function)
        encoder.named[name] = function
    code = function.__code__
    closure = encoder.pairs(zip(code.co_freevars, function.__closure__ or ()))
    defaults = encoder.each([function.__defaults__, function.__kwdefaults__])
    return "inner", name, digest, tuple(closure), *defaults, *_decoration(encoder, function)


@decodes("inner")
def decode_inner(
    decoder: Decoder,
    name: Name,
    digest: str | None,
    closure: Any,
    defaults: Term,
    named: Term,
    *decoration: Term,
) -> Any:
    code, namespace = find_inner_function(decoder.names.resolve_enclosing(name), name, digest)
    cells = dict(decoder.pairs(closure))
    if cells.keys() != set(code.co_freevars):
        raise Unresolved(f"{name} now uses other variables than when it was saved.")
    function = types.FunctionType(code, namespace, closure=tuple(cells[key] for key in code.co_freevars))
    decoder.remember(function)
    function.__defaults__, function.__kwdefaults__ = decoder.each([defaults, named])
    return _decorate(decoder, function, *decoration)


@encodes(types.CellType)
def encode_cell(encoder: Encoder, cell: types.CellType) -> Entry:
    try:
        contents = cell.cell_contents
    except ValueError:
        return ("cell",)
    return "cell", encoder.encode(contents)


@decodes("cell")
def decode_cell(decoder: Decoder, *contents: Term) -> types.CellType:
    cell = decoder.remember(types.CellType())
    if contents:
        (cell.cell_contents,) = decoder.each(contents)
    return cell


@encodes(types.BuiltinFunctionType, direct=True)
def encode_builtin(encoder: Encoder, value: Any) -> Term:
    if name_of(value) or value.__self__ is None or isinstance(value.__self__, types.ModuleType):
        return encoder.name(value)
    return encoder.entry(value, encode_method)


@encodes(types.MethodType)
def encode_method(encoder: Encoder, method: Any) -> Entry:
    owner = method.__self__
    function = getattr(method, "__func__", None) or getattr(type(owner), method.__name__, None)
    if function is None:
        raise Unstorable(f"{method.__qualname__} is written in C and has no name. Wrap it in a function")
    if is_dunder(getattr(function, "__name__", "")):
        raise Unstorable(f"a file may not name the method {function.__name__}. Wrap it in a function")
    return "method", _method_name(encoder, function, owner), encoder.encode(owner)


def _method_name(encoder: Encoder, function: Any, owner: Any) -> Term:
    """A decorator may have hidden a method's name, but its class still knows it."""
    if not name_of(function):
        for cls in (owner if isinstance(owner, type) else type(owner)).__mro__:
            for key in vars(cls):
                if follow_name(cls, [key]) is function and not is_dunder(key) and (home := name_of(cls)):
                    name = Name(home.module, f"{home.qualname}.{key}")
                    encoder.named[name] = function
                    return name
    return encoder.encode(function)


@decodes("method")
def decode_method(decoder: Decoder, function: Term, owner: Term) -> Any:
    unbound, obj = decoder.decode(function), decoder.decode(owner)
    if isinstance(unbound, types.MethodDescriptorType):
        return unbound.__get__(obj)
    return types.MethodType(unbound, obj)


@encodes(functools.partial)
def encode_partial(encoder: Encoder, value: functools.partial[Any]) -> Entry:
    call = (
        encoder.encode(value.func),
        encoder.encode(value.args),
        tuple(encoder.pairs(value.keywords.items())),
    )
    return "partial", *call, *_decoration(encoder, value)


@decodes("partial")
def decode_partial(decoder: Decoder, function: Term, args: Term, keywords: Any, *decoration: Term) -> Any:
    given = decoder.decode(args)
    if type(given) is not tuple:
        raise FormatError("The file holds a partial whose arguments are not a tuple.")
    value = functools.partial(decoder.decode(function), *given, **dict(decoder.pairs(keywords)))
    return _decorate(decoder, decoder.remember(value), *decoration)


def _decoration(encoder: Encoder, function: Any) -> Entry:
    """What `functools.wraps` pointed it at, and its own attributes."""
    attributes = vars(function)
    own = [(key, value) for key, value in attributes.items() if not is_dunder(key)]
    return encoder.encode(attributes.get("__wrapped__")), tuple(encoder.pairs(own))


def _decorate(decoder: Decoder, function: Any, wrapped: Term, attributes: Any) -> Any:
    if wrapped is not None:
        original = decoder.decode(wrapped)
        if not callable(original):
            raise FormatError("The file wraps something that is not a function.")
        functools.update_wrapper(function, original, updated=())
    set_attributes(function, dict(decoder.pairs(attributes)))
    return function
