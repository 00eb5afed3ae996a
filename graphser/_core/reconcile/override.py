"""Finds what `override=` changes.

The constructors run three times: with the new arguments, with the saved ones, and with the saved ones
under another seed. A member keeps its saved value where the first two runs agree. The third shows
which differences are mere chance.
"""

from typing import Any

import torch
from torch import Tensor, nn

from graphser._core.capture.describing import same_value
from graphser._core.reconcile.additions import is_skipped
from graphser._core.reconcile.comparison import Comparison, Difference
from graphser._core.reconcile.constructor_run import ConstructorRun
from graphser._core.reconcile.edits import is_edited, shape_of, undoes_resizing, was_removed
from graphser._core.reconcile.merging import find_agreement
from graphser._core.reconcile.override_checks import check_each_argument, check_no_override_is_lost
from graphser._core.reconcile.sandbox import SMALL_TENSOR
from graphser._core.restore.construction import Construction, MemberOf
from graphser._core.restore.patches import TensorSettings, patch_of
from graphser._core.state import Place, descendants, join_path, members, read_member, state_with_slots
from graphser.errors import RestoreError
from graphser.graph import NodePointer
from graphser.graph.graph import within


def note_effects(new: ConstructorRun, made: Construction) -> ConstructorRun:
    """Run the new calls in `new`, and put what they change into the patches. Return the saved calls' run."""
    calls = [name for name in new.plan.held if new.shared.is_compared(name)]
    comparison = Comparison.of(new, calls)
    left_alone = set()
    for name in calls:
        if name in new.failures:
            made.findings.without_effect.append(
                f"{name!r} takes an overridden module, but keeps what it had derived from the saved one, "
                f"because its constructor failed with {new.failures.pop(name)}."
            )
            left_alone.add(name)
        elif name not in new.plan.overrides and _only_copies_argument(name, new):
            left_alone.add(name)

    given = {id(value) for name in new.plan.overrides for value in new.plan.override_arguments(name).values()}
    for name in new.plan.held:
        if comparison.covers(name) and new.makers.get(name) not in left_alone:
            _NodeEffects(comparison, name, made, given).note()
    check_no_override_is_lost(new.plan, made)
    check_each_argument(comparison, made)
    return comparison.old


def _only_copies_argument(name: str, run: ConstructorRun) -> bool:
    """Tell whether an inferred call passes one layer as the template of all, and so must not follow it."""
    node = run.plan.graph.nodes[name]
    if node.origin == "recorded":
        return False
    descendant_ids = {id(module) for module in descendants(run.modules[name])}
    terms = within(run.plan.graph, (node.args, node.kwargs))
    arguments = [run.modules.get(term.target_id) for term in terms if type(term) is NodePointer]
    return any(id(argument) not in descendant_ids for argument in arguments)


