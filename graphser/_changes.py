"""Applies the restore options that change a model, in order."""

from collections.abc import Iterator, KeysView, ValuesView
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from graphser.errors import GraphserError, RestoreError
from graphser.rules import rules_for
from graphser.transforms import batchnorm, freezing, optimizers
from graphser.transforms.patterns import Index


def _plain(option: Any) -> Any:
    """Patterns may come from a generator or a dict's keys, and a count from NumPy."""
    if isinstance(option, Integral) and not isinstance(option, bool):
        return int(option)
    return list(option) if isinstance(option, Iterator | KeysView | ValuesView) else option


@dataclass
class Changes:
    freeze: Any = None
    unlock: Any = None
    batchnorm: Any = None
    dense: bool = False
    example_inputs: Any = None

    def __post_init__(self) -> None:
        self.freeze, self.unlock = _plain(self.freeze), _plain(self.unlock)

    def __bool__(self) -> bool:
        return self.dense or any(option is not None for option in (self.freeze, self.unlock, self.batchnorm))


def transform(root: Any, tops: dict[str, Any], prefix: str, saved: dict[str, Any], changes: Changes) -> Any:
    """Change a loaded object and return it. `tops` are its outermost modules and optimizers, by name."""
    try:
        if not (changes or saved) or not (found := optimizers.among(tops)):
            return _change(root, tops, prefix, changes)
        sync = optimizers.OptimizerSync(found, tops, Index(root, tops, prefix), saved, changes.unlock)
        root = _change(root, tops, prefix, changes)
        sync.update(Index(root, tops, prefix))
        return root
    except GraphserError:
        raise
    except Exception as error:
        raise RestoreError(
            f"Applying the options to the loaded model failed with {error!r}. Load it without them to see "
            "what it holds."
        ) from error


def _change(root: Any, tops: dict[str, Any], prefix: str, changes: Changes) -> Any:
    if not changes:
        return root
    index = Index(root, tops, prefix)
    modes = batchnorm.choose(index, changes.batchnorm)
    decisions = freezing.decide(index, changes.freeze, changes.unlock)
    batchnorm.apply(index, modes)
    freezing.apply(decisions)
    batchnorm.apply(index, {name: mode for name, mode in modes.items() if mode == "const"})  # outranks unlock
    batchnorm.follow(index, decisions, modes)
    if folded := [name for name, mode in modes.items() if mode == "fold"]:
        from graphser.rewrite.fold import fold  # late, as a plain load needs none of this

        fold(index, folded, changes.example_inputs)
    if changes.dense:
        from graphser.rewrite.dense import make_dense

        make_dense(index, changes.example_inputs)
    for module in index.modules.values():
        for rule in rules_for(type(module)).on_change:
            rule(module)
    return root
