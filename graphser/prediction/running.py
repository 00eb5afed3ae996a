"""Does what `predict` and `evaluate` both need around a run: checks, and the switch to eval mode."""

import contextlib
import functools
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from graphser._core import Undo, rules_for
from graphser.errors import GraphserError


class _Mode(NamedTuple):
    module: nn.Module
    training: bool


def require_module(model: object, caller: str) -> None:
    if not isinstance(model, nn.Module):
        raise GraphserError(
            f"{caller} needs a module, not a {type(model).__name__}. From a checkpoint, pass its model entry."
        )


def require_count(name: str, count: Any) -> None:
    if not isinstance(count, numbers.Integral) or count < 1:
        raise GraphserError(f"{name} must be a whole number of at least 1, not {count!r}.")


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Hold a model in eval mode and without gradients. Put each module's own mode back afterwards."""
    # Frozen TorchScript has no mode.
    modes = [_Mode(module, module.training) for module in model.modules() if hasattr(module, "training")]
    with Undo() as undo:
        undo.add(_put_modes_back, modes)
        model.eval()
        with torch.no_grad():
            yield


def _put_modes_back(modes: list[_Mode]) -> None:
    """Switch modules back through `train`, in which classes clear caches or unmerge weights.

    `train` also switches all children. So parents come first in `modes`, and their children after them.
    """
    with Undo() as undo:
        # This runs at the end. A module with two parents may have been switched again by the second.
        undo.add(_set_flags, modes)
        for module, training in modes:  # keep a parent's `train` from reaching the GPs in eval mode
            if not training and _loses_state_in_train_mode(module):
                undo.patch(vars(module), "train", functools.partial(_keep_mode, module))
        for module, training in modes:
            if module.training != training:
                module.train(training)


def _set_flags(modes: list[_Mode]) -> None:
    for module, training in modes:
        module.training = training


def _loses_state_in_train_mode(module: nn.Module) -> bool:
    """Tell whether a module is an exact GP, which loses its conditioning even if switched back at once."""
    has_own_train = "train" in vars(module)  # whoever put that there is in charge of the mode
    return bool(rules_for(type(module)).on_new_values) and not has_own_train


def _keep_mode(module: nn.Module, mode: bool = True) -> nn.Module:
    """Take the place of a module's `train`, and do nothing."""
    return module
