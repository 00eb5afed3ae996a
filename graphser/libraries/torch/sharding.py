"""What `fully_shard` and tensor parallelism add to a module. It belongs to the run, so it is left out."""

import inspect
import sys
from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from graphser.rules import Unstorable, is_hook_table, on_save, stored_as

# By name, since these packages are slow to import.
_HOMES = "torch.distributed.fsdp", "torch.distributed.tensor", "torch.distributed._composable"
_FLAGS = "_is_fsdp_managed_module", "_fsdp_use_orig_params", "_distribute_module_applied"
# Tensors that stand for values which lie in other processes, or nowhere.
_INCOMPLETE_TENSORS = (
    ("torch.distributed.tensor", "DTensor"),
    ("torch.distributed._shard.sharded_tensor", "ShardedTensor"),
    ("torch._subclasses", "FakeTensor"),
)


@on_save(Tensor)
def refuse_incomplete_tensor(tensor: Tensor, state: dict[str, Any]) -> None:
    for home, name in _INCOMPLETE_TENSORS:
        if isinstance(tensor, getattr(sys.modules.get(home), name, ())):
            raise Unstorable(
                f"a {name} does not hold all its values. Turn it into an ordinary tensor; "
                "for a sharded model, use graphser.distributed.save"
            )


@stored_as(nn.Module)
def class_before_sharding(cls: type) -> type:
    """`fully_shard` gives a `Net` the class `FSDPNet(FSDPModule, Net)`."""
    mixin, original = cls.__bases__[0], cls.__bases__[-1]
    swapped = mixin is not original and mixin.__module__.startswith(_HOMES)
    return original if swapped and cls.__name__.endswith(original.__name__) else cls


@on_save(nn.Module)
def leave_out_sharding(module: nn.Module, state: dict[str, Any]) -> None:
    has_hooks = state.get("_forward_pre_hooks") or state.get("_forward_hooks")
    if not has_hooks and state.keys().isdisjoint(_FLAGS):
        return
    tables = {key: table for key, table in state.items() if is_hook_table(key, table)}
    theirs = {number for table in tables.values() for number, hook in table.items() if _is_theirs(hook)}
    for key, table in tables.items():
        if not theirs.isdisjoint(table):  # a hook's flags lie in other tables, under the same number
            state[key] = OrderedDict(item for item in table.items() if item[0] not in theirs)
    for key, value in list(state.items()):
        if key in _FLAGS or key.startswith("__composable_api") or _is_wrapped_method(value):
            del state[key]


def _is_theirs(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_HOMES)


def _is_wrapped_method(value: Any) -> bool:
    """`register_fsdp_forward_method` makes these."""
    return inspect.ismethod(value) and getattr(value, "__globals__", {}).get("__name__", "").startswith(
        _HOMES
    )
