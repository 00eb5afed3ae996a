"""Finds the settings of a live module, and turns their values into plain data for a key to hash.

A *setting* is what the module's author chose, as opposed to what training or a library put there. Of a torch
or GPyTorch class, that is a constructor argument that differs from its default, so an attribute or an option
that a later version adds changes nothing. Of a user's class, public attributes count too.

The core has an encoder of values and an analysis of constructors, and neither would do here. They are exact
and improve with each release. A key must ignore precision and trained values, and can never change.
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

_LIBRARIES = ("torch", "gpytorch", "builtins")
# Libraries fill these in, or change them later.
_NEVER_SETTINGS = {"self", "training", "validate_args", "device", "dtype", "jitter_val"}
_NO_DEFAULT = inspect.Parameter.empty
_DEEPEST_VALUE = 8  # levels of containers; what lies below says nothing, which also ends a cycle
_DEEPEST_STEP = 16  # the same for a step of a `Network`

# Gives the facts about a lambda or inner function that count towards a key.
DescribeFunction = Callable[[types.FunctionType], list[Any]]


class _ClassSettings(NamedTuple):
    """Which attributes of a class's instances may be settings."""

    defaults: dict[str, Any]  # by the name of each constructor argument; only a library's default counts
    counts_public_attributes: bool  # as it does for a user's class
    except_attributes: set[str]

    def includes(self, attribute: str) -> bool:
        """Tell whether an attribute may be a setting. That of an argument may have underscores in front."""
        if attribute.lstrip("_") in self.defaults:
            return True
        is_public = not attribute.startswith("_")
        return self.counts_public_attributes and is_public and attribute not in self.except_attributes


def settings_of(module: nn.Module, cls: type, describe: DescribeFunction) -> dict[str, Any]:
    """Return the settings of one module of the class `cls`, without those of its children."""
    of_class = _class_settings(cls)
    tensors_count = _is_prior_or_constraint(cls)  # elsewhere a tensor holds trained values or data
    settings = {}
    for attribute, value in vars(module).items():
        name = attribute.lstrip("_")
        if not of_class.includes(attribute) or _is_cache(cls, name):
            continue
        setting = as_plain_data(value, describe, tensors_count)
        default = as_plain_data(of_class.defaults.get(name), describe)
        if setting != default:
            settings[name] = setting

    # These are mostly buffers, which `vars` does not list.
    for name in _parameters_of_prior_or_constraint(module) if tensors_count else ["active_dims"]:
        setting = as_plain_data(getattr(module, name, None), describe, tensors_count=True)
        if setting is not None:
            settings[name] = setting

    if isinstance(module, Network):
        settings["wiring"] = _wiring(module, describe)
    return settings


def as_plain_data(
    value: Any, describe: DescribeFunction, tensors_count: bool = False, levels_left: int = _DEEPEST_VALUE
) -> Any:
    """Return a value as JSON data, or None if it says nothing of a model's structure."""

    def convert(part: Any) -> Any:
        return as_plain_data(part, describe, tensors_count, levels_left - 1)

    if value is None or value is _NO_DEFAULT or isinstance(value, nn.Parameter) or levels_left < 0:
        return None
    if isinstance(value, enum.Enum):
        return f"{type(value).__qualname__}.{value.name}"
    if isinstance(value, np.generic):
        return convert(value.item())
    if isinstance(value, float):  # in single precision, so that `.double()` changes nothing
        single = float(torch.tensor(value, dtype=torch.float32, device="cpu"))
        return int(single) if single.is_integer() else repr(single)
    if isinstance(value, int | str):
        return value
    if isinstance(value, torch.Tensor | np.ndarray):
        return convert(value.tolist()) if tensors_count else None
    if isinstance(value, list | tuple | set | frozenset):
        parts = [convert(part) for part in value]
        if isinstance(value, set | frozenset):
            parts.sort(key=repr)
        return parts if any(part is not None for part in parts) else None
    if isinstance(value, Mapping):
        pairs = [[convert(name), convert(part)] for name, part in value.items()]
        telling_pairs = [[name, part] for name, part in pairs if part is not None]
        return sorted(telling_pairs, key=repr) or None
    if isinstance(value, complex | bytes | range | slice | torch.dtype):
        return repr(value)
    if isinstance(value, functools.partial):
        return convert([value.func, value.args, value.keywords])
    if isinstance(value, types.FunctionType) and "<" in value.__qualname__:  # `<lambda>` or `<locals>`
        return convert(describe(value))
    if isinstance(value, type) or inspect.isroutine(value):
        return value.__name__
    if isinstance(value, nn.Module | torch.device):
        return None
    if dataclasses.is_dataclass(value) or type(value).__name__ in ("SimpleNamespace", "Namespace"):
        fields = getattr(value, "__dataclass_fields__", None) or vars(value)
        return convert([type(value), {name: getattr(value, name, None) for name in fields}])
    return type(value).__qualname__


