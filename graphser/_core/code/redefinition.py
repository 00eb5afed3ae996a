"""Classes and functions that have been defined again under their name, as when a notebook's cell is rerun."""

import sys
import types
from typing import Any

from graphser._core.code.bytecode import definitions, functions_behind
from graphser._core.code.fingerprint import code_digest
from graphser._core.code.packages import OwnCode
from graphser._core.names import follow_name, home_of, name_of
from graphser.graph.terms import ATOMS, is_dunder


def successor_of(thing: Any) -> Any:
    """Return the class or function that a later run of the same definition has made, or None.

    A decorator's wrapper or a subclass may have taken over the name too, but is something else.
    """
    qualname = getattr(thing, "__qualname__", None)
    if not isinstance(qualname, str):
        return None
    successor = follow_name(sys.modules.get(home_of(thing) or ""), qualname.split("."))
    if getattr(successor, "__qualname__", None) != qualname or not name_of(successor):
        return None
    if isinstance(thing, type) and isinstance(successor, type):
        is_related = thing in successor.__mro__ or successor in thing.__mro__
        return None if is_related else successor
    if isinstance(thing, types.FunctionType) and isinstance(successor, types.FunctionType):
        is_same_definition = thing.__code__.co_qualname == successor.__code__.co_qualname
        # Equal code with other defaults comes of a loop, which made several functions on purpose.
        is_sibling = _code_of(thing) == _code_of(successor) and _defaults_of(thing) != _defaults_of(successor)
        return successor if is_same_definition and not is_sibling else None
    return None


def has_same_code(old: Any, new: Any) -> bool:
    """Compare two definitions: their code, the defaults in it, and the plain values in a class's body."""
    return _summary(old) == _summary(new)


def _summary(thing: Any) -> list[Any]:
    if not isinstance(thing, type):
        return [_code_of(thing), _defaults_of(thing)]
    own = OwnCode(thing)
    summary: list[Any] = []
    for base in thing.__mro__:
        summary.append(base.__qualname__)
        for name in sorted(vars(base)) if own.has_class(base) else ():
            for member in definitions([base], name):
                if functions_behind(member):
                    summary.append((name, _summary(member)))
                elif not is_dunder(name):
                    summary.append((name, _plain_text(member)))
    return summary


def _code_of(thing: Any) -> list[str]:
    return [code_digest(function.__code__) for function in functions_behind(thing)]


def _defaults_of(thing: Any) -> list[str]:
    functions = functions_behind(thing)
    return [_plain_text([function.__defaults__, function.__kwdefaults__]) for function in functions]


def _plain_text(value: Any, depth: int = 4) -> str:
    """Spell out plain data. Anything else goes by its name or its class's, since each run makes it anew."""
    if type(value) in ATOMS:
        return repr(value)
    if depth and type(value) in (tuple, list, dict):
        items = value.items() if type(value) is dict else value
        return repr([_plain_text(item, depth - 1) for item in items])
    return str(getattr(value, "__qualname__", type(value).__qualname__))
