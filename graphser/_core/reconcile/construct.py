"""Step 3 of a load: run the constructors that the survey asks for, and note what to keep of their work."""

from typing import Any, NamedTuple

from torch.utils.hooks import RemovableHandle

from graphser._core.reconcile import additions, adoption, override
from graphser._core.reconcile.constructor_run import ConstructorRun, SharedByRuns, Variant
from graphser._core.reconcile.equal_calls import EqualCalls
from graphser._core.reconcile.survey import Reason, Survey
from graphser._core.restore.construction import Construction
from graphser._core.restore.plan import Plan
from graphser._core.state import join_path, members, state_with_slots
from graphser.errors import RestoreError


class _Outcome(NamedTuple):
    """A run of the constructors, and the patches that follow from it."""

    run: ConstructorRun
    made: Construction
    kept: list[Any]  # the modules, tensors and hook handles that the patches refer to
    reference_run: ConstructorRun | None  # any second run; what both runs hold is a global


def construct(plan: Plan, work: Survey) -> Construction:
    """Run the constructors, and return their instances and the patches. The rest is dropped."""
    shared = SharedByRuns(plan, work)
    try:
        return _construct(shared)
    finally:
        # What was discarded is garbage by now. A tensor that lives on, in a patch or in some cache of
        # the user's, gets the initial values that were put off.
        shared.writes.apply_to_survivors()


def _construct(shared: SharedByRuns) -> Construction:
    run, made, kept, reference_run = _run_and_patch(shared)

    # Two questions about a patch take another run to compare with. Then the model's own run is repeated
    # after it, since a constructor may register its instance somewhere, and the last to do so wins.
    if run.used_stand_ins and made.kept_values():  # Does it depend on a stand-in?
        reference_run = ConstructorRun.extra_run(shared, Variant(other_stand_ins=True), run.requested)
        run, made, kept, _ = _run_and_patch(shared)
        _reject_what_stand_ins_affect(run, reference_run, made)
    elif reference_run is None and adoption.may_hold_globals(kept, run):  # Does it hold a global?
        reference_run = run
        run, made, kept, _ = _run_and_patch(shared)

    made.hook_handles = [each for each in kept if isinstance(each, RemovableHandle)]
    adoption.adopt(run, reference_run, kept, made)
    return made


def _run_and_patch(shared: SharedByRuns) -> _Outcome:
    plan = shared.plan
    run = ConstructorRun(shared)
    made = Construction(shared.source)
    reference_run = override.note_effects(run, made) if plan.overrides else None
    _build_the_rest(run, made)
    additions.note_additions(run, made)
    for name in run.makers.keys() - run.put_in_by_user:
        is_changed = plan.graph.nodes[name].cls in plan.changed_classes
        made.constructed[name] = set(members(state_with_slots(run.modules[name]))) if is_changed else set()
    made.findings.failures = {name: error for name, error in run.failures.items() if _matters(plan, name)}
    return _Outcome(run, made, adoption.reached_from(made.kept_values(), run), reference_run)


def _build_the_rest(run: ConstructorRun, made: Construction) -> None:
    """Build each node of the survey that has a call, unless a constructor above it has made it."""
    plan = run.plan
    equal_calls = EqualCalls(plan)
    for name, reasons in run.shared.work.reasons.items():
        if name in run.modules or plan.graph.nodes[name].origin == "assembled":
            continue
        if reasons != {Reason.UPGRADED} or not plan.is_stock(name):
            run.build(name)
        elif equal_calls.adds_nothing(name):
            made.constructed[name] = set()
        else:
            run.build(name)
            if name in run.makers:
                equal_calls.remember(name, run.modules[name])


def _matters(plan: Plan, name: str) -> bool:
    """Tell whether the failure of a node's constructor is worth a warning."""
    node = plan.graph.nodes[name]
    if not node.held:
        return False
    if node.cls in plan.changed_classes or node.cls in plan.upgraded_classes:
        return True
    return node.origin == "recorded" and not plan.is_stock(name)


def _reject_what_stand_ins_affect(
    run: ConstructorRun, reference_run: ConstructorRun, made: Construction
) -> None:
    """Keep out of the model whatever was computed from a tensor that the file does not hold."""
    ours = run.describer(parameter_values=True)
    theirs = reference_run.describer(parameter_values=True)
    for name, patch in made.patches.items():
        for member in patch.kept():
            if ours.member(name, member) == theirs.member(name, member):
                continue
            if member in patch.added and additions.is_skipped(run.plan.graph.nodes[name], member):
                del patch.added[member]
                continue
            raise RestoreError(
                f"{join_path(name, member)} has to come from its constructor, which computes it from a "
                "tensor that the model no longer held when it was saved. Pass that argument with override=, "
                "or load the file with the code that saved it."
            )
