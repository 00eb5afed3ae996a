"""The state of torch's modules that cannot be stored as it is."""

import weakref
from typing import Any

import torch
from torch import nn
from torch.distributions import constraints, transforms
from torch.nn.utils import parametrize

from graphser.errors import Unstorable
from graphser.rules import (
    constants,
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
    targets: list[Any] = [set() if weight is None else weight for weight in weights]  # a set dies at once
    module._flat_weight_refs = list(map(weakref.ref, targets))
