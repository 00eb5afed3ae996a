"""Classes, functions, bound methods and partials. A file holds their names, and never their code."""

import functools
import inspect
import types
from typing import Any

from graphser._core.names import follow_name, name_of
from graphser._core.values.annotations import encode_word, is_word
from graphser._core.values.attributes import set_attributes
from graphser._core.values.codecs import decodes, encodes
from graphser._core.values.decoder import Decoder
from graphser._core.values.encoder import Encoder
from graphser._core.values.inner_functions import absent_globals, find_inner_function, identify_inner_function
from graphser._terminal import warn
from graphser.errors import FormatError, Unstorable
from graphser.graph import Name, Term
from graphser.graph.entries import Entry, InnerFunctionEntry, pairs_of
from graphser.graph.terms import is_dunder

# What a function is called. Of all dunder attributes a file sets only these, only to text, and only on a
# function or partial that it has made itself.
_LABELS = {"name": "__name__", "qualname": "__qualname__", "module": "__module__", "doc": "__doc__"}


@encodes(type, types.MethodDescriptorType, types.ClassMethodDescriptorType, subclasses=True, direct=True)
def encode_class(encoder: Encoder, value: Any) -> Term:
    if not encoder.live:
        _refuse_dunder_method(value)
    return encoder.entry(value, encode_word) if is_word(value) else encoder.name(value)


@encodes(types.FunctionType, direct=True)
def encode_function(encoder: Encoder, value: types.FunctionType) -> Term:
    if name := encoder.name_if_any(value):
        return name
    if (original := uncompiled(value)) is not value:  # a file never causes compiling
        return encoder.encode(original)
    if "<" not in value.__code__.co_qualname and not encoder.live:  # it had a name, and has lost it
        return encoder.name(value)
    if encoder.only_held and not encoder.live and value.__code__.co_qualname.startswith("<"):
        raise Unstorable("only a call holds it, which is not worth trusting its whole module for")
    return encoder.entry(value, encode_inner)


def uncompiled(function: Any) -> Any:
    """Return what `torch.compile` was given, or else the function itself.

    `functools.wraps` copies the marks of a compiled function to any wrapper, so its module is checked too.
    """
    while _is_compiled(function):
        function = function._torchdynamo_orig_callable
        if _module_of(function) == "torch._dynamo.external_utils":
            function = function.__wrapped__  # torch wraps its own functions once more before compiling
    return function


def _is_compiled(function: Any) -> bool:
    is_from_dynamo = _module_of(function) == "torch._dynamo.eval_frame"
    return is_from_dynamo and hasattr(function, "_torchdynamo_orig_callable")


def _module_of(function: Any) -> str | None:
    """Name the module in which a function's code stands, whatever its `__module__` claims."""
    return function.__globals__.get("__name__") if isinstance(function, types.FunctionType) else None


def encode_inner(encoder: Encoder, function: types.FunctionType) -> Entry:
    """Store a lambda or inner function: what finds its code again, and the values that it has captured."""
    if encoder.live:
        name = encoder.alias(function)
        digest = None
    else:
        name, digest = identify_inner_function(function)
        encoder.named[name] = function
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    closure = tuple(encoder.pairs(cells))
    defaults, keyword_defaults = encoder.each([function.__defaults__, function.__kwdefaults__])
    decoration = _encode_decoration(encoder, function)
    return "inner", name, digest, closure, defaults, keyword_defaults, *decoration


@decodes("inner")
def decode_inner(decoder: Decoder, *fields: Term) -> Any:
    entry = InnerFunctionEntry("inner", *fields)
    enclosing = decoder.names.resolve_enclosing(entry.name)
    code, namespace = find_inner_function(enclosing, entry)
    if entry.name.qualname.startswith("<") and (absent := absent_globals(code, namespace)):
        warn(f"{entry.name} reads globals that its module does not have: {', '.join(absent)}. Set them.")
    cells = dict(decoder.pairs(entry.closure))
    closure = tuple(cells[variable] for variable in code.co_freevars)
    function = decoder.remember(types.FunctionType(code, namespace, closure=closure))
    function.__defaults__, function.__kwdefaults__ = decoder.each([entry.defaults, entry.keyword_defaults])
    return _decorate(decoder, function, entry.wrapped, entry.attributes, entry.labels)


@encodes(types.CellType)
def encode_cell(encoder: Encoder, cell: types.CellType) -> Entry:
    try:
        contents = cell.cell_contents
    except ValueError:  # its variable has not been assigned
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
    """Store a function written in C by its name, or as a method if it is bound, as `items.append` is."""
    if name_of(value) or value.__self__ is None or isinstance(value.__self__, types.ModuleType):
        return encoder.name(value)
    return encoder.entry(value, encode_method)


