"""Decides which of the objects that constructors made become the model's own.

A patch may refer to a child or a weight that its constructor made, as a new closure over `self.fc` does.
For that reference to be right, that very child must get the saved state. But a constructor may also hand
out a global, which is not ours to fill. Only a second run tells the two apart: a global is in both.
"""

import gc
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from graphser._core.reconcile.builder import Builder
from graphser._core.restore.made import Made
from graphser._core.state import RECORDING, join_path, members, modules_in, own_tensors, state_with_slots
from graphser.errors import RestoreError
from graphser.graph import TensorRef
from graphser.graph.terms import ATOMS

_NOT_ENTERED = type, types.ModuleType, types.CodeType, Tensor, RemovableHandle


def reached_from(values: list[Any], builder: Builder) -> list[Any]:
    """List the modules, tensors and hook handles that values refer to, without entering any node."""
    if not values:
        return []
    nodes = {id(module) for module in builder.modules.values()}
    seen = {id(instance) for instance in builder.instances.values()}  # these are the model's in any case
    found = []
    pending = list(values)
    while pending:
        value = pending.pop()
        kind = type(value)
        if kind in ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(kind, nn.Module | Tensor | RemovableHandle):
            found.append(value)
        is_namespace = kind is dict and ("__builtins__" in value or "__build_class__" in value)
        if kind is weakref.ref:
            pending.append(value())
        elif not (issubclass(kind, _NOT_ENTERED) or is_namespace or id(value) in nodes):
            pending += gc.get_referents(value)
    return found


def may_hold_globals(kept: list[Any], builder: Builder) -> bool:
    """Tell whether what the patches keep includes a module, or a tensor that has saved values."""
    saved = {id(each.tensor) for each in _saved_tensors(builder)} if kept else set()
    return any(isinstance(each, nn.Module) or id(each) in saved for each in kept)


def adopt(builder: Builder, other_run: Builder | None, kept: list[Any], made: Made) -> None:
    """Fill in `made.instances` and the fields that go with it, and let go of all else that was made."""
    plan = builder.plan
    made.instances = {name: builder.instances[name] for name in plan.held if name in builder.instances}
    made.borrowed = {id(each): each for each in _with_tensors(builder.resources.given_modules)}
    held = _held_by(builder)
    if other_run is not None:  # otherwise no patch refers to a child
        in_other_run = {id(each) for each in _held_by(other_run)}
        made.borrowed |= {id(each): each for each in held if id(each) in in_other_run}
        _adopt_children(builder, made)
        _adopt_tensors(builder, made)
        _refuse_stale_parameters(builder, kept, made)

    # A constructor may have initialised a layer that lives outside it, and that a live model is using.
    new = {id(each) for each in kept} - {id(tensor) for tensor in made.tensors.values()}
    builder.resources.writes.undo([each for each in held if isinstance(each, Tensor) and id(each) not in new])

    # Free the memory, before the saved tensors are read.
    for instance in made.instances.values():
        object.__setattr__(instance, "__dict__", {})
    for tensor in made.tensors.values():
        if type(tensor) in (Tensor, nn.Parameter) and tensor.is_leaf and tensor.layout is torch.strided:
            tensor.data = tensor.new_empty(0)


def _adopt_children(builder: Builder, made: Made) -> None:
    for name in builder.plan.held:
        module = builder.modules.get(name)
        if module is not None and name not in made.instances and id(module) not in made.borrowed:
            made.instances[name] = module
            if name in builder.put_in_by_user:
                made.calls.update({name: None} if name in made.patches else {})  # no call describes it now
            elif builder.makers[name] in builder.plan.overrides and RECORDING in vars(module):
                made.calls[name] = vars(module)[RECORDING].call


def _adopt_tensors(builder: Builder, made: Made) -> None:
    taken = set(made.borrowed)
    for name, key, ref, tensor in _saved_tensors(builder):
        is_replaced = name in made.patches and key in made.patches[name].replaced
        if not is_replaced and id(tensor) not in taken and ref not in made.tensors:
            taken.add(id(tensor))
            made.tensors[ref] = tensor


def _refuse_stale_parameters(builder: Builder, kept: list[Any], made: Made) -> None:
    """Refuse a patch that refers to a weight which is discarded, and so would keep its random values.

    That happens for a layer that cannot be paired with its node, since it lies in a plain list or the
    user has replaced it.
    """
    settled = {*made.borrowed, *map(id, made.tensors.values())}
    unsettled = {id(each) for each in kept if isinstance(each, nn.Parameter)} - settled
    if not unsettled:
        return
    nodes = {id(module) for module in builder.modules.values()}
    discarded = []
    for name in builder.plan.held:
        state = state_with_slots(builder.modules[name]) if name in builder.modules else {}
        patched = made.patches[name].added | made.patches[name].replaced if name in made.patches else {}
        values = [place.get(state) for member, place in members(state).items() if member not in patched]
        unpaired = modules_in([value for value in values if id(value) not in nodes])
        discarded += _with_tensors([module for module in unpaired if id(module) not in nodes])
    stale = unsettled.intersection(map(id, discarded))
    for name, patch in made.patches.items() if stale else ():
        kept_values = {
            member: each.value for member, each in (patch.added | patch.replaced).items()
        } | patch.fallbacks
        for member, value in kept_values.items():
            if not stale.isdisjoint(map(id, reached_from([value], builder))):
                raise RestoreError(
                    f"{join_path(name, member)} has to come from its constructor, where it refers to a layer "
                    "that would not have the saved weights: one in a plain list or dict, or one that was "
                    "replaced later. Load the file with the code and the arguments that saved it."
                )


def _held_by(builder: Builder) -> list[Any]:
    """List the modules and tensors that a run's nodes hold."""
    states = [state_with_slots(module) for module in builder.modules.values()]  # for layers in plain lists
    return _with_tensors(modules_in([list(builder.modules.values()), states]))


def _with_tensors(modules: list[Any]) -> list[Any]:
    return [*modules, *(tensor for module in modules for tensor in own_tensors(module))]


class _SavedTensor(NamedTuple):
    node: str
    key: str
    ref: TensorRef
    tensor: Tensor  # what a constructor made in its place


def _saved_tensors(builder: Builder) -> Iterator[_SavedTensor]:
    for name in builder.plan.held:
        node = builder.plan.graph.nodes[name]
        state = vars(builder.modules[name]) if name in builder.modules else {}
        for table, terms in (("_parameters", node.parameters), ("_buffers", node.buffers)):
            for key, tensor in state.get(table, {}).items():
                if tensor is not None and type(terms.get(key)) is TensorRef:
                    yield _SavedTensor(name, key, terms[key], tensor)
