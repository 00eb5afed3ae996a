"""Finds the models in a loaded file that a rewrite works on, and who else would notice a change to them."""

import gc
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from graphser._core import RECORDING, TABLES, join_path, modules_in, objects_in
from graphser.errors import RestoreError, suggest
from graphser.network.example_runs import as_arguments
from graphser.transforms.patterns import Index, lies_in

_MEMBERS = nn.Module, nn.Parameter
_NOT_ENTERED = type, types.ModuleType, Optimizer  # the last is kept in step with a rewrite


class Target(NamedTuple):
    """Holds a model that is to be rewritten."""

    name: str
    model: nn.Module
    example: tuple[Any, ...] | None  # the arguments of one call, if `example_inputs` was given


def find_targets(index: Index, example_inputs: Any, is_relevant: Callable[[nn.Module], bool]) -> list[Target]:
    """List the models to rewrite, each with its example.

    Args:
        index: The loaded object.
        example_inputs: The option. A dict names the models, and gives each its own example. Anything else is
            the example for each outermost module that holds a relevant layer.
        is_relevant: Tells whether the rewrite bears on a layer.
    """
    if isinstance(example_inputs, Mapping):
        for name in example_inputs:
            if not isinstance(index.named.get(name), nn.Module):
                raise RestoreError(f"example_inputs: {name!r} is no module. {suggest(name, index.modules)}")
        return [Target(name, index.named[name], as_arguments(each)) for name, each in example_inputs.items()]

    targets = []
    for name, model in _outermost_modules(index).items():
        if any(map(is_relevant, model.modules())):
            example = None if example_inputs is None else as_arguments(example_inputs)
            targets.append(Target(name, model, example))
    return targets


def _outermost_modules(index: Index) -> dict[str, nn.Module]:
    """Return the modules that are no other's child, by name. The first counts even if another holds it."""
    found = {}
    for position, (name, module) in enumerate(index.modules.items()):
        is_child = position > 0 and id(module) in index.parents
        is_inside_attribute = "#" in name  # such as a list that some module holds
        if not is_child and not is_inside_attribute:
            found[name] = module
    return found


def holders_outside(index: Index, targets: list[Target]) -> dict[int, list[str]]:
    """Return who would see a change to a module or parameter, by its id, apart from the targets.

    These are names outside the targets: further names of the thing itself, and the names of the modules and
    of the checkpoint's entries that refer to it in any way.
    """
    target_ids = {id(target.model) for target in targets}
    target_names = [name for name, member in index.named.items() if id(member) in target_ids]
    holders = defaultdict(list)
    for name, member in index.named.items():
        if any(lies_in(name, target_name) for target_name in target_names):
            continue
        holders[id(member)].append(name)
        if isinstance(member, nn.Module):
            attributes = [value for key, value in vars(member).items() if key not in (*TABLES, RECORDING)]
            for held in (*member.children(), *_with_descendants(_members_reached(attributes))):
                holders[id(held)].append(name)

    for name, helpers in _helpers_by_entry(index).items():
        for member in _members_reached(helpers):
            within = _with_descendants([member])
            if target_ids.isdisjoint(map(id, within)):  # a helper of a whole target is meant to follow it
                for held in within:
                    holders[id(held)].append(name)
    return dict(holders)


def _helpers_by_entry(index: Index) -> dict[str, list[Any]]:
    """Return what each entry of a checkpoint holds beside modules and parameters, such as a bound method."""
    root = index.root
    if isinstance(root, _MEMBERS):
        return {}
    if not isinstance(root, dict | list | tuple):  # such as a dataclass
        return {index.prefix or type(root).__name__: [root]}
    entries = root.items() if isinstance(root, dict) else enumerate(root)
    return {
        join_path(index.prefix, key): [each for each in objects_in(entry) if not isinstance(each, _MEMBERS)]
        for key, entry in entries
    }


def _members_reached(values: list[Any]) -> list[nn.Module | nn.Parameter]:
    """List the modules and parameters that values lead to: by objects, methods, partials or closures."""
    members = []
    seen = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, _MEMBERS):
            members.append(value)
        elif isinstance(value, types.FunctionType):  # its globals are no part of the file
            pending += [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        elif _is_other_method_of_module(value):  # it may call the layers otherwise than `forward` does
            pending += [value.__self__, *value.__self__.children()]
        elif type(value) is weakref.ref:
            pending.append(value())
        elif not isinstance(value, _NOT_ENTERED):
            pending += gc.get_referents(value)
    return members


def _is_other_method_of_module(value: Any) -> bool:
    """Tell whether a value is a module's bound method, other than the two that run its `forward`."""
    if not isinstance(value, types.MethodType) or not isinstance(value.__self__, nn.Module):
        return False
    return value not in (value.__self__.forward, value.__self__.__call__)


def _with_descendants(members: list[nn.Module | nn.Parameter]) -> list[Any]:
    return [*members, *modules_in(members)]
