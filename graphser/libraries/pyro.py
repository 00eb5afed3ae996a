"""Pyro: its optimizers, which keep a torch optimizer for each tensor, and the classes `PyroModule[...]`."""

import functools
import inspect
from typing import Any

from pyro.infer.autoguide import AutoGuide
from pyro.nn import PyroModule
from pyro.optim import PyroOptim
from pyro.optim.adagrad_rmsprop import AdagradRMSProp
from pyro.optim.clipped_adam import ClippedAdam
from pyro.optim.dct_adam import DCTAdam
from pyro.poutine.messenger import _bound_partial

from graphser.libraries.torch import optim
from graphser.rules import infers, on_load, on_save, reduces, replace_pickling, stored_as

infers(AdagradRMSProp, ClippedAdam, DCTAdam)(optim.optimizer_call)
replace_pickling(PyroModule, AutoGuide)  # which edit the live module, and drop a guide's model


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


@reduces(_bound_partial)
def keep_slot(partial: _bound_partial) -> tuple[Any, ...]:
    """It keeps its argument in a slot, which `partial.__reduce__` overlooks."""
    function = vars(functools.partial)["func"].__get__(partial)  # which the slot hides
    return type(partial), (partial.func,), (function, partial.args, partial.keywords, vars(partial))


class Mixin:
    """Stored in a module whose class is `PyroModule[Base]`, which has no name. Files name this class."""

    def __init__(self, module: Any) -> None:
        self.module = module


def _is_mixed(cls: type) -> bool:
    return cls in type(PyroModule)._pyro_mixin_cache.values()


@stored_as(PyroModule)
def class_before_mixing(cls: type) -> type:
    if not _is_mixed(cls):
        return cls
    replace_pickling(cls)
    infers(cls)(lambda module: None)  # reading a weight would draw it from its prior
    return cls.__bases__[0]


@on_save(PyroModule)
def note_mixin(module: PyroModule, state: dict[str, Any]) -> None:
    if _is_mixed(type(module)):
        state["_graphser_mixin"] = Mixin(module)


@on_load(Mixin)
def mix_again(note: Mixin) -> None:
    del vars(note.module)["_graphser_mixin"]
    note.module.__class__ = PyroModule[type(note.module)]
