"""Decides what becomes of the members that constructors made and the file lacks.

| the member | becomes |
|---|---|
| was deleted before the save | nothing |
| was left out by `skip=` | part of the model |
| comes from an upgrade of a stock class | part of the model |
| comes from changed code | part of the model, with a warning |
| comes from code that seems unchanged, say by way of a global flag | nothing, with a warning |
"""

import enum
import functools
import types
from collections import Counter
from typing import Any

from graphser._core.code.assignments import assignments_of
from graphser._core.reconcile.builder import Builder
from graphser._core.reconcile.survey import Reason, is_gone
from graphser._core.registry import rules_for
from graphser._core.restore.made import ConstructorPatch, Made, MemberOf
from graphser._core.restore.plan import Plan
from graphser._core.state import Place, hook_name, members, state_with_slots, stored_state, take_member
from graphser._core.values.source_hash import source_hash
from graphser.errors import Unresolved
from graphser.graph import Name, NodeDescriptor, Term
from graphser.graph.entries import OBJECT_KINDS, HooksEntry, InnerFunctionEntry, ObjectEntry, entry_of


class _Verdict(enum.Enum):
    IGNORE = enum.auto()
    DISCARD_AND_WARN = enum.auto()
    ADD = enum.auto()
    ADD_AND_WARN = enum.auto()


def note_additions(builder: Builder, made: Made) -> None:
    """Put into the patches what the model is to have from constructors, beyond the effects of `override=`."""
    plan = builder.plan
    work = builder.resources.work
    judge = _Judge(builder)
    for name in plan.held:
        if name not in builder.makers or not judge.may_have_additions(name):
            continue
        module = builder.modules[name]
        for member, place in unsaved_members(plan, name, module).items():
            if name in made.patches and member in made.patches[name].replaced:
                continue
            verdict = judge.verdict(name, member, place)
            if verdict in (_Verdict.ADD, _Verdict.ADD_AND_WARN):
                patch_of(made, name, module).added[member] = take_member(state_with_slots(module), place)
            if verdict is _Verdict.ADD_AND_WARN:
                made.findings.added.append(MemberOf(name, member))
            elif verdict is _Verdict.DISCARD_AND_WARN:
                made.findings.discarded.append(MemberOf(name, member))
        for key in work.missing_code.get(name, ()):
            if key in vars(module):
                patch_of(made, name, module).fallbacks[key] = vars(module)[key]
        if name in made.patches and _is_renumbered(plan, name, module, made.patches[name]):
            made.findings.renumbered.append(name)


def patch_of(made: Made, name: str, module: Any) -> ConstructorPatch:
    if name not in made.patches:
        made.patches[name] = ConstructorPatch(order=list(members(state_with_slots(module))))
    return made.patches[name]


def is_skipped(node: NodeDescriptor, member: str) -> bool:
    return member.partition(".")[0] in node.skipped  # a hook goes by its table


