"""Decides what a traced Network may hold as it is: whatever needs none of the user's source.

A *leaf* is such a module, like `nn.Conv2d`. A call of it becomes one step. Any other module is traced
through, and so are the user's hooks on a leaf.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from graphser.network.steps import steps_of

_ALWAYS_INSTALLED = {"torch", "graphser", "builtins", "math", "operator", "_operator"}
# These are traced through, so that each of their layers gets a node.
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def needs_source(function: Any) -> bool:
    """Tell whether a function, class or callable object may be missing where graphser is installed."""
    if isinstance(function, functools.partial):
        return needs_source(function.func)
    owner = getattr(function, "__objclass__", function)  # a method written in C has no module of its own
    package = str(getattr(owner, "__module__", None)).partition(".")[0]
    return package not in _ALWAYS_INSTALLED


def is_leaf(module: nn.Module) -> bool:
    """Tell whether a module is kept whole. The user's hooks count against it only if they are on a child."""
    if isinstance(module, _CONTAINERS) or type(module) is nn.Module:
        return False
    for part in module.modules():
        if any(map(needs_source, _code_of(part))):
            return False
        if part is not module and has_user_hooks(part):
            return False
    return True


def _code_of(module: nn.Module) -> list[Any]:
    """List a module's class, its callable attributes and, if it is a Network, the functions of its steps."""
    attributes = [value for value in vars(module).values() if callable(value)]
    functions = [step.target for step in steps_of(module).values() if step.kind == "function"]
    return [type_before_parametrizations(module), *attributes, *functions]


def has_user_hooks(module: nn.Module) -> bool:
    """Tell whether a module has a forward hook or pre-hook that needs the user's source."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return any(map(needs_source, hooks))


def drop_hooks(module: nn.Module, is_dropped: Callable[[Any], bool]) -> None:
    """Remove those of a module's forward hooks and pre-hooks for which `is_dropped` holds."""
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for hook_id, hook in list(table.items()):
            if is_dropped(hook):
                del table[hook_id]
