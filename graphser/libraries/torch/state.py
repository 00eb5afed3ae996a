"""The state of torch's modules that cannot be stored as it is."""

import weakref
from typing import Any

import torch
from torch import nn
from torch.distributions import constraints, transforms
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from graphser.errors import FormatError, Unstorable
from graphser.graph.terms import is_dunder
from graphser.rules import (
    constants,
    incidental,
    on_change,
    on_fill,
    on_load,
    on_save,
    replace_pickling,
    stored_as,
)

constants(
    constraints,
    *[
        name
        for name in constraints.__all__
        if isinstance(vars(constraints).get(name), constraints.Constraint)
    ],
)

# Like those of the default table, their methods only bring old pickles up to date.
replace_pickling(nn.modules.conv._ConvNd)


@on_save(nn.Module)
def leave_out_what_portable_added(module: nn.Module, state: dict[str, Any]) -> None:
    if "__reduce_ex__" in state and state["__reduce_ex__"].__module__.startswith("graphser."):
        del state["__reduce_ex__"]
        state.pop("__deepcopy__", None)


@on_save(transforms.Transform)
def link_inverse(transform: transforms.Transform, state: dict[str, Any]) -> None:
    """An inverse needs its link, which `__getstate__` drops. In any other transform it is a cache."""
    state["_inv"] = transform._inv if isinstance(transform, transforms._InverseTransform) else None


@on_save(torch.jit.ScriptModule)
def refuse_torchscript(module: nn.Module, state: dict[str, Any]) -> None:
    raise Unstorable(
        "it is TorchScript, which is code. Save the module as it was before scripting or tracing",
        skippable=False,
    )


@stored_as(nn.Module)
def class_before_parametrizing(cls: type) -> type:
    made_at_run_time = cls.__module__ == parametrize.__name__ and cls.__name__.startswith("Parametrized")
    return cls.__bases__[0] if made_at_run_time else cls


@on_fill(nn.Module)
def parametrize_again(module: nn.Module) -> None:
    lists = module._modules.get("parametrizations")
    if type(lists) is nn.ModuleDict and {*map(type, lists.values())} == {parametrize.ParametrizationList}:
        if any(map(is_dunder, lists)):
            raise FormatError("The file parametrizes a dunder attribute, which is never allowed.")
        parametrize._inject_new_class(module)
        for name in lists:
            parametrize._inject_property(module, name)


@on_save(nn.RNNBase)
def leave_out_weight_aliases(module: nn.RNNBase, state: dict[str, Any]) -> None:
    state["_flat_weights"] = ()  # not None, since `__setstate__` goes through it
    state["_flat_weight_refs"] = None


@on_fill(nn.RNNBase)
def alias_weights_early(module: nn.RNNBase) -> None:
    """A helper object may run the layer while it is rebuilt. Other names than text are refused later."""
    names = vars(module).get("_flat_weights_names")
    if type(names) is list and all(type(name) is str for name in names):
        alias_weights(module)


@on_load(nn.RNNBase)
@on_change(nn.RNNBase)
def alias_weights(module: nn.RNNBase) -> None:
    """A parametrized weight is left for `forward` to fetch, since computing it may move its buffers."""
    held: dict[str, Any] = {**vars(module), **module._buffers, **module._parameters}
    weights: list[Any] = [held.get(name) for name in module._flat_weights_names]
    module._flat_weights = weights
    if any(map(is_dunder, module._flat_weights_names)):
        raise FormatError("The file gives a dunder attribute as a weight, which is never allowed.")
    targets: list[Any] = [set() if weight is None else weight for weight in weights]  # a set dies at once
    module._flat_weight_refs = list(map(weakref.ref, targets))


@on_load(nn.Module)
@incidental
def check_hooks_name_tensors(module: nn.Module) -> None:
    """These hooks read and set the attribute that a stored string names."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, prune.BasePruningMethod | WeightNorm | SpectralNorm):
            name = hook._tensor_name if isinstance(hook, prune.BasePruningMethod) else hook.name
            require_tensor(module, name, f"A {type(hook).__name__} hook")


@on_load(prune.BasePruningMethod, WeightNorm, SpectralNorm)
@incidental
def check_hook_name(hook: Any) -> None:
    """A file may put such a hook anywhere, not only where the check above finds it."""
    name = vars(hook).get("_tensor_name", ""), vars(hook).get("name", "")
    if any(type(each) is not str or is_dunder(each) for each in name):
        raise FormatError(f"A {type(hook).__name__} hook in the file names something that is not a tensor.")


def require_tensor(module: nn.Module, name: Any, user: str) -> None:
    if type(name) is not str:
        raise FormatError(f"{user} in the file names a {type(name).__name__}, which is not a tensor's name.")
    if is_dunder(name) or not torch.is_tensor(getattr(module, name, None)):
        raise FormatError(f"{user} in the file names {name!r}, which is not a tensor of its module.")
