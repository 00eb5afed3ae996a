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

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from graphser._core.reconcile.builder import Builder
from graphser._core.restore.made import Made
from graphser._core.state import RECORDING, modules_in, own_tensors, state_with_slots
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


def needs_other_run(kept: list[Any], builder: Builder) -> bool:
    """Tell whether what the patches keep includes a module, or a tensor that has saved values."""
    saved = {id(each.tensor) for each in _saved_tensors(builder)} if kept else set()
    return any(isinstance(each, nn.Module) or id(each) in saved for each in kept)


def adopt(builder: Builder, other_run: Builder | None, made: Made) -> None:
    """Fill in `made.instances` and the fields that go with it. Without `other_run`, no child is adopted."""
    plan = builder.plan
    made.instances = {name: builder.instances[name] for name in plan.held if name in builder.instances}
    made.borrowed = {id(each): each for each in _with_tensors(builder.resources.given_modules)}
    if other_run is None:
        return
    in_other_run = {id(each) for each in _held_by(other_run)}
    made.borrowed |= {id(each): each for each in _held_by(builder) if id(each) in in_other_run}
    for name in plan.held:
        module = builder.modules.get(name)
        if module is not None and name not in made.instances and id(module) not in made.borrowed:
            made.instances[name] = module
            if builder.makers[name] in plan.overrides and RECORDING in vars(module):
                made.calls[name] = vars(module)[RECORDING].call
    taken = set(made.borrowed)
    for name, key, ref, tensor in _saved_tensors(builder):
        is_replaced = name in made.patches and key in made.patches[name].replaced
        if not is_replaced and id(tensor) not in taken and ref not in made.tensors:
            taken.add(id(tensor))
            made.tensors[ref] = tensor


def _held_by(builder: Builder) -> list[Any]:
    """List the modules and tensors that a run's nodes hold."""
    states = [state_with_slots(module) for module in builder.modules.values()]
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
