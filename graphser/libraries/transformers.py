"""transformers: a model comes back by its constructor, whose one argument is its `config`."""

import contextlib
import copy
import functools
import inspect
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from graphser._core import Undo, signature_of
from graphser.errors import RestoreError, suggest
from graphser.rules import (
    Call,
    argument_value,
    guards,
    incidental,
    infers,
    objects_in,
    on_change,
    on_load,
    on_save,
    overrides,
    package_of,
    precision,
    replace_arguments,
    replaces_pickling_if,
)

# Any other value of these two can be the name of a kernel to import, or of a repository to fetch it from.
_BUILT_IN = {
    "_attn_implementation_internal": (None, "eager", "sdpa"),
    "_experts_implementation_internal": (None, "eager"),
}
# The functions, of the packages below, through which a constructor gets code, and those that get any file.
_FETCH_CODE = {"get_kernel", "get_local_kernel", "lazy_load_kernel", "load_and_register_attn_kernel"}
_FETCH_CODE |= {"lazy_import_flash_attention", "resolve_trust_remote_code", "get_class_from_dynamic_module"}
_FETCH_FILES = {"cached_files", "hf_hub_download", "snapshot_download"}
_FETCHING_PACKAGES = "transformers", "kernels", "huggingface_hub"


def _named_parameters(cls: type) -> list[inspect.Parameter]:
    parameters = signature_of(cls).parameters.values()
    return [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


@infers(PreTrainedModel, subclasses=True)
def call_with_config(model: PreTrainedModel) -> Call | None:
    """Infer `cls(config)`. Any other option of transformers' own classes shows in the saved state."""
    config = vars(model).get("config")
    parameters = _named_parameters(type(model))
    if not isinstance(config, PretrainedConfig) or [each.name for each in parameters[:1]] != ["config"]:
        return None
    is_own = package_of(type(model)) == "transformers"
    if any(option.default is option.empty or not is_own for option in parameters[1:]):
        return None
    has_no_pooler = vars(model).get("pooler", True) is None
    leaves_pooler_out = has_no_pooler and any(option.name == "add_pooling_layer" for option in parameters)
    return Call((config,), {"add_pooling_layer": False} if leaves_pooler_out else {})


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
        if name in ("dtype", "torch_dtype"):
            raise RestoreError(f"override: a config's {name} is only a label. Pass dtype= to load instead.")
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
        _refuse_timm_files(config)
    hidden = [(config, _hide_remote_settings(config)) for config in configs]
    # On the meta device transformers' own models skip all their initialisation, as in `from_pretrained`.
    is_own = package_of(type(model)) == "transformers"
    device = torch.device("meta") if is_own and not result_is_kept else contextlib.nullcontext()
    try:
        # A user's constructor may well fetch the pretrained weights that it has always fetched.
        with device, _stopping_at(_FETCH_CODE | _FETCH_FILES if is_own else _FETCH_CODE):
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


class _Stopped(BaseException):
    """It is no `Exception`, since constructors catch those and try something else."""


@contextlib.contextmanager
def _stopping_at(functions: set[str]) -> Iterator[None]:
    """Raise before this thread enters one of these functions, by whichever route a config leads there."""

    def watch(frame: types.FrameType, event: str, argument: Any) -> None:
        name = frame.f_code.co_name
        if name in functions and frame.f_globals.get("__name__", "").startswith(_FETCHING_PACKAGES):
            raise _Stopped(name)

    if sys.gettrace() is not None and sys.getprofile() is not None:
        raise PermissionError("under both a debugger and a profiler, downloads cannot be watched for")
    install: Any = sys.settrace if sys.gettrace() is None else sys.setprofile
    try:
        with Undo() as undo:
            undo.add(install, None)
            install(watch)
            yield
    except _Stopped as stopped:
        raise PermissionError(f"its config makes the constructor fetch something, with {stopped}") from None


def _configs_in(value: Any) -> list[PretrainedConfig]:
    """List the configs in a value, with those inside them."""
    found: dict[int, PretrainedConfig] = {}
    pending = [value]
    while pending:
        for item in objects_in(pending.pop()):
            if isinstance(item, PretrainedConfig) and id(item) not in found:
                found[id(item)] = item
                pending.append(vars(item))
    return list(found.values())


def _hide_remote_settings(config: PretrainedConfig) -> dict[str, Any]:
    """Put harmless values in place of the settings that name code, and return the settings."""
    state = vars(config)
    hidden = {key: state[key] for key, built_in in _BUILT_IN.items() if state.get(key) not in built_in}
    state.update(dict.fromkeys(hidden, "eager"))
    if "auto_map" in state:  # the classes of a repository that brings its own code
        hidden["auto_map"] = state.pop("auto_map")
    return hidden


def _refuse_timm_files(config: PretrainedConfig) -> None:
    model_type = type(config).model_type
    if model_type.startswith("timm"):
        # timm takes a name such as "hf-hub:owner/model", and among its options a checkpoint's path.
        name = getattr(config, "architecture", None) or getattr(config, "backbone", None)
        if not re.fullmatch(r"[\w.]+", str(name)) or getattr(config, "model_args", None):
            raise PermissionError(f"constructing the timm model {name!r} could read a file or download one")


@precision(PreTrainedModel)
def keep_in_fp32(cls: Any, path: str, saved: torch.dtype, wanted: torch.dtype) -> torch.dtype | None:
    """Keep what `from_pretrained` keeps: the layers that the class lists, and the rotary frequencies."""
    if path.endswith("inv_freq"):
        return saved
    patterns: list[str] = []
    if wanted is torch.float16:
        patterns += getattr(cls, "_keep_in_fp32_modules", None) or ()
    if wanted in (torch.float16, torch.bfloat16):
        patterns += getattr(cls, "_keep_in_fp32_modules_strict", None) or ()
    is_listed = any(re.search(pattern.replace("*", ".*"), path) for pattern in patterns)
    return torch.float32 if is_listed else None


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


@replaces_pickling_if(nn.Module)
def is_kernelized_function(cls: type) -> bool:
    """`kernels` makes a class for each. Its `__reduce__` imports a module by a name from the file."""
    return getattr(vars(cls).get("__reduce__"), "__module__", "").startswith("kernels.")


@on_change(PreTrainedModel)
def remove_capturing_hooks(model: PreTrainedModel) -> None:
    """The first `output_hidden_states=True` hooks the layers that there are. Let the next one do it again."""
    if not vars(model).get("_output_capturing_hooks_installed"):
        return
    for module in model.modules():
        vars(module).pop("_output_capturing_hooks_installed", None)
        for hook_id, hook in list(module._forward_hooks.items()):
            if getattr(hook, "__module__", None) == "transformers.utils.output_capturing":
                del module._forward_hooks[hook_id]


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
