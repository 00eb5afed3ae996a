"""Step 4 of a load: give every node an instance and its saved state. This alone gives the saved model."""

import contextlib
from collections.abc import Collection
from typing import Any

from torch import nn

from graphser._core.registry import rules_for
from graphser._core.restore.construction import Construction
from graphser._core.restore.fallbacks import decode_with_fallback
from graphser._core.restore.fill_order import attributes_that_wait, dependencies_first
from graphser._core.restore.plan import Plan
from graphser._core.state import BLANK, State, blank_state, join_path, set_state
from graphser._core.tensors.store import TensorStore
from graphser._core.values.decoder import Decoder
from graphser.errors import Unresolved
from graphser.graph import NodeDescriptor
from graphser.graph.terms import ATOMS


class Assembly:
    """The live objects of one load: an instance for each node, and the decoder of all else."""

    def __init__(self, plan: Plan, made: Construction) -> None:
        self.plan = plan
        self.tensors = TensorStore(plan.graph, plan.placement, source=made.source, to_refill=made.tensors)
        self.decoder = Decoder(plan.graph, plan.names, self.tensors, self.instance)
        # Every instance exists before any is filled, so nodes may refer to each other in a circle.
        self.instances = {
            name: object.__new__(plan.class_of(name)) for name in plan.held if name not in made.instances
        }
        self.instances.update(made.instances)

    def instance(self, name: str) -> Any:
        """Return a node's instance. One that only a recorded call holds is assembled on demand."""
        if name not in self.instances:
            cls = self.plan.class_of(name)
            obj = self.instances[name] = object.__new__(cls)
            try:
                self.decoder.nested(
                    lambda node: fill(obj, cls, node, self.decoder), self.plan.graph.nodes[name]
                )
            except Unresolved:
                del self.instances[name]
                raise
        return self.instances[name]


def assemble(plan: Plan, made: Construction) -> Assembly:
    """Read the tensors, once, and fill every node."""
    model = Assembly(plan, made)
    model.tensors.read(plan.part.blocks)

    # A helper object may look into the modules that it holds while it is rebuilt. So attributes with
    # such helpers wait for a second pass, which fills a module before whatever refers to it.
    waiting = attributes_that_wait(plan.graph, plan.held)
    for name, patch in made.patches.items():
        if patch.fallbacks:
            waiting[name] = list(dict.fromkeys([*waiting.get(name, ()), *patch.fallbacks]))
    name = ""
    try:
        for name in reversed(plan.held):
            _fill_node(model, name, waiting.get(name, ()))
        for name in dependencies_first(plan.graph, plan.held, waiting):
            if name in waiting:
                _fill_waiting(model, made, name, waiting[name])
            obj = model.instances[name]
            for rule in rules_for(type(obj)).on_fill:
                rule(obj)
    except Exception as error:
        error.add_note(f"at the node {name!r}")
        raise
    return model


def fill(obj: Any, cls: type, node: NodeDescriptor, decoder: Decoder) -> None:
    """Give an instance its saved state in one go, as is enough for a constructor's argument."""
    state = _tables(node, cls, decoder)
    state.update(zip(node.attributes, decoder.each(node.attributes.values())))
    set_state(obj, cls, state)
    for rule in rules_for(cls).on_fill:
        rule(obj)


def _tables(node: NodeDescriptor, cls: type, decoder: Decoder) -> State:
    """Return a new state with a node's parameters, buffers and children."""
    if not issubclass(cls, nn.Module):  # an optimizer
        return {}
    state = blank_state()
    decode = decoder.decode
    if node.parameters:
        state["_parameters"] = {key: decode(term) for key, term in node.parameters.items()}
    if node.buffers:
        state["_buffers"] = {key: decode(term) for key, term in node.buffers.items()}
    if node.children:
        state["_modules"] = {key: decode(term) for key, term in node.children.items()}
    return state


def _fill_node(model: Assembly, name: str, waiting: Collection[str]) -> None:
    node = model.plan.graph.nodes[name]
    cls = model.plan.classes[node.cls]
    state = _tables(node, cls, model.decoder)
    for key, term in node.attributes.items():
        if type(term) in ATOMS:
            state[key] = term
        elif key not in waiting:
            try:
                state[key] = model.decoder.decode(term)
            except Unresolved as error:
                raise _no_replacement(name, key, error) from error
    set_state(model.instances[name], cls, state)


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
