"""Keeps a hyperparameter's value when its constraint changes, by giving it another raw value."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import gpytorch
import torch
from gpytorch.constraints import Interval
from torch import Tensor, nn

from graphser._core import join_path
from graphser.rules import OverrideEffects, around_override

_MARGIN = 1e-3  # how far inside its bound a value is put, relative to the bound or to the interval's width
_WIDEST_RAW = 1e6
_BISECTIONS = 100


class Hyperparameter(NamedTuple):
    """A parameter of a module of GPyTorch's, with its constraint if it has one."""

    module: gpytorch.Module
    raw: nn.Parameter
    constraint: Interval | None

    def value(self) -> Tensor:
        """Return a copy of the constrained value."""
        with torch.no_grad():
            return (self.raw if self.constraint is None else self.constraint.transform(self.raw)).clone()


def hyperparameters(model: nn.Module) -> dict[str, Hyperparameter]:
    """Return the parameters of GPyTorch's modules within a model, by their paths."""
    found = {}
    for path, module in model.named_modules():
        if isinstance(module, gpytorch.Module):
            for name, raw in module.named_parameters(recurse=False):
                constraint = module._modules.get(f"{name}_constraint")
                found[join_path(path, name)] = Hyperparameter(module, raw, constraint)
    return found


@torch.no_grad()
def raw_for(value: Tensor, constraint: Interval | None) -> Tensor | None:
    """Return the raw value that means `value` under a constraint, or None if that does not allow it."""
    if constraint is None:
        return value
    if not constraint.check(value):
        return None
    raw = _inverse(value, constraint)
    return raw if _means(raw, value, constraint) else None


def _means(raw: Tensor, value: Tensor, constraint: Interval) -> bool:
    return bool(raw.isfinite().all()) and torch.allclose(
        constraint.transform(raw), value, rtol=1e-3, atol=1e-6
    )


def _inverse(value: Tensor, constraint: Interval) -> Tensor:
    """Invert a constraint. One that was given only `transform=` keeps the wrong inverse, so then bisect."""
    raw = constraint.inverse_transform(value)
    if not raw.isfinite().all() or _means(raw, value, constraint):
        return raw
    low = torch.full_like(value, -_WIDEST_RAW)
    high = torch.full_like(value, _WIDEST_RAW)
    for _ in range(_BISECTIONS):
        raw = (low + high) / 2
        is_below = constraint.transform(raw) < value
        low = torch.where(is_below, raw, low)
        high = torch.where(is_below, high, raw)
    return raw


@around_override(gpytorch.Module)
@contextlib.contextmanager
def keep_constrained_values(top: gpytorch.Module, path: str, effects: OverrideEffects) -> Iterator[None]:
    """Cover the whole subtree, since an override may replace a child and carry its raw values over."""
    before = {key: _Saved.of(each) for key, each in hyperparameters(top).items() if _has_values(each.raw)}
    yield
    for key, now in hyperparameters(top).items():
        saved = before.get(key)
        if saved is None or id(now.module) in effects.given or not saved.is_misread_by(now):
            continue
        value = saved.value.to(now.raw)
        raw = raw_for(value, now.constraint)
        if raw is None:
            assert now.constraint is not None  # without one, any value is allowed
            raw = _inverse(_nearest_allowed(value, now.constraint), now.constraint)
            effects.remarks.append(
                f"{join_path(path, key).replace('raw_', '')} was {_text(value)}, which the new constraint "
                f"{now.constraint!r} does not allow. It is now {_text(now.constraint.transform(raw))}, so "
                "fit the model again."
            )
        now.raw.detach().copy_(raw)


class _Saved(NamedTuple):
    """A hyperparameter as it was before the override."""

    raw: Tensor
    value: Tensor
    was_allowed: bool  # a constraint without a transform does not hold the value within its bounds

    @classmethod
    def of(cls, parameter: Hyperparameter) -> "_Saved":
        return cls(parameter.raw.detach().clone(), parameter.value(), _is_allowed(parameter))

    def is_misread_by(self, now: Hyperparameter) -> bool:
        """Tell whether a parameter has the saved raw value, which now means another or a forbidden value."""
        if not torch.equal(now.raw, self.raw.to(now.raw)):
            return False
        coarser = max(torch.finfo(self.raw.dtype).eps, torch.finfo(now.raw.dtype).eps)
        rounding = 0 if self.raw.dtype == now.raw.dtype else 8 * coarser
        has_moved = not torch.allclose(now.value().to(self.value), self.value, rounding, 0, equal_nan=True)
        return has_moved or (self.was_allowed and not _is_allowed(now))


def _has_values(raw: nn.Parameter) -> bool:
    return raw.is_floating_point() and not raw.is_meta and not nn.parameter.is_lazy(raw)


def _is_allowed(parameter: Hyperparameter) -> bool:
    return parameter.constraint is None or parameter.constraint.check(parameter.value())


def _nearest_allowed(value: Tensor, constraint: Interval) -> Tensor:
    """Move the elements that lie outside the bounds just inside. At a bound the raw value is infinite."""
    lower, upper = constraint.lower_bound.to(value), constraint.upper_bound.to(value)

    def margin(bound: Tensor) -> Tensor:
        return _MARGIN * torch.minimum(upper - lower, torch.where(bound == 0, 1, bound.abs()))

    value = torch.where(value <= lower, lower + margin(lower), value)
    return torch.where(value >= upper, upper - margin(upper), value)


def _text(value: Tensor) -> str:
    numbers = [f"{number:.3g}" for number in value.flatten()[:8].tolist()]
    if value.numel() == 1:
        return numbers[0]
    return f"[{', '.join(numbers)}{', …' if value.numel() > len(numbers) else ''}]"
