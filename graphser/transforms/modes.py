"""The predict and const modes of a batch norm. Files refer to `predict`, `const` and `keep` by name."""

import functools
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from graphser.rules import incidental, on_fill, on_save
from graphser.transforms.freezing import set_trainable


def predict(module: nn.Module, args: Any) -> None:
    """A forward pre-hook: use the stored statistics, whatever `.train()` has said."""
    module.training = False


def const(module: nn.Module, args: Any) -> None:
    """As `predict`. The name tells that the scale and shift were frozen with it."""
    module.training = False


def keep() -> None:
    """Takes the place of `reset_running_stats`, which `swa_utils.update_bn` calls."""


def mode_of(module: nn.Module) -> str:
    hooks = module._forward_pre_hooks.values()
    return "const" if const in hooks else "predict" if predict in hooks else "train"


def set_mode(module: nn.Module, mode: str, parent: nn.Module | None = None) -> None:
    """Put a batch norm in train, predict or const mode. A released one takes its parent's training flag."""
    old = mode_of(module)
    if old == mode == "train":
        return
    for hook_id, hook in list(module._forward_pre_hooks.items()):
        if hook is predict or hook is const:
            del module._forward_pre_hooks[hook_id]
    vars(module).pop("reset_running_stats", None)
    _leave_out_description(module, vars(module))
    if "const" in (old, mode):
        for parameter in module.parameters(recurse=False):
            set_trainable(parameter, mode != "const")
    module.training = mode == "train" and parent is not None and parent.training
    if mode != "train":
        module.register_forward_pre_hook(const if mode == "const" else predict)
        vars(module)["reset_running_stats"] = keep
        show_mode_in_repr(module)


def _description(module: nn.Module) -> str:
    return f"{type(module).extra_repr(module)}, mode={mode_of(module)!r}"


@on_fill(_BatchNorm)
@incidental
def show_mode_in_repr(module: nn.Module) -> None:
    """Have the `repr` of a batch norm in predict or const mode say so. Generated scripts call this too."""
    if module._forward_pre_hooks and mode_of(module) != "train":
        vars(module).setdefault("extra_repr", functools.partial(_description, module))


@on_save(_BatchNorm)
def _leave_out_description(module: nn.Module, state: dict[str, Any]) -> None:
    """It follows from the mode, so a file need not hold it."""
    if "extra_repr" in state and getattr(state["extra_repr"], "func", None) is _description:
        del state["extra_repr"]