class _NodeEffects:
    """Turns the differences within one node into its patch."""

    def __init__(self, comparison: Comparison, name: str, made: Construction, given: set[int]) -> None:
        self._comparison = comparison
        self._plan = comparison.new.plan
        self._name = name
        self._node = self._plan.graph.nodes[name]
        self._made = made
        self._given = given  # the ids of the caller's own values, which are never merged with saved ones
        self._patch = patch_of(made.patches, name, comparison.new.modules[name])
        runs = comparison.new, comparison.old, comparison.other_seed
        self._new, self._old, self._other_seed = (_Members(run.modules[name]) for run in runs)

    def note(self) -> None:
        new, old, patch = self._new, self._old, self._patch
        # With half of a resizing undone, a layer's weight would no longer fit its bias. So all of it goes.
        undoes_edits = any(
            undoes_resizing(self._plan, self._node, member, old[member], new[member]) for member in new.places
        )
        if undoes_edits:
            self._made.findings.edits_undone.append(self._name or "the model")
        for member in new.places:
            self._refuse_resizing_pruned(member)
            if is_skipped(self._node, member) or self._user_removed(member):
                continue
            if undoes_edits and is_edited(self._plan, self._node, member, new[member]):
                patch.replaced[member] = read_member(new.state, new.places[member])
            else:
                self._note_member(member)
        self._check_no_gap()
        patch.removed = [member for member in old.places if member not in new.places]
        patch.moved = _moved(old.places, new.places)
        if new.state.get("training") != old.state.get("training"):
            patch.training = new.state["training"]
        if not patch.follows_override():
            del self._made.patches[self._name]

    def _note_member(self, member: str) -> None:
        place = self._new.places[member]
        value = self._new[member]
        old_value = self._old[member]
        values = value, old_value, self._other_seed[member]
        findings = self._made.findings
        # An attribute with the argument's name gets the new value even if the saved call had it too:
        # the user may have edited it in between.
        is_argument = member in self._plan.override_arguments(self._name)
        if is_argument and place.table not in ("_parameters", "_modules"):
            self._patch.replaced[member] = read_member(self._new.state, place)
            self._given.add(id(value))
            return
        difference = self._comparison.difference(self._name, member)
        if difference is Difference.CERTAIN and _is_only_rounded(value, old_value):
            difference = Difference.SETTINGS
        if difference is Difference.CERTAIN:
            self._patch.replaced[member] = read_member(self._new.state, place)
            if agreement := find_agreement(self._comparison, values, self._given):
                self._patch.agreements[member] = agreement
                if agreement.has_random_arrays:
                    findings.undecided.append(MemberOf(self._name, member))
            was_child = self._node.children.get(member) and old_value is not None
            if was_child and is_edited(self._plan, self._node, member, old_value):
                findings.edits_undone.append(join_path(self._name, member))
        elif difference is Difference.SETTINGS:
            self._patch.settings[member] = TensorSettings(
                dtype=value.dtype if value.dtype != old_value.dtype else None,
                requires_grad=value.requires_grad if value.requires_grad != old_value.requires_grad else None,
            )
        elif difference is Difference.PERHAPS:
            findings.undecided.append(MemberOf(self._name, member))
        elif _has_other_initial_value(*values):
            findings.start_otherwise.append(MemberOf(self._name, member))

    def _user_removed(self, member: str) -> bool:
        """Tell whether the saved call makes a member that the user has removed, pruned or parametrized."""
        if member not in self._old.places:
            return False
        place = self._old.places[member]
        is_no_parameter_now = place.table == "_parameters" and member not in self._node.parameters
        return is_no_parameter_now or was_removed(self._node, member, place, self._old[member])

    def _refuse_resizing_pruned(self, member: str) -> None:
        node = self._node
        if member not in self._old.state.get("_parameters", ()) or member in node.parameters:
            return
        is_computed = (
            member in node.attributes or member in node.buffers or "parametrizations" in node.children
        )
        if is_computed and shape_of(self._old[member], None) != shape_of(self._new[member], None):
            raise RestoreError(
                f"override: the {member} of a {node.cls} cannot change its shape, since it is pruned "
                "or parametrized. Load the model as it is, and replace that module."
            )

    def _check_no_gap(self) -> None:
        """Refuse to number new layers on from one that the user has deleted."""
        appended = [
            member for member in self._patch.replaced if member.isdigit() and member not in self._old.places
        ]
        if appended and any(member.isdigit() and self._user_removed(member) for member in self._old.places):
            raise RestoreError(
                f"override: {self._name!r} cannot get more layers, since some were deleted from it after "
                "construction. Load the model as it is, and append them."
            )


class _Members:
    """The members of a constructed module. One that it lacks reads as None."""

    def __init__(self, module: Any) -> None:
        self.state = state_with_slots(module)
        self.places = members(self.state)

    def __getitem__(self, member: str) -> Any:
        return self.places[member].get(self.state) if member in self.places else None


def _is_only_rounded(new: Any, old: Any) -> bool:
    """Tell whether two buffers have the same values at two precisions."""
    if not _is_float_buffer(new) or not _is_float_buffer(old) or new.dtype == old.dtype:
        return False
    narrower = min(new.dtype, old.dtype, key=lambda dtype: dtype.itemsize)
    return torch.equal(new.to(narrower), old.to(narrower))


def _is_float_buffer(value: Any) -> bool:
    return type(value) is Tensor and not value.is_meta and value.is_floating_point()


def _has_other_initial_value(new: Any, old: Any, other_seed: Any) -> bool:
    """Tell whether an argument sets a small parameter's initial value, as it may a temperature's."""
    is_small = type(new) is nn.Parameter and new.numel() <= SMALL_TENSOR  # a larger one has no values yet
    return is_small and same_value(old, other_seed) and not same_value(new, old)


def _moved(old: dict[str, Place], new: dict[str, Place]) -> list[str]:
    """List the children and hooks that both calls make, if they run them in another order."""
    ordered = {member for member, place in new.items() if place.table == "_modules" or place.is_hook}
    before = [member for member in old if member in ordered]
    after = [member for member in new if member in ordered and member in old]
    return [] if before == after else after
