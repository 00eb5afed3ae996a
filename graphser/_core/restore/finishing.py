"""The last touches on restored nodes, and what the user should be warned of."""

from collections import defaultdict
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from graphser._core.capture.recording import Recording, note_members
from graphser._core.expansion import check_expansion_limit, check_fully_stored, is_flat
from graphser._core.names import name_of
from graphser._core.registry import Call, package_of, rules_for, version_of
from graphser._core.restore.built import Built
from graphser._core.restore.likeness import Likeness
from graphser._core.restore.overriding import overridden
from graphser._core.restore.plan import Plan
from graphser._core.state import BLANK, RECORDING
from graphser._core.trust.table import TRUSTED_NAMES
from graphser._core.values.decoder import Decoder
from graphser.errors import RestoreError, Unresolved
from graphser.graph.terms import ATOMS

_OF_EVERY_MODULE = rules_for(nn.Module).on_load


def set_properties(plan: Plan, objects: dict[str, Any]) -> None:
    """Pass a saved attribute through the property or slot that its class now has for it."""
    known: dict[tuple[Any, ...], list[str]] = {}
    for name in plan.held:
        node, obj = plan.graph.nodes[name], objects[name]
        if node.cls in TRUSTED_NAMES and plan.is_unchanged(node.cls):
            continue
        kind = type(obj), id(node.attributes), node.shadowed
        if kind not in known:
            keys = [key for key in node.attributes if key not in node.shadowed]
            known[kind] = [key for key in keys if hasattr(getattr(type(obj), key, None), "__set__")]
        for key in known[kind]:
            if key in vars(obj):
                _set_property(name, obj, key, vars(obj).pop(key))


def _set_property(name: str, obj: Any, key: str, value: Any) -> None:
    descriptor = getattr(type(obj), key)
    check_expansion_limit(value, f"the property {key!r}")
    if isinstance(value, Tensor) and not value.is_meta:
        check_fully_stored(value, f"the property {key!r}")
    if not isinstance(descriptor, property) or descriptor.fset:
        descriptor.__set__(obj, value)
    elif not Likeness(exact=True)(now := getattr(obj, key), value):
        raise RestoreError(
            f"{f'{name}.{key}'.lstrip('.')} was saved as {value!r}, but is now a read-only property "
            f"that gives {now!r}. Give it a setter, or load the file with the code that saved it."
        )


def apply_rules(obj: Any) -> None:
    """Run the `on_load` rules. Those beyond what every module has go through attributes."""
    rules = rules_for(type(obj)).on_load
    if rules and rules != _OF_EVERY_MODULE:
        state = getattr(obj, "__dict__", {})
        deep = [
            state[key]
            for key in state.keys() - BLANK.keys()
            if type(state[key]) not in ATOMS and not is_flat(state[key])
        ]
        if deep and name_of(type(obj)) in TRUSTED_NAMES:
            check_expansion_limit(deep, f"the state of {type(obj).__name__}")
    for rule in rules:
        rule(obj)


def keep_recordings(built: Built, decoder: Decoder, broken: set[str]) -> None:
    """Let each module keep its recorded call, so that saving it again loses nothing."""
    plan, nodes = built.plan, built.nodes
    watched: set[str] = set()
    for name in plan.part.nodes:
        if name in watched or nodes[name].origin == "recorded" or nodes[name].deleted:
            watched.update([name], [child.target_id for child in nodes[name].children.values() if child])
    noted = [name for name in plan.part.nodes if name in watched and name not in broken]
    for name in noted:
        call = None
        if name in built.effects and name not in plan.overrides:  # its parent has called it otherwise
            call = getattr(built.states[name].get(RECORDING), "call", None)
        elif nodes[name].origin == "recorded":
            call = _call(plan, name, decoder)
        vars(built.objects[name])[RECORDING] = Recording(plan.class_of(name), call)
    note_members([built.objects[name] for name in noted])
    for name in noted:
        children = nodes[name].children.items()
        replaced = [key for key, child in children if child is not None and child.target_id in plan.overrides]
        vars(built.objects[name])[RECORDING].made.update(dict.fromkeys([*nodes[name].deleted, *replaced], -1))


def _call(plan: Plan, name: str, decoder: Decoder) -> Call | None:
    node = plan.graph.nodes[name]
    try:
        call = Call(decoder.decode(node.args), decoder.decode(node.kwargs))
    except Unresolved:
        return None
    return overridden(plan.class_of(name), call, plan.overrides[name]) if name in plan.overrides else call


def doubts(built: Built, initialised: list[str], unplaced: list[str]) -> list[str]:
    plan, messages = built.plan, []
    for name, error in built.failures.items():
        cls = built.nodes[name].cls
        harmless = plan.is_stock(cls) and plan.is_unchanged(cls)
        if built.nodes[name].held and not harmless:
            messages.append(
                f"The constructor of {cls} failed for the node {name!r} with {error!r}, "
                "so it was assembled from its saved attributes instead."
            )
    if initialised:
        messages.append(
            f"override: no saved values fit these, so they are newly initialised: {', '.join(initialised)}."
        )
    for name in dict.fromkeys(unplaced):
        messages.append(
            f"The constructor now makes more layers in {name!r}, and numbers them otherwise. "
            "It has the saved layers only."
        )
    assembled = {plan.class_of(name) for name in plan.held if name not in built.made}
    changed = defaultdict(set)
    for cls in assembled:
        for package in {package_of(base) for base in cls.__mro__ if base not in (nn.Module, Optimizer)}:
            if plan.graph.versions.get(package, version_of(package)) != version_of(package):
                changed[package].add(cls.__name__)
    for package, classes in sorted(changed.items()):
        messages.append(
            f"The file was saved with {package} {plan.graph.versions[package]}, and this is "
            f"{version_of(package)}. {', '.join(sorted(classes))} came back without a constructor, "
            "so may lack what is new. "
            "Check the outputs; to avoid this, build models inside `with graphser.GraphManager():`."
        )
    return messages
