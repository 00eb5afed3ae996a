"""Decides what becomes of the members that constructors made and the file lacks.

| the member | becomes |
|---|---|
| was deleted before the save | nothing |
| comes from a default that has changed | nothing |
| was left out by `skip=` | part of the model |
| comes from an upgrade of a stock class | part of the model |
| comes from changed code | part of the model, with a warning |
| comes from code that seems unchanged, say by way of a global flag | nothing, with a warning |
"""

import enum
import functools
from collections.abc import Collection
from typing import Any

from torch import nn

from graphser._core.code.assignments import assignments_of
from graphser._core.reconcile.constructor_run import ConstructorRun, Variant
from graphser._core.reconcile.hooks import unsaved_hooks
from graphser._core.reconcile.survey import Reason
from graphser._core.restore.construction import Construction, MemberOf
from graphser._core.restore.patches import ConstructorPatch, patch_of
from graphser._core.restore.plan import Plan
from graphser._core.state import (
    Place,
    is_hook_table,
    is_property,
    members,
    modules_in,
    read_member,
    state_with_slots,
    stored_state,
)
from graphser.graph import NodeDescriptor, Term


class _Verdict(enum.Enum):
    IGNORE = enum.auto()
    DISCARD_AND_WARN = enum.auto()
    ADD = enum.auto()
    ADD_AND_WARN = enum.auto()


def note_additions(run: ConstructorRun, made: Construction) -> None:
    """Put into the patches what the model is to have from constructors, beyond the effects of `override=`."""
    judge = _Judge(run)
    for name in run.plan.held:
        if name in run.modules and name not in run.put_in_by_user and judge.may_have_additions(name):
            _note_new_members(run, judge, name, made)
            _note_fallbacks(run, name, made)


def _note_new_members(run: ConstructorRun, judge: "_Judge", name: str, made: Construction) -> None:
    module = run.modules[name]
    unsaved = unsaved_members(run.plan, name, module, run.shared.work.missing_code)
    replaced = made.replaced(name)
    verdicts = {
        member: judge.verdict(name, member, place)
        for member, place in unsaved.items()
        if member not in replaced
    }
    added = [member for member in verdicts if verdicts[member] in (_Verdict.ADD, _Verdict.ADD_AND_WARN)]
    made.findings.discarded += [
        MemberOf(name, each) for each in verdicts if verdicts[each] is _Verdict.DISCARD_AND_WARN
    ]
    if not added:
        return
    state = state_with_slots(module)
    patch = patch_of(made.patches, name, module)
    patch.added = {member: read_member(state, unsaved[member]) for member in added}
    patch.added_items = _items_about(patch, state)
    is_renumbered = _is_renumbered(run.plan, name, module, patch)
    if is_renumbered:
        made.findings.renumbered.append(name)
    for member in added:
        if verdicts[member] is _Verdict.ADD_AND_WARN and not (is_renumbered and member.isdigit()):
            made.findings.added.append(MemberOf(name, member))


def _items_about(patch: ConstructorPatch, state: dict[str, Any]) -> dict[str, dict[Any, Any]]:
    """Find where a module's dicts list its new children, as GPyTorch's `_priors` does a new prior."""
    new = {id(member.value) for member in patch.added.values() if isinstance(member.value, nn.Module)}
    if not new:
        return {}
    found = {}
    for member, place in members(state).items():
        if place.table is None and isinstance(listing := place.get(state), dict):
            found[member] = {
                key: item for key, item in listing.items() if not new.isdisjoint(map(id, modules_in(item)))
            }
    return {member: items for member, items in found.items() if items}


def _note_fallbacks(run: ConstructorRun, name: str, made: Construction) -> None:
    """Keep what the constructor has in place of each attribute that names code which is gone."""
    work = run.shared.work
    module = run.modules[name]
    for key in work.attributes_with_missing_code.get(name, ()):
        if name not in run.makers or key not in vars(module):
            continue
        fallback = vars(module)[key]
        if is_hook_table(key, fallback):
            table = run.plan.graph.nodes[name].attributes[key]
            successors = unsaved_hooks(run.plan, fallback, table, work.missing_code).successors
            fallback = [fallback[hook_id] for hook_id in successors]
        patch_of(made.patches, name, module).fallbacks[key] = fallback


def is_skipped(node: NodeDescriptor, member: str) -> bool:
    return member.partition(".")[0] in node.skipped  # a hook goes by its table


def unsaved_members(
    plan: Plan, name: str, module: Any, missing_code: Collection[Term] = ()
) -> dict[str, Place]:
    """Find the members of a constructed module that its node lacks, and that were not deleted."""
    node = plan.graph.nodes[name]
    saved = {*node.attributes, *node.parameters, *node.buffers, *node.children, *node.deleted}
    if parametrized := node.children.get("parametrizations"):  # torch has moved these parameters there
        saved.update(plan.graph.nodes[parametrized.target_id].children)
    state = state_with_slots(module)
    unsaved = {member: place for member, place in members(state).items() if member not in saved}
    if not unsaved:
        return {}
    stored = members(stored_state(module))  # the file lacks whatever a library's rule leaves out
    new_hooks = set()
    for table in {str(place.table) for place in unsaved.values() if place.is_hook}:
        new_hooks.update(unsaved_hooks(plan, state[table], node.attributes.get(table), missing_code).new)
    return {
        member: place
        for member, place in unsaved.items()
        if member in stored
        and not is_property(type(module), member)
        and (place.key in new_hooks or not place.is_hook)
    }


