"""Checks that the parts of an unpacked graph fit together, so that later steps can rely on them.

A checksum proves only that a file is as it was written, and anyone can write one. The checks run on every
load, so they compare whole sets of types where they can, which Python does in C.
"""

import gc
import itertools
from collections import OrderedDict
from collections.abc import Collection, Iterable
from typing import Any

from graphser._core.storage.forms import Form
from graphser.errors import FormatError
from graphser.graph import Graph, Name, NodePointer, ParamPointer, TensorRef, ValueRef, View, limits
from graphser.graph.blocks import STAND_IN
from graphser.graph.descriptors import STATE_KINDS
from graphser.graph.entries import TensorEntry
from graphser.graph.graph import within
from graphser.graph.terms import ATOMS, are_settable, references

_CHILD_TYPES = {NodePointer, type(None)}
_TENSOR_TYPES = {TensorRef, ValueRef, ParamPointer, type(None)}
_CONTAINER_TYPES = {tuple, list, dict, OrderedDict}
_TERM_TYPES = {*ATOMS, *_CONTAINER_TYPES, *_TENSOR_TYPES, bytes, Name, NodePointer}
_MEMBER_TABLES = {"_parameters", "_buffers", "_modules"}
_FRAMING_LEVELS = 8  # that the layout of a graph adds around a term


def malformed(problem: str) -> FormatError:
    return FormatError(f"The graph is malformed: {problem}. Get an undamaged copy of it.")


def require(condition: object, problem: str) -> None:
    if not condition:
        raise malformed(problem)


def validate_nesting(fields: dict[str, Any]) -> None:
    """Check, level by level, that only terms were unpacked, and not so deep that recursion would overflow."""
    containers: list[Any] = [fields]
    for _ in range(limits.MAX_INLINE + _FRAMING_LEVELS):
        items = gc.get_referents(*containers)  # all that these containers hold, at the speed of C
        types = list(map(type, items))
        require(_TERM_TYPES.issuperset(types), "it holds something that is not a stored value")
        is_container = map(_CONTAINER_TYPES.__contains__, types)
        containers = list(itertools.compress(items, is_container))
        if not containers:
            return
    raise malformed(f"it nests containers in place more than {limits.MAX_INLINE} deep")


def validate_fields(fields: dict[str, Any], forms: list[Form], size: int) -> None:
    """Check what was unpacked from `size` bytes, before nodes are made from it."""
    rows = fields["nodes"]
    require(len(rows) <= limits.MAX_NODES, f"it has more than {limits.MAX_NODES:,} nodes")

    # Each node gets a copy of what its form stores once.
    form_sizes = [len(form.kwargs) + len(form.attributes) for form in forms]
    copied = sum([form_sizes[number] for _name, number, _args, _members in rows])
    allowed = limits.MEMBERS_ALLOWED + limits.MEMBERS_PER_BYTE * size
    require(copied <= allowed, "its nodes have far more attributes than it stores")

    for defaults in fields.get("defaults", {}).values():
        require(type(defaults) is dict and _all_of_type(str, defaults), "a node's defaults are not a map")
    for cls, (digest, possible, certain) in fields.get("fingerprints", {}).items():
        require(_all_of_type(tuple, [possible, certain]), "a fingerprint is not text")
        require(_all_of_type(str, [cls, digest, *possible, *certain]), "a fingerprint is not text")
    for form in forms:
        _validate_form(form)


def _validate_form(form: Form) -> None:
    require(
        type(form.cls) is Name and form.origin in (0, 1, 2) and type(form.held) is bool,
        "a node has no class or origin",
    )
    require(type(form.kwargs) is dict and type(form.attributes) is dict, "a node's arguments are not a map")
    keys = [
        *form.attributes,
        *form.parameter_names,
        *form.buffer_names,
        *form.child_names,
        *form.skipped,
        *form.shadowed,
    ]
    require(are_settable(keys), "a member's name is a dunder, or not text")
    require(_all_of_type(str, [*form.kwargs, *(form.deleted or ())]), "a name in a call is not text")
    require(_MEMBER_TABLES.isdisjoint(form.attributes), "an attribute takes the place of a node's members")
    require(form.state_kind in range(len(STATE_KINDS)), "a node has an unknown kind of state")
    needs_reduction = STATE_KINDS[form.state_kind] == "opaque" or form.reduction is not None
    require(type(form.reduction) is ValueRef or not needs_reduction, "a node's reduction is missing")
    if form.shared_tables is not None:
        are_tables = type(form.shared_tables) is dict and _MEMBER_TABLES.issuperset(form.shared_tables)
        require(are_tables, "a node shares something that is not a table")


