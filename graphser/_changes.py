"""Applies the options that change a model, after a load or in `apply`, in their order."""

from collections.abc import Iterator, KeysView, ValuesView
from numbers import Integral
from typing import Any

from torch import nn

from graphser._core import Restored, Walker, clear_caches, descendants, objects_in
from graphser._terminal import warn
from graphser.errors import GraphserError, RestoreError
from graphser.graph.graph import outermost
from graphser.options import LoadOptions, changes_the_model
from graphser.rules import rules_for
from graphser.transforms import batchnorm, freezing, optimizers
from graphser.transforms.patterns import Index, lies_in


def apply_changes(restored: Restored, options: LoadOptions) -> Any:
    """Freeze, unlock, set batch-norm modes and rewrite, keep optimizers in step, and return the root."""
    if restored.root_node:
        restored = _named_from(restored.root_node, restored)
    root, find_tops, prefix, saved_parameters, _root_node = restored
    has_changes = changes_the_model(options)
    if not (has_changes or saved_parameters):
        return root
    tops = find_tops()
    options = {**options, "freeze": _plain(options.get("freeze")), "unlock": _plain(options.get("unlock"))}
    try:
        index = Index(root, tops, prefix)
        if not index.modules:
            options = _without_idle_options(index, options)
        sync = None
        if found := optimizers.among(tops):
            sync = optimizers.OptimizerSync(found, tops, index, saved_parameters, options["unlock"])
        if has_changes:
            _change(index, options)
        if sync is not None:
            sync.update(Index(root, tops, prefix))
    except GraphserError:
        raise
    except Exception as error:
        raise RestoreError(
            f"Applying the options to the model failed with {error!r}. Look at what it holds without them."
        ) from error
    return root


def _named_from(root_node: str, restored: Restored) -> Restored:
    """Give the names of a load of one node as that node's own `named_modules()` has them."""

    def relative(name: str) -> str:
        if lies_in(name, root_node):
            return name.removeprefix(root_node).removeprefix(".")
        return f"#{name}"  # it lies elsewhere in the file, and the node refers to it

    return restored._replace(
        find_tops=lambda: {relative(name): top for name, top in restored.find_tops().items()},
        saved_parameters={relative(name): saved for name, saved in restored.saved_parameters.items()},
    )


def as_restored(obj: Any) -> Restored:
    """Describe a live object as a load would have, with its modules and optimizers under the same names."""
    walker = Walker.for_viewing()
    graph = walker.walk(obj)
    tops = {name: walker.objects[name] for name in outermost(graph)}
    # An optimizer inside a further object, as in Pyro, is that object's to manage, unless it is a scheduler.
    items = objects_in([obj, getattr(obj, "__dict__", None)])
    given = {id(each) for item in items for each in (item, getattr(item, "optimizer", None))}
    ours = {name: top for name, top in tops.items() if isinstance(top, nn.Module) or id(top) in given}
    return Restored(root=obj, find_tops=lambda: ours, prefix="", saved_parameters={})


def _without_idle_options(index: Index, options: LoadOptions) -> LoadOptions:
    """Where there is no module, warn of the options that have nothing to act on, and take them out."""
    has_loose_parameters = bool(index.named)
    unset: LoadOptions = {"batchnorm": None}
    if not has_loose_parameters:
        unset = {"freeze": None, "unlock": None, "batchnorm": None}
    if idle := [key for key in unset if options.get(key) not in (None, False)]:
        warn(
            f"There is no module here, so {' and '.join(idle)} had no effect. If these are only weights, "
            "fill a model with graphser.load_into, and give the options to graphser.apply."
        )
    return options | unset


def _change(index: Index, options: LoadOptions) -> None:
    modes = batchnorm.choose(index, options.get("batchnorm"))
    decisions = freezing.decide(index, options["freeze"], options["unlock"])
    folded = [name for name, mode in modes.items() if mode == "fold"]
    if folded and options.get("example_inputs") is None:
        raise RestoreError(
            'batchnorm="fold" runs the model once, so it needs example_inputs=(x,). '
            "Only load and rebuild take those."
        )
    # Up to here nothing has changed, so a mistake in the options leaves a live model as it was.
    _drop_state_around({id(index.modules[name]) for name, mode in modes.items() if mode == "remove"}, index)
    batchnorm.apply(index, modes)
    freezing.apply(decisions)
    batchnorm.apply(index, {name: mode for name, mode in modes.items() if mode == "const"})  # outranks unlock
    batchnorm.follow(index, decisions, modes)
    # The rewrites are imported late, since most loads need none of them.
    if folded:
        from graphser.rewrite.fold import fold

        fold(index, folded, options.get("example_inputs"))
    if options.get("dense"):
        from graphser.rewrite.dense import make_dense

        make_dense(index, options.get("example_inputs"))
    clear_caches(index.modules.values())


def _drop_state_around(changed_ids: set[int], index: Index) -> None:
    """Have each module around these, whose outputs change, drop what held only for the old outputs."""
    for module in index.modules.values() if changed_ids else ():
        rules = rules_for(type(module)).on_new_values
        if rules and not changed_ids.isdisjoint(map(id, descendants(module))):
            for rule in rules:
                rule(module)


def _plain(option: Any) -> Any:
    """Accept patterns from a generator or a dict's keys, and a count from NumPy."""
    if isinstance(option, Integral) and not isinstance(option, bool):
        return int(option)
    return list(option) if isinstance(option, Iterator | KeysView | ValuesView) else option
