"""Makes each module of a model describe itself to pickle and `copy`. Pickles name `blank` and `same`.

Children and tensors are left to the caller's pickler, so whatever they share with other objects stays shared.
"""

import copy
import functools
import weakref
from typing import Any, TypeVar

import torch
from torch import nn

from graphser._core import descendants, own_tensors
from graphser.errors import GraphserError, Unstorable
from graphser.pickling.stand_ins import Substitution
from graphser.rules import rules_for

M = TypeVar("M", bound=nn.Module)
_IN_C = (
    torch.jit.ScriptModule,
    nn.parallel.DistributedDataParallel,
)  # as quantized layers, they see to themselves


def portable(model: M) -> M:
    """Make a model fit for pickle and `copy.deepcopy`, for tools such as joblib that insist on them.

    Caches stay behind, and a lambda or inner function is found again in the receiver's installed code.
    The result is still a pickle, to which no `trust` applies, and the receiver needs graphser. To keep or
    share a model, use `graphser.save`.

    Args:
        model: The module, which is changed in place. Its classes and `state_dict` stay as they are.

    Returns:
        The same model. Its copies are portable too, and so are modules added to it later.

    Raises:
        GraphserError: `model` is no module.

    Example:
        >>> trainer.fit(graphser.portable(model))  # with strategy="ddp_spawn"
    """
    if not isinstance(model, nn.Module):
        raise GraphserError(
            f"portable takes a torch.nn.Module, not a {type(model).__name__}. Call it on each module."
        )
    _equip(model)
    for module in descendants(model):
        _equip_part(module)
    return model


def _equip_part(module: nn.Module) -> None:
    """Equip a module within a model, unless it is a simple layer that pickle handles as it is.

    Such a layer may belong to many models, as the Softplus of GPyTorch's constraints does, or any default
    argument. Their pickles must not come to need graphser. If it needs help later, it gets it when its
    parent is pickled.
    """
    if "__reduce_ex__" in vars(module):
        return
    # A class of the user's with weights may come to hold a tensor from its forward pass.
    is_simple = type(module).__module__.startswith("torch.nn.") or not own_tensors(module)
    if module._modules or not is_simple or _needs_help(module):
        _equip(module)


def _needs_help(module: nn.Module) -> bool:
    """Tell whether pickle or `copy` would treat a module otherwise if it were equipped."""
    cls = type(module)
    if hasattr(cls, "__deepcopy__") or cls.__getstate__ is not nn.Module.__getstate__:
        return True
    rules = rules_for(cls)
    usual = rules_for(nn.Module)
    if (rules.on_fill, rules.on_load) != (usual.on_fill, usual.on_load):
        return True
    try:
        state, _added = _state(module)
    except Unstorable:  # for the pickler to report
        return True
    own = vars(module)
    return state.keys() != own.keys() or any(state[key] is not own[key] for key in own)


def _equip(module: nn.Module) -> None:
    """pickle and `copy` look these methods up on the instance, so its class stays as it is."""
    cls = rules_for(type(module)).stored_class
    reduces_itself = cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__
    if not (reduces_itself or isinstance(module, _IN_C) or cls.__module__.startswith("torch.ao.nn")):
        methods = _Methods(module)
        vars(module)["__reduce_ex__"] = methods.reduce
        # Only to hide the class's own: a wrapper that hands on unknown attributes would take it for its own.
        if hasattr(type(module), "__deepcopy__"):
            vars(module)["__deepcopy__"] = methods.deepcopy


class _Methods:
    def __init__(self, module: nn.Module) -> None:
        self._module: Any = weakref.ref(module)  # a cycle would keep a dropped model's memory in use

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        module = self._module()
        return blank, (rules_for(type(module)).stored_class,), _State(module)

    def deepcopy(self, memo: dict[int, Any]) -> Any:
        module = self._module()
        twin = memo[id(module)] = blank(rules_for(type(module)).stored_class)
        twin.__setstate__(copy.deepcopy(_state(module), memo))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Methods":
        """A `__deepcopy__` that a parametrization has given the class since copies all attributes."""
        return _Methods(copy.deepcopy(self._module(), memo))


class _State:
    """Is pickled as a module's state. Only `copy.copy` hands it on as it is."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return same, (_state(self.module),)


def same(value: Any) -> Any:
    return value


def _state(module: nn.Module) -> tuple[Any, list[str]]:
    """Return the state that the class gives pickle, as the rules edit it, and the keys that they added."""
    for child in module._modules.values():
        if child is not None:
            _equip_part(child)  # it may have been added or changed since
    rules = rules_for(type(module))
    state = rules.stored_class.__getstate__(module)  # type: ignore[call-arg]
    added = []
    if isinstance(state, dict):
        own, state = state, dict(state)
        for rule in rules.on_save:
            rule(module, state)
        added = [key for key in state if key not in own]
    return Substitution().of(state), added


def blank(cls: type) -> Any:
    module: Any = object.__new__(cls)
    vars(module)["__setstate__"] = functools.partial(_fill, module)
    return module


def _fill(module: Any, sent: _State | tuple[Any, list[str]]) -> None:
    del vars(module)["__setstate__"]
    if isinstance(sent, _State):
        vars(module).update(vars(sent.module))
        module.__class__ = type(sent.module)
    else:
        state, added = sent
        if (
            type(module).__setstate__ is nn.RNNBase.__setstate__
        ):  # it expects the aliases that a rule rebuilds
            vars(module).update(state)
        else:
            module.__setstate__(state)
        for rule in rules_for(type(module)).on_fill:
            rule(module)
        for obj in [module, *[state[key] for key in added]]:
            for rule in rules_for(type(obj)).on_load:
                rule(obj)
    _equip(module)
