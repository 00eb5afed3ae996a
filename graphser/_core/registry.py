"""The rules that libraries have registered, and their look-up by class. `graphser.rules` explains them."""

import functools
import importlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from graphser._core.undo import Undo, fork_safe_lock
from graphser.errors import GraphserError


class Call(NamedTuple):
    """The arguments of one constructor call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class OverrideEffects(NamedTuple):
    """What `override=` does to the model, as an `around_override` rule is told. Modules go by their ids."""

    changed: Mapping[int, Collection[str]]  # for each module that it changes: the names of those members
    given: Collection[int]  # the caller's own modules, which a rule leaves as they are
    remarks: list[str]  # a rule appends a sentence for the warning

    def changed_in(self, module: Any) -> Collection[str]:
        """Return the names of the module's own members that are replaced, converted or removed."""
        return self.changed.get(id(module), ())


class Rules(NamedTuple):
    """All the rules that apply to one class. `graphser.rules` has the decorator that fills each field."""

    stored_class: type
    infer: Callable[[Any], Call | None] | None
    container: bool
    overrides: tuple[Callable[[type, Call, Mapping[str, Any]], Call | None], ...]
    guards: tuple[Callable[[Any, Call, bool], AbstractContextManager[None]], ...]
    checks: tuple[Callable[[Any], str | None], ...]
    costs: tuple[Callable[[Any, Call], int], ...]
    reduce: Callable[[Any], tuple[Any, ...] | str] | None
    unwrap: tuple[Callable[[Any], Any], ...]
    on_save: tuple[Callable[[Any, dict[str, Any]], None], ...]
    on_fill: tuple[Callable[[Any], None], ...]
    on_load: tuple[Callable[[Any], None], ...]
    on_change: tuple[Callable[[Any], None], ...]
    on_new_values: tuple[Callable[[Any], None], ...]
    around_override: tuple[Callable[[Any, str, OverrideEffects], AbstractContextManager[None]], ...]
    around_filling: tuple[Callable[[Any], AbstractContextManager[None]], ...]
    own_data: tuple[Callable[[Any], Iterable[str]], ...]
    precision: tuple[Callable[[type, str, Any, Any], Any], ...]
    needed_at_load: tuple[type, ...]  # the classes of the user's rules that have an `after_load`
    replaced_pickling: frozenset[type]  # the bases whose own pickle methods give way to the rules
    needs_attributes: bool  # a `before_save` edits them, so no other kind of state will do


INCIDENTAL: set[Callable[..., Any]] = set()  # `on_load` rules that generated code can do without
CONSTANTS: dict[int, tuple[str, str]] = {}  # by id: the module and name of a global that is stored by name
CONTAINERS: set[type] = set()  # classes whose constructor keeps modules without looking into them

_rules: dict[str, dict[type, list[Any]]] = defaultdict(lambda: defaultdict(list))  # by kind, then by class
_LIBRARIES = Path(__file__).parents[1] / "libraries"
_PACKAGES_WITH_RULES = {name.removesuffix(".py") for name in os.listdir(_LIBRARIES)} - {"rules", "__init__"}

ENTRY_POINT_GROUP = "graphser.rules"
# Reading the entry points takes longer than a small load, so it waits for a package that may have one.
_WITHOUT_ENTRY_POINT = {*sys.stdlib_module_names, "__main__", "graphser", "torch", "gpytorch", "numpy"}
_entry_points_lock = fork_safe_lock()


def register_rule(kind: str, classes: Iterable[type], rule: Callable[..., Any]) -> None:
    for cls in classes:
        _rules[kind][cls].append(rule)
    _cached_rules.cache_clear()


def unregister_rule(kind: str, cls: type, rule: Callable[..., Any]) -> None:
    _rules[kind][cls].remove(rule)
    _cached_rules.cache_clear()


def has_rules(kind: str) -> bool:
    """Tell whether any class has a rule of this kind."""
    return any(_rules[kind].values())


