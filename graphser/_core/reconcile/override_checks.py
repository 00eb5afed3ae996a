"""Sees to it that each argument of `override=` takes effect, or that the user is told."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from graphser._core.calls import argument_value
from graphser._core.capture.describing import same_value
from graphser._core.names import MISSING
from graphser._core.reconcile.comparison import Comparison
from graphser._core.reconcile.constructor_run import ConstructorRun
from graphser._core.reconcile.edits import is_edited
from graphser._core.registry import Call
from graphser._core.restore.construction import Construction
from graphser._core.restore.plan import Plan
from graphser._core.state import join_path, members, state_with_slots
from graphser.errors import RestoreError


def check_no_override_is_lost(plan: Plan, made: Construction) -> None:
    """Refuse to lose the override of a node because that of a node above it replaces the node."""
    for parent, patch in made.patches.items():
        children = plan.graph.nodes[parent].children
        pointers = [children.get(member) for member in (*patch.replaced, *patch.removed)]
        for child in filter(None, pointers):
            for name in plan.overrides:
                if f"{name}.".startswith(f"{child.target_id}."):
                    raise RestoreError(
                        f"override: {name!r} is also changed by the arguments of a node above it. Load "
                        "with those first, and pass the rest to graphser.rebuild(model, override=...)."
                    )


def check_each_argument(comparison: Comparison, made: Construction) -> None:
    """Note in the findings each new argument that the model does not follow."""
    new = comparison.new
    within_reach = defaultdict(list)  # by node: those that its constructor made or was given
    for node in new.modules:
        for author in new.authors(node):
            within_reach[author].append(node)
    for name in new.plan.overrides:
        if name not in new.calls_before_override:  # it was only an argument, and nothing that ran took it
            made.findings.without_effect.append(f"{name!r} is no part of the model, so nothing follows.")
            continue
        for argument in new.plan.override_arguments(name):
            if remark := _remark(comparison, made, name, argument, within_reach[name]):
                made.findings.without_effect.append(f"{join_path(name, argument)} {remark}")


def _remark(
    comparison: Comparison, made: Construction, name: str, argument: str, nodes: list[str]
) -> str | None:
    """Say what is amiss with one argument of one node, whose constructor has had a hand in `nodes`."""
    if comparison.depends_on(name, argument, nodes):
        return None
    new = comparison.new
    value = new.plan.override_arguments(name)[argument]
    saved_call = Call(*new.calls_before_override[name].recall())
    is_attribute = argument in made.replaced(name)
    saved_value = argument_value(new.plan.class_of(name), saved_call, argument)
    is_as_saved = is_attribute or same_value(value, saved_value)
    # Two equal calls cannot show where the argument goes, so any edit may have been to a member that
    # depends on it. If it is stored as it is, only members with that value are suspects.
    edited = [
        path
        for node in nodes
        if new.makers.get(node) == name
        for path, constructed in _edited_members(new, node, made)
        if not is_attribute or same_value(constructed, value)
    ]
    if edited and (is_as_saved or saved_value is MISSING):
        return (
            "is what the module was built with, so it does not undo later edits. These stay as they were "
            f"saved: {', '.join(edited)}. Override or set them directly."
        )
    if is_as_saved:
        return None
    return (
        "has no effect. Its constructor makes the same with it, but perhaps for initial or random values, "
        "in whose place the saved ones stay."
    )


def _edited_members(new: ConstructorRun, name: str, made: Construction) -> Iterator[tuple[str, Any]]:
    """Yield the path of each member that the file has otherwise than the constructor, with the latter's."""
    node = new.plan.graph.nodes[name]
    state = state_with_slots(new.modules[name])
    replaced = made.replaced(name)
    for member, place in members(state).items():
        constructed = place.get(state)
        if member not in replaced and (
            member in node.deleted or is_edited(new.plan, node, member, constructed)
        ):
            yield join_path(name, member), constructed
