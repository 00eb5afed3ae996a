"""Finds a lambda or inner function again: by what encloses it, and by a hash of its own source.

Its code is a constant of the code of the function or module that encloses it, which has a name. All lambdas
there share their qualified name, so the hash picks among them, and also tells when one has been edited.
"""

import builtins
import dis
import gc
import inspect
import re
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

from graphser._core.names import MISSING, enclosing_parts, follow_name
from graphser._core.values.source_hash import module_code, source_hashes
from graphser.errors import Unresolved, Unstorable
from graphser.graph import Name
from graphser.graph.entries import InnerFunctionEntry

FoundCode = tuple[types.CodeType, dict[str, Any]]  # the code, and the globals to run it with
_COMPREHENSION = re.compile(r"<(list|set|dict)comp>\.")


def identify_inner_function(function: types.FunctionType) -> tuple[Name, str]:
    """Return the name and hash of an inner function, having checked that they lead back to its code."""
    code = function.__code__
    module = function.__globals__.get("__name__", "")
    # A spawned process imports the script as `__mp_main__`.
    name = Name("__main__" if module == "__mp_main__" else module, code.co_qualname)
    enclosing = MISSING
    if module in sys.modules:
        enclosing = follow_name(sys.modules[module], enclosing_parts(code.co_qualname))
    candidates = [candidate for candidate, _ in _candidates(enclosing, name)]
    if not candidates:
        raise _not_found_again(name)
    digests = source_hashes(code, function.__globals__)
    if not digests:
        raise Unstorable(
            f"the source of {name} cannot be read, or has changed since it was imported. "
            "Use a named function at the top level of a module"
        )
    if not any(candidate is code for candidate in candidates):
        try:  # what encloses it has been defined or compiled again, so equal code has to do
            find_code(enclosing, name, digests[0], code.co_freevars)
        except Unresolved:
            raise _not_found_again(name) from None
    return name, digests[0]


def _not_found_again(name: Name) -> Unstorable:
    return Unstorable(
        f"the function {name} cannot be found again by its name. Use a named function at the top level "
        "of a module; if it has been changed since, build the model anew"
    )


def find_inner_function(enclosing: Any, entry: InnerFunctionEntry) -> FoundCode:
    """Return the installed code for a stored inner function, and its globals.

    For a name that `rebuild` has made up, there is no hash, and `enclosing` is the function itself.
    """
    if entry.digest is None and entry.name.module == "<live>":
        return enclosing.__code__, enclosing.__globals__
    variables = entry.closure[::2]
    return find_code(enclosing, entry.name, entry.digest, variables)


def find_code(
    enclosing: Any,
    name: Name,
    digest: str | None,
    variables: Collection[str] | None,
    hashed: Any = source_hashes,
) -> FoundCode:
    """Return the installed code with this name, hash and free variables. `hashed` gives a code's hashes."""
    for code, namespace in _candidates(enclosing, name):
        has_variables = variables is None or set(variables) == set(code.co_freevars)
        if has_variables and digest in hashed(code, namespace):
            return code, namespace
    advice = " If another script saved it, pass rename={'__main__': 'that_script'}."
    raise Unresolved(
        f"{name} has changed since it was saved, or its source is missing."
        + (advice if name.startswith("__main__.<") else "")
    )


def absent_globals(code: types.CodeType, namespace: dict[str, Any]) -> list[str]:
    """List the globals that some code reads and its module lacks, as an imported script may."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return sorted(names - namespace.keys() - vars(builtins).keys())


def _candidates(enclosing: Any, name: Name) -> Iterator[FoundCode]:
    """Yield all the code within a function, property, class or module that may be the inner function."""
    is_module = isinstance(enclosing, types.ModuleType)
    if is_module:
        outer = [(code, vars(enclosing)) for code in _top_level_code(enclosing)]
    else:
        outer = [(function.__code__, function.__globals__) for function in _functions(enclosing)]
    wanted = _inner_part(_without_comprehensions(name.qualname))
    for outer_code, namespace in outer:
        pending = [outer_code]
        while pending:
            code = pending.pop()
            qualname = _without_comprehensions(code.co_qualname)
            if not is_module:
                qualname = _inner_part(qualname)
            if "<" in qualname and qualname == wanted:
                yield code, namespace
            pending += [const for const in code.co_consts if isinstance(const, types.CodeType)]


def _top_level_code(module: types.ModuleType) -> list[types.CodeType]:
    """List code that holds the lambdas at a module's top level.

    Python drops a module's own code once that has run, so its source is compiled again, and not run. A
    notebook has no source of its own: there, the lambdas that are still alive stand for it.
    """
    compiled = module_code(module)
    if compiled is not None:
        return [compiled]
    return [each.__code__ for each in gc.get_referrers(vars(module)) if type(each) is types.FunctionType]


def _without_comprehensions(qualname: str) -> str:
    """Return a qualified name as Python 3.12 and later have it. In 3.11 a comprehension is a part of it."""
    return _COMPREHENSION.sub("", qualname)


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
