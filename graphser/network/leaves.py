"""Which modules a traced Network keeps whole: those that need none of the user's source."""

import functools
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

_EVERYWHERE = {"torch", "graphser", "builtins", "math", "operator", "_operator"}
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def is_portable(function: Any) -> bool:
    """Whether a function, class or callable object exists wherever graphser is installed."""
    if isinstance(function, functools.partial):
        return is_portable(function.func)
    home = getattr(getattr(function, "__objclass__", function), "__module__", None)
    return str(home).partition(".")[0] in _EVERYWHERE


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._forward_pre_hooks, module._forward_hooks


def keep_hooks(module: nn.Module, portable: bool) -> None:
    """Drop either the user's forward hooks, or those of torch and graphser."""
    for hooks in forward_hooks(module):
        for key in [key for key, hook in hooks.items() if is_portable(hook) != portable]:
            del hooks[key]


def has_foreign_hooks(module: nn.Module) -> bool:
    return not all(is_portable(hook) for hooks in forward_hooks(module) for hook in hooks.values())


def is_leaf(module: nn.Module) -> bool:
    """The user's hooks on a leaf itself do not count, for they are traced around it."""
    if isinstance(module, _CONTAINERS) or type(module) is nn.Module:
        return False
    for part in module.modules():
        functions = [value for value in vars(part).values() if callable(value)]
        functions += [
            step.target for step in vars(part).get("_steps", {}).values() if step.kind == "function"
        ]
        if not all(map(is_portable, [type_before_parametrizations(part), *functions])):
            return False
        if part is not module and has_foreign_hooks(part):
            return False
    return True
