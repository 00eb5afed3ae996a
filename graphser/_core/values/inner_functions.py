"""Finds a lambda or inner function again: by what encloses it, and by a hash of its own source."""

import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from graphser._core.names import MISSING, enclosing_parts, follow_name
from graphser._core.values.source_hash import source_hash
from graphser.errors import Unresolved, Unstorable
from graphser.graph import Name

FoundCode = tuple[types.CodeType, dict[str, Any]]


def identify_inner_function(function: types.FunctionType) -> tuple[Name, str]:
    """Return the name and hash of an inner function, having checked that they lead back to its code."""
    code, module = function.__code__, function.__globals__.get("__name__", "")
    name = Name("__main__" if module == "__mp_main__" else module, code.co_qualname)
    parts = enclosing_parts(code.co_qualname)
    if not parts:
        raise Unstorable("it is a lambda at the top level of a script. Use a named function, made with def")
    enclosing = follow_name(sys.modules[module], parts) if module in sys.modules and "<" in name else MISSING
    if not any(candidate is code for candidate, _ in _candidates(enclosing, name)):
        raise Unstorable(
            f"the function {name} cannot be found again by its name. Use a named function at the top level "
            "of a module; if it has been defined again since, build the model anew"
        )
    digest = source_hash(code, function.__globals__)
    if digest is None:
        raise Unstorable(
            f"the source of {name} cannot be read, or has changed since it was imported. "
            "Use a named function at the top level of a module"
        )
    return name, digest


def find_inner_function(
    enclosing: Any, name: Name, digest: str | None, hashed: Any = source_hash
) -> FoundCode:
    """Return the installed code with this name and hash, and its globals."""
    if digest is None and name.module == "<live>":
        return enclosing.__code__, enclosing.__globals__
    for code, namespace in _candidates(enclosing, name):
        if digest is not None and hashed(code, namespace) == digest:
            return code, namespace
    raise Unresolved(f"{name} has changed since it was saved, or its source is missing.")


def _candidates(enclosing: Any, name: Name) -> Iterator[FoundCode]:
    tail = name.qualname[name.qualname.find("<") :]
    for function in _functions(enclosing):
        pending = [function.__code__]
        while pending:
            code = pending.pop()
            if "<" in code.co_qualname and code.co_qualname[code.co_qualname.find("<") :] == tail:
                yield code, function.__globals__
            pending += [const for const in code.co_consts if isinstance(const, types.CodeType)]


def _functions(thing: Any) -> list[types.FunctionType]:
    """List the functions behind a function, a property or a class, with those among their defaults."""
    holders = [follow_name(thing, [key]) for key in vars(thing)] if isinstance(thing, type) else [thing]
    found = []
    for holder in holders:
        for part in (holder.fget, holder.fset) if isinstance(holder, property) else (holder,):
            if callable(part):
                found += [part, inspect.unwrap(part)]
    functions = [part for part in found if isinstance(part, types.FunctionType)]
    if isinstance(thing, type):
        defaults = [
            d for f in functions for d in (*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values())
        ]
        functions += [default for default in defaults if isinstance(default, types.FunctionType)]
    return [
        function for function in functions if function.__globals__.get("__name__") == _home(thing, function)
    ]


def _home(thing: Any, function: types.FunctionType) -> Any:
    """A decorator's own inner functions belong to the decorator's module, not to what it decorates."""
    return getattr(thing, "__module__", None) or function.__module__
