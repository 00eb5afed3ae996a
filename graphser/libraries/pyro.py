"""Pyro: its optimizers, which keep one torch optimizer for each tensor of the parameter store."""

import functools
import inspect
from typing import Any

from pyro.optim import PyroOptim
from pyro.optim.adagrad_rmsprop import AdagradRMSProp
from pyro.optim.clipped_adam import ClippedAdam
from pyro.optim.dct_adam import DCTAdam

from graphser.libraries.rules import infers, on_load, on_save
from graphser.libraries.torch import optim

infers(AdagradRMSProp, ClippedAdam, DCTAdam)(optim.optimizer_call)


@on_save(PyroOptim)
def prepare(owner: PyroOptim, state: dict[str, Any]) -> None:
    state["grad_clip"] = {tensor: _as_partial(owner, clip) for tensor, clip in state["grad_clip"].items()}
    waiting = [each.get("optimizer", each) for each in state["_state_waiting_to_be_consumed"].values()]
    optim.pin(state, [counter for each in waiting for counter in optim.counters(each.get("state", {}))])


def _as_partial(owner: PyroOptim, clip: Any) -> Any:
    """Pyro's closure would tie the file to the source of this release."""
    limits = (
        inspect.getclosurevars(clip).nonlocals.get("grad_clip_args") if inspect.isfunction(clip) else None
    )
    return functools.partial(owner._clip_grad, **limits) if limits else clip


@on_load(PyroOptim)
def claim_optimizers(owner: PyroOptim) -> None:
    optim.unpin(owner)
    for each in owner.optim_objs.values():
        optim.MANAGED.add(getattr(each, "optimizer", each))
