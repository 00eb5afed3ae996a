"""Rules: how a library or a user tells graphser what it knows of a class.

docs/reference/rules.md describes them.

`Rule` and `add_rule` are the public interface. The decorators below them are for `graphser.libraries`: they
fill the same registry, and reach further into a save or a load. A rule applies to the classes that it is
given and to their subclasses, unless its docstring says otherwise.
"""

import contextlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, Self, TypeVar

from graphser._core import (
    CONSTANTS,
    CONTAINERS,
    INCIDENTAL,
    TABLES,
    Call,
    OverrideEffects,
    Pinned,
    Rules,
    argument_value,
    is_hook_table,
    objects_in,
    package_of,
    register_rule,
    replace_arguments,
    rules_for,
    signature_of,
    unregister_rule,
    version_of,
)
from graphser.errors import GraphserError, RestoreError, SaveError, Unstorable

__all__ = [
    "CONSTANTS",
    "INCIDENTAL",
    "Call",
    "OverrideEffects",
    "Pinned",
    "Rule",
    "RuleHandle",
    "Rules",
    "Unstorable",
    "add_rule",
    "argument_value",
    "around_filling",
    "around_override",
    "checks",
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
    "on_new_values",
    "on_save",
    "overrides",
    "own_data",
    "package_of",
    "precision",
    "reduces",
    "replace_arguments",
    "replace_pickling",
    "replaces_pickling_if",
    "rules_for",
    "stored_as",
    "unwraps",
    "version_of",
]

Function = TypeVar("Function", bound=Callable[..., Any])


