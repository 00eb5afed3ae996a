"""Constructor calls by the names of their arguments: the defaults that apply, and replacing arguments."""

from collections.abc import Mapping
from inspect import Parameter
from typing import Any

from torch import nn

from graphser._core.names import MISSING
from graphser._core.registry import Call, rules_for
from graphser._core.signatures import signature_of
from graphser.errors import RestoreError, suggest

_NAME_A_LAYER = "If a layer inside it does, name that one, as in 'head.1'. `graphser inspect` lists them."
_BY_POSITION = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
_BY_KEYWORD = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY


def _parameters(cls: type) -> list[Parameter]:
    """List the parameters of a class's constructor, without `self`."""
    return list(signature_of(cls.__init__).parameters.values())[1:]  # type: ignore[misc]


def _positional_names(cls: type, call: Call) -> list[str]:
    """Name the arguments that a call passes by position."""
    names = [parameter.name for parameter in _parameters(cls) if parameter.kind in _BY_POSITION]
    return names[: len(call.args)]


def _keywords(cls: type) -> tuple[dict[str, Parameter], bool]:
    """Return the keywords that a constructor names, and whether it takes others too.

    A constructor with `**kwargs` is taken to hand them to its base.
    """
    named: dict[str, Parameter] = {}
    for base in cls.__mro__:
        if "__init__" not in vars(base) or base in (nn.Module, object):
            continue
        parameters = _parameters(base)
        for parameter in parameters:
            if parameter.kind in _BY_KEYWORD:
                named.setdefault(parameter.name, parameter)
        if not any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters):
            return named, False
    return named, True


def omitted_parameters(cls: type, call: Call) -> dict[str, Any]:
    """Return the parameters that a call leaves out, each with its default or `Parameter.empty`."""
    omitted = {}
    parameters = _parameters(cls)
    for position, parameter in enumerate(parameters):
        by_position = parameter.kind in _BY_POSITION and position < len(call.args)
        if parameter.kind in _BY_KEYWORD and not by_position and parameter.name not in call.kwargs:
            omitted[parameter.name] = parameter.default
    kinds = {parameter.kind for parameter in parameters}
    if Parameter.VAR_KEYWORD in kinds and not (Parameter.VAR_POSITIONAL in kinds and call.args):
        own = {*call.kwargs, *(parameter.name for parameter in parameters)}
        for name, parameter in _keywords(cls)[0].items():  # those of its bases
            if name not in own and parameter.default is not Parameter.empty:
                omitted[name] = parameter.default
    return omitted


def applied_defaults(cls: type, call: Call) -> dict[str, Any]:
    """Return the defaults that apply to a call."""
    omitted = omitted_parameters(cls, call)
    return {name: default for name, default in omitted.items() if default is not Parameter.empty}


def argument_value(cls: type, call: Call, name: str) -> Any:
    """Return what a call gives a parameter, be it by default, or `MISSING`."""
    given = dict(zip(_positional_names(cls, call), call.args)) | call.kwargs
    if name in given:
        return given[name]
    named, _ = _keywords(cls)
    default = named[name].default if name in named else MISSING
    return MISSING if default is Parameter.empty else default


def with_changes(cls: type, call: Call, changes: Mapping[str, Any]) -> Call:
    """Return a call with the changes of `override=`, by a library's rule if there is one."""
    for rule in reversed(rules_for(cls).overrides):
        changed = rule(cls, call, changes)
        if changed is not None:
            return changed
    return replace_arguments(cls, call, changes)


def replace_arguments(cls: type, call: Call, changes: Mapping[str, Any]) -> Call:
    """Replace arguments by name, wherever the call passes them."""
    positional = _positional_names(cls, call)
    named, takes_any = _keywords(cls)
    args = list(call.args)
    kwargs = dict(call.kwargs)
    for name, value in changes.items():
        if name in positional:
            args[positional.index(name)] = value
        elif name in named or name in kwargs or takes_any:
            kwargs[name] = value
        else:
            remedy = suggest(name, named) if named else _NAME_A_LAYER
            raise RestoreError(f"override: {cls.__name__} takes no argument {name!r}. {remedy}")
    return Call(tuple(args), kwargs)