def _wiring(network: Network, describe: DescribeFunction) -> list[Any]:
    """Return a network's steps and its result as plain data."""
    steps = []
    for name, step in network._steps.items():
        steps.append([name, as_plain_data(step, describe, levels_left=_DEEPEST_STEP)])
    return [steps, as_plain_data(network._result, describe)]


def _parameters_of_prior_or_constraint(module: nn.Module) -> set[str]:
    """Name the numbers of a prior or constraint, which GPyTorch's versions keep in different places."""
    names = {name.removeprefix("_buffered_") for name in module._buffers}
    if isinstance(module, Distribution) and isinstance(type(module).arg_constraints, dict):
        names.update(module.arg_constraints)
    return {name for name in names if not _is_cache(type(module), name)}


# What a class tells of its instances.


@functools.lru_cache(maxsize=1024)
def _class_settings(cls: type) -> _ClassSettings:
    """Work out from a class's code which attributes may be settings. One that changes in use is none."""
    changed_in_use = {name.lstrip("_") for name in _assigned_attributes(cls.__mro__, "forward", "train")}
    never = _NEVER_SETTINGS | changed_in_use
    defaults = {name: default for name, default in _constructor_defaults(cls).items() if name not in never}
    if _is_of_library(cls):
        return _ClassSettings(defaults, counts_public_attributes=False, except_attributes=set())
    library_bases = [base for base in cls.__mro__ if _is_of_library(base)]
    user_bases = [base for base in cls.__mro__ if not _is_of_library(base)]
    set_by_library = _assigned_attributes(library_bases, "__init__")
    set_by_user = _assigned_attributes(user_bases, "__init__")
    excepted = never | (set_by_library - set_by_user)
    return _ClassSettings(defaults, counts_public_attributes=True, except_attributes=excepted)


def _constructor_defaults(cls: type) -> dict[str, Any]:
    """Return the named arguments of the constructors of a class and its bases, with a library's defaults."""
    defaults = {}
    for base in reversed(cls.__mro__):
        constructor = vars(base).get("__init__")
        if not inspect.isfunction(constructor):
            continue
        for name, parameter in signature_of(constructor).parameters.items():
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                defaults[name] = parameter.default if _is_of_library(base) else _NO_DEFAULT
    return defaults


def _assigned_attributes(classes: Iterable[type], *method_names: str) -> set[str]:
    """Name the attributes that the bytecode of these methods assigns to, on any object."""
    methods = [vars(cls).get(name) for cls in classes for name in method_names]
    attributes = set()
    for method in filter(inspect.isfunction, methods):
        for instruction in dis.get_instructions(inspect.unwrap(method)):
            if instruction.opname == "STORE_ATTR":
                attributes.add(instruction.argval)
    return attributes


def _is_cache(cls: type, name: str) -> bool:
    """Tell whether an attribute is one that a distribution computes and keeps on first use."""
    return isinstance(getattr(cls, name, None), lazy_property)


def _is_prior_or_constraint(cls: type) -> bool:
    return any(base.__name__ in ("Prior", "Interval") for base in cls.__mro__ if _is_of_library(base))


def _is_of_library(cls: type) -> bool:
    return package_of(cls) in _LIBRARIES
