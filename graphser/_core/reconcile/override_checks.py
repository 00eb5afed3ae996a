"""Sees to it that each argument of `override=` takes effect, or that the user is told."""

from collections.abc import Iterator
from typing import Any

from graphser._core.calls import argument_value
from graphser._core.capture.describing import same_value
from graphser._core.names import MISSING
from graphser._core.reconcile.builder import Builder, Variant
from graphser._core.reconcile.comparison import Comparison, Difference, SharedGenerators, extra_run
from graphser._core.registry import Call
from graphser._core.restore.made import Made
from graphser._core.restore.plan import Plan
from graphser._core.state import join_path, members, state_with_slots
from graphser.errors import RestoreError
from graphser.graph.terms import ATOMS


def check_no_override_is_lost(plan: Plan, made: Made) -> None:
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


def check_each_argument(new: Builder, name: str, made: Made, generators: SharedGenerators) -> None:
    """Note in the findings each of a node's new arguments that the model does not follow."""
    if name not in new.saved_calls:  # no constructor that ran has it as an argument
        made.findings.without_effect.append(f"{name!r} is no part of the model, so nothing follows from it.")
        return
    changes = new.plan.changes(name)
    made_by_it = [node for node, maker in new.makers.items() if maker == name]
    patch = made.patches.get(name)
    saved_call = Call(*new.saved_calls[name].recall())
    for argument, value in changes.items():
        is_attribute = patch is not None and argument in patch.replaced
        saved = argument_value(new.plan.class_of(name), saved_call, argument)
        if same_value(saved, value):
            _note_edits(new, made_by_it, made, argument, value if is_attribute else MISSING)
        elif is_attribute or (len(changes) == 1 and any(node in made.patches for node in made_by_it)):
            continue
        elif not _makes_a_difference(new, name, argument, generators):
            made.findings.without_effect.append(
                f"{join_path(name, argument)} has no effect. Its constructor makes the same with it, but "
                "perhaps for initial or random values, in whose place the saved ones stay."
            )


def _makes_a_difference(new: Builder, name: str, argument: str, generators: SharedGenerators) -> bool:
    """Run a node's constructor with and without one of its new arguments."""
    without = Variant(without=(name, argument))
    runs = []
    for variant in (Variant(), without, without._replace(other_seed=True)):
        if not variant.other_seed:
            generators.rewind()
        runs.append(extra_run(new.resources, variant, [name]))
    comparison = Comparison(*runs)
    if not comparison.covers(name):  # it cannot do without
        return True
    return any(_differs(comparison, node) for node in runs[0].modules if comparison.covers(node))


def _differs(comparison: Comparison, name: str) -> bool:
    modules = comparison.new.modules[name], comparison.old.modules[name]
    after, before = (list(members(state_with_slots(module))) for module in modules)
    if after != before or modules[0].training != modules[1].training:
        return True
    return any(comparison.difference(name, member) is not Difference.NONE for member in after)


def _note_edits(new: Builder, nodes: list[str], made: Made, argument: str, value: Any) -> None:
    """Warn of edits since construction, which an argument that is as before cannot undo.

    If the argument is known to be stored as it is, `value` narrows them to the members that it was given to.
    """
    edited = [
        path
        for node in nodes
        for path, constructed in _edited_members(new, node, made)
        if value is MISSING or same_value(constructed, value)
    ]
    if edited:
        made.findings.without_effect.append(
            f"{join_path(nodes[0], argument)} is what the module was built with, so it does not undo later "
            f"edits. These stay as they were saved: {', '.join(edited)}. Override or set them directly."
        )


def _edited_members(new: Builder, name: str, made: Made) -> Iterator[tuple[str, Any]]:
    """Yield the path of each member that the file has otherwise than the constructor, with the latter's."""
    node = new.plan.graph.nodes[name]
    state = state_with_slots(new.modules[name])
    replaced = made.patches[name].replaced if name in made.patches else {}
    for member, place in members(state).items():
        constructed = place.get(state)
        saved = node.attributes.get(member, constructed)
        is_other = type(saved) in ATOMS and type(constructed) in ATOMS and not same_value(saved, constructed)
        child = node.children.get(member)
        is_other_child = child is not None and child.target_id not in new.modules
        if member not in replaced and (is_other or is_other_child or member in node.deleted):
            yield join_path(name, member), constructed
