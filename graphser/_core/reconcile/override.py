"""Finds what `override=` changes.

The constructors run three times: with the new arguments, with the saved ones, and with the saved ones
under another seed. A member keeps its saved value where the first two runs agree. The third shows
which differences are mere chance.
"""

from typing import Any

from torch import nn

from graphser._core.reconcile.additions import is_skipped
from graphser._core.reconcile.builder import Builder
from graphser._core.reconcile.comparison import Comparison, Difference
from graphser._core.reconcile.override_checks import check_each_argument, check_no_override_is_lost
from graphser._core.restore.made import Made, MemberOf, TensorSettings
from graphser._core.state import Place, descendants, members, state_with_slots, take_member
from graphser.errors import RestoreError
from graphser.graph import NodeDescriptor, NodePointer
from graphser.graph.graph import within


def note_effects(new: Builder, made: Made) -> Builder:
    """Run the new calls in `new`, and put what they change into the patches. Return the saved calls' run."""
    calls = [name for name in new.plan.held if new.resources.is_compared(name)]
    comparison = Comparison(new, calls)
    left_alone = {name for name in calls if name not in new.plan.overrides and not _follows(name, new, made)}
    for name in new.plan.held:
        if comparison.covers(name) and new.makers.get(name) not in left_alone:
            _note_node(comparison, name, made)
    check_no_override_is_lost(new.plan, made)
    check_each_argument(comparison, made)
    return comparison.old


def _follows(name: str, new: Builder, made: Made) -> bool:
    """Tell whether a node is to follow the override of one of its arguments."""
    node = new.plan.graph.nodes[name]
    if name in new.failures:
        made.findings.without_effect.append(
            f"{name!r} takes an overridden module, but keeps what it had derived from the saved one, "
            f"because its constructor failed with {new.failures.pop(name)}."
        )
        return False
    if node.origin == "recorded":
        return True
    # An inferred call may pass one layer as the template of all, which is not how they were made.
    held = {id(module) for module in descendants(new.modules[name])}
    arguments = [
        term for term in within(new.plan.graph, (node.args, node.kwargs)) if type(term) is NodePointer
    ]
    return all(id(new.modules.get(argument.target_id)) in held for argument in arguments)


def _note_node(comparison: Comparison, name: str, made: Made) -> None:
    plan = comparison.new.plan
    node = plan.graph.nodes[name]
    new_module = comparison.new.modules[name]
    old_module = comparison.old.modules[name]
    new_state = state_with_slots(new_module)
    old_state = state_with_slots(old_module)
    old_places = members(old_state)
    patch = made.patch_of(name, new_module)

    for member, place in members(new_state).items():
        value = place.get(new_state)
        old_value: Any = old_places[member].get(old_state) if member in old_places else None
        difference = comparison.difference(name, member)
        if is_skipped(node, member) or _was_taken_away(node, member, old_value, value):
            continue
        # An attribute with the argument's name gets the new value even if the saved call had it too:
        # the user may have edited it in between.
        is_named = member in plan.changes(name) and place.table not in ("_parameters", "_modules")
        if difference is Difference.CERTAIN or is_named:
            patch.replaced[member] = take_member(new_state, place)
            if isinstance(old_value, dict) and not is_named:
                patch.old_keys[member] = set(old_value)
        elif difference is Difference.SETTINGS:
            patch.settings[member] = TensorSettings(
                dtype=value.dtype if value.dtype != old_value.dtype else None,
                requires_grad=value.requires_grad if value.requires_grad != old_value.requires_grad else None,
            )
        elif difference is Difference.PERHAPS:
            made.findings.undecided.append(MemberOf(name, member))
    patch.removed = [member for member in old_places if member not in patch.order]
    patch.moved = _moved(old_places, members(new_state))
    if getattr(new_module, "training", None) != getattr(old_module, "training", None):
        patch.training = new_module.training
    if not patch.follows_override():
        del made.patches[name]


def _was_taken_away(node: NodeDescriptor, member: str, old_value: Any, value: Any) -> bool:
    """Tell whether a parameter that both calls make is no longer one in the saved model."""
    if not (isinstance(old_value, nn.Parameter) and isinstance(value, nn.Parameter)):
        return False
    if node.parameters.get(member) is not None or nn.parameter.is_lazy(value):
        return False
    is_computed = member in node.attributes or member in node.buffers or "parametrizations" in node.children
    if is_computed and member not in node.parameters and old_value.shape != value.shape:
        raise RestoreError(
            f"override: the {member} of a {node.cls} cannot change its shape, since it is pruned "
            "or parametrized. Load the model as it is, and replace that module."
        )
    return True


def _moved(old: dict[str, Place], new: dict[str, Place]) -> list[str]:
    """List the children and hooks that both calls make, if they run them in another order."""
    ordered = {member for member, place in new.items() if place.table == "_modules" or place.is_hook}
    before = [member for member in old if member in ordered]
    after = [member for member in new if member in ordered and member in old]
    return [] if before == after else after
