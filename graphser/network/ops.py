"""The functions that steps call for what Python writes as syntax, and for what tracing and cutting add.

Files store their names. A stranger's file may call them with no `trust`, so each takes few types.
"""

import operator
from typing import Any

import torch

from graphser.errors import GraphserError
from graphser.libraries.torch.tensor_attributes import TENSOR_ATTRIBUTES

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
IN_PLACE_OPERATORS = [getattr(operator, f"i{name}") for name in _ARITHMETIC.split()]  # `+=` and the like


def identity(value: Any) -> Any:
    """Return the value. Such a step gives a second name to a node, as to the output of a block."""
    return value


def choose(condition: bool, if_true: Any, otherwise: Any) -> Any:
    """Return `if_true if condition else otherwise`."""
    return if_true if condition else otherwise


def common_mode(modes: dict[str, bool]) -> bool:
    """Return the one mode of modules that must all be in the same. `modes` has their flags, by path."""
    path_in = {training: path for path, training in dict.items(modes)}  # one module for each mode
    if len(path_in) != 1:
        raise GraphserError(
            f"The module {path_in.get(True)!r} is in training mode and {path_in.get(False)!r} is not, but "
            "their branches on `self.training` depend on each other. "
            "Call `train` or `eval` on the whole Network."
        )
    return True in path_in


def get_item(container: Any, key: Any) -> Any:
    """Return `container[key]`. A module is refused, as some answer a key with the attribute of that name."""
    if not isinstance(container, (torch.Tensor, tuple, list, dict)):  # torch 2.9 cannot compile a union
        raise GraphserError(f"A Network indexes tensors, tuples, lists and dicts, not {type(container)}.")
    return container[key]


def set_item(tensor: Any, key: Any, value: Any) -> torch.Tensor:
    """Assign `tensor[key] = value`, and return the tensor."""
    require_tensor(tensor)[key] = value
    return tensor


def get_attribute(value: Any, name: str) -> Any:
    """Return `value.name`: a tensor's plain attribute, or a field of a result such as `torch.max`'s."""
    if isinstance(value, torch.Tensor) and name in TENSOR_ATTRIBUTES:
        return getattr(value, name)
    if isinstance(value, tuple):
        fields = getattr(type(value), "__match_args__", ())
        if name in fields:
            return value[fields.index(name)]
    raise GraphserError(f"A Network cannot read the attribute {name!r} of {type(value)}.")


def require_tensor(value: Any) -> torch.Tensor:
    """Return the value if it is a tensor, and raise an error otherwise."""
    if not isinstance(value, torch.Tensor):
        raise GraphserError(f"This Network was made for a tensor here, but got {type(value)}.")
    return value


def snapshot(value: Any) -> Any:
    """Copy a value that a later step may overwrite in place. Gradients flow through the copy."""
    if type(value) in (tuple, list):
        return type(value)([snapshot(item) for item in value])
    return value.clone() if isinstance(value, torch.Tensor) else value
