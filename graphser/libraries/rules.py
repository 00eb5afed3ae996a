"""The decorators with which a library's module states its rules, and their look-up by class."""

import functools
import importlib
import pkgutil
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from graphser import libraries
from graphser.errors import Unstorable as Unstorable

F = TypeVar("F", bound=Callable[..., Any])


class Call(NamedTuple):
    """The arguments of one constructor call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Rules:
    """All that applies to one class. Each field is explained at the decorator that fills it."""

    stored_class: type
    infer: Callable[[Any], Call | None] | None
    container: bool
    costs: tuple[Callable[[Any, Call], int], ...]
    reduce: Callable[[Any], tuple[Any, ...]] | None
    unwrap: tuple[Callable[[Any], Any], ...]
    on_save: tuple[Callable[[Any, dict[str, Any]], None], ...]
    on_fill: tuple[Callable[[Any], None], ...]
    on_load: tuple[Callable[[Any], None], ...]
    on_change: tuple[Callable[[Any], None], ...]


INCIDENTAL: set[Callable[..., Any]] = set()
CONSTANTS: dict[int, tuple[str, str]] = {}
_registered: dict[str, dict[type, list[Any]]] = defaultdict(lambda: defaultdict(list))
_containers: set[type] = set()
_known_packages = {found.name for found in pkgutil.iter_modules(libraries.__path__)} - {"rules", "trusted"}


def _decorator(kind: str, classes: tuple[type, ...]) -> Callable[[F], F]:
    def register(rule: F) -> F:
        for cls in classes:
            _registered[kind][cls].append(rule)
        return rule

    return register


def infers(*classes: type, container: bool = False) -> Callable[[F], F]:
    """`rule(instance)` reads the constructor's arguments off an instance of exactly these classes.

    It returns a `Call`, or None if they cannot be told. It changes nothing and builds no module.
    The constructor of a `container` keeps the modules it is given without looking into them.
    """
    if container:
        _containers.update(classes)
    return _decorator("infer", classes)


def reduces(*classes: type) -> Callable[[F], F]:
    """`rule(instance)` stands in for the `__reduce__` of exactly these classes."""
    return _decorator("reduce", classes)


def costs(*classes: type) -> Callable[[F], F]:
    """`rule(instance, call)` returns the bytes that a constructor is about to allocate outside torch."""
    return _decorator("costs", classes)


def stored_as(*classes: type) -> Callable[[F], F]:
    """`rule(cls)` returns the class to store in place of one made at run time, and any other as it is."""
    return _decorator("stored_as", classes)


def unwraps(*classes: type) -> Callable[[F], F]:
    """`rule(wrapper)` returns the module to save in place of a wrapper around the whole model."""
    return _decorator("unwrap", classes)


def on_save(*classes: type) -> Callable[[F], F]:
    """`rule(instance, state)` edits a shallow copy of the attributes, for example to leave a cache out."""
    return _decorator("on_save", classes)


def on_fill(*classes: type) -> Callable[[F], F]:
    """`rule(instance)` runs once the saved attributes are in place, before a newer constructor's are."""
    return _decorator("on_fill", classes)


def on_load(*classes: type) -> Callable[[F], F]:
    """`rule(instance)` runs when every node is whole, to rebuild what `on_save` left out, or to check."""
    return _decorator("on_load", classes)


def incidental(rule: F) -> F:
    """Mark an `on_load` rule that a script which builds the model can do without, such as a check."""
    INCIDENTAL.add(rule)
    return rule


def on_change(*classes: type) -> Callable[[F], F]:
    """`rule(module)` runs after a transform, to clear what was computed from the model as it was."""
    return _decorator("on_change", classes)


def constants(module: Any, *names: str) -> None:
    """Store these globals of a module by name, because code compares them with `is`."""
    for name in names:
        CONSTANTS.setdefault(id(getattr(module, name)), (module.__name__, name))


def package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def version_of(package: str) -> str | None:
    """Return the version of an imported package, without a build tag such as `+cpu`."""
    version = getattr(sys.modules.get(package), "__version__", None)
    return str(version).partition("+")[0] if isinstance(version, str) else None


def _gather(cls: type) -> Rules:
    """Gather the rules of a class and of its bases, those of the bases first."""
    for package in _known_packages.intersection(map(package_of, cls.__mro__)):
        importlib.import_module(f"graphser.libraries.{package}")

    def inherited(kind: str) -> tuple[Any, ...]:
        return tuple(rule for base in reversed(cls.__mro__) for rule in _registered[kind].get(base, ()))

    stored = cls
    for rule in inherited("stored_as"):
        stored = rule(stored)
    return Rules(
        stored_class=stored,
        infer=(_registered["infer"].get(cls) or _registered["infer"].get(stored, [None]))[-1],
        container=stored in _containers,
        costs=inherited("costs"),
        reduce=_registered["reduce"].get(cls, [None])[-1],
        unwrap=inherited("unwrap"),
        on_save=inherited("on_save"),
        on_fill=inherited("on_fill"),
        on_load=inherited("on_load"),
        on_change=inherited("on_change"),
    )


rules_for: Callable[[type], Rules] = functools.lru_cache(maxsize=4096)(_gather)
