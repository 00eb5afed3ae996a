"""Which of a live module's attributes are settings, and their values as plain, comparable data.

A setting is what the module's author chose, as opposed to what training or a library put there.
Of a torch or GPyTorch class, that is a constructor argument that differs from its default, so an
attribute or an option that a later version adds changes nothing.
"""

import dataclasses
import dis
import enum
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.distributions import Distribution
from torch.distributions.utils import lazy_property

from graphser._core import signature_of
from graphser.network import Network
from graphser.rules import package_of

_STOCK = ("torch", "gpytorch", "builtins")
_NEVER = {"self", "training", "validate_args", "device", "dtype", "jitter_val"}  # libraries fill these in
_NO_DEFAULT = inspect.Parameter.empty

# Gives the facts about a lambda or inner function that count towards a key.
Describe = Callable[[types.FunctionType], list[Any]]


class _Layout(NamedTuple):
    arguments: dict[str, Any]  # the constructors' parameters, with the default that may be left out
    hidden: set[str] | None  # other public attributes that are no settings; None stands for all


def settings_of(module: nn.Module, cls: type, describe: Describe) -> dict[str, Any]:
    """Return the settings of one module, without those of its children."""
    arguments, hidden = _layout(cls)
    numbers_count = any(base.__name__ in ("Prior", "Interval") for base in cls.__mro__ if _is_stock(base))
    found = {}
    for attribute, value in vars(module).items():
        name = attribute.lstrip("_")
        if name in arguments or (hidden is not None and attribute == name and name not in hidden):
            if isinstance(getattr(cls, name, None), lazy_property):
                continue
            setting = plain(value, describe, numbers_count)
            if setting != plain(arguments.get(name, _NO_DEFAULT), describe):
                found[name] = setting
    for name in _numbers(module) if numbers_count else ["active_dims"]:
        if (setting := plain(getattr(module, name, None), describe, numbers=True)) is not None:
            found[name] = setting
    if isinstance(module, Network):
        steps = [[name, plain(step, describe, depth=-8)] for name, step in module._steps.items()]
        found["wiring"] = [steps, plain(module._result, describe)]
    return found


def plain(value: Any, describe: Describe, numbers: bool = False, depth: int = 0) -> Any:
    """Return a value as JSON data, or None if it says nothing. Tensors count only with `numbers`."""

    def inner(part: Any) -> Any:
        return plain(part, describe, numbers, depth + 1)

    if value is None or value is _NO_DEFAULT or isinstance(value, nn.Parameter) or depth > 8:
        return None
    if isinstance(value, enum.Enum):
        return f"{type(value).__qualname__}.{value.name}"
    if isinstance(value, np.generic):
        return inner(value.item())
    if isinstance(value, float):  # in single precision, so that `.double()` changes nothing
        single = float(torch.tensor(value, dtype=torch.float32, device="cpu"))
        return int(single) if single.is_integer() else repr(single)
    if isinstance(value, int | str):
        return value
    if isinstance(value, torch.Tensor | np.ndarray):
        return inner(value.tolist()) if numbers else None
    if isinstance(value, list | tuple | set | frozenset):
        parts = [inner(part) for part in value]
        if isinstance(value, set | frozenset):
            parts.sort(key=repr)
        return parts if any(part is not None for part in parts) else None
    if isinstance(value, Mapping):
        pairs = [[inner(name), inner(part)] for name, part in value.items()]
        return sorted((pair for pair in pairs if pair[1] is not None), key=repr) or None
    if isinstance(value, complex | bytes | range | slice | torch.dtype):
        return repr(value)
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, types.FunctionType) and "<" in value.__qualname__:
        return inner(describe(value))
    if isinstance(value, type) or inspect.isroutine(value):
        return value.__name__
    if isinstance(value, nn.Module | torch.device):
        return None
    if dataclasses.is_dataclass(value) or type(value).__name__ in ("SimpleNamespace", "Namespace"):
        fields = getattr(value, "__dataclass_fields__", None) or vars(value)
        return inner([type(value), {name: getattr(value, name, None) for name in fields}])
    return type(value).__qualname__


def _numbers(module: nn.Module) -> set[str]:
    """Name the values of a prior or constraint, which GPyTorch's versions keep in different places."""
    names = {name.removeprefix("_buffered_") for name in module._buffers}
    if isinstance(module, Distribution) and isinstance(type(module).arg_constraints, dict):
        names.update(module.arg_constraints)
    return {name for name in names if not isinstance(getattr(type(module), name, None), lazy_property)}


@functools.lru_cache(maxsize=1024)
def _layout(cls: type) -> _Layout:
    arguments: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            for name, parameter in signature_of(constructor).parameters.items():
                if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                    arguments[name] = parameter.default if _is_stock(base) else _NO_DEFAULT
    changing = _NEVER | {name.lstrip("_") for name in _assigned(cls.__mro__, "forward", "train")}
    arguments = {name: default for name, default in arguments.items() if name not in changing}
    if _is_stock(cls):
        return _Layout(arguments, None)
    own = _assigned((base for base in cls.__mro__ if not _is_stock(base)), "__init__")
    return _Layout(arguments, changing | (_assigned(filter(_is_stock, cls.__mro__), "__init__") - own))


def _assigned(classes: Iterable[type], *methods: str) -> set[str]:
    """Name the attributes that these methods assign to."""
    functions = [vars(cls)[method] for cls in classes for method in methods if method in vars(cls)]
    return {
        instruction.argval
        for function in map(inspect.unwrap, filter(inspect.isfunction, functions))
        for instruction in dis.get_instructions(function)
        if instruction.opname == "STORE_ATTR"
    }


def _is_stock(cls: type) -> bool:
    return package_of(cls) in _STOCK
