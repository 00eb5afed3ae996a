"""Applies the options of a load that change the model afterwards, in their order."""

from collections.abc import Iterator, KeysView, ValuesView
from numbers import Integral
from typing import Any

from graphser._core import Restored
from graphser.errors import GraphserError, RestoreError
from graphser.options import LoadOptions
from graphser.rules import rules_for
from graphser.transforms import batchnorm, freezing, optimizers
from graphser.transforms.patterns import Index


def apply_changes(restored: Restored, options: LoadOptions) -> Any:
    """Freeze, unlock, set batch-norm modes and rewrite, keep optimizers in step, and return the root."""
    root, tops, prefix, saved_parameters = restored
    has_changes = options.get("dense") or any(
        options.get(key) is not None for key in ("freeze", "unlock", "batchnorm")
    )
    if not (has_changes or saved_parameters):
        return root
    options = {**options, "freeze": _plain(options.get("freeze")), "unlock": _plain(options.get("unlock"))}
    try:
        sync = None
        if found := optimizers.among(tops):
            sync = optimizers.OptimizerSync(
                found, tops, Index(root, tops, prefix), saved_parameters, options["unlock"]
            )
        if has_changes:
            _change(Index(root, tops, prefix), options)
        if sync is not None:
            sync.update(Index(root, tops, prefix))
    except GraphserError:
        raise
    except Exception as error:
        raise RestoreError(
            f"Applying the options to the loaded model failed with {error!r}. Load it without them to see "
            "what it holds."
        ) from error
    return root


def _change(index: Index, options: LoadOptions) -> None:
    modes = batchnorm.choose(index, options.get("batchnorm"))
    decisions = freezing.decide(index, options["freeze"], options["unlock"])
    batchnorm.apply(index, modes)
    freezing.apply(decisions)
    batchnorm.apply(index, {name: mode for name, mode in modes.items() if mode == "const"})  # outranks unlock
    batchnorm.follow(index, decisions, modes)
    # The rewrites are imported late, since most loads need none of them.
    if folded := [name for name, mode in modes.items() if mode == "fold"]:
        from graphser.rewrite.fold import fold

        fold(index, folded, options.get("example_inputs"))
    if options.get("dense"):
        from graphser.rewrite.dense import make_dense

        make_dense(index, options.get("example_inputs"))
    for module in index.modules.values():
        for rule in rules_for(type(module)).on_change:
            rule(module)


def _plain(option: Any) -> Any:
    """Accept patterns from a generator or a dict's keys, and a count from NumPy."""
    if isinstance(option, Integral) and not isinstance(option, bool):
        return int(option)
    return list(option) if isinstance(option, Iterator | KeysView | ValuesView) else option
