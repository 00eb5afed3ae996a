"""Step 3 of a load: run the constructors that the survey asks for, and note what to keep of their work."""

from typing import Any, NamedTuple

from torch.utils.hooks import RemovableHandle

from graphser._core.reconcile import additions, adoption, override
from graphser._core.reconcile.builder import Builder, Resources, Variant
from graphser._core.reconcile.equal_calls import EqualCalls
from graphser._core.reconcile.survey import Reason, Work
from graphser._core.restore.made import Made
from graphser._core.restore.plan import Plan
from graphser._core.state import join_path, members, state_with_slots
from graphser.errors import RestoreError


class _Outcome(NamedTuple):
    """A run of the constructors, and the patches that follow from it."""

    builder: Builder
    made: Made
    kept: list[Any]  # the modules, tensors and hook handles that the patches refer to
    other_run: Builder | None  # of the saved calls, if there is an override


def construct(plan: Plan, work: Work) -> Made:
    if not work.reasons and not plan.overrides:
        return Made(plan.graph.source)
    resources = Resources(plan, work)
    try:
        return _construct(resources)
    finally:
        # What was discarded is garbage by now. A tensor that lives on, in a patch or in some cache of
        # the user's, gets the initial values that were put off.
        resources.writes.apply_to_survivors()


def _construct(resources: Resources) -> Made:
    builder, made, kept, other_run = _run(resources)

    # Two questions about a patch take another run to compare with. Then the model's own run is repeated
    # after it, since a constructor may register its instance somewhere, and the last to do so wins.
    if builder.used_stand_ins and made.kept_values():  # Does it depend on a stand-in?
        other_run = Builder.extra_run(resources, Variant(other_stand_ins=True), builder.requested)
        builder, made, kept, _ = _run(resources)
        _reject_what_stand_ins_affect(builder, other_run, made)
    elif other_run is None and adoption.may_hold_globals(kept, builder):  # Does it hold a global?
        other_run = builder
        builder, made, kept, _ = _run(resources)

    made.hook_handles = [each for each in kept if isinstance(each, RemovableHandle)]
    adoption.adopt(builder, other_run, kept, made)
    return made


def _run(resources: Resources) -> _Outcome:
    plan = resources.plan
    builder = Builder(resources)
    made = Made(resources.source)
    other_run = override.note_effects(builder, made) if plan.overrides else None
    _build_the_rest(builder, made)
    additions.note_additions(builder, made)
    for name in builder.makers.keys() - builder.put_in_by_user:
        is_changed = plan.graph.nodes[name].cls in plan.changed
        made.constructed[name] = (
            set(members(state_with_slots(builder.modules[name]))) if is_changed else set()
        )
    made.findings.failures = {name: error for name, error in builder.failures.items() if _matters(plan, name)}
    return _Outcome(builder, made, adoption.reached_from(made.kept_values(), builder), other_run)


def _build_the_rest(builder: Builder, made: Made) -> None:
    """Build each node of the survey that has a call, unless a constructor above it has made it."""
    plan = builder.plan
    equal_calls = EqualCalls(plan)
    for name, reasons in builder.resources.work.reasons.items():
        if name in builder.modules or plan.graph.nodes[name].origin == "assembled":
            continue
        if reasons != {Reason.UPGRADED} or not plan.is_stock(name):
            builder.build(name)
        elif equal_calls.adds_nothing(name):
            made.constructed[name] = set()
        else:
            builder.build(name)
            if name in builder.makers:
                equal_calls.remember(name, builder.modules[name])


def _matters(plan: Plan, name: str) -> bool:
    """Tell whether the failure of a node's constructor is worth a warning."""
    node = plan.graph.nodes[name]
    if not node.held:
        return False
    if node.cls in plan.changed or node.cls in plan.upgraded:
        return True
    return node.origin == "recorded" and not plan.is_stock(name)


def _reject_what_stand_ins_affect(builder: Builder, other_run: Builder, made: Made) -> None:
    """Keep out of the model whatever was computed from a tensor that the file does not hold."""
    ours = builder.describer(parameter_values=True)
    theirs = other_run.describer(parameter_values=True)
    for name, patch in made.patches.items():
        for member in [*patch.added, *patch.replaced, *patch.fallbacks]:
            if ours.member(name, member) == theirs.member(name, member):
                continue
            if member in patch.added and additions.is_skipped(builder.plan.graph.nodes[name], member):
                del patch.added[member]
                continue
            raise RestoreError(
                f"{join_path(name, member)} has to come from its constructor, which computes it from a "
                "tensor that the model no longer held when it was saved. Pass that argument with override=, "
                "or load the file with the code that saved it."
            )
