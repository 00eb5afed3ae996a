"""Readers for the habits that GPyTorch's constructors share."""

import functools
from typing import Any

import numpy as np
import torch
from torch import nn

from graphser.libraries.torch import signatures
from graphser.libraries.torch.signatures import DEFAULT, Reader, held


def child(*names: str) -> Reader:
    """The first of these children that exists, or None."""

    def read(module: nn.Module) -> nn.Module | None:
        for name in names:
            if name in module._modules:
                return module._modules[name]
        return None

    return read


def _prior_or_constraint(name: str) -> Reader | None:
    if name.endswith("_prior"):
        return child(name)
    return child(f"raw_{name}") if name.endswith("_constraint") else None


reads = functools.partial(signatures.reads, convention=_prior_or_constraint)


def size(name: str, axis: int) -> Reader:
    """One dimension of a tensor."""
    return lambda module: held(module, name).shape[axis]


def batch_of(name: str, event_dims: int = 1) -> Reader:
    """The leading dimensions of a tensor."""
    return lambda module: held(module, name).shape[:-event_dims] or DEFAULT


def number(value: Any) -> Any:
    """A scalar tensor as the number that its user typed: 0.1, not 0.10000000149. Other values stay."""
    if type(value) is not torch.Tensor or value.ndim or value.is_meta or not value.is_floating_point():
        return value
    exact = value.item()
    with np.errstate(over="ignore"):
        single = np.float32(exact)
    return float(str(single)) if float(single) == exact else value


def number_at(name: str) -> Reader:
    return lambda module: number(held(module, name))


def children_of(name: str) -> Reader:
    """The members of a `ModuleList`."""

    def read(module: nn.Module) -> list[nn.Module]:
        return list(held(module, name)._modules.values())

    return read
