"""Applies the restore options that change a model, in order."""

from dataclasses import dataclass
from typing import Any

from graphser.libraries.rules import rules_for
from graphser.transforms import batchnorm, freezing
from graphser.transforms.patterns import Index


@dataclass(frozen=True)
class Changes:
    freeze: Any = None
    unlock: Any = None
    batchnorm: Any = None
    dense: bool = False
    example_inputs: Any = None

    def __bool__(self) -> bool:
        return self.dense or any(option is not None for option in (self.freeze, self.unlock, self.batchnorm))


def transform(root: Any, tops: dict[str, Any], prefix: str, changes: Changes) -> Any:
    """Change a loaded object and return it. `tops` are its outermost modules and optimizers, by name."""
    if not changes:
        return root
    index = Index(root, tops, prefix)
    modes = batchnorm.choose(index, changes.batchnorm)
    decisions = freezing.decide(index, changes.freeze, changes.unlock)
    batchnorm.apply(index, modes)
    freezing.apply(decisions)
    batchnorm.apply(index, {name: mode for name, mode in modes.items() if mode == "const"})  # outranks unlock
    batchnorm.follow(index, decisions, modes)
    for module in index.modules.values():
        for rule in rules_for(type(module)).on_change:
            rule(module)
    return root
