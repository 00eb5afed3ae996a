"""Notes how `fully_shard` was applied to a model, and applies it in that way to the loaded one."""

import dataclasses
from typing import Any, TypedDict

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from graphser._core import dtype_name, dtype_named
from graphser.errors import RestoreError


class Unit(TypedDict):
    """One call of `fully_shard`, as the manifest stores it."""

    nodes: list[str]  # the paths of the modules that it was given
    policy: dict[str, Any]  # the fields of its `MixedPrecisionPolicy`, with dtypes by name
    ignored: list[str]  # the paths of the parameters that it left whole


def find_units(nodes: dict[str, Any]) -> list[Unit]:
    """List the calls that sharded these nodes, the inner ones first, as `fully_shard` requires."""
    paths_by_state: dict[Any, list[str]] = {}  # the modules of one call share their FSDP state
    for path, module in nodes.items():
        if isinstance(module, FSDPModule):
            paths_by_state.setdefault(module._get_fsdp_state(), []).append(path)

    units = []
    for state, paths in paths_by_state.items():
        parameters = _parameters_under(paths, nodes)
        ignored = [path for path, parameter in parameters.items() if not isinstance(parameter, DTensor)]
        units.append(Unit(nodes=paths, policy=_encode_policy(state._mp_policy), ignored=ignored))

    def module_count(unit: Unit) -> int:
        return sum(len(list(nodes[path].modules())) for path in unit["nodes"])

    return sorted(units, key=module_count)  # an inner unit has fewer modules than one around it


def require_units_for(parameter_paths: list[str], units: list[Unit]) -> None:
    """Check that each of these sharded parameters lies in a unit. Else nothing says how to shard it again."""
    prefixes = tuple(f"{path}." if path else "" for unit in units for path in unit["nodes"])
    for path in parameter_paths:
        if not path.startswith(prefixes):
            raise RestoreError(
                f"{path} was not sharded by fully_shard, and a plan for tensor parallelism is not stored. "
                "Pass shard=, a function that shards the model, or shard=False for the whole model."
            )


def shard_again(models: dict[str, nn.Module], units: list[Unit], mesh: DeviceMesh) -> None:
    """Repeat the calls of `fully_shard` on the loaded models, which are given by path."""
    modules: dict[str, nn.Module] = {}
    for path, model in models.items():
        modules.update(model.named_modules(prefix=path))
    for unit in units:
        paths = [path for path in unit["nodes"] if path in modules]  # `only=` or `override=` may remove some
        if not paths:
            continue
        group = [modules[path] for path in paths]
        parameters = _parameters_under(paths, modules)
        fully_shard(
            group if len(group) > 1 else group[0],
            mesh=mesh,
            mp_policy=_decode_policy(unit["policy"]),
            ignored_params={parameters[path] for path in unit["ignored"] if path in parameters},
        )


def _parameters_under(paths: list[str], modules: dict[str, Any]) -> dict[str, nn.Parameter]:
    """Return the parameters under the modules with these paths, each by its own path."""
    parameters: dict[str, nn.Parameter] = {}
    for path in paths:
        parameters.update(modules[path].named_parameters(prefix=path))
    return parameters


def _encode_policy(policy: MixedPrecisionPolicy) -> dict[str, Any]:
    fields = dataclasses.asdict(policy)
    for name, value in fields.items():
        if isinstance(value, torch.dtype):
            fields[name] = dtype_name(value)
    return fields


def _decode_policy(stored: dict[str, Any]) -> MixedPrecisionPolicy:
    fields = dict(stored)
    for name, value in stored.items():
        if isinstance(value, str):
            fields[name] = dtype_named(value)
    return MixedPrecisionPolicy(**fields)
