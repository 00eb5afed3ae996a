"""Finds what the models that are rewritten have in common with the rest of the file."""

from collections import defaultdict
from collections.abc import Iterable

from torch import nn

from graphser._core import RECORDING, TABLES, modules_in
from graphser.transforms.patterns import Index


def holders_outside(index: Index, models: Iterable[nn.Module]) -> dict[int, list[str]]:
    """Return who else would see a change to a module or parameter, by its id.

    These are names of things outside `models`: its own further names, and those of modules that refer to it.
    """
    model_ids = set(map(id, models))
    model_names = [name for name, member in index.named.items() if id(member) in model_ids]
    holders = defaultdict(list)
    for name, member in index.named.items():
        if any(lies_in(name, model_name) for model_name in model_names):
            continue
        holders[id(member)].append(name)
        if isinstance(member, nn.Module):
            attributes = [value for key, value in vars(member).items() if key not in (*TABLES, RECORDING)]
            for module in (*member.children(), *modules_in(attributes)):
                holders[id(module)].append(name)
    return dict(holders)


def lies_in(name: str, outer: str) -> bool:
    """Tell whether a name is that of a module, or of something under it."""
    return not outer or name == outer or name.startswith((f"{outer}.", f"{outer}#"))