class _Judge:
    """Tells who is behind a member that the file lacks."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._plan = builder.plan
        self._assignments_of = functools.cache(assignments_of)

    def may_have_additions(self, name: str) -> bool:
        """An inferred call of unchanged code has none: all that the file lacks was deleted."""
        maker = self._plan.graph.nodes[self._builder.makers[name]]
        reasons = self._builder.resources.work.reasons.get(name, set())
        return maker.origin == "recorded" or bool(reasons - {Reason.SIDE_EFFECTS} or self._plan.changed)

    def verdict(self, name: str, member: str, place: Place) -> _Verdict:
        plan = self._plan
        node = plan.graph.nodes[name]
        if is_skipped(node, member):
            return _Verdict.ADD
        makers = self._makers(name)
        outermost = plan.graph.nodes[makers[-1]]
        all_stock = all(map(plan.is_stock, makers))
        if all_stock or node.cls in plan.upgraded and self._is_from_stock_code(name, member, place):
            is_upgraded = any(plan.graph.nodes[each].cls in plan.upgraded for each in makers)
            return _Verdict.ADD if is_upgraded else _Verdict.IGNORE
        if outermost.origin != "recorded" and self._may_have_been_deleted(node, member):
            return _Verdict.IGNORE
        if any(plan.graph.nodes[each].cls in plan.changed for each in makers):
            return _Verdict.ADD_AND_WARN
        return _Verdict.DISCARD_AND_WARN if outermost.origin == "recorded" else _Verdict.IGNORE

    def _makers(self, name: str) -> list[str]:
        """List the nodes whose constructors had a hand in a node: itself, and its parents up to the call."""
        makers = [name]
        while makers[-1] in self._builder.parents:
            makers.append(self._builder.parents[makers[-1]])
        return makers

    def _is_from_stock_code(self, name: str, member: str, place: Place) -> bool:
        key = member.split(".")[1] if place.is_hook else member
        return key in self._assignments_of(self._plan.class_of(name)).by_stock_code

    def _may_have_been_deleted(self, node: NodeDescriptor, member: str) -> bool:
        """With no record of deletions, go by whether the code that saved the file knew the name."""
        fingerprint = self._plan.graph.fingerprints.get(node.cls)
        if fingerprint is None:  # a stock container that was cut short, or a file from before the rule
            return member.isdigit() or node.cls in self._plan.changed
        return member.isdigit() or member in fingerprint.assigned


def unsaved_members(plan: Plan, name: str, module: Any) -> dict[str, Place]:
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
    saved_hooks = functools.cache(lambda table: _saved_hook_names(plan, node.attributes.get(table)))
    return {
        member: place
        for member, place in unsaved.items()
        if member in stored
        and not isinstance(getattr(type(module), member, None), property)
        and not (place.is_hook and _strike_off(place.get(state), saved_hooks(place.table)))
    }


def _strike_off(hook: Any, saved: Counter[str | None]) -> bool:
    """Tell whether a hook is among the saved ones, and count that one as found."""
    digest = (
        source_hash(hook.__code__, hook.__globals__) if saved and type(hook) is types.FunctionType else ""
    )
    for name in (digest or "", hook_name(hook), type(hook).__name__, None):
        if saved[name] > 0:
            saved[name] -= 1
            return True
    return False


def _saved_hook_names(plan: Plan, table: Term) -> Counter[str | None]:
    entry = entry_of(plan.graph, table)
    hooks = HooksEntry.of(entry).hooks if entry[0] == "hooks" else ()
    return Counter(_digest_if_unchanged(plan, hook) or _saved_hook_name(plan, hook) for hook in hooks)


def _digest_if_unchanged(plan: Plan, term: Term) -> str | None:
    """All lambdas have one name, so an inner function goes by the hash of its source, if that still holds."""
    entry = entry_of(plan.graph, term)
    if entry[0] != "inner" or is_gone(plan, InnerFunctionEntry(*entry)):
        return None
    return InnerFunctionEntry(*entry).digest


def _saved_hook_name(plan: Plan, term: Term, depth: int = 8) -> str | None:
    """Return what `hook_name` would give for a saved hook, or None if that cannot be told."""
    entry = entry_of(plan.graph, term)
    if type(term) is Name:
        try:
            return hook_name(plan.names.resolve(term))
        except Unresolved:
            return None
    if depth and entry[0] in ("wrapped", "partial", "method"):  # each starts with its function
        return _saved_hook_name(plan, entry[1], depth - 1)
    if depth and entry[0] in OBJECT_KINDS:
        return _saved_hook_name(plan, ObjectEntry(*entry).builder, depth - 1)
    if depth and entry[0] == "inner":
        function = InnerFunctionEntry(*entry)
        if function.wrapped is not None:
            return _saved_hook_name(plan, function.wrapped, depth - 1)
        if plan.names.is_live(function.name):
            return hook_name(plan.names.resolve(function.name))
        return function.name.rpartition(".")[2]
    return None


def _is_renumbered(plan: Plan, name: str, module: Any, patch: ConstructorPatch) -> bool:
    """Tell whether new layers have shifted the numbers, so that a saved layer's is now another class's."""
    node = plan.graph.nodes[name]
    if patch.follows_override() or not any(
        key.isdigit() and not is_skipped(node, key) for key in patch.added
    ):
        return False
    for key, child in module._modules.items():
        saved = node.children.get(key)
        if key.isdigit() and saved and key not in node.deleted:  # noqa: SIM102
            if rules_for(type(child)).stored_class is not plan.class_of(saved.target_id):
                return True
    return False
