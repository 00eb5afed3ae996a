"""The tree of modules and tensors under a Network, which steps refer to by path."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from graphser._core import join_path
from graphser.errors import GraphserError


class Scope(nn.Module):
    """Holds the layers and tensors of a module that was traced through, so that they keep their names.

    It computes nothing. It can be indexed, since the module may have been a Sequential or a ModuleDict.
    """

    def __getitem__(self, key: int | str) -> Any:
        return self._modules[key] if isinstance(key, str) else list(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __len__(self) -> int:
        return len(self._modules)


def module_at(root: nn.Module, path: str) -> nn.Module:
    """Return the module at a path.

    Unlike `get_submodule`, this reads no attribute: the path may come from a stranger's file.
    """
    if not path:
        return root
    module = root
    for name in path.split("."):
        child = module._modules.get(name)
        if child is None:
            raise GraphserError(f"The Network needs the module {path!r}, which it no longer holds.")
        module = child
    return module


def tensor_at(root: nn.Module, path: str) -> torch.Tensor | None:
    """Return the parameter or buffer at a path. Like `module_at`, it reads no attribute."""
    owner, _, name = path.rpartition(".")
    module = module_at(root, owner)
    if name in module._parameters:
        return module._parameters[name]
    if name in module._buffers:
        return module._buffers[name]
    raise GraphserError(f"The Network needs the tensor {path!r}, which it no longer holds.")


def share_members(
    source: nn.Module,
    target: nn.Module,
    is_whole: Callable[[str], bool],
    is_wanted: Callable[[str], bool] = lambda path: True,
    prefix: str = "",
) -> None:
    """Give `target` the mode, tensors and children of `source`, under the same paths. Nothing is copied.

    Args:
        source: The module that has them.
        target: The module that gets them.
        is_whole: Tells by its path whether a child is shared as it is. Any other is replaced by a Scope that
            shares its members in turn.
        is_wanted: Tells by its path whether `target` gets a tensor or child at all.
        prefix: The path of `source`.
    """
    target.training = source.training
    for name, parameter in source._parameters.items():
        if is_wanted(join_path(prefix, name)):
            target._parameters[name] = parameter
    for name, buffer in source._buffers.items():
        if is_wanted(join_path(prefix, name)):
            target._buffers[name] = buffer
    target._non_persistent_buffers_set |= source._non_persistent_buffers_set & target._buffers.keys()

    for name, child in source._modules.items():
        path = join_path(prefix, name)
        if child is None or not is_wanted(path):
            continue
        if is_whole(path):
            target._modules[name] = child
        else:
            scope = Scope()
            share_members(child, scope, is_whole, is_wanted, path)
            target._modules[name] = scope
