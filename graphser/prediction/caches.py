"""Notices that an instance has changed since its last call, and drops what was derived from it before.

Two things go stale: the programs that `autoflow` compiled, and the caches that a GP fills when it predicts.
Nothing announces a change, so a call leaves a `Snapshot` of all that the instance holds, and the next call
compares the instance with that. The snapshot and the programs are kept beside the instance and not in it,
so that no save or copy meets them.
"""

import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from graphser._core import clear_caches, objects_in, rules_for, state_with_slots

PLAIN_TYPES = {type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device}
"""Immutable types, whose values can be kept and compared as they are."""

_CODE_TYPES = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType)
_TABLE_TYPES = {dict, OrderedDict, set}
_GPYTORCH_CACHES = {"prediction_strategy", "_memoize_cache"}  # a call fills them, which is no change


@dataclass
class InstanceCache:
    """What is kept for one instance from call to call."""

    snapshot: "Snapshot | None" = None
    programs: dict[Any, list[Callable[..., Any]]] = field(default_factory=dict)  # by signature of the call
    eager_methods: set[Callable[..., Any]] = field(default_factory=set)  # those that cannot be compiled


_cache_by_id: dict[int, InstanceCache] = {}  # an instance need not be hashable


def current_cache(instance: Any) -> InstanceCache:
    """Return an instance's cache. If the instance has changed, first empty that, and any GP's caches too.

    An emptied cache has no snapshot. The caller takes one.
    """
    if id(instance) not in _cache_by_id:
        weakref.finalize(instance, _cache_by_id.pop, id(instance), None)
        _cache_by_id[id(instance)] = InstanceCache()
    cache = _cache_by_id[id(instance)]
    if cache.snapshot is not None:
        if cache.snapshot.matches(instance):
            return cache
        cache.snapshot.drop_outdated_conditioning()
    cache.snapshot = None
    cache.programs.clear()
    cache.eager_methods.clear()
    clear_caches(_Inventory(instance).modules)
    return cache


def refresh_gp_caches(instance: Any) -> None:
    """Before an eager call, clear the caches of a GP that has changed since the last one."""
    if isinstance(instance, nn.Module) and _any_has_caches(instance.modules()):
        cache = current_cache(instance)
        if cache.snapshot is None:
            cache.snapshot = Snapshot(instance)


def watched_tensors(instance: object) -> list[Tensor]:
    """List the tensors whose values a snapshot of this instance compares."""
    return _Inventory(instance).watched_tensors()


def describe(value: object) -> tuple[Any, ...]:
    """Describe a value by all that it holds, so that equal descriptions mean equal values."""
    return type(value), *_Inventory(value).description


def _any_has_caches(modules: Iterable[nn.Module]) -> bool:
    """Tell whether any module caches what it derives from its tensors, as a rule of its library says."""
    return any(rules_for(type(module)).on_change for module in modules)


# Snapshots.


class _GPValues(NamedTuple):
    """An exact GP, with copies of the tensors that define it."""

    gp: weakref.ref[nn.Module]
    copies: list[Tensor]


class Snapshot:
    """All that an instance holds at one moment. It does not keep the instance alive."""

    def __init__(self, instance: object) -> None:
        inventory = _Inventory(instance)
        self._description = inventory.description
        # Only a copy shows new values: GPyTorch's setters write through `.data`, which `_version` misses.
        self._watched = inventory.watched_tensors()
        self._copies = _copies_of(self._watched)
        self._gp_values = [
            _GPValues(weakref.ref(module), _copies_of(_defining_tensors(module)))
            for module in inventory.modules
            if rules_for(type(module)).on_new_values
        ]

    def matches(self, instance: object) -> bool:
        """Tell whether the instance is still as it was."""
        if _Inventory(instance).description != self._description:
            return False
        return _have_same_values(self._watched, self._copies)

    def drop_outdated_conditioning(self) -> None:
        """Make each GP whose tensors have new values drop the conditioning that held for the old ones.

        A conditioning cannot be computed again, so no lesser change may end it. Those are common: BoTorch's
        transforms replace their buffers by equal ones in each call.
        """
        for saved in self._gp_values:
            gp = saved.gp()
            if gp is not None and not _have_same_values(_defining_tensors(gp), saved.copies):
                for rule in rules_for(type(gp)).on_new_values:
                    rule(gp)


