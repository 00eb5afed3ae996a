"""Reads the source of all that the default table names: its functions, and every method of its classes."""

import ast
import contextlib
import functools
import importlib
import inspect
import textwrap

from packaging.version import Version

from graphser._core.trust import table as trusted

# The table was drawn up with these. An older release may lack an entry, or have other code for it.
REVIEWED_WITH = {
    "torch": "2.13",
    "gpytorch": "1.15",
    "linear_operator": "0.6",
    "numpy": "2.4",
    "sklearn": "1.9",
}


def of_reviewed_releases(names):
    """Leave out the dotted names of libraries that are installed in an older release."""
    installed = {package: importlib.import_module(package).__version__ for package in REVIEWED_WITH}
    older = {
        package for package, seen in REVIEWED_WITH.items() if Version(installed[package]) < Version(seen)
    }
    return {name for name in names if name.partition(".")[0] not in older}


def resolve(name):
    """The object that a name leads to, through modules and then classes, or None."""
    parts = name.split(".")
    for cut in range(len(parts) - 1, 0, -1):
        try:
            module = importlib.import_module(".".join(parts[:cut]))
        except ImportError:
            continue
        return functools.reduce(
            lambda owner, part: None if owner is None else getattr(owner, part, None), parts[cut:], module
        )
    return None


def tree_of(function):
    return ast.parse(textwrap.dedent(inspect.getsource(function)))


def inner_functions(name):
    outer, _, inner = name.partition(".<locals>.")
    nodes = ast.walk(tree_of(resolve(outer))) if resolve(outer) else ()
    functions = [node for node in nodes if isinstance(node, ast.Lambda | ast.FunctionDef)]
    return [node for node in functions if getattr(node, "name", "<lambda>") == inner]


INNER = sorted(name for name in trusted.TRUSTED_NAMES if "<locals>" in name)
RESOLVED = {name: resolve(name) for name in sorted(trusted.TRUSTED_NAMES.difference(INNER))}


def functions_behind(member):
    """The Python functions behind a method, a property or the like, with those that decorators hide."""
    holders = [getattr(member, key, None) for key in ("__func__", "fget", "fset", "fdel", "wrapped", "func")]
    functions = list(filter(inspect.isfunction, [member, *holders]))
    return {*functions, *filter(inspect.isfunction, map(inspect.unwrap, functions))}


def codes_in(code):
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from codes_in(constant)


def names_in(function):
    return {name for code in codes_in(function.__code__) for name in code.co_names}


@functools.cache
def reachable_functions():
    """Those of the table, the methods of its classes and their bases, and the global functions they name."""
    classes = {base for value in RESOLVED.values() if isinstance(value, type) for base in value.__mro__}
    members = [*RESOLVED.values(), *(member for cls in classes for member in vars(cls).values())]
    members += [resolve(name.partition(".<locals>.")[0]) for name in INNER]
    functions = {function for member in members for function in functions_behind(member)}
    named = [function.__globals__.get(name) for function in functions for name in names_in(function)]
    return functions.union(*map(functions_behind, filter(inspect.isfunction, named)))


def trees_that_mention(names):
    """Yield the name and syntax tree of each such function that uses any of these names."""
    for function in reachable_functions():
        if names_in(function) & names:
            with contextlib.suppress(OSError):  # generated, as a dataclass's methods are
                # By its code, since a decorator gives its wrapper the name and source of what it wraps.
                name = f"{function.__globals__['__name__']}.{function.__code__.co_qualname}"
                yield name, tree_of(function.__code__)


def called_name(call):
    return getattr(call.func, "attr", getattr(call.func, "id", None))