@encodes(types.MethodType)
def encode_method(encoder: Encoder, method: Any) -> Entry:
    owner = method.__self__
    function = getattr(method, "__func__", None) or _method_in_c(owner, method.__name__)
    if function is None:
        raise Unstorable(f"{method.__qualname__} is written in C and has no name. Wrap it in a function")
    _refuse_dunder_method(function)
    return "method", _encode_unbound(encoder, function, owner), encoder.encode(owner)


def _refuse_dunder_method(function: Any) -> None:
    if is_dunder(getattr(function, "__name__", "")):
        raise Unstorable(f"a file may not name the method {function.__name__}. Wrap it in a function")


def _method_in_c(owner: Any, name: str) -> Any:
    """Find the descriptor behind a bound method written in C, such as `[].append` or `dict.fromkeys`."""
    class_method = inspect.getattr_static(owner, name, None) if isinstance(owner, type) else None
    if isinstance(class_method, types.ClassMethodDescriptorType):
        return class_method
    return getattr(type(owner), name, None)


def _encode_unbound(encoder: Encoder, function: Any, owner: Any) -> Term:
    """Return the term for a method's function.

    A decorator may have hidden its name. Then it goes by the key under which its class holds it.
    """
    if name := encoder.name_if_any(function):
        return name
    owner_class = owner if isinstance(owner, type) else type(owner)
    for cls in owner_class.__mro__:
        for key in vars(cls):
            if follow_name(cls, [key]) is not function or is_dunder(key):
                continue
            if class_name := name_of(cls):
                name = Name(class_name.module, f"{class_name.qualname}.{key}")
                encoder.named[name] = function
                return name
    return encoder.encode(function)


@decodes("method")
def decode_method(decoder: Decoder, function: Term, owner: Term) -> Any:
    unbound = decoder.decode(function)
    obj = decoder.decode(owner)
    if isinstance(unbound, types.MethodDescriptorType):
        return unbound.__get__(obj)
    if isinstance(unbound, types.ClassMethodDescriptorType):
        return unbound.__get__(None, obj)
    return types.MethodType(unbound, obj)


@encodes(functools.partial)
def encode_partial(encoder: Encoder, value: functools.partial[Any]) -> Entry:
    function = encoder.encode(value.func)
    args = encoder.encode(value.args)
    keywords = tuple(encoder.pairs(value.keywords.items()))
    return "partial", function, args, keywords, *_encode_decoration(encoder, value)


@decodes("partial")
def decode_partial(decoder: Decoder, function: Term, args: Term, keywords: Any, *decoration: Term) -> Any:
    given = decoder.decode(args)
    if type(given) is not tuple:
        raise FormatError("The file holds a partial whose arguments are not a tuple.")
    value = functools.partial(decoder.decode(function), *given, **dict(decoder.pairs(keywords)))
    return _decorate(decoder, decoder.remember(value), *decoration)


def _encode_decoration(encoder: Encoder, function: Any) -> tuple[Term, ...]:
    """Return what `functools.wraps` pointed a function at, its own attributes, and any changed labels."""
    attributes = vars(function)
    wrapped = attributes.get("__wrapped__")
    own = [(key, value) for key, value in attributes.items() if not is_dunder(key)]
    terms = encoder.encode(wrapped), tuple(encoder.pairs(own))
    labels = _changed_labels(function, wrapped)
    return (*terms, tuple(encoder.pairs(labels.items()))) if labels else terms


def _changed_labels(function: Any, wrapped: Any) -> dict[str, str | None]:
    """Find the labels that differ from those which a load would give the function anyway."""
    if isinstance(function, functools.partial):
        plain: Any = functools.partial(function.func)
    else:
        plain = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    if wrapped is not None:
        functools.update_wrapper(plain, wrapped, updated=())
    changed = {}
    for label, attribute in _LABELS.items():
        text = getattr(function, attribute, None)
        if text != getattr(plain, attribute, None):
            if type(text) not in (str, types.NoneType):
                raise Unstorable(f"its {attribute} is not text")
            changed[label] = text
    return changed


def _decorate(decoder: Decoder, function: Any, wrapped: Term, attributes: Any, labels: Any = ()) -> Any:
    """Give a function what `_encode_decoration` has stored, and return it."""
    if wrapped is not None:
        original = decoder.decode(wrapped)
        if not callable(original):
            raise FormatError("The file wraps something that is not a function.")
        functools.update_wrapper(function, original, updated=())
    set_attributes(function, dict(decoder.pairs(attributes)))
    for label, text in pairs_of(labels):
        if label not in _LABELS or type(text) not in (str, types.NoneType):
            raise FormatError("The file labels a function with something that is not text.")
        setattr(function, _LABELS[label], text)
    return function
