"""Finds the models in a loaded file that a rewrite works on, and who else would notice a change to them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

from graphser._core import RECORDING, TABLES, modules_in
from graphser.errors import RestoreError, suggest
from graphser.network.example_runs import as_arguments
from graphser.transforms.patterns import Index, lies_in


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

    These are names outside the targets: further names of the thing itself, and of modules that refer to it.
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
            for module in (*member.children(), *modules_in(attributes)):
                holders[id(module)].append(name)
    return dict(holders)
