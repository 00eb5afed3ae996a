"""Finds a lambda or inner function again: by what encloses it, and by a hash of its own source.

Its code is a constant of the code of the function that encloses it, which has a name. All lambdas in one
function share their qualified name, so the hash picks among them, and also tells when one has been edited.
"""

import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from graphser._core.names import MISSING, enclosing_parts, follow_name
from graphser._core.values.source_hash import source_hash
from graphser.errors import Unresolved, Unstorable
from graphser.graph import Name

FoundCode = tuple[types.CodeType, dict[str, Any]]  # the code, and the globals to run it with


def identify_inner_function(function: types.FunctionType) -> tuple[Name, str]:
    """Return the name and hash of an inner function, having checked that they lead back to its code."""
    code = function.__code__
    module = function.__globals__.get("__name__", "")
    # A spawned process imports the script as `__mp_main__`.
    name = Name("__main__" if module == "__mp_main__" else module, code.co_qualname)
    parts = enclosing_parts(code.co_qualname)
    if not parts:
        raise Unstorable("it is a lambda at the top level of a script. Use a named function, made with def")
    enclosing = MISSING
    if module in sys.modules and "<" in name:
        enclosing = follow_name(sys.modules[module], parts)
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
    """Return the installed code with this name and hash, and its globals.

    `hashed` is the function that made the hash. For a name that `rebuild` has made up, there is no hash,
    and `enclosing` is the function itself.
    """
    if digest is None and name.module == "<live>":
        return enclosing.__code__, enclosing.__globals__
    for code, namespace in _candidates(enclosing, name):
        if digest is not None and hashed(code, namespace) == digest:
            return code, namespace
    raise Unresolved(f"{name} has changed since it was saved, or its source is missing.")


def _candidates(enclosing: Any, name: Name) -> Iterator[FoundCode]:
    """Yield all the code within a function, property or class that may be the inner function of this name."""
    wanted = _inner_part(name.qualname)
    for function in _functions(enclosing):
        pending = [function.__code__]
        while pending:
            code = pending.pop()
            if "<" in code.co_qualname and _inner_part(code.co_qualname) == wanted:
                yield code, function.__globals__
            pending += [const for const in code.co_consts if isinstance(const, types.CodeType)]


def _inner_part(qualname: str) -> str:
    """Return a qualified name from its first `<` on. What precedes that may have been renamed since."""
    return qualname[qualname.find("<") :]


def _functions(enclosing: Any) -> list[types.FunctionType]:
    """List the functions behind a function, a property or a class."""
    if not isinstance(enclosing, type):
        functions = _functions_behind(enclosing)
    else:
        members = [follow_name(enclosing, [key]) for key in vars(enclosing)]
        methods = [function for member in members for function in _functions_behind(member)]
        # A lambda that is the default of a method's parameter is named after the class.
        functions = methods + [default for method in methods for default in _default_functions(method)]

    return [function for function in functions if _is_from_module_of(enclosing, function)]


def _is_from_module_of(enclosing: Any, function: types.FunctionType) -> bool:
    """Tell a decorated function from its decorator's wrapper, whose inner functions belong elsewhere."""
    home = getattr(enclosing, "__module__", None) or function.__module__
    return function.__globals__.get("__name__") == home


def _functions_behind(member: Any) -> list[types.FunctionType]:
    """List a function or a property's accessors, each followed by what it is a decoration of."""
    accessors = (member.fget, member.fset) if isinstance(member, property) else (member,)
    found = []
    for accessor in accessors:
        if callable(accessor):
            found += [accessor, inspect.unwrap(accessor)]
    return [each for each in found if isinstance(each, types.FunctionType)]


def _default_functions(function: types.FunctionType) -> list[types.FunctionType]:
    positional = function.__defaults__ or ()
    keyword = function.__kwdefaults__ or {}
    return [
        default for default in (*positional, *keyword.values()) if isinstance(default, types.FunctionType)
    ]