def _import_rules(package: str) -> None:
    """Import the rules for a package's classes: graphser's, and then those of its entry points."""
    if package in _PACKAGES_WITH_RULES:
        importlib.import_module(f"graphser.libraries.{package}")
    if package in _WITHOUT_ENTRY_POINT:
        return
    with Undo() as locked:
        locked.hold(_entry_points_lock)
        pending = _pending_entry_points()[package]
        while pending:
            entry_point = pending.pop(0)  # first, since its own rules may ask for the class again
            try:
                loaded = entry_point.load()
                if callable(loaded):
                    loaded()
            except BaseException as error:
                pending.insert(0, entry_point)  # going on without its rules could give a wrong model
                if not isinstance(error, Exception):
                    raise
                raise GraphserError(
                    f"The rules for {package} failed to load from {entry_point.value} with {error!r}. "
                    "Upgrade or uninstall the package that brings them."
                ) from error


@functools.cache
def _pending_entry_points() -> dict[str, list[Any]]:
    """Return the entry points that have not been loaded, by the package whose classes they are for."""
    from importlib.metadata import entry_points

    pending = defaultdict(list)
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        pending[entry_point.name].append(entry_point)
    return pending


def _gather_rules(cls: type) -> Rules:
    """Gather the rules of a class and of its bases, those of the bases first."""
    # A library's rules are imported when one of its classes is first met, so the core depends on none.
    for package in dict.fromkeys(map(package_of, reversed(cls.__mro__))):
        _import_rules(package)

    def inherited(kind: str) -> tuple[Any, ...]:
        return tuple(rule for base in reversed(cls.__mro__) for rule in _rules[kind].get(base, ()))

    def own(kind: str, owner: type) -> Any:
        return (_rules[kind].get(owner) or [None])[-1]

    stored_class = cls
    for rule in inherited("stored_as"):
        stored_class = rule(stored_class)
    for_family = inherited("infer_subclasses")
    # A subclass without a constructor of its own takes the same arguments as its base.
    given = None
    for base in stored_class.__mro__:
        given = own("arguments", base)
        if given or "__init__" in vars(base):
            break
    inferred = own("infer", cls) or own("infer", stored_class) or (for_family[-1] if for_family else None)
    return Rules(
        stored_class=stored_class,
        infer=given or inferred,
        container=stored_class in CONTAINERS,
        overrides=inherited("overrides"),
        guards=inherited("guards"),
        checks=inherited("checks"),
        costs=inherited("costs"),
        reduce=own("reduce", cls),
        unwrap=inherited("unwrap"),
        on_save=inherited("on_save") + inherited("before_save"),
        on_fill=inherited("on_fill"),
        on_load=inherited("on_load"),
        on_change=inherited("on_change"),
        on_new_values=inherited("on_new_values"),
        around_override=inherited("around_override"),
        around_filling=inherited("around_filling"),
        own_data=inherited("own_data"),
        precision=inherited("precision"),
        needed_at_load=inherited("needed_at_load"),
        replaced_pickling=frozenset(
            base for rule in inherited("replaces_pickling") for base in cls.__mro__ if rule(base)
        ),
        needs_attributes=bool(inherited("before_save")),
    )


_cached_rules = functools.lru_cache(maxsize=4096)(_gather_rules)
rules_for: Callable[[type], Rules] = _cached_rules


def clear_caches(modules: Iterable[Any]) -> None:
    """Have these modules drop what they computed before they were changed."""
    for module in modules:
        for rule in rules_for(type(module)).on_change:
            rule(module)


def dotted_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def package_of(cls: type) -> str:
    """Return the top-level package that defines a class."""
    return str(cls.__module__).partition(".")[0]


def version_of(package: str) -> str | None:
    """Return the version of an imported package, without a build tag such as `+cpu`."""
    version = getattr(sys.modules.get(package), "__version__", None)
    return str(version).partition("+")[0] if isinstance(version, str) else None
