"""Compares the names that changed code sets with those that the loaded model has, for the warning."""

from graphser._core.capture.recording import Recording
from graphser._core.code.assignments import assignments_of
from graphser._core.restore.assemble import Model
from graphser._core.restore.made import Made, MemberOf
from graphser._core.state import RECORDING, members, state_with_slots
from graphser.graph import Fingerprint


def note_changed_names(model: Model, made: Made) -> None:
    plan = model.plan
    assignments = {cls: assignments_of(plan.classes[cls]) for cls in plan.changed}
    for name in plan.held if assignments else ():
        node = plan.graph.nodes[name]
        if node.cls not in assignments:
            continue
        now = assignments[node.cls]
        # Without a fingerprint, a name that is set only under a condition may always have been there.
        before = plan.graph.fingerprints.get(node.cls) or Fingerprint("", tuple(sorted(now.possible)), ())
        obj = model.instances[name]
        state = state_with_slots(obj)
        present = {*state, *members(state)}

        dropped = set(before.possible) - now.possible - made.constructed.get(name, set())
        if name in made.constructed or not now.has_computed_names:
            made.findings.left_over += [MemberOf(name, key) for key in sorted(dropped & present)]
        if name in made.constructed:  # then its constructor has supplied what is new
            continue

        new = now.possible.difference(before.possible) | now.certain.difference(before.certain)
        absent = new.difference(present, node.skipped, node.deleted)
        lacking = [key for key in sorted(absent) if not isinstance(getattr(type(obj), key, None), property)]
        made.findings.lacking += [MemberOf(name, key) for key in lacking]
        if lacking or name in made.findings.failures:
            # It is still the old code's model, and has to say so when it is saved again.
            vars(obj).setdefault(RECORDING, Recording(plan.class_of(name))).fingerprint = before
