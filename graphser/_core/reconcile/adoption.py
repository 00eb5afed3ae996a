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

from graphser._core.reconcile.constructor_run import ConstructorRun
from graphser._core.restore.construction import Construction
from graphser._core.state import RECORDING, join_path, members, modules_in, own_tensors, state_with_slots
from graphser.errors import RestoreError
from graphser.graph import TensorRef
from graphser.graph.terms import ATOMS

_NOT_ENTERED = type, types.ModuleType, types.CodeType, Tensor, RemovableHandle


def reached_from(values: list[Any], run: ConstructorRun) -> list[Any]:
    """List the modules, tensors and hook handles that values refer to, without entering any node."""
    if not values:
        return []
    nodes = {id(module) for module in run.modules.values()}
    seen = {id(instance) for instance in run.instances.values()}  # these are the model's in any case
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


def may_hold_globals(kept: list[Any], run: ConstructorRun) -> bool:
    """Tell whether what the patches keep includes a module, or a tensor that has saved values."""
    saved = {id(each.tensor) for each in _saved_tensors(run)} if kept else set()
    return any(isinstance(each, nn.Module) or id(each) in saved for each in kept)


def adopt(
    run: ConstructorRun, reference_run: ConstructorRun | None, kept: list[Any], made: Construction
) -> None:
    """Fill in `made.instances` and the fields that go with it, and let go of all else that was made."""
    plan = run.plan
    made.instances = {name: run.instances[name] for name in plan.held if name in run.instances}
    made.borrowed = {id(each): each for each in _with_tensors(run.shared.given_modules)}
    ours = _modules_and_tensors_of(run)
    if reference_run is not None:  # otherwise no patch refers to a child
        in_reference_run = {id(each) for each in _modules_and_tensors_of(reference_run)}
        made.borrowed |= {id(each): each for each in ours if id(each) in in_reference_run}
        _adopt_children(run, made)
        _adopt_tensors(run, made)
        _refuse_stale_parameters(run, kept, made)

    # A constructor may have initialised a layer that lives outside it, and that a live model is using.
    new = {id(each) for each in kept} - {id(tensor) for tensor in made.tensors.values()}
    run.shared.writes.undo([each for each in ours if isinstance(each, Tensor) and id(each) not in new])

    # Free the memory, before the saved tensors are read.
    for instance in made.instances.values():
        object.__setattr__(instance, "__dict__", {})
    for tensor in made.tensors.values():
        if type(tensor) in (Tensor, nn.Parameter) and tensor.is_leaf and tensor.layout is torch.strided:
            tensor.data = tensor.new_empty(0)


def _adopt_children(run: ConstructorRun, made: Construction) -> None:
    for name in run.plan.held:
        module = run.modules.get(name)
        if module is not None and name not in made.instances and id(module) not in made.borrowed:
            made.instances[name] = module
            if name in run.put_in_by_user:
                if name in made.patches:
                    made.calls[name] = None  # no call describes it any longer
            elif run.makers[name] in run.plan.overrides and RECORDING in vars(module):
                made.calls[name] = vars(module)[RECORDING].call


def _adopt_tensors(run: ConstructorRun, made: Construction) -> None:
    taken = set(made.borrowed)
    for name, key, ref, tensor in _saved_tensors(run):
        if key not in made.replaced(name) and id(tensor) not in taken and ref not in made.tensors:
            taken.add(id(tensor))
            made.tensors[ref] = tensor


def _refuse_stale_parameters(run: ConstructorRun, kept: list[Any], made: Construction) -> None:
    """Refuse a patch that refers to a weight which is discarded, and so would keep its random values.

    That happens for a layer that cannot be paired with its node, since the user has replaced it or it
    lies deep within other values.
    """
    settled = {*made.borrowed, *map(id, made.tensors.values())}
    unsettled = {id(each) for each in kept if isinstance(each, nn.Parameter)} - settled
    if not unsettled:
        return
    nodes = {id(module) for module in run.modules.values()}
    discarded = []
    for name in run.plan.held:
        state = state_with_slots(run.modules[name]) if name in run.modules else {}
        patched = made.patches[name].kept() if name in made.patches else {}
        values = [place.get(state) for member, place in members(state).items() if member not in patched]
        unpaired = modules_in([value for value in values if id(value) not in nodes])
        discarded += _with_tensors([module for module in unpaired if id(module) not in nodes])
    stale = unsettled.intersection(map(id, discarded))
    if not stale:
        return
    for name, patch in made.patches.items():
        for member, value in patch.kept().items():
            if not stale.isdisjoint(map(id, reached_from([value], run))):
                raise RestoreError(
                    f"{join_path(name, member)} has to come from its constructor, where it refers to a layer "
                    "that would not have the saved weights: one that was replaced later, or that lies deep "
                    "within other values. Load the file with the code and the arguments that saved it."
                )


def _modules_and_tensors_of(run: ConstructorRun) -> list[Any]:
    """List the modules and tensors that a run's nodes hold."""
    states = [state_with_slots(module) for module in run.modules.values()]  # for layers in plain lists
    return _with_tensors(modules_in([list(run.modules.values()), states]))


def _with_tensors(modules: list[Any]) -> list[Any]:
    return [*modules, *(tensor for module in modules for tensor in own_tensors(module))]


class _SavedTensor(NamedTuple):
    node: str
    key: str
    ref: TensorRef
    tensor: Tensor  # what a constructor made in its place


def _saved_tensors(run: ConstructorRun) -> Iterator[_SavedTensor]:
    for name in run.plan.held:
        node = run.plan.graph.nodes[name]
        state = vars(run.modules[name]) if name in run.modules else {}
        for table, terms in (("_parameters", node.parameters), ("_buffers", node.buffers)):
            for key, tensor in state.get(table, {}).items():
                if tensor is not None and type(terms.get(key)) is TensorRef:
                    yield _SavedTensor(name, key, terms[key], tensor)
