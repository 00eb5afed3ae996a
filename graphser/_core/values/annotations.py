"""Types as values: `Optional[int]`, `list[str]`, `int | None`, `type(None)` and the like.

`typing` compiles any text that it is given in place of a type. So a forward reference is refused, and a
load passes on only what is a type already.
"""

import functools
import operator
import sys
import types
import typing
from typing import Any

from graphser._core.expansion import check_expansion_limit
from graphser._core.values.codecs import decodes, encodes
from graphser._core.values.decoder import Decoder
from graphser._core.values.encoder import Encoder
from graphser.errors import FormatError, Unstorable
from graphser.graph import Term
from graphser.graph.entries import Entry

_PRIVATE: Any = typing
_FORMS = _PRIVATE._SpecialForm, _PRIVATE._SpecialGenericAlias  # such as `Optional` and `List`
_ALIASES = _PRIVATE._GenericAlias, types.GenericAlias, types.UnionType
_VARIABLES: tuple[type, ...] = typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple, typing.NewType
if sys.version_info >= (3, 12):
    _VARIABLES += (typing.TypeAliasType,)  # what a `type` statement makes

# These have no name that a file could use, and calling them does nothing.
_NAMELESS = {cls.__name__: cls for cls in (types.NoneType, types.EllipsisType, types.NotImplementedType)}
_FROM_TYPING = {
    key: value
    for key in typing.__all__
    if isinstance(value := vars(typing).get(key), _FORMS) or key in ("Any", "Annotated", "Union")
}
_WORDS = {id(value): word for word, value in (_NAMELESS | _FROM_TYPING).items()}
# These need trust where a file could call them, but not between the brackets of an annotation.
_ONLY_AS_ARGUMENTS = {"str": str, "bytes": bytes, "type": type}


def is_word(value: Any) -> bool:
    return id(value) in _WORDS


@encodes(*_FORMS, subclasses=True)
def encode_word(encoder: Encoder, value: Any) -> Entry:
    if not is_word(value):
        raise Unstorable(f"the annotation {value!r} is not one of typing's own")
    return "typing", _WORDS[id(value)]


@decodes("typing")
def decode_word(decoder: Decoder, word: str) -> Any:
    found = _NAMELESS.get(word) or _FROM_TYPING.get(word)
    if found is None:
        raise FormatError(f"The file uses typing.{word}, which this Python does not have. Upgrade Python.")
    return found


@encodes(typing.ForwardRef)
def refuse_forward_reference(encoder: Encoder, value: typing.ForwardRef) -> Entry:
    raise Unstorable(
        f"it is the forward reference {value.__forward_arg__!r}, whose text a load would have to compile. "
        "Use the class itself"
    )


@encodes(types.UnionType)
def encode_union(encoder: Encoder, value: types.UnionType) -> Entry:
    return "union", *_encode_arguments(encoder, value.__args__)


@decodes("union")
def decode_union(decoder: Decoder, *terms: Term) -> Any:
    members = map(_checked_type, _decode_arguments(decoder, terms))
    return _checked_alias(functools.reduce(operator.or_, members))


@encodes(types.GenericAlias)
def encode_builtin_alias(encoder: Encoder, value: Any) -> Entry:
    if value.__unpacked__:
        raise Unstorable(f"the annotation {value!r} is starred. Use typing.Unpack")
    return "generic", encoder.encode(value.__origin__), *_encode_arguments(encoder, value.__args__)


@decodes("generic")
def decode_builtin_alias(decoder: Decoder, origin: Term, *terms: Term) -> Any:
    """Make an alias such as `list[int]`, which keeps its arguments without looking at them."""
    return types.GenericAlias(_checked_type(decoder.decode(origin)), _decode_arguments(decoder, terms))


@encodes(_PRIVATE._GenericAlias, subclasses=True)
def encode_alias(encoder: Encoder, value: Any) -> Entry:
    _getitem, (origin, arguments) = value.__reduce__()
    if type(arguments) is not tuple:
        arguments = (arguments,)
    as_words = origin is not typing.Annotated  # calling that alias calls its first argument
    return "subscript", encoder.encode(origin), *_encode_arguments(encoder, arguments, as_words=as_words)


@decodes("subscript")
def decode_alias(decoder: Decoder, origin_term: Term, *terms: Term) -> Any:
    """Subscript one of typing's forms, or a generic class."""
    origin = _checked_type(decoder.decode(origin_term))
    arguments = _decode_arguments(decoder, terms)
    has_words = any(type(term) is not tuple or len(term) != 1 for term in terms)
    if isinstance(origin, _ALIASES) or (origin is typing.Annotated and has_words):
        raise FormatError("The file holds an annotation that no saved value has.")
    if origin is typing.Annotated:  # all that follows the type is data
        _checked_type(arguments[0])
    elif origin is not typing.Literal:
        for argument in arguments:
            for each in argument if type(argument) in (list, tuple) else [argument]:  # as in Callable
                _checked_type(each)
    return _checked_alias(origin[arguments[0] if len(arguments) == 1 else arguments])


def _encode_arguments(encoder: Encoder, arguments: tuple[Any, ...], *, as_words: bool = True) -> list[Term]:
    """Return a term for each argument: a word for a few builtins, and else a tuple of its own term.

    The list of a `Callable`'s parameters is the tuple `("list", terms)`.
    """
    terms: list[Term] = []
    for index, argument in enumerate(arguments):
        if as_words and type(argument) is list:
            terms.append(("list", tuple(_encode_arguments(encoder, tuple(argument)))))
        elif as_words and any(argument is cls for cls in _ONLY_AS_ARGUMENTS.values()):
            terms.append(argument.__name__)
        else:
            terms.append((encoder.encode(argument, index),))
    return terms


def _decode_arguments(decoder: Decoder, terms: tuple[Term, ...]) -> tuple[Any, ...]:
    arguments: list[Any] = []
    for term in terms:
        match term:
            case str(word):
                arguments.append(_ONLY_AS_ARGUMENTS[word])
            case ("list", tuple(items)):
                arguments.append(list(_decode_arguments(decoder, items)))
            case _:
                (value,) = decoder.each(term)
                arguments.append(value)
    check_expansion_limit(arguments, "an annotation")
    return tuple(arguments)


def _checked_type(value: Any) -> Any:
    if value is None or value is ... or isinstance(value, (type, *_FORMS, *_ALIASES, *_VARIABLES)):
        return value
    raise FormatError(f"The file has a {type(value).__name__} in an annotation, where a type belongs.")


def _checked_alias(value: Any) -> Any:
    """Refuse a union that has collapsed to its one member, which may be a class that needs trust."""
    if not isinstance(value, _ALIASES):
        raise FormatError("The file holds an annotation that no saved value has.")
    return value
