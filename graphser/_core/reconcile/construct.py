"""Step 3 of a load: run the constructors that the survey asks for, and note what to keep of their work."""

from torch.utils.hooks import RemovableHandle

from graphser._core.reconcile import additions, adoption, override
from graphser._core.reconcile.builder import Builder, Resources
from graphser._core.reconcile.equal_calls import EqualCalls
from graphser._core.reconcile.survey import Reason, Work
from graphser._core.restore.made import Made
from graphser._core.restore.plan import Plan
from graphser._core.state import join_path, modules_in, own_tensors
from graphser.errors import RestoreError


def construct(plan: Plan, work: Work) -> Made:
    if not work.reasons and not plan.overrides:
        return Made(plan.graph.source)
    resources = Resources(plan, work)
    made = Made(resources.source)
    try:
        _run_constructors(resources, made)
    finally:
        # What was discarded is garbage by now. A tensor that lives on, in a patch or in some cache of
        # the user's, gets the initial values that were put off.
        resources.writes.apply_to_survivors()
    return made


def _run_constructors(resources: Resources, made: Made) -> None:
    plan = resources.plan
    builder = Builder(resources)
    other_run = override.note_effects(builder, made) if plan.overrides else None
    _build_the_rest(builder, made)
    additions.note_additions(builder, made)
    made.constructed.update(builder.makers)
    made.findings.failures = {name: error for name, error in builder.failures.items() if _matters(plan, name)}

    kept_values = [value for patch in made.patches.values() for value in patch.values()]
    kept = adoption.reached_from(kept_values, builder)
    made.hook_handles = [each for each in kept if isinstance(each, RemovableHandle)]
    if kept_values and builder.used_stand_ins:
        other_run = builder.run_again()
        _reject_what_stand_ins_affect(builder, other_run, made)
    elif other_run is None and adoption.needs_other_run(kept, builder):
        other_run = builder.run_again()
    adoption.adopt(builder, other_run, made)

    # A constructor may have initialised a layer that lives outside it, and that a live model is using.
    new = {id(each) for each in kept} - {id(tensor) for tensor in made.tensors.values()}
    modules = modules_in(list(builder.modules.values()))
    resources.writes.undo(
        [tensor for module in modules for tensor in own_tensors(module) if id(tensor) not in new]
    )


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
            made.constructed.add(name)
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