def validate(
    graph: Graph,
    *,
    node_pointers: Iterable[NodePointer],
    param_pointers: Iterable[ParamPointer],
    tensor_refs: Collection[int],
    value_refs: Collection[int],
) -> None:
    """Check a finished graph, given all the references that occur anywhere in it."""
    require(all(map(str.isprintable, graph.names)), "a class or function has control characters in its name")
    require(_all_of_type(str, graph.nodes), "a node's name is not text")
    _validate_pointers(graph, node_pointers, param_pointers)
    require(max(tensor_refs, default=-1) < len(graph.tensors), "a pointer to a tensor dangles")
    require(max(value_refs, default=-1) < len(graph.values), "a pointer to a value dangles")
    _validate_members(graph)
    kinds = (entry[0] for entry in graph.values)
    require(_all_of_type(tuple, graph.values) and _all_of_type(str, kinds), "a value has no kind")
    require(type(graph.metadata) is dict and not list(references(graph.metadata)), "bad metadata")
    require(_all_of_type(str, [*graph.versions, *graph.versions.values()]), "a version is not text")
    require(_all_of_type(str, [*graph.needed_rules, *graph.needed_rules.values()]), "a rule is not text")
    _validate_tensors(graph)
    _validate_pools(graph)
    if not all(node.held for node in graph.nodes.values()):
        _validate_held(graph)


def _validate_pointers(
    graph: Graph, node_pointers: Iterable[NodePointer], param_pointers: Iterable[ParamPointer]
) -> None:
    absent = {pointer.target_id for pointer in node_pointers} - graph.nodes.keys()
    if absent:
        raise malformed(f"a pointer to the node {next(iter(absent))!r} dangles")
    for pointer in param_pointers:
        owner = graph.nodes.get(pointer.target_id)
        parameters = {} if owner is None else owner.parameters
        # Another pointer will not do, since pointers could then go round in a circle.
        if type(parameters.get(pointer.param_name)) not in (TensorRef, ValueRef):
            raise malformed(f"{pointer} dangles")


def _validate_members(graph: Graph) -> None:
    nodes = graph.nodes.values()
    child_types = {type(term) for node in nodes for term in node.children.values()}
    tensor_types = {
        type(term) for node in nodes for term in (*node.parameters.values(), *node.buffers.values())
    }
    require(child_types <= _CHILD_TYPES and tensor_types <= _TENSOR_TYPES, "a member is of the wrong kind")


def _validate_held(graph: Graph) -> None:
    """Check that the model holds no node that is marked as a mere argument, since those are checked less."""
    held = [node for node in graph.nodes.values() if node.held]
    states = [node.state_terms() for node in held]
    for term in within(graph, (graph.root, states)):
        if type(term) is NodePointer and not graph.nodes[term.target_id].held:
            raise malformed(f"the model holds {term.target_id!r}, which is marked as a mere argument")


def _validate_tensors(graph: Graph) -> None:
    block_count = len(graph.blocks)
    for block, flags, view in graph.tensors:
        lowest = 0 if view is None else STAND_IN  # a tensor without a block takes its shape from its view
        if type(block) is not int or type(flags) is not int or not lowest <= block < block_count:
            raise malformed("a tensor has no block")
        if view is not None:
            require(_is_well_formed(view), "a tensor has a bad shape or strides")
    for entry in graph.values:
        if entry[0] == "tensor":
            tensor = TensorEntry(*entry)
            typed = (
                type(tensor.shape) is tuple
                and type(tensor.requires_grad) is bool
                and type(tensor.data) is tuple
                and len(tensor.data) > 0
            )
            # It has no strides of its own, so its shape is checked in their place too.
            as_view = View(tensor.dtype, tensor.shape, tensor.shape, 0)
            require(typed and _is_well_formed(as_view), "a tensor has a bad shape")


def _validate_pools(graph: Graph) -> None:
    pooled = [index for pool in graph.pools for index in pool]
    exist = _all_of_type(int, pooled) and all(0 <= index < len(graph.blocks) for index in pooled)
    require(exist, "a pool has no block")
    require(len(set(pooled)) == len(pooled), "a block lies in two pools")


def _is_well_formed(view: View) -> bool:
    numbers = [*view.shape, *view.stride, view.offset]
    return (
        type(view.dtype) is str
        and type(view.shape) is type(view.stride) is tuple
        and len(view.shape) == len(view.stride) <= limits.MAX_DIMENSIONS
        and _all_of_type(int, numbers)
        and all(0 <= number < 2**63 for number in numbers)
    )


def _all_of_type(cls: type, values: Iterable[Any]) -> bool:
    return {cls}.issuperset(map(type, values))
