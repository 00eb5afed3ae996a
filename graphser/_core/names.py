"""Classes and functions by name: a module, then a qualified name that leads only through classes."""

import functools
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from graphser.graph import Name
from graphser.graph.terms import is_dunder

MISSING: Any = object()  # what `follow_name` returns for a name that leads nowhere
TYPE_OF = "<type>"  # as the last part of a name: the class of what the other parts lead to
_OPERATORS_MODULE = "torch.ops"  # the module in the name of an operator, such as `torch.ops.aten.add.Tensor`

OPERATOR_CLASSES = torch._ops.OpOverloadPacket, torch._ops.OpOverload


class InitWrapper:
    """Lies in a class's dict in place of a function. A name leads through it, to the original."""

    original: Any


def follow_name(start: Any, parts: Sequence[str]) -> Any:
    """Return what the parts of a qualified name lead to from a module or class, or `MISSING`.

    After the first part it goes only through classes, so a name cannot reach into a module that another
    has imported. It looks into dicts, so no property or `__getattr__` of what it passes is run.
    """
    if start is torch.ops:
        return _find_operator(parts)
    found = start
    for position, part in enumerate(parts):
        if position > 0:
            if part == TYPE_OF and found is not MISSING:
                found = type(found)
                continue
            if not isinstance(found, type):
                return MISSING
        if isinstance(found, type) and part.startswith("__") and not is_dunder(part):
            part = f"_{found.__name__.lstrip('_')}{part}"  # as Python mangles a private name
        found = getattr(found, "__dict__", {}).get(part, MISSING)
        if isinstance(found, (staticmethod, classmethod)):
            found = found.__func__
        elif isinstance(found, InitWrapper):
            found = found.original
    return found


def _find_operator(parts: Sequence[str]) -> Any:
    """Look an operator up. torch makes its namespaces, operators and overloads when first asked for them."""
    found: Any = torch.ops
    for part, expected in zip(parts, (torch._ops._OpNamespace, *OPERATOR_CLASSES)):
        found = MISSING if is_dunder(part) else getattr(found, part, MISSING)
        if not isinstance(found, expected):
            return MISSING
    return found if len(parts) in (2, 3) else MISSING


def enclosing_parts(qualname: str) -> list[str]:
    """Return the parts of the name of what encloses an inner function.

    `Net.__init__.<locals>.<lambda>` lies in `Net.__init__`, and `Net.<lambda>` in `Net`.
    """
    enclosing, _, _ = qualname.partition("<")
    return [part for part in enclosing.split(".") if part]


def home_of(thing: Any) -> str | None:
    """Return the module that defines a class, a function or a method written in C."""
    owner = getattr(thing, "__objclass__", thing)  # such a method knows only its class
    module = getattr(owner, "__module__", None)
    if module is None and isinstance(thing, np.ufunc):  # SciPy's do not know theirs
        return _home_of_ufunc(thing)
    return module if isinstance(module, str) else None


@functools.lru_cache(maxsize=256)
def _home_of_ufunc(ufunc: np.ufunc) -> str | None:
    name = global_name(ufunc, ufunc.__name__)
    return name.module if name else None


def global_name(thing: Any, qualname: str | None = None) -> Name | None:
    """Search the imported modules for one that holds an object, under `qualname` or else under any name.

    The module that the object claims is tried first. The others follow in the order in which their imports
    ended, so the one that made the object comes before those that import it.
    """
    for home in [str(getattr(thing, "__module__", "")), *sys.modules]:
        module = sys.modules.get(home)
        if home == "__mp_main__" or not issubclass(type(module), types.ModuleType):
            continue
        for candidate in [qualname] if qualname else _names_within(module, thing):
            if follow_name(module, candidate.split(".")) is thing and is_obtainable(Name(home, candidate)):
                return Name(_outermost_exporter(home, candidate, thing), candidate)
    return None


def _names_within(module: Any, thing: Any) -> Iterator[str]:
    """Yield the names under which a module, or a class that it defines, holds an object."""
    for key, value in list(vars(module).items()):
        if value is thing:
            yield key
        elif issubclass(type(value), type) and vars(value).get("__module__") == vars(module).get("__name__"):
            yield from (f"{key}.{name}" for name, member in vars(value).items() if member is thing)


def _outermost_exporter(home: str, qualname: str, thing: Any) -> str:
    """Prefer `scipy.special` to the private `scipy.special._ufuncs`, which a later release may rename."""
    while follow_name(sys.modules.get(parent := home.rpartition(".")[0]), qualname.split(".")) is thing:
        home = parent
    return home


def name_of(thing: Any) -> Name | None:
    """Return a name that leads back to this very object, if it has one."""
    if isinstance(thing, OPERATOR_CLASSES):
        return _cached_name(_OPERATORS_MODULE, str(thing))
    if thing is np.bool_:  # NumPy 2 calls it `bool`, which NumPy 1 lacks
        return _cached_name("numpy", "bool_")
    home = home_of(thing)
    if home == "__mp_main__":  # a script, as a spawned process imports it
        home = "__main__"
    for attribute in ("__qualname__", "__name__"):  # torch.relu's qualified name leads nowhere
        qualname = getattr(thing, attribute, None)
        if home in sys.modules and isinstance(qualname, str):
            name = _cached_name(home, qualname)
            if follow_name(sys.modules[home], qualname.split(".")) is thing and is_obtainable(name):
                return name
    return _name_by_instance(thing, home) if isinstance(thing, type) else None


def _name_by_instance(cls: type, home: str | None) -> Name | None:
    """Name a local class by an instance of it that is a global of its module.

    A decorator may turn a library's function into the instance of a class that it makes on the spot.
    """
    if home in sys.modules and home != "__main__" and "<locals>" in cls.__qualname__:
        for key, value in vars(sys.modules[home]).items():
            if type(value) is cls and callable(value) and not is_dunder(key):
                return _cached_name(home, f"{key}.{TYPE_OF}")
    return None


@functools.lru_cache(maxsize=4096)
def is_obtainable(name: Name) -> bool:
    """Tell whether a file may use a name. It may not reach a dunder attribute, or a package's `__main__`."""
    return not any(map(is_dunder, name.removeprefix("__main__.").split(".")))


_cached_name = functools.lru_cache(maxsize=4096)(Name)  # a large model names the same few things often
