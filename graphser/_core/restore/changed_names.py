"""Compares the names that changed code sets with those that the loaded model has, for the warning."""

import contextlib
import inspect

from graphser._core.capture.recording import Recording
from graphser._core.code.assignments import assignments_of
from graphser._core.names import MISSING
from graphser._core.restore.assemble import Assembly
from graphser._core.restore.construction import Construction, MemberOf
from graphser._core.state import RECORDING, is_property, members, state_with_slots
from graphser.errors import Unresolved
from graphser.graph import Fingerprint


def note_changed_names(model: Assembly, made: Construction) -> None:
    """Add to the findings what the code sets and the model lacks, and what it no longer sets."""
    if model.plan.changed_classes:
        _note_in_nodes(model, made)
    if model.decoder.objects and model.plan.graph.fingerprints:
        _note_in_objects(model, made)


def _note_in_objects(model: Assembly, made: Construction) -> None:
    """An object that is no module has no call, so only the names that its class has gained are told."""
    plan = model.plan
    gained = {}
    for name in plan.part.names.difference(plan.classes):
        saved = plan.graph.fingerprints.get(name)
        with contextlib.suppress(Unresolved):
            if saved and isinstance(cls := plan.names.resolve(name), type):
                gained[cls] = assignments_of(cls).possible.difference(saved.possible)
    lacking = {
        f"{type(obj).__qualname__}.{key}"
        for obj in model.decoder.objects
        for key in gained.get(type(obj), ())
        if inspect.getattr_static(obj, key, MISSING) is MISSING
    }
    made.findings.lacking_in_objects = sorted(lacking)


def _note_in_nodes(model: Assembly, made: Construction) -> None:
    plan = model.plan
    assignments = {cls: assignments_of(plan.classes[cls]) for cls in plan.changed_classes}
    for name in plan.held:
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
        lacking = [key for key in sorted(absent) if not is_property(type(obj), key)]
        made.findings.lacking += [MemberOf(name, key) for key in lacking]
        if lacking or name in made.findings.failures:
            # It is still the old code's model, and has to say so when it is saved again.
            vars(obj).setdefault(RECORDING, Recording(plan.class_of(name))).fingerprint = before