def _defining_tensors(gp: nn.Module) -> list[Tensor]:
    """List the parameters and buffers under a GP, and its own plain tensors, such as its training data."""
    attributes = [value for name, value in vars(gp).items() if name not in _GPYTORCH_CACHES]
    held = objects_in([*gp.parameters(), *gp.buffers(), *attributes])
    return [value for value in held if isinstance(value, Tensor) and _has_dense_values(value)]


def _has_dense_values(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not nn.parameter.is_lazy(tensor)


def _copies_of(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


def _have_same_values(tensors: list[Tensor], copies: list[Tensor]) -> bool:
    return len(tensors) == len(copies) and all(map(_is_same_tensor, tensors, copies))


def _is_same_tensor(tensor: Tensor, copy: Tensor) -> bool:
    """Compare exactly, but let NaN equal NaN: a GP's targets may have missing values."""
    if tensor.shape != copy.shape or tensor.dtype != copy.dtype or tensor.device != copy.device:
        return False
    # `equal` is much the faster, and decides nearly every call.
    return torch.equal(tensor, copy) or torch.allclose(tensor, copy, rtol=0, atol=0, equal_nan=True)


class _Inventory:
    """All that can be reached from a value through containers and attributes, at any depth.

    Attributes:
        description: Plain values that change if anything but the values in a tensor does.
        tensors: The dense tensors.
        modules: The modules, parents first.
    """

    def __init__(self, root: object) -> None:
        self.description: list[Any] = []
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        position_by_id: dict[int, int] = {}
        queue = [root]
        for value in queue:  # which grows meanwhile
            if type(value) in PLAIN_TYPES:
                self.description.append(value)
            elif id(value) in position_by_id:
                self.description.append(("again", position_by_id[id(value)]))
            else:
                position_by_id[id(value)] = len(self.description)
                contents = self._note(value)
                self.description.append((type(value), len(contents)))
                queue += contents

    def watched_tensors(self) -> list[Tensor]:
        """List the tensors whose new values would outdate a cache. A program reads tensors afresh."""
        return self.tensors if _any_has_caches(self.modules) else []

    def _note(self, value: Any) -> list[Any]:
        """Describe one value, and return what it holds that is yet to be described."""
        if isinstance(value, dict):
            return self._note_items(value)
        if isinstance(value, list | tuple | set | frozenset):
            return list(value)
        if isinstance(value, Tensor):
            self._note_tensor(value)
        elif isinstance(value, np.ndarray | np.generic):
            self.description.append((value.shape, value.dtype, value.tobytes()))
        elif isinstance(value, _CODE_TYPES):
            self.description.append(weakref.ref(value))  # a bound method would keep its instance alive
        elif hasattr(value, "__dict__") or getattr(value, "__slots__", None):
            if isinstance(value, nn.Module):
                self.modules.append(value)
            return self._note_items(state_with_slots(value))
        else:
            self.description.append(repr(value))
        return []

    def _note_tensor(self, tensor: Tensor) -> None:
        if _has_dense_values(tensor):
            self.description.append((id(tensor), tensor.data_ptr(), tensor.shape, tensor.dtype))
            self.tensors.append(tensor)
        else:
            self.description.append(id(tensor))

    def _note_items(self, mapping: dict[Any, Any]) -> list[Any]:
        """Describe a dict's plain items, and return the other keys and values.

        Every compiled call comes through here for each module, so the commonest items take short cuts.
        """
        others = []
        for key, item in mapping.items():
            is_empty_table = type(item) in _TABLE_TYPES and not item  # as most of a module's are
            if is_empty_table or key in _GPYTORCH_CACHES:
                continue
            if type(key) is str and type(item) in PLAIN_TYPES:
                self.description.append((key, item))
            else:
                others += [key, item]
        return others