class Rule:
    """What graphser should know of a class. Define the methods that you need, and pass it to `add_rule`.

    Example:
        >>> class CounterRule(graphser.rules.Rule):
        ...     def before_save(self, obj, state):
        ...         del state["lock"]
        ...
        ...     def after_load(self, obj):
        ...         obj.lock = threading.Lock()
    """

    def arguments(self, obj: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """Read off an object the call with which its class constructs one like it.

        A module then accepts `override=` without having been recorded. Any other object is rebuilt by this
        call. It is not asked of a subclass that has a constructor of its own.

        Args:
            obj: The object that is being saved.

        Returns:
            The pair `(args, kwargs)`, or None if the call cannot be told.
        """
        return None

    def before_save(self, obj: Any, state: dict[str, Any]) -> None:
        """Edit, in place, the attributes that are about to be stored.

        Args:
            obj: The object that is being saved. Do not change it.
            state: A shallow copy of its attributes. Replace or delete the values, but do not change them.
                Of a module, the tables `_parameters`, `_buffers` and `_modules` are copies too.
        """

    def after_load(self, obj: Any) -> None:
        """Complete a loaded object, as by making again what `before_save` left out.

        Args:
            obj: The loaded object. It and every module of the file have their saved state by then.
        """

    def clear_caches(self, obj: Any) -> None:
        """Forget what a module has computed from its weights or settings.

        Args:
            obj: The module, which graphser has just changed, as `freeze`, `override` and `load_into` do.
        """


class RuleHandle:
    """What `add_rule` returns. As a context manager, it removes the rule at the end of the block.

    Example:
        >>> handle = graphser.rules.add_rule(Counter, CounterRule())
        >>> handle.remove()
    """

    def __init__(self, cls: type, methods: dict[str, Callable[..., Any]]) -> None:
        self._cls = cls
        self._methods = methods  # by the kind under which each is registered

    def remove(self) -> None:
        """Take the rule away again. A second call does nothing."""
        while self._methods:
            kind, method = self._methods.popitem()
            unregister_rule(kind, self._cls, method)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


_KINDS_OF_METHODS = {
    "arguments": "arguments",
    "before_save": "before_save",
    "after_load": "on_load",
    "clear_caches": "on_change",
}


def add_rule(cls: type, rule: Rule) -> RuleHandle:
    """Apply a rule to a class and its subclasses, in every save and load from now on.

    A rule grants no trust, and is not stored: the process that loads a file needs it too.

    Args:
        cls: The class of a module, an optimizer, a tensor or any other object.
        rule: An instance of a subclass of `Rule`. The rules of base classes run first.

    Returns:
        A handle, whose `remove()` takes the rule away again.

    Raises:
        GraphserError: `cls` is no class, or `rule` is no `Rule` or defines none of its methods.

    Example:
        >>> handle = graphser.rules.add_rule(Counter, CounterRule())
    """
    if not isinstance(cls, type) or not isinstance(rule, Rule):
        raise GraphserError(
            f"add_rule takes a class and an instance of a Rule, as in add_rule(Net, NetRule()), "
            f"not {cls!r} and {rule!r}."
        )
    methods = {}
    for name, kind in _KINDS_OF_METHODS.items():
        method = getattr(rule, name)
        if getattr(method, "__func__", None) is not getattr(Rule, name):
            methods[kind] = _guarded(rule, name)
    if not methods:
        raise GraphserError(
            f"{type(rule).__name__} does nothing. Define one of these: {', '.join(_KINDS_OF_METHODS)}."
        )
    if "on_load" in methods and package_of(type(rule)) != "graphser":  # whose own are always there
        methods["needed_at_load"] = type(rule)
    for kind, method in methods.items():
        register_rule(kind, [cls], method)
    return RuleHandle(cls, methods)


def _guarded(rule: Rule, name: str) -> Callable[..., Any]:
    """Wrap a method of a rule, so that a mistake in it is reported under its name."""
    label = f"{type(rule).__name__}.{name}"
    error_class = SaveError if name in ("arguments", "before_save") else RestoreError

    def run(obj: Any, *state: dict[str, Any]) -> Any:
        for each in state:  # so that deleting a child from the state does not delete it from the model
            each.update({table: dict(each[table]) for table in TABLES if table in each})
        try:
            result = getattr(rule, name)(obj, *state)
        except Unstorable:
            raise
        except Exception as error:
            raise error_class(f"{label} failed for a {type(obj).__name__} with {error!r}.") from error
        if name == "arguments":
            return _checked_call(label, type(obj), result)
        if name == "before_save" and isinstance(result, dict) and result is not state[0]:
            raise SaveError(f"{label} returned a dict. Edit the one that it is given instead.")
        return None

    return run


def _checked_call(label: str, cls: type, result: Any) -> Call | None:
    match result:
        case None:
            return None
        case (tuple() | list() as args, dict() as kwargs):
            try:
                with contextlib.suppress(ValueError):  # a class that is written in C may have no signature
                    signature_of(cls).bind(*args, **kwargs)
            except TypeError as error:
                raise SaveError(
                    f"{label} gives arguments that {cls.__name__} does not take: {error}."
                ) from None
            return Call(tuple(args), dict(kwargs))
    raise SaveError(f"{label} must return (args, kwargs) or None, not {result!r}.")


def _decorator(kind: str, classes: tuple[type, ...]) -> Callable[[Function], Function]:
    def register(rule: Function) -> Function:
        register_rule(kind, classes, rule)
        return rule

    return register


def infers(
    *classes: type, container: bool = False, subclasses: bool = False
) -> Callable[[Function], Function]:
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


def overrides(*classes: type) -> Callable[[Function], Function]:
    """Register `rule(cls, call, changes)`, which applies `override=` where the signature cannot tell how.

    It returns the changed `Call`, or None to have the arguments replaced by name. With no
    `changes` it returns a call that is equivalent to the saved one.
    """
    return _decorator("overrides", classes)


def guards(*classes: type) -> Callable[[Function], Function]:
    """Register `rule(instance, call, result_is_kept)`, a context manager around a constructor at load.

    It applies to the constructors of these classes, and to any that is given an instance of them.
    It keeps the constructor from doing what a file may not ask for. It may edit the arguments, or
    raise. Unless `result_is_kept`, the constructor runs only for its side effects.
    """
    return _decorator("guards", classes)


def checks(*classes: type) -> Callable[[Function], Function]:
    """Register `rule(instance)`, which says why no file may hold this instance, or returns None.

    It is for stored values that the class looks up as attributes, or takes for its class. A save asks it of
    the live instance. A load asks before any `on_load` rule runs, or a constructor is given the instance.
    """
    return _decorator("checks", classes)


def costs(*classes: type) -> Callable[[Function], Function]:
    """Register `rule(instance, call)`, which returns the bytes that a constructor allocates outside torch."""
    return _decorator("costs", classes)


def reduces(*classes: type) -> Callable[[Function], Function]:
    """Register `rule(instance)`, which takes the place of the `__reduce__` of exactly these classes."""
    return _decorator("reduce", classes)


def replace_pickling(*classes: type) -> None:
    """Store instances by their attributes, in place of the pickle methods that exactly these classes define.

    That holds for the classes of the default table anyway. A subclass's own methods are still obeyed.
    """
    replaces_pickling_if(*classes)(lambda base: base in classes)


def replaces_pickling_if(*classes: type) -> Callable[[Function], Function]:
    """Register `rule(cls)`, which picks classes for `replace_pickling`, such as those made at run time."""
    return _decorator("replaces_pickling", classes)


def precision(*classes: type) -> Callable[[Function], Function]:
    """Register `rule(cls, path, saved, wanted)`, which returns the dtype of a tensor under `dtype=wanted`.

    It is asked about each floating-point tensor that an instance or its children hold, by its path from
    there. None means `wanted`.
    """
    return _decorator("precision", classes)


def stored_as(*classes: type) -> Callable[[Function], Function]:
    """Register `rule(cls)`, which returns the class to store in place of one that was made at run time.

    It returns any other class as it is.
    """
    return _decorator("stored_as", classes)


def unwraps(*classes: type) -> Callable[[Function], Function]:
    """Register `rule(wrapper)`, which returns what to save in a wrapper's place, or else the wrapper.

    A wrapper that is a module stays if another module holds it, since that may reach through it.
    """
    return _decorator("unwrap", classes)


def on_save(*classes: type) -> Callable[[Function], Function]:
    """Register `rule(instance, state)`, which edits a shallow copy of the attributes, say to drop a cache."""
    return _decorator("on_save", classes)


def on_fill(*classes: type) -> Callable[[Function], Function]:
    """Register `rule(instance)`, which runs once the saved members are in place, before any is patched."""
    return _decorator("on_fill", classes)


def on_load(*classes: type) -> Callable[[Function], Function]:
    """Register `rule(instance)`, which runs when every node is whole, to rebuild what `on_save` dropped."""
    return _decorator("on_load", classes)


def incidental(rule: Function) -> Function:
    """Mark an `on_load` rule that a script which builds the model can do without, such as a check."""
    INCIDENTAL.add(rule)
    return rule


def on_change(*classes: type) -> Callable[[Function], Function]:
    """Register `rule(module)`, which clears what was computed before a transform or an override."""
    return _decorator("on_change", classes)


def on_new_values(*classes: type) -> Callable[[Function], Function]:
    """Register `rule(module)`, which drops what holds only for the old values of the tensors under a module.

    It is for state that cannot be computed again. `on_change` has to keep that, since it also runs when no
    value has changed.
    """
    return _decorator("on_new_values", classes)


def around_override(*classes: type) -> Callable[[Function], Function]:
    """Register `rule(module, path, effects)`, a context manager around the changes that `override=` makes.

    It applies if the module, or one under it, is changed. On entry the model is as it was saved. Inner
    modules are left before outer ones. `effects` is an `OverrideEffects`.
    """
    return _decorator("around_override", classes)


def around_filling(*classes: type) -> Callable[[Function], Function]:
    """Register `rule(module)`, a context manager around the work of `load_into` on a built model."""
    return _decorator("around_filling", classes)


def own_data(*classes: type) -> Callable[[Function], Function]:
    """Register `rule(module)`, which yields the paths of tensors that are its data or follow from that.

    The paths start at the module. `load_into` leaves these tensors as they are.
    """
    return _decorator("own_data", classes)


def constants(module: ModuleType, *names: str) -> None:
    """Store these globals of a module by name, because code compares them with `is`."""
    for name in names:
        CONSTANTS.setdefault(id(getattr(module, name)), (module.__name__, name))
