"""Step 6 of a load: set properties, give modules their recordings back, and run the libraries' rules.

What only some files need is imported where it is used, which spares the first load of the others.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from graphser._core.expansion import check_expansion_limit, check_fully_stored, is_flat
from graphser._core.registry import clear_caches, rules_for
from graphser._core.restore.assemble import Assembly
from graphser._core.restore.construction import Construction
from graphser._core.state import BLANK, hook_name, is_hook_table, join_path
from graphser._core.trust.checks import check_loaded
from graphser._core.trust.table import is_stock_class
from graphser.errors import RestoreError
from graphser.graph.terms import ATOMS


class Restored(NamedTuple):
    """A loaded object, with what the options that change it need to know."""

    root: Any
    find_tops: Callable[[], dict[str, Any]]  # gives the outermost modules and optimizers, by name
    prefix: str  # the key that `only=` gave, which patterns may leave out
    saved_parameters: dict[str, Any]  # by path; only after an override, which may have replaced some
    root_node: str | None = None  # the node that `only=` named, from which patterns start


def finish(model: Assembly, made: Construction) -> Restored:
    """Make the assembled nodes ready for use, and decode the saved object that holds them."""
    plan = model.plan
    _set_properties(model, made)
    root = model.decoder.decode(plan.part.root)
    check_loaded(model.instances[name] for name in plan.held)
    check_loaded(model.decoder.objects)
    if model.decoder.hook_ids:
        _drop_hooks_registered_again(model)
    if any(node.origin == "recorded" or node.deleted for node in plan.graph.nodes.values()):
        from graphser._core.restore.recordings import restore_recordings

        restore_recordings(model, made)
    for name in reversed(plan.held):
        _run_on_load_rules(model.instances[name])
    for obj in [*model.decoder.objects, *made.merged_holders]:
        _run_on_load_rules(obj)
    if plan.overrides:
        clear_caches(model.instances[name] for name in plan.held)
    if plan.changed_classes or (plan.graph.fingerprints and model.decoder.objects):
        from graphser._core.restore.changed_names import note_changed_names

        note_changed_names(model, made)
    saved_parameters = _saved_parameters(model) if plan.overrides else {}
    find_tops = functools.partial(_tops, model)  # a load without options never needs them
    return Restored(root, find_tops, plan.prefix, saved_parameters, plan.root_node)


def _drop_hooks_registered_again(model: Assembly) -> None:
    """Pickle loses the hooks of tensors and optimizers, so a `__setstate__` may have registered them anew."""
    tables = []
    for obj in [*model.instances.values(), *model.decoder.objects]:
        if isinstance(obj, Tensor):
            tables += [obj._backward_hooks, obj._post_accumulate_grad_hooks]
        elif isinstance(obj, Optimizer):
            tables += [table for key, table in vars(obj).items() if is_hook_table(key, table)]
    saved_ids = set(model.decoder.hook_ids.values())
    for table in filter(None, tables):
        new_names = [hook_name(hook) for hook_id, hook in table.items() if hook_id not in saved_ids]
        for hook_id in [hook_id for hook_id in table if hook_id in saved_ids]:
            if (name := hook_name(table[hook_id])) in new_names:
                new_names.remove(name)
                del table[hook_id]


def _set_properties(model: Assembly, made: Construction) -> None:
    """Pass each attribute through the property or slot that its class now has for it, if it has one."""
    plan = model.plan
    may_have_some = {
        name for name in plan.classes if name in plan.upgraded_classes or not plan.names.is_stock(name)
    }
    if not may_have_some:
        return
    for name in plan.held:
        node = plan.graph.nodes[name]
        if node.cls not in may_have_some:
            continue
        obj = model.instances[name]
        state = vars(obj)
        for key in list(state) if name in made.patches else node.attributes:
            has_setter = hasattr(getattr(type(obj), key, None), "__set__")
            if has_setter and key in state and key not in node.shadowed:
                _set_property(obj, key, state.pop(key), join_path(name, key))


def _set_property(obj: Any, key: str, value: Any, path: str) -> None:
    descriptor = getattr(type(obj), key)
    check_expansion_limit(value, f"the property {key!r}")
    if isinstance(value, Tensor) and not value.is_meta:
        check_fully_stored(value, f"the property {key!r}")
    if not isinstance(descriptor, property) or descriptor.fset:
        descriptor.__set__(obj, value)
        return
    from graphser._core.capture.describing import same_value

    computed = getattr(obj, key)
    if not same_value(computed, value):
        raise RestoreError(
            f"{path} was saved as {value!r}, but is now a read-only property that gives {computed!r}. "
            "Give it a setter, or load the file with the code that saved it."
        )


def _run_on_load_rules(obj: Any) -> None:
    rules = rules_for(type(obj)).on_load
    # A class's own rules go through its attributes, which for a stock class any file may choose.
    if rules:
        state = getattr(obj, "__dict__", {})
        values = map(state.get, state.keys() - BLANK.keys())
        nested = [value for value in values if type(value) not in ATOMS and not is_flat(value)]
        if nested and is_stock_class(type(obj)):
            check_expansion_limit(nested, f"the state of {type(obj).__name__}")
    for rule in rules:
        rule(obj)


def _tops(model: Assembly) -> dict[str, Any]:
    """Return the nodes that are not named after a parent."""
    nodes = model.plan.graph.nodes
    tops = {}
    named_after_parent = set()
    for name in model.plan.held:
        if name not in named_after_parent:
            tops[name] = model.instances[name]
        if children := nodes[name].children:
            prefix = f"{name}." if name else ""
            for key, child in children.items():
                if child is not None and child.target_id == prefix + key:
                    named_after_parent.add(child.target_id)
    return tops


def _saved_parameters(model: Assembly) -> dict[str, Any]:
    return {
        join_path(name, key): model.decoder.decode(term)
        for name in model.plan.held
        for key, term in model.plan.graph.nodes[name].parameters.items()
        if term is not None
    }
