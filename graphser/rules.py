"""The decorators with which a module of `graphser.libraries` tells the core what it knows of a library.

A rule applies to the classes that it is given and to their subclasses, unless its docstring says otherwise.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from graphser._core import (
    CONSTANTS,
    CONTAINERS,
    INCIDENTAL,
    Call,
    Pinned,
    Rules,
    add_rule,
    argument_value,
    is_hook_table,
    objects_in,
    package_of,
    replace_arguments,
    rules_for,
    version_of,
)
from graphser.errors import Unstorable

__all__ = [
    "CONSTANTS",
    "INCIDENTAL",
    "Call",
    "Pinned",
    "Rules",
    "Unstorable",
    "argument_value",
    "constants",
    "costs",
    "guards",
    "incidental",
    "infers",
    "is_hook_table",
    "objects_in",
    "on_change",
    "on_fill",
    "on_load",
    "on_save",
    "overrides",
    "package_of",
    "reduces",
    "replace_arguments",
    "rules_for",
    "stored_as",
    "unwraps",
    "version_of",
]

Rule = TypeVar("Rule", bound=Callable[..., Any])


def _decorator(kind: str, classes: tuple[type, ...]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        add_rule(kind, classes, rule)
        return rule

    return register


def infers(*classes: type, container: bool = False, subclasses: bool = False) -> Callable[[Rule], Rule]:
    """Register `rule(instance)`, which reads the constructor's arguments off an instance.

    It returns a `Call`, or None if they cannot be told. It changes nothing and builds no module.

    Args:
        classes: The rule applies to exactly these, since a subclass may take other arguments.
        container: Their constructor keeps the modules that it is given without looking into them.
        subclasses: Apply it to subclasses after all, because they follow a convention.
    """
    if container:
        CONTAINERS.update(classes)
    return _decorator("infer_subclasses" if subclasses else "infer", classes)


def overrides(*classes: type) -> Callable[[Rule], Rule]:
    """Register `rule(cls, call, changes)`, which applies `override=` where the signature cannot tell how.

    It returns the changed `Call`, or None to have the arguments replaced by name. With no
    `changes` it returns a call that is equivalent to the saved one.
    """
    return _decorator("overrides", classes)


def guards(*classes: type) -> Callable[[Rule], Rule]:
    """Register `rule(instance, call, result_is_kept)`, a context manager around a constructor at load.

    It applies to the constructors of these classes, and to any that is given an instance of them.
    It keeps the constructor from doing what a file may not ask for. It may edit the arguments, or
    raise. Unless `result_is_kept`, the constructor runs only for its side effects.
    """
    return _decorator("guards", classes)


def costs(*classes: type) -> Callable[[Rule], Rule]:
    """Register `rule(instance, call)`, which returns the bytes that a constructor allocates outside torch."""
    return _decorator("costs", classes)


def reduces(*classes: type) -> Callable[[Rule], Rule]:
    """Register `rule(instance)`, which takes the place of the `__reduce__` of exactly these classes."""
    return _decorator("reduce", classes)


def stored_as(*classes: type) -> Callable[[Rule], Rule]:
    """Register `rule(cls)`, which returns the class to store in place of one that was made at run time.

    It returns any other class as it is.
    """
    return _decorator("stored_as", classes)


def unwraps(*classes: type) -> Callable[[Rule], Rule]:
    """Register `rule(wrapper)`, which returns the module to save in place of a wrapper around the model."""
    return _decorator("unwrap", classes)


def on_save(*classes: type) -> Callable[[Rule], Rule]:
    """Register `rule(instance, state)`, which edits a shallow copy of the attributes, say to drop a cache."""
    return _decorator("on_save", classes)


def on_fill(*classes: type) -> Callable[[Rule], Rule]:
    """Register `rule(instance)`, which runs once the saved members are in place, before any is patched."""
    return _decorator("on_fill", classes)


def on_load(*classes: type) -> Callable[[Rule], Rule]:
    """Register `rule(instance)`, which runs when every node is whole, to rebuild what `on_save` dropped."""
    return _decorator("on_load", classes)


def incidental(rule: Rule) -> Rule:
    """Mark an `on_load` rule that a script which builds the model can do without, such as a check."""
    INCIDENTAL.add(rule)
    return rule


def on_change(*classes: type) -> Callable[[Rule], Rule]:
    """Register `rule(module)`, which clears what was computed before a transform or an override."""
    return _decorator("on_change", classes)


def constants(module: ModuleType, *names: str) -> None:
    """Store these globals of a module by name, because code compares them with `is`."""
    for name in names:
        CONSTANTS.setdefault(id(getattr(module, name)), (module.__name__, name))
