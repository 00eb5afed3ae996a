"""Calls a live module's `state_dict()`, whose hooks and overrides are the user's code and may do anything."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graphser._core.state import descendants, own_tensors
from graphser._core.undo import Undo
from graphser._core.values.edits import Edits
from graphser.errors import Unstorable

# In-place methods that change only how one tensor looks at its memory. On a state dict's, they are harmless.
_OF_THE_VIEW = {"t_", "transpose_", "squeeze_", "unsqueeze_", "detach_", "requires_grad_", "__set__"}
_ASSIGNING = {"__set__", "__setitem__", "__ipow__", "__ifloordiv__", "__imod__"}  # others are such as `add_`


def live_state_dict(module: nn.Module) -> Mapping[str, Any]:
    """Return `state_dict()`, with the parameters and buffers themselves in place of their detached views.

    `keep_vars=True` would do that too, but hands them to hooks that take them for copies.
    """
    with torch.no_grad():
        state = module.state_dict()
    members = {_memory_of(tensor): tensor for tensor in reversed(_tensors_under(module))}
    for key, value in state.items():
        if memory := _memory_of(value):
            state[key] = members.get(memory, value)
    return state


def state_dict_without_effects(module: nn.Module) -> Mapping[str, Any]:
    """As `live_state_dict`, but leave the module as it is. Raise if the call sets out to change a weight."""
    edits = Edits()
    with Undo() as undo:
        undo.add(edits.undo)
        with edits.watching(module), Undo() as guarded:
            guarded.enter_mode(_ReadOnly(_tensors_under(module)))
            return live_state_dict(module)


def _tensors_under(module: nn.Module) -> list[Tensor]:
    return [tensor for each in descendants(module) for tensor in own_tensors(each)]


class _Memory(NamedTuple):
    storage: int
    address: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]


def _memory_of(value: Any) -> _Memory | None:
    """Return what a tensor has in common with its detached view, or None if it has no plain memory."""
    if not isinstance(value, Tensor):
        return None
    with torch._C.DisableTorchFunction():
        if value.layout is not torch.strided or value.is_nested or not torch._C._has_storage(value):
            return None
        if not value.data_ptr():
            return None
        return _Memory(
            value.untyped_storage()._cdata, value.data_ptr(), value.dtype, value.shape, value.stride()
        )


class _ReadOnly(TorchFunctionMode):
    """Stops any call of this thread that would write to certain tensors."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._ids = set(map(id, tensors))
        self._storages = {memory.storage for memory in map(_memory_of, tensors) if memory}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        is_in_place = name in _ASSIGNING or (name.endswith("_") and not name.endswith("__"))
        target = args[0] if is_in_place and args else kwargs.get("out")
        memory = None if name in _OF_THE_VIEW else _memory_of(target)
        if id(target) in self._ids or (memory and memory.storage in self._storages):
            raise Unstorable("its state_dict() changes its weights")
        return func(*args, **kwargs)
