"""torch.optim: an optimizer's call, which of its state follows the parameters, and its scheduler's patch."""

import functools
import inspect
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from graphser._core import signature_of
from graphser.rules import Call, Pinned, infers, on_load, on_save, replace_pickling

# Scalars that stay in full precision whatever the parameter's dtype: of most optimizers, NAdam and ASGD.
_COUNTERS = {"step", "mu_product", "eta", "mu"}
PINNED_ATTRIBUTE = "_graphser_pinned"
_STOCK = [cls for cls in vars(torch.optim).values() if isinstance(cls, type) and Optimizer in cls.__mro__[1:]]

# Loaded optimizers whose owner, such as Pyro, decides which parameters they have.
MANAGED: weakref.WeakSet[Optimizer] = weakref.WeakSet()

replace_pickling(Optimizer)  # which would drop the hooks, and all attributes of a subclass


def keywords(optimizer: Optimizer, settings: dict[str, Any]) -> dict[str, Any]:
    """Return those of the settings that the optimizer's constructor takes."""
    accepted = signature_of(type(optimizer)).parameters
    return {key: value for key, value in settings.items() if key in accepted and key != "params"}


@infers(*_STOCK)
def optimizer_call(optimizer: Optimizer) -> Call:
    """A group lists the settings that it started with, where they are not the defaults."""
    defaults, groups = keywords(optimizer, optimizer.defaults), []
    for group in optimizer.param_groups:
        settings = keywords(optimizer, group | ({"lr": group["initial_lr"]} if "initial_lr" in group else {}))
        own = {key: value for key, value in settings.items() if value != defaults.get(key)}
        groups.append({"params": list(group["params"]), **own})
    plain = len(groups) == 1 and len(groups[0]) == 1
    return Call((groups[0]["params"] if plain else groups,), defaults)


def _is_counter(key: Any, value: Any) -> bool:
    return key in _COUNTERS and isinstance(value, Tensor) and value.ndim == 0


def _scalars(value: Any, depth: int = 3) -> Iterator[Tensor]:
    """Yield the settings that are tensors, such as a learning rate."""
    if type(value) is Tensor and value.numel() == 1 and not value.requires_grad:
        yield value
    elif depth and isinstance(value, dict | list | tuple):
        items = [v for key, v in value.items() if key != "params"] if isinstance(value, dict) else value
        for item in items:
            yield from _scalars(item, depth - 1)


def counters(states: Any) -> list[Tensor]:
    tables = [state for state in states.values() if isinstance(state, dict)]
    return [value for state in tables for key, value in state.items() if _is_counter(key, value)]


def pin(state: dict[str, Any], tensors: list[Tensor]) -> None:
    """Have these tensors stored first, pinned. The containers that hold them stay shared as they are."""
    if tensors:
        rest = state.copy()
        state.clear()
        state.update({PINNED_ATTRIBUTE: tuple(map(Pinned, tensors))} | rest)


@on_load(Optimizer, LRScheduler)
def unpin(owner: object) -> None:
    vars(owner).pop(PINNED_ATTRIBUTE, None)


@on_save(Optimizer)
def prepare_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    step = state.get("step")
    if hasattr(step, "_wrapped_by_lr_sched") and inspect.unwrap(step) is inspect.unwrap(type(optimizer).step):  # type: ignore[arg-type]
        del state["step"]
    settings = [state.get("defaults"), *state.get("param_groups", ())]
    pin(state, [*counters(state.get("state", {})), *_scalars(settings)])


@on_save(LRScheduler)
def pin_rates(scheduler: LRScheduler, state: dict[str, Any]) -> None:
    pin(state, list(_scalars(state)))


@on_load(Optimizer)
def complete_optimizer(optimizer: Optimizer) -> None:
    """torch's own `__setstate__` supplies the settings of a newer release, and makes `step` call hooks."""
    if "param_groups" not in vars(optimizer):  # a wrapper that hands everything on to another optimizer
        return
    stock = next((cls for cls in type(optimizer).__mro__ if cls in _STOCK), None)
    if stock is None:
        optimizer._patch_step_function()
    else:
        defaults, optimizer.defaults = optimizer.defaults, optimizer.defaults.copy()
        stock.__setstate__(optimizer, {})  # type: ignore[attr-defined]
        optimizer.defaults = defaults
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            follow(getattr(optimizer, "state", {}).get(parameter, {}), parameter, group, convert=False)


def lies_elsewhere(state: dict[str, Any], parameter: Tensor) -> bool:
    devices = [value.device for value in state.values() if isinstance(value, Tensor) and value.ndim]
    return bool(devices) and parameter.device not in devices


def follow(state: dict[str, Any], parameter: Tensor, group: dict[str, Any], *, convert: bool) -> None:
    """Put one parameter's counters where they belong. With `convert`, the rest takes its device and dtype."""
    for key, value in state.items():
        if _is_counter(key, value):
            if group.get("fused") or group.get("capturable") or "t0" in group:  # the last is ASGD
                state[key] = value.to(parameter.device)
        elif convert and isinstance(value, Tensor):
            floats = value.is_floating_point() and parameter.is_floating_point()
            state[key] = value.to(parameter.device, parameter.dtype if floats else value.dtype)


@on_load(LRScheduler)
def watch_steps(scheduler: LRScheduler) -> None:
    """Do again what a scheduler's constructor does, so that it can tell that the optimizer has stepped."""
    optimizer = getattr(scheduler, "optimizer", None)
    if not isinstance(optimizer, Optimizer) or "step" in vars(optimizer):
        return
    method, reference = type(optimizer).step, weakref.ref(optimizer)

    @functools.wraps(method)
    def step(*args: Any, **kwargs: Any) -> Any:
        live: Any = reference()
        live._opt_called = True
        return method(live, *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    vars(optimizer)["step"] = step