class _Judge:
    """Tells who is behind a member that the file lacks."""

    def __init__(self, run: ConstructorRun) -> None:
        self._run = run
        self._plan = run.plan
        self._nodes = run.plan.graph.nodes
        self._assignments_of = functools.cache(assignments_of)
        self._run_alone = functools.cache(self._build_alone)

    def may_have_additions(self, name: str) -> bool:
        """Tell whether a node can have new members. With only inferred calls of unchanged code it cannot."""
        reasons = self._run.shared.work.reasons.get(name, set())
        if self._plan.changed_classes or reasons - {Reason.SIDE_EFFECTS}:
            return True
        return self._any_recorded(self._run.authors(name))

    def verdict(self, name: str, member: str, place: Place) -> _Verdict:
        plan = self._plan
        node = self._nodes[name]
        if is_skipped(node, member):
            return _Verdict.ADD
        authors = self._run.authors(name)
        classes = {self._nodes[author].cls for author in authors}
        if all(map(plan.is_stock, authors)):
            return _Verdict.ADD if classes & plan.upgraded_classes else _Verdict.IGNORE
        if classes & plan.upgraded_classes and self._is_from_stock_code(name, member, place, authors):
            return _Verdict.ADD
        if self._may_have_been_deleted(name, member, place):
            return _Verdict.IGNORE
        if self._is_from_changed_default(name, member, authors):
            return _Verdict.IGNORE
        if classes & plan.changed_classes:
            return _Verdict.ADD_AND_WARN
        return _Verdict.DISCARD_AND_WARN if self._any_recorded(authors) else _Verdict.IGNORE

    def _any_recorded(self, names: list[str]) -> bool:
        return any(self._nodes[name].origin == "recorded" for name in names)

    def _is_from_stock_code(self, name: str, member: str, place: Place, authors: list[str]) -> bool:
        """Tell whether a stock base class sets a member, or a stock call makes it with no user's help."""
        key = member.split(".")[1] if place.is_hook else member
        if key in self._assignments_of(self._plan.class_of(name)).by_stock_code:
            return self._nodes[name].cls in self._plan.upgraded_classes
        calls = [
            each for each in authors if self._plan.is_stock(each) and self._nodes[each].origin != "assembled"
        ]
        runs = (self._run_alone(call, Variant()) for call in calls)
        return any(_has_member(run.modules.get(name), member) for run in runs)

    def _may_have_been_deleted(self, name: str, member: str, place: Place) -> bool:
        """Tell whether a member may be no news, in a node for which no recorded call lists the deletions."""
        maker = self._run.makers.get(name)
        if maker is not None and self._nodes[maker].origin == "recorded":
            return False
        # The user may have cut a container short. Or it is an argument, made from its saved state, and the
        # constructor that took it has now appended a layer or a hook for the second time.
        if member.isdigit() or (maker is None and place.is_hook):
            return True
        # The user may have deleted any name that the code which saved the file could set.
        cls = self._nodes[name].cls
        fingerprint = self._plan.graph.fingerprints.get(cls)
        return member in fingerprint.possible if fingerprint else cls in self._plan.changed_classes

    def _is_from_changed_default(self, name: str, member: str, authors: list[str]) -> bool:
        """Tell whether a member exists only because a default has changed.

        A parent makes its child with today's defaults. The child's own call, run both ways, tells.
        """
        for author in authors:
            if author in self._run.parents and self._run.changed_defaults(author):
                today = self._run_alone(author, Variant(todays_defaults=True)).modules.get(name)
                saved = self._run_alone(author, Variant()).modules.get(name)
                if _has_member(today, member) and not _has_member(saved, member):
                    return True
        return False

    def _build_alone(self, name: str, variant: Variant) -> ConstructorRun:
        return ConstructorRun.extra_run(self._run.shared, variant, [name])


def _has_member(module: Any, member: str) -> bool:
    return module is not None and member in members(state_with_slots(module))


def _is_renumbered(plan: Plan, name: str, module: Any, patch: ConstructorPatch) -> bool:
    """Tell whether new layers have shifted the numbers, so that a saved layer's is now another class's."""
    node = plan.graph.nodes[name]
    has_new_layers = any(key.isdigit() and not is_skipped(node, key) for key in patch.added)
    if not has_new_layers or patch.follows_override():
        return False
    saved = {
        key: child
        for key, child in node.children.items()
        if key.isdigit() and child and key not in node.deleted
    }
    return any(
        not plan.is_of_class(child.target_id, module._modules[key])
        for key, child in saved.items()
        if key in module._modules
    )
