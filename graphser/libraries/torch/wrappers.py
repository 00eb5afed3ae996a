"""torch.compile, DataParallel and DistributedDataParallel: taken off a whole model, and kept within one."""

import inspect
import warnings
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from graphser import _core
from graphser.libraries.torch.devices import follow_own_device
from graphser.rules import on_fill, on_load, on_save, replace_pickling, unwraps

_COMPILED_CODE = "forward", "_forward", "dynamo_ctx", "get_compiler_config", "_torchdynamo_orig_callable"

replace_pickling(DistributedDataParallel)


def _is_compiled(module: nn.Module) -> bool:
    return type(module).__module__ == "torch._dynamo.eval_frame"  # too slow to import for the class itself


@unwraps(nn.Module)
def unwrap(module: nn.Module) -> nn.Module:
    """A subclass of a wrapper may add behaviour, so only the wrappers themselves are taken off."""
    if type(module) in (nn.DataParallel, DistributedDataParallel):
        return module.get_submodule("module")
    return module.get_submodule("_orig_mod") if _is_compiled(module) else module


@on_save(nn.Module)
def leave_out_compiled_code(module: nn.Module, state: dict[str, Any]) -> None:
    state.pop("_compiled_call_impl", None)
    if (forward := state.get("forward")) is not None:
        original = _core.uncompiled(forward)
        if original is not forward and _is_own_forward(original, module):
            del state["forward"]
    if "dynamo_ctx" in state and _is_compiled(module):
        for name in (*_COMPILED_CODE, "_torchdynamo_wrapper_id", "_orig_mod"):
            state.pop(name, None)


def _is_own_forward(forward: Any, module: nn.Module) -> bool:
    is_bound_to_module = inspect.ismethod(forward) and forward.__self__ is module
    return is_bound_to_module and forward.__func__ is type(module).forward


@on_fill(nn.Module)
def run_eagerly(module: nn.Module) -> None:
    """A file never causes compiling, so the wrapper only passes calls on."""
    if "_orig_mod" in module._modules and _is_compiled(module):
        vars(module).update(forward=module._modules["_orig_mod"], dynamo_ctx=torch._dynamo.run())


@on_save(DistributedDataParallel)
def leave_out_process_group(module: DistributedDataParallel, state: dict[str, Any]) -> None:
    for name in ("process_group", "reducer", "logger", "forward"):
        state.pop(name, None)


@on_load(DistributedDataParallel)
def join_process_group(module: DistributedDataParallel) -> None:
    follow_own_device(module)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        module.__setstate__(dict(vars(module)))
        return
    vars(module)["forward"] = module.module
    warnings.warn(
        "The model holds a DistributedDataParallel, and there is no process group. It runs its module "
        "locally, and does not synchronise gradients: to do so, load after init_process_group.",
        stacklevel=2,
    )
