"""Classes and functions that have been defined again under their name, as when a notebook's cell is rerun."""

import inspect
import sys
import types
from typing import Any

from graphser._core.capture.describing import Describer
from graphser._core.code.bytecode import closure_of, definitions, functions_behind
from graphser._core.code.fingerprint import code_digest
from graphser._core.code.packages import OwnCode
from graphser._core.names import follow_name, home_of, name_of
from graphser._core.values.encoder import Encoder
from graphser.graph import Name, Term
from graphser.graph.entries import Entry
from graphser.graph.terms import is_dunder


def successor_of(thing: Any) -> Any:
    """Return the class or function that a later run of the same definition has made, or None.

    A decorator's wrapper or a subclass may have taken over the name too, but is something else. So is
    another function with the very same code object: a loop has made both, on purpose.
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
        old, new = (inspect.unwrap(each).__code__ for each in (thing, successor))
        is_decorated_alike = thing.__code__.co_qualname == successor.__code__.co_qualname
        return successor if is_decorated_alike and old is not new else None
    return None


def is_same_definition(old: Any, new: Any) -> bool:
    """Compare two definitions: their code, their defaults, and the values in a class's body."""
    return _DefinitionDescriber(old).value(old) == _DefinitionDescriber(new).value(new)


class _DefinitionDescriber(Describer):
    """Describes a class or function by what it says, since each run of a definition makes new objects."""

    def __init__(self, thing: Any) -> None:
        super().__init__()
        self._qualname = thing.__qualname__

    def special(self, value: Any) -> Term | None:
        if isinstance(value, type) and f"{value.__qualname__}.".startswith(f"{self._qualname}."):
            return self.entry(value, _encode_class)
        if not isinstance(value, type) and functions_behind(value):
            return self.entry(value, _encode_functions)
        return super().special(value)

    def name(self, thing: Any) -> Name:
        return Name("", str(getattr(thing, "__qualname__", "")))

    def unknown(self, value: Any) -> Term:
        return type(value).__qualname__


def _encode_class(encoder: Encoder, cls: type) -> Entry:
    own = OwnCode(cls)
    members = {}
    for base in filter(own.has_class, cls.__mro__):
        for name in vars(base):
            for member in definitions([base], name):
                if functions_behind(member) or not is_dunder(name):
                    members[base.__qualname__, name] = encoder.encode(member)
    return "class", tuple(base.__qualname__ for base in cls.__mro__), members


def _encode_functions(encoder: Encoder, decorated: Any) -> Entry:
    terms = []
    for function in functions_behind(decorated):
        captured = [each for each in closure_of(function).values() if not functions_behind(each)]
        values = encoder.each([function.__defaults__, function.__kwdefaults__, *captured])
        terms.append((code_digest(function.__code__), *values))
    return "functions", *terms
