"""diffusers: a model comes back by its constructor, whose arguments `@register_to_config` has noted."""

from typing import Any

import torch
from diffusers import ModelMixin, SchedulerMixin
from diffusers.hooks.group_offloading import ModuleGroup

from graphser._core import signature_of
from graphser.rules import Call, Unstorable, infers, on_save, precision


@infers(ModelMixin, subclasses=True)
def call_from_config(model: ModelMixin) -> Call | None:
    config = vars(model).get("_internal_dict")
    is_decorated = hasattr(type(model).__init__, "__wrapped__")  # otherwise the config is a base class's
    if config is None or not is_decorated:
        return None
    parameters = signature_of(type(model)).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if any(each.name not in config and each.default is each.empty for each in named):
        return None
    arguments = {each.name: config[each.name] for each in named if each.name in config}
    # The decorator puts private keywords, such as `_name_or_path`, into the config and nowhere else.
    notes = {
        key: value for key, value in config.items() if key.startswith("_") and key != "_use_default_values"
    }
    return Call((), arguments | notes)


@precision(SchedulerMixin)
def keep_schedule(cls: type, path: str, saved: torch.dtype, wanted: torch.dtype) -> torch.dtype:
    """In half precision its cumulative products round to 1, and a step divides by zero."""
    return saved


@precision(ModelMixin)
def keep_in_fp32(cls: Any, path: str, saved: torch.dtype, wanted: torch.dtype) -> torch.dtype | None:
    """Keep the layers that `from_pretrained` keeps."""
    is_listed = not set(cls._keep_in_fp32_modules or ()).isdisjoint(path.split("."))
    return torch.float32 if is_listed and wanted.itemsize < 4 else None


@on_save(ModuleGroup)
def refuse_weights_on_disk(group: ModuleGroup, state: dict[str, Any]) -> None:
    if state.get("offload_to_disk_path"):
        raise Unstorable(
            "the model's weights are offloaded to disk, and the file would lack them. Save before offloading",
            skippable=False,
        )
