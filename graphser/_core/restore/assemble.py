"""Step 4 of a load: give every node an instance and its saved state. This alone gives the saved model.

What only some files need is imported where it is used, which spares the first load of the others.
"""

import contextlib
from typing import Any

from graphser._core.restore.construction import Construction
from graphser._core.restore.fill_order import attributes_that_wait, dependencies_first
from graphser._core.restore.filling import (
    UnresolvedAttribute,
    apply_reduction,
    call_setstate,
    fill,
    reduced_instance,
    run_on_fill_rules,
    set_members,
)
from graphser._core.restore.opaque import complete_opaque
from graphser._core.restore.plan import Plan
from graphser._core.state import BLANK, join_path
from graphser._core.tensors.store import TensorStore
from graphser._core.values.decoder import Decoder
from graphser._core.values.reducing import own_pickle_methods
from graphser.errors import Unresolved


class Assembly:
    """The live objects of one load: an instance for each node, and the decoder of all else."""

    def __init__(self, plan: Plan, made: Construction) -> None:
        self.plan = plan
        placement = plan.placement
        if placement.dtype is not None:
            from graphser._core.restore.precision import dtypes_by_rule

            placement = placement._replace(dtypes_by_rule=dtypes_by_rule(plan))
        self.tensors = TensorStore(plan.graph, placement, source=made.source, to_refill=made.tensors)
        self.decoder = Decoder(plan.graph, plan.names, self.tensors, self.instance)
        # Every blank instance exists before any is filled, so nodes may refer to each other in a circle.
        nodes = plan.graph.nodes
        self.instances = {
            name: object.__new__(plan.class_of(name))
            for name in plan.held
            if name not in made.instances and nodes[name].reduction is None
        }
        self.instances.update(made.instances)

    def instance(self, name: str) -> Any:
        """Return a node's instance. One that a reduction makes, or only a call holds, comes on demand."""
        if name in self.instances:
            return self.instances[name]
        node = self.plan.graph.nodes[name]
        cls = self.plan.class_of(name)
        obj = object.__new__(cls) if node.reduction is None else reduced_instance(node, self.decoder)
        self.instances[name] = obj
        if not node.held:
            try:
                self.decoder.nested(lambda node: fill(obj, cls, node, self.decoder), node)
            except Unresolved:
                del self.instances[name]
                raise
        return obj

    def close(self) -> None:
        """Drop the decoder, which refers back to this. That circle would keep the model alive."""
        del self.decoder


def assemble(plan: Plan, made: Construction) -> Assembly:
    """Read the tensors, once, and fill every node."""
    model = Assembly(plan, made)
    model.tensors.read(plan.part.blocks)
    nodes = plan.graph.nodes

    # A helper object may look into the modules that it holds while it is rebuilt. So attributes with
    # such helpers wait for a second pass, which fills a module before whatever refers to it.
    waiting = attributes_that_wait(plan.graph, plan.held)
    for name, patch in made.patches.items():
        if patch.fallbacks:
            waiting[name] = list(dict.fromkeys([*waiting.get(name, ()), *patch.fallbacks]))

    # So may a `__setstate__`, and a reduction. A node that a reduction makes does not even exist before its
    # turn, so then all the work is left to the second pass.
    has_own_methods = any(map(own_pickle_methods, plan.classes.values()))
    has_reductions = any(nodes[name].reduction is not None for name in plan.held)
    name = ""
    try:
        if not has_reductions:
            for name in reversed(plan.held):
                node = nodes[name]
                obj = model.instances[name]
                set_members(obj, plan.classes[node.cls], node, model.decoder, waiting.get(name, ()))
        if waiting or has_own_methods or has_reductions:
            for name in dependencies_first(plan.graph, plan.held):
                _complete(model, made, name, waiting.get(name, []), has_members=not has_reductions)
        else:
            for name in reversed(plan.held):
                run_on_fill_rules(model.instances[name], nodes[name])
    except UnresolvedAttribute as error:
        raise _no_replacement(name, error.key, error) from error
    except Exception as error:
        error.add_note(f"at the node {name!r}")
        raise
    return model


def _complete(
    model: Assembly, made: Construction, name: str, waiting: list[str], *, has_members: bool
) -> None:
    """Take a node through the second pass. It `has_members` if the first pass has taken place."""
    node = model.plan.graph.nodes[name]
    obj = model.instance(name)
    from_reduction = apply_reduction(obj, node, model.decoder)
    if not has_members:
        set_members(obj, model.plan.classes[node.cls], node, model.decoder, waiting)
    if waiting:
        _fill_waiting(model, made, name, waiting)
    call_setstate(obj, node, from_reduction)
    run_on_fill_rules(obj, node)
    if node.state_kind == "opaque":
        complete_opaque(obj, node, model.decoder)


def _fill_waiting(model: Assembly, made: Construction, name: str, keys: list[str]) -> None:
    attributes = model.plan.graph.nodes[name].attributes
    state = vars(model.instances[name])
    for key in keys:
        try:
            state[key] = model.decoder.decode(attributes[key])
        except Unresolved as error:
            state[key] = _fall_back(model, made, name, key, error)
    for key in attributes:  # put them back in the saved order
        if key in state and key not in BLANK:
            state[key] = state.pop(key)


def _fall_back(model: Assembly, made: Construction, name: str, key: str, error: Unresolved) -> Any:
    """Decode an attribute that names code which is gone, with what the constructor has in its place."""
    from graphser._core.restore.fallbacks import decode_with_fallback

    fallbacks = made.patches[name].fallbacks if name in made.patches else {}
    if key in fallbacks:
        with contextlib.suppress(Unresolved):
            term = model.plan.graph.nodes[name].attributes[key]
            value = decode_with_fallback(model.decoder, term, fallbacks[key])
            made.findings.fallbacks[join_path(name, key)] = str(error)
            return value
    raise _no_replacement(name, key, error) from error


def _no_replacement(name: str, key: str, error: Unresolved) -> Unresolved:
    return Unresolved(
        f"Cannot restore {join_path(name, key)}: {error} No constructor puts anything in its place; "
        "load the file with the code that saved it."
    )
