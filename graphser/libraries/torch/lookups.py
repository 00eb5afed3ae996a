"""Checks of the stored strings that torch's classes look up as attributes, or set.

A string that named a method or a dunder would hand a file something that no audit has seen.
tests/core/trust/lookups.txt lists every such place in the default table, with the check that covers it.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from graphser.errors import FormatError
from graphser.graph.terms import is_dunder
from graphser.rules import Call, checks, guards

_TENSOR_HOOKS = prune.BasePruningMethod, WeightNorm, SpectralNorm
_KEYED_CONTAINERS = nn.ParameterDict, nn.ModuleDict, nn.Sequential
_METHODS_THAT_NAME_ITEMS = "_key_to_attr", "_get_abs_string_index", "_get_item_by_idx"


@checks(nn.ParameterDict)
def check_keys(module: nn.ParameterDict) -> str | None:
    keys = vars(module).get("_keys")
    if type(keys) is not dict:  # a defaultdict or a Counter could gain keys after this check
        return "its _keys are not a plain dict"
    return _fault_in_names(module, keys)


@guards(*_KEYED_CONTAINERS)
@contextlib.contextmanager
def check_given_keys(module: Any, call: Call, result_is_kept: bool) -> Iterator[None]:
    """These constructors set an attribute for each key that they are given, which a load might then keep."""
    cls = type(module)
    yield
    if cls in _KEYED_CONTAINERS:
        names = [*vars(module), *module._parameters, *module._modules]
        if type(module) is not cls or any(type(name) is not str or is_dunder(name) for name in names):
            raise FormatError(f"The file gives a {cls.__name__} a dunder as a key, which is never allowed.")


@checks(nn.ParameterDict, nn.ParameterList, nn.ModuleList, nn.Sequential)
def check_naming_methods(module: nn.Module) -> str | None:
    """These methods turn a key or an index into an attribute's name, and an attribute would replace them."""
    for name in _METHODS_THAT_NAME_ITEMS:
        if name in vars(module):
            return f"it has the attribute {name!r}. Override that method in a subclass instead"
    return None


@checks(nn.RNNBase)
def check_weight_names(module: nn.RNNBase) -> str | None:
    state = vars(module)
    groups: list[Any] = [state.get("_flat_weights_names")]
    # A copy takes `all_weights`, as old pickles have it, for its `_all_weights`.
    for by_layer in (state.get("_all_weights"), state.get("all_weights", [])):
        groups += by_layer if isinstance(by_layer, list | tuple) else [by_layer]
    if not all(isinstance(names, list | tuple) for names in groups):
        return "the names of its weights are not in lists"
    distinct = {id(names): names for names in groups}  # a file can repeat a long list at no cost
    return _fault_in_names(module, itertools.chain.from_iterable(distinct.values()))


@checks(nn.Module)
def check_hooks_name_tensors(module: nn.Module) -> str | None:
    """Pruning and the norms read and set the attribute that their hook names."""
    for hook in vars(module).get("_forward_pre_hooks", {}).values():
        if isinstance(hook, _TENSOR_HOOKS):
            name = hook._tensor_name if isinstance(hook, prune.BasePruningMethod) else hook.name
            if fault := fault_in_tensor_name(module, name):
                return f"its {type(hook).__name__} hook {fault}"
    return None


@checks(*_TENSOR_HOOKS)
def check_hook_name(hook: Any) -> str | None:
    """A file may put such a hook anywhere, not only where the check above finds it."""
    names = vars(hook).get("_tensor_name", ""), vars(hook).get("name", "")
    if any(type(name) is not str or is_dunder(name) for name in names):
        return "it names something that is not a tensor"
    return None


@checks(nn.ModuleDict)
def check_parametrized_names(lists: nn.ModuleDict) -> str | None:
    """Each key of a module's `parametrizations` becomes a property of its class."""
    for name, child in vars(lists).get("_modules", {}).items():
        if type(child) is parametrize.ParametrizationList and (is_dunder(name) or name == "cls_to_become"):
            return f"it parametrizes {name!r}, which is not a tensor"
    return None


def fault_in_tensor_name(module: nn.Module, name: Any) -> str | None:
    """Say what is wrong with a name that has to be that of a module's own tensor."""
    if type(name) is not str:
        return f"names a {type(name).__name__}, which is not a tensor's name"
    fault = f"names {name!r}, which is not a tensor of the module"
    if is_dunder(name) or "." in name:  # GPyTorch follows a dot into a child
        return fault
    if parametrize.is_parametrized(module, name):  # not fetched, since computing it may move its buffers
        return None
    return None if torch.is_tensor(getattr(module, name, None)) else fault


def _fault_in_names(module: nn.Module, names: Iterable[Any]) -> str | None:
    """Say which of these names would give something else than a member, if it were looked up."""
    for name in names:
        if type(name) is not str:
            return f"it names a member by a {type(name).__name__}. Use text"
        is_method = name not in vars(module) and callable(getattr(type(module), name, None))
        if is_method or is_dunder(name):
            return f"it takes {name!r}, a method or a dunder attribute, for a member. Use another name"
    return None
