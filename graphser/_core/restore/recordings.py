"""Gives loaded modules their recorded calls back, so that saving them again loses nothing."""

import contextlib
from typing import Any

from graphser._core.calls import with_changes
from graphser._core.capture.recording import REPLACED, Recording, note_members
from graphser._core.registry import Call
from graphser._core.restore.assemble import Assembly
from graphser._core.restore.construction import Construction
from graphser._core.restore.plan import Plan
from graphser._core.state import RECORDING
from graphser._core.values.decoder import Decoder
from graphser.errors import Unresolved
from graphser.graph import Name, NodeDescriptor
from graphser.graph.graph import within


def restore_recordings(model: Assembly, made: Construction) -> None:
    plan = model.plan
    modules = {}
    for name in _nodes_with_recordings(plan):
        with contextlib.suppress(Unresolved):  # only a call held it, and that call is forgotten
            modules[name] = model.instance(name)
    for name, module in modules.items():
        vars(module)[RECORDING] = _recording(model, made, name)
    note_members(list(modules.values()))
    for name, module in modules.items():
        node = plan.graph.nodes[name]
        overridden = [
            key for key, child in node.children.items() if child and child.target_id in plan.overrides
        ]
        vars(module)[RECORDING].constructed_members.update(
            dict.fromkeys([*node.deleted, *overridden], REPLACED)
        )


def _nodes_with_recordings(plan: Plan) -> list[str]:
    """List the recorded nodes and all under them, for which a recording tells what was deleted."""
    found: set[str] = set()
    for name in plan.part.nodes:
        node = plan.graph.nodes[name]
        if node.origin == "recorded" or node.deleted or name in found:
            found.add(name)
            found.update(child.target_id for child in node.children.values() if child)
    return [name for name in plan.part.nodes if name in found]


def _recording(model: Assembly, made: Construction, name: str) -> Recording:
    plan = model.plan
    node = plan.graph.nodes[name]
    recording = Recording(plan.class_of(name))
    if name in made.calls:
        recording.call = made.calls[name]
    elif node.origin == "recorded":
        with contextlib.suppress(Unresolved):
            call = Call(model.decoder.decode(node.args), model.decoder.decode(node.kwargs))
            if name in plan.overrides:
                call = with_changes(recording.cls, call, plan.override_arguments(name))
            recording.call = call
            recording.defaults = saved_defaults(plan, node, model.decoder)
    return recording


def saved_defaults(plan: Plan, node: NodeDescriptor, decoder: Decoder) -> dict[str, Any]:
    """Decode the defaults of a recorded call, but for those that name something unaudited or gone."""
    defaults = {}
    for parameter, term in node.defaults.items():
        names = [found for found in within(plan.graph, term) if type(found) is Name]
        if all(name in plan.part.names or plan.names.is_stock(name) for name in names):
            with contextlib.suppress(Unresolved):
                defaults[parameter] = decoder.decode(term)
    return defaults
