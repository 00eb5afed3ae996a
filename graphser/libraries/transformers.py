"""transformers: a model comes back by its constructor, whose one argument is its `config`."""

import contextlib
import copy
import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from graphser.errors import RestoreError, suggest
from graphser.rules import (
    Call,
    argument_value,
    guards,
    incidental,
    infers,
    on_load,
    on_save,
    overrides,
    package_of,
    replace_arguments,
)

# Any other value of these two can be the name of a kernel to import, or of a repository to fetch it from.
_BUILT_IN = {
    "_attn_implementation_internal": (None, "eager", "sdpa"),
    "_experts_implementation_internal": (None, "eager"),
}
_FETCH_CUDA_KERNELS = "mra", "rwkv", "yoso"  # their constructors do, where there is a GPU


def _named_parameters(cls: type) -> list[inspect.Parameter]:
    parameters = inspect.signature(cls).parameters.values()
    return [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


@infers(PreTrainedModel, subclasses=True)
def call_with_config(model: PreTrainedModel) -> Call | None:
    """Infer `cls(config)`. The state shows what any option of transformers' own classes has done."""
    config = vars(model).get("config")
    parameters = _named_parameters(type(model))
    if not isinstance(config, PretrainedConfig) or [each.name for each in parameters[:1]] != ["config"]:
        return None
    is_own = package_of(type(model)) == "transformers"
    if any(option.default is option.empty or not is_own for option in parameters[1:]):
        return None
    return Call((config,), {})


@overrides(PreTrainedModel)
def change_config(cls: type, call: Call, changes: Mapping[str, Any]) -> Call | None:
    """As in `from_pretrained`, a keyword that the constructor does not name is a setting of the config."""
    own = {each.name for each in _named_parameters(cls)}
    settings = {name: value for name, value in changes.items() if name not in own}
    config = changes.get("config", argument_value(cls, call, "config"))
    if not settings or not isinstance(config, PretrainedConfig):
        return None
    config = copy.deepcopy(config)  # something else in the file may hold the saved one
    for name, value in settings.items():
        attribute = f"_{name}" if name in ("attn_implementation", "experts_implementation") else name
        if not hasattr(config, attribute):
            known = [*own, "num_labels", *(key for key in vars(config) if not key.startswith("_"))]
            raise RestoreError(f"override: {type(config).__name__} has no {name!r}. {suggest(name, known)}")
        setattr(config, attribute, value)
    arguments = {name: value for name, value in changes.items() if name in own}
    return replace_arguments(cls, call, arguments | {"config": config})


@guards(PretrainedConfig)
@contextlib.contextmanager
def construct_offline(model: nn.Module, call: Call, result_is_kept: bool) -> Iterator[None]:
    """Hide from a constructor whatever in its config would have it download or import code."""
    configs = _configs_in([call.args, call.kwargs])
    for config in configs:
        _refuse_downloads(config)
    hidden = [(config, _hide_remote_settings(config)) for config in configs]
    # On the meta device transformers' own models skip all their initialisation, as in `from_pretrained`.
    on_meta = not result_is_kept and package_of(type(model)) == "transformers"
    try:
        with torch.device("meta") if on_meta else contextlib.nullcontext():
            yield
    finally:
        for config, settings in hidden:
            vars(config).update(settings)
    # A constructor may have copied a config, as T5's does for its encoder.
    for made in _configs_in([vars(module).get("config") for module in model.modules()]):
        if not any(made is config for config in configs):
            vars(made).update(
                next((settings for config, settings in hidden if type(config) is type(made)), {})
            )


def _configs_in(value: Any) -> list[PretrainedConfig]:
    """List the configs in a value, with those inside them."""
    found = []
    pending = [value]
    seen = set()
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, PretrainedConfig):
            found.append(item)
            pending += vars(item).values()
        elif isinstance(item, dict | list | tuple):
            pending += item.values() if isinstance(item, dict) else item
    return found


def _hide_remote_settings(config: PretrainedConfig) -> dict[str, Any]:
    """Put harmless values in place of the settings that name code, and return the settings."""
    state = vars(config)
    hidden = {key: state[key] for key, built_in in _BUILT_IN.items() if state.get(key) not in built_in}
    state.update(dict.fromkeys(hidden, "eager"))
    if "auto_map" in state:  # the classes of a repository that brings its own code
        hidden["auto_map"] = state.pop("auto_map")
    return hidden


def _refuse_downloads(config: PretrainedConfig) -> None:
    model_type = type(config).model_type
    if model_type in _FETCH_CUDA_KERNELS and torch.cuda.is_available():
        raise PermissionError(f"constructing a {model_type} model would download a CUDA kernel")
    if model_type.startswith("timm"):
        # timm takes a name such as "hf-hub:owner/model", and among its options a checkpoint's path.
        name = getattr(config, "architecture", None) or getattr(config, "backbone", None)
        if not re.fullmatch(r"[\w.]+", str(name)) or getattr(config, "model_args", None):
            raise PermissionError(f"constructing the timm model {name!r} could read a file or download one")


@on_save(PreTrainedModel)
def leave_out_kernels(model: PreTrainedModel, state: dict[str, Any]) -> None:
    """The `kernels` package picks kernels for one machine. `set_use_kernels` picks them again."""
    for key in ("_kernels_device", "_kernels_mode", "_use_kernels"):
        state.pop(key, None)
    if "kernel_config" in state:
        state["kernel_config"] = None


@on_save(nn.Module)
def leave_out_kernel_forward(module: nn.Module, state: dict[str, Any]) -> None:
    """`kernels` swaps a layer by binding another class's `forward` to it."""
    forward = state.get("forward")
    if (
        inspect.ismethod(forward)
        and forward.__self__ is module
        and hasattr(type(module), "kernel_layer_name")
    ):
        del state["forward"]


@on_load(PreTrainedModel)
@incidental
def register_outputs(model: PreTrainedModel) -> None:
    """`output_hidden_states` needs the class in a registry, which only `PreTrainedModel.__init__` fills.

    That has not run if the model was saved without a call.
    """
    _run_base_constructor(cast(Any, type(model)))


@functools.lru_cache(maxsize=256)
def _run_base_constructor(cls: type[PreTrainedModel]) -> None:
    config = PretrainedConfig()
    config._attn_implementation = "eager"
    PreTrainedModel.__init__(object.__new__(cls), config)
