"""Step 2 of a load: find the nodes whose constructor has to run. It runs none, and reads no tensor."""

import enum
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from torch import nn

from graphser._core.registry import rules_for
from graphser._core.restore.plan import Plan
from graphser.errors import RestoreError, Unresolved
from graphser.graph import Name, NodePointer, Term, ValueRef
from graphser.graph.entries import InnerFunctionEntry
from graphser.graph.graph import within


class Reason(enum.Enum):
    """Why a node needs a constructor. One without a call gets it only if a parent's happens to make it."""

    SIDE_EFFECTS = enum.auto()  # a class outside the default table may register itself there
    UPGRADED = enum.auto()  # another release of a stock class may set more
    CHANGED = enum.auto()  # so may changed code
    SKIPPED = enum.auto()  # `skip=` left members out
    MISSING_CODE = enum.auto()  # an attribute names a function that is gone
    OVERRIDDEN = enum.auto()
    TAKES_OVERRIDDEN = enum.auto()  # one of its arguments is an overridden node


class Survey(NamedTuple):
    reasons: dict[str, set[Reason]]  # by node, parents first
    missing_code: set[Term]  # the names and inner functions that the installed code no longer has
    attributes_with_missing_code: dict[str, list[str]]  # by node


def survey(plan: Plan) -> Survey:
    """List the reasons of each node.

    `construct` then runs the call of each listed node that has one, unless a parent's constructor has made
    the node already. The modules among a call's arguments are constructed for it, listed or not.
    """
    by_class = {name: _reasons_of_class(plan, name) for name in plan.classes}
    missing_code = _missing_code(plan)
    broken_attributes = _attributes_with_missing_code(plan, missing_code)
    callers = _callers_of_overridden(plan)
    concerned = {*broken_attributes, *plan.overrides, *callers}
    reasons = {}
    for name in plan.held:
        node = plan.graph.nodes[name]
        if not (by_class[node.cls] or node.skipped or name in concerned):  # as for most nodes
            continue
        found = set(by_class[node.cls])
        if found and node.origin == "assembled":
            found.discard(Reason.SIDE_EFFECTS)
        if node.skipped:
            found.add(Reason.SKIPPED)
        if name in broken_attributes:
            found.add(Reason.MISSING_CODE)
        if name in plan.overrides:
            found.add(Reason.OVERRIDDEN)
        elif name in callers:
            found.add(Reason.TAKES_OVERRIDDEN)
        if found:
            reasons[name] = found
    return Survey(reasons, missing_code, broken_attributes)


def _reasons_of_class(plan: Plan, name: Name) -> list[Reason]:
    reasons = []
    if name in plan.upgraded_classes:
        reasons.append(Reason.UPGRADED)
    if name in plan.changed_classes:
        reasons.append(Reason.CHANGED)
    # In `rebuild` this process has built the model, so the side effects are there already.
    if not plan.names.is_stock(name) and not plan.names.is_live(name):
        reasons.append(Reason.SIDE_EFFECTS)
    return reasons


def _callers_of_overridden(plan: Plan) -> set[str]:
    """Find the modules whose call takes an overridden node, or takes a node whose call does."""
    if not plan.overrides:
        return set()
    for name in plan.overrides:
        _check_overridable(plan, name)
    callers = defaultdict(list)
    for name in plan.part.nodes:
        node = plan.graph.nodes[name]
        for found in within(plan.graph, (node.args, node.kwargs)):
            if type(found) is NodePointer:
                callers[found.target_id].append(name)
    affected = set()
    pending = list(plan.overrides)
    while pending:
        for caller in callers.pop(pending.pop(), ()):
            affected.add(caller)
            pending.append(caller)
    held = affected.intersection(plan.held)
    return {name for name in held if not rules_for(plan.class_of(name)).container}


def _check_overridable(plan: Plan, name: str) -> None:
    cls = plan.class_of(name)
    if not issubclass(cls, nn.Module):
        raise RestoreError(
            f"override: {name!r} is an optimizer, whose settings change as it runs. "
            "Load it as it is, and set them in its param_groups."
        )
    if plan.graph.nodes[name].state_kind == "opaque":
        raise RestoreError(
            f"override: the node {name!r} was saved by the pickle methods of {cls.__name__}, whose state "
            "does not show its members. Build the new module, and copy the weights into it."
        )
    # A library's rule may be newer than the file, and then it can read the call off the attributes.
    can_infer = rules_for(cls).infer is not None and not plan.is_stock(name)
    if plan.graph.nodes[name].origin == "assembled" and not can_infer:
        raise without_call(plan, name)


def without_call(plan: Plan, name: str) -> RestoreError:
    return RestoreError(
        f"override: the node {name!r} ({plan.graph.nodes[name].cls}) was saved without its constructor's "
        "arguments. To record them, build the model inside `with graphser.GraphManager():` or decorate its "
        "class with @graphser.register, and save it again. Each argument has to be a value that can be "
        "saved. Or build the model that you want, and fill it with graphser.load_into."
    )


def _attributes_with_missing_code(plan: Plan, missing: set[Term]) -> dict[str, list[str]]:
    if not missing:
        return {}
    found = defaultdict(list)
    for name in plan.held:
        for key, term in plan.graph.nodes[name].attributes.items():
            if names_missing_code(plan, term, missing):
                found[name].append(key)
    return dict(found)


def names_missing_code(plan: Plan, term: Term, missing: Collection[Term]) -> bool:
    return any(type(each) in (Name, ValueRef) and each in missing for each in within(plan.graph, term))


def _missing_code(plan: Plan) -> set[Term]:
    """Find the names and the inner functions that the installed code no longer has."""
    missing: set[Term] = set()
    inner_names = set()
    for index, entry in enumerate(plan.graph.values):
        if entry[0] == "inner" and (function := InnerFunctionEntry(*entry)).name in plan.part.names:
            inner_names.add(function.name)
            if _is_gone(plan, function):
                missing.add(ValueRef(index))
    for name in plan.part.names - inner_names:
        try:
            plan.names.resolve(name)
        except Unresolved:
            missing.add(name)
    return missing


def _is_gone(plan: Plan, function: InnerFunctionEntry) -> bool:
    """Tell whether the installed code lacks an inner function, or has another source for it."""
    from graphser._core.values.inner_functions import find_inner_function  # late, since few files have one

    try:
        find_inner_function(plan.names.resolve_enclosing(function.name), function)
    except Unresolved:
        return True
    return False
