"""The tree of modules and tensors under a Network, which steps refer to by path."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from graphser.errors import GraphserError


class Scope(nn.Module):
    """Holds the layers and tensors of a module that was traced through, so that they keep their names."""

    def __getitem__(self, key: int | str) -> Any:
        return self._modules[key] if isinstance(key, str) else list(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __len__(self) -> int:
        return len(self._modules)


def module_at(root: nn.Module, path: str) -> nn.Module:
    """Unlike `get_submodule`, this reads no attribute: the path may come from a stranger's file."""
    module = root
    for name in path.split(".") if path else ():
        child = module._modules.get(name)
        if child is None:
            raise GraphserError(f"The Network needs the module {path!r}, which it no longer holds.")
        module = child
    return module


def tensor_at(root: nn.Module, path: str) -> torch.Tensor | None:
    owner, _, name = path.rpartition(".")
    module = module_at(root, owner)
    if name in module._parameters:
        return module._parameters[name]
    if name in module._buffers:
        return module._buffers[name]
    raise GraphserError(f"The Network needs the tensor {path!r}, which it no longer holds.")


def mirror(
    source: nn.Module,
    target: nn.Module,
    keeps: Callable[[str], bool],
    whole: Callable[[str, nn.Module], bool],
    prefix: str = "",
) -> None:
    """Give `target` the tensors and children of `source` whose paths it `keeps`.

    A child is shared if it is taken `whole`, and otherwise stands as a Scope with the same contents.
    """
    target.training = source.training
    target._parameters.update({k: v for k, v in source._parameters.items() if keeps(prefix + k)})
    target._buffers.update({k: v for k, v in source._buffers.items() if keeps(prefix + k)})
    target._non_persistent_buffers_set |= source._non_persistent_buffers_set & target._buffers.keys()
    for name, child in source._modules.items():
        if child is None or not keeps(prefix + name):
            continue
        if whole(prefix + name, child):
            target._modules[name] = child
        else:
            scope = target._modules[name] = Scope()
            mirror(child, scope, keeps, whole, f"{prefix}{name}.")
