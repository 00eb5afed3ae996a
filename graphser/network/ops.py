"""Steps for what Python writes as syntax. A stranger's file may call them, so each takes few types."""

from typing import Any

import torch

from graphser.errors import GraphserError
from graphser.libraries.torch.tensor_attributes import TENSOR_ATTRIBUTES


def identity(value: Any) -> Any:
    return value


def choose(condition: bool, if_true: Any, otherwise: Any) -> Any:
    """`if_true if condition else otherwise`."""
    return if_true if condition else otherwise


def common_mode(modes: dict[str, bool]) -> bool:
    """Return the one `training` flag of modules, given by path, that were traced only in the same mode."""
    paths = {training: path for path, training in dict.items(modes)}
    if len(paths) != 1:
        raise GraphserError(
            f"The module {paths.get(True)!r} is in training mode and {paths.get(False)!r} is not, but their "
            "branches on `self.training` depend on each other. Call `train` or `eval` on the whole Network."
        )
    return True in paths


def get_item(container: Any, key: Any) -> Any:
    """`container[key]`. Modules are left out, as some answer a key with the attribute of that name."""
    if not isinstance(container, (torch.Tensor, tuple, list, dict)):  # torch 2.9 cannot compile a union
        raise GraphserError(f"A Network indexes tensors, tuples, lists and dicts, not {type(container)}.")
    return container[key]


def set_item(tensor: Any, key: Any, value: Any) -> torch.Tensor:
    """`tensor[key] = value`."""
    require_tensor(tensor)[key] = value
    return tensor


def get_attribute(value: Any, name: str) -> Any:
    """`value.name`, for a tensor's plain attributes and the fields of a result such as `torch.max`'s."""
    if isinstance(value, torch.Tensor) and name in TENSOR_ATTRIBUTES:
        return getattr(value, name)
    if isinstance(value, tuple) and name in (fields := getattr(type(value), "__match_args__", ())):
        return value[fields.index(name)]
    raise GraphserError(f"A Network cannot read the attribute {name!r} of {type(value)}.")


def require_tensor(value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise GraphserError(f"This Network was made for a tensor here, but got {type(value)}.")
    return value


def snapshot(value: Any) -> Any:
    """Copy a value that a later step may overwrite in place. Gradients flow through the copy."""
    if type(value) in (tuple, list):
        return type(value)([snapshot(item) for item in value])
    return value.clone() if isinstance(value, torch.Tensor) else value
