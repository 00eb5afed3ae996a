"""Notes how `fully_shard` was applied to a model, and applies it in that way to the loaded one."""

import dataclasses
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from graphser._core import dtype_name, dtype_named
from graphser.errors import RestoreError

Unit = dict[str, Any]  # one call of fully_shard


def units(nodes: dict[str, Any]) -> list[Unit]:
    """List the calls, the inner ones first."""
    groups: dict[Any, list[str]] = {}
    for name, module in nodes.items():
        if isinstance(module, FSDPModule):
            groups.setdefault(module._get_fsdp_state(), []).append(name)
    found = []
    for state, names in groups.items():
        policy = dataclasses.asdict(state._mp_policy)
        parameters = [item for name in names for item in nodes[name].named_parameters(name)]
        found.append(
            {
                "nodes": names,
                "policy": {k: dtype_name(v) if isinstance(v, torch.dtype) else v for k, v in policy.items()},
                "ignored": [name for name, parameter in parameters if not isinstance(parameter, DTensor)],
            }
        )
    return sorted(found, key=lambda unit: sum(len(list(nodes[name].modules())) for name in unit["nodes"]))


def shard_again(saved: list[Unit], tops: dict[str, Any], mesh: DeviceMesh) -> None:
    """A unit that `only=` or `override=` has taken away is passed over."""
    models = {name: top for name, top in tops.items() if isinstance(top, nn.Module)}
    modules = {
        name: module for top, model in models.items() for name, module in model.named_modules(prefix=top)
    }
    for unit in saved:
        if names := [name for name in unit["nodes"] if name in modules]:
            parameters = dict(item for name in names for item in modules[name].named_parameters(name))
            policy: Any = {k: dtype_named(v) if isinstance(v, str) else v for k, v in unit["policy"].items()}
            fully_shard(
                [modules[name] for name in names] if names[1:] else modules[names[0]],
                mesh=mesh,
                mp_policy=MixedPrecisionPolicy(**policy),
                ignored_params={parameters[name] for name in unit["ignored"] if name in parameters},
            )


def require_units(saved: list[Unit], parameters: list[str]) -> None:
    """`parameters` were sharded. Each must lie in some unit, or nothing says how to shard it again."""
    prefixes = tuple(f"{name}." if name else "" for unit in saved for name in unit["nodes"])
    if outside := [name for name in parameters if not name.startswith(prefixes)]:
        raise RestoreError(
            f"{outside[0]} was not sharded by fully_shard, and a plan for tensor parallelism is not stored. "
            "Pass shard=, a function that shards the model, or shard=False for the whole model."
        )
