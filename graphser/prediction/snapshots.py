"""Tell whether anything that a compiled method could have read from its instance has changed."""

import contextlib
import sys
import types
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from graphser._core import Undo
from graphser.rules import objects_in, rules_for

_PLAIN = {type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device}
_TABLES = {dict, OrderedDict, set}
_OPAQUE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType)
_CACHES = {"prediction_strategy", "_memoize_cache"}  # GPyTorch's, which a call fills


class Snapshot:
    """All that can be reached from an instance. It does not keep the instance alive."""

    def __init__(self, instance: object) -> None:
        walk = _Walk(instance)
        self.tokens, self.tensors = walk.tokens, walk.tensors
        # A trace reads tensors afresh, but not what a cache has derived from them. Only their values tell
        # of a change: GPyTorch's setters write through `.data`, which leaves `_version` as it was.
        self.values = (
            [tensor.detach().clone() for tensor in walk.tensors] if have_caches(walk.modules) else []
        )
        # A conditioned GP has state that cannot be computed again, and that only new values may end. Other
        # changes are common: BoTorch's transforms replace their buffers by equal ones in each call.
        self._values_by_module = [
            (weakref.ref(module), [tensor.detach().clone() for tensor in _defining_tensors(module)])
            for module in walk.modules
            if rules_for(type(module)).on_new_values
        ]

    def holds(self, instance: object) -> bool:
        return _Walk(instance).tokens == self.tokens and all(map(torch.equal, self.tensors, self.values))

    def drop_outdated_state(self) -> None:
        """Have each module whose tensors have other values now drop what held only for the old ones."""
        for reference, values in self._values_by_module:
            module = reference()
            if module is not None and not _have_same_values(_defining_tensors(module), values):
                for rule in rules_for(type(module)).on_new_values:
                    rule(module)


def _defining_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    """List the parameters and buffers under a module, and its own plain tensors, such as a GP's data."""
    attributes = [value for key, value in vars(module).items() if key not in _CACHES]
    found = objects_in([*module.parameters(), *module.buffers(), *attributes])
    return [each for each in found if isinstance(each, torch.Tensor) and _is_dense(each)]


def _have_same_values(tensors: list[torch.Tensor], values: list[torch.Tensor]) -> bool:
    def forms(each: list[torch.Tensor]) -> list[tuple[Any, ...]]:
        return [(tensor.shape, tensor.dtype, tensor.device) for tensor in each]

    if forms(tensors) != forms(values):
        return False
    return all(torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in zip(tensors, values))


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not torch.nn.parameter.is_lazy(tensor)


def tokens(value: object) -> tuple[Any, ...]:
    """Describe an argument that is not a tensor, so that equal descriptions mean equal arguments."""
    return type(value), *_Walk(value).tokens


def is_plain(value: object) -> bool:
    return type(value) in _PLAIN


def have_caches(modules: Iterable[Any]) -> bool:
    return any(rules_for(type(module)).on_change for module in modules)


def watched(instance: object) -> list[torch.Tensor]:
    """Return the tensors whose values a snapshot of this instance vouches for."""
    walk = _Walk(instance)
    return walk.tensors if have_caches(walk.modules) else []


def clear_caches(instance: object) -> None:
    for module in _Walk(instance).modules:
        for rule in rules_for(type(module)).on_change:
            rule(module)


@contextlib.contextmanager
def sparing_gps(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Within the block, keep a parent's `train()` from reaching the GPs among these modules.

    A conditioned GP would lose its conditioning in train mode, even if it were switched back at once.
    """
    spared = [each for each in modules if rules_for(type(each)).on_new_values and "train" not in vars(each)]
    with Undo() as undo:
        for module in spared:
            undo.patch(vars(module), "train", lambda mode=True, module=module: module)
        yield


def settings() -> tuple[Any, ...]:
    """Return the global switches that change what a method computes."""
    found: list[Any] = [torch.get_default_dtype(), *map(torch.is_autocast_enabled, ("cpu", "cuda"))]
    if module := sys.modules.get("gpytorch.settings"):
        for name in module.__all__:
            found += (value for value in vars(getattr(module, name)).values() if type(value) in _PLAIN)
    return tuple(found)


class _Walk:
    def __init__(self, instance: object) -> None:
        self.tokens: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        self.modules: list[Any] = []
        self._seen: dict[int, int] = {}
        self._visit(instance)

    def _visit(self, value: Any) -> None:
        add = self.tokens.append
        if type(value) in _PLAIN:
            add(value)
        elif id(value) in self._seen:
            add(("again", self._seen[id(value)]))
        else:
            self._seen[id(value)] = len(self.tokens)
            add(type(value))
            self._enter(value)

    def _enter(self, value: Any) -> None:
        add = self.tokens.append
        if isinstance(value, dict):
            for key, item in value.items():
                if type(item) in _TABLES and not item:  # as most of a module's attributes are
                    continue
                if type(key) is str and type(item) in _PLAIN:
                    if key not in _CACHES:
                        add((key, item))
                elif key not in _CACHES:
                    self._visit(key)
                    self._visit(item)
        elif isinstance(value, torch.Tensor):
            dense = _is_dense(value)
            add((id(value), value.data_ptr(), value.shape, value.dtype) if dense else id(value))
            if dense:
                self.tensors.append(value)
        elif isinstance(value, list | tuple | set | frozenset):
            add(len(value))
            for item in value:
                self._visit(item)
        elif isinstance(value, np.ndarray | np.generic):
            add((value.shape, value.dtype, value.tobytes()))
        elif isinstance(value, _OPAQUE):
            add(weakref.ref(value))
        elif hasattr(value, "__dict__"):
            if isinstance(value, torch.nn.Module):
                self.modules.append(value)
            self._enter(vars(value))
        elif slots := getattr(value, "__slots__", None):
            self._enter({name: getattr(value, name, None) for name in slots if name != "__weakref__"})
        else:
            add(repr(value))
