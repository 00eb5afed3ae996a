"""Checks that the parts of an unpacked graph fit together, so that later steps can rely on them."""

import gc
import itertools
from collections import OrderedDict
from collections.abc import Collection, Iterable
from typing import Any

from graphser.errors import FormatError
from graphser.graph import Graph, Name, NodePointer, ParamPointer, TensorRef, ValueRef, View, limits
from graphser.graph.blocks import STAND_IN
from graphser.graph.graph import within
from graphser.graph.terms import ATOMS, is_dunder, references

_NONE = type(None)
_CHILDREN = {NodePointer, _NONE}
_TENSORS = {TensorRef, ValueRef, ParamPointer, _NONE}
_CONTAINERS = {tuple, list, dict, OrderedDict}
_TERMS = {*ATOMS, *_CONTAINERS, *_TENSORS, bytes, Name, NodePointer}
_TABLES = {"_parameters", "_buffers", "_modules"}
_FRAMING = 8  # levels that the layout of a graph adds around a term


def require(condition: object, problem: str) -> None:
    if not condition:
        raise FormatError(f"The graph is malformed: {problem}. Get an undamaged copy of it.")


def validate_fields(fields: dict[str, Any], size: int) -> None:
    """Bound what was unpacked from `size` bytes, before anything recurses into it or copies from it."""
    level: list[Any] = [fields]
    for _ in range(limits.MAX_INLINE + _FRAMING):
        items = gc.get_referents(*level)  # all that these containers hold, at the speed of C
        kinds = list(map(type, items))
        require(_TERMS.issuperset(kinds), "it holds something that is not a stored value")
        if not (level := list(itertools.compress(items, map(_CONTAINERS.__contains__, kinds)))):
            break
    require(not level, f"it nests containers in place more than {limits.MAX_INLINE} deep")
    require(len(fields["nodes"]) <= limits.MAX_NODES, f"it has more than {limits.MAX_NODES:,} nodes")
    members = [len(form[2]) + len(form[3]) for form in fields["forms"]]
    require(
        sum(members[node[1]] for node in fields["nodes"])
        <= limits.MEMBERS_ALLOWED + limits.MEMBERS_PER_BYTE * size,
        "its nodes have far more attributes than it stores",
    )
    for defaults in fields.get("defaults", {}).values():
        require(type(defaults) is dict and _all(str, defaults), "a node's defaults are not a map")
    for cls, (digest, assigned) in fields.get("fingerprints", {}).items():
        require(type(assigned) is tuple and _all(str, [cls, digest, *assigned]), "a fingerprint is not text")


def validate_form(form: tuple[Any, ...]) -> None:
    cls, origin, kwargs, attributes, parameters, buffers, children, deleted, skipped, shadowed, held = form
    require(type(cls) is Name and origin in (0, 1, 2) and type(held) is bool, "a node has no class or origin")
    require(type(kwargs) is dict and type(attributes) is dict, "a node's arguments are not a map")
    keys = [*attributes, *parameters, *buffers, *children, *skipped, *shadowed]
    require(_all(str, [*keys, *kwargs, *(deleted or ())]), "a member's name is not text")
    require("__" not in " ".join(keys) or not any(map(is_dunder, keys)), "it sets a dunder attribute")
    require(_TABLES.isdisjoint(attributes), "an attribute takes the place of a node's members")


def validate(
    graph: Graph,
    node_pointers: Iterable[NodePointer],
    param_pointers: Iterable[ParamPointer],
    tensor_refs: Collection[int],
    value_refs: Collection[int],
) -> None:
    nodes = graph.nodes
    require(all(map(str.isprintable, graph.names)), "a class or function has control characters in its name")
    require(_all(str, nodes), "a node's name is not text")
    for name in {pointer.target_id for pointer in node_pointers} - nodes.keys():
        require(False, f"a pointer to the node {name!r} dangles")
    for pointer in param_pointers:
        target = nodes[pointer.target_id].parameters if pointer.target_id in nodes else {}
        require(type(target.get(pointer.param_name)) in (TensorRef, ValueRef), f"{pointer} dangles")
    require(max(tensor_refs, default=-1) < len(graph.tensors), "a pointer to a tensor dangles")
    require(max(value_refs, default=-1) < len(graph.values), "a pointer to a value dangles")
    children = {type(term) for node in nodes.values() for term in node.children.values()}
    tensors = {type(t) for n in nodes.values() for t in (*n.parameters.values(), *n.buffers.values())}
    require(children <= _CHILDREN and tensors <= _TENSORS, "a member is of the wrong kind")
    require(_all(tuple, graph.values) and _all(str, (v[0] for v in graph.values)), "a value has no kind")
    require(type(graph.metadata) is dict and not list(references(graph.metadata)), "bad metadata")
    require(_all(str, [*graph.versions, *graph.versions.values()]), "a version is not text")
    _validate_tensors(graph)
    if not all(node.held for node in nodes.values()):
        _validate_held(graph)


def _validate_held(graph: Graph) -> None:
    """A mere argument is not checked as the model's nodes are, so the model may not hold it."""
    nodes = graph.nodes
    states = [(n.children, n.parameters, n.buffers, n.attributes) for n in nodes.values() if n.held]
    for term in within(graph, (graph.root, states)):
        if type(term) is NodePointer and not nodes[term.target_id].held:
            require(False, f"the model holds {term.target_id!r}, which is marked as a mere argument")


def _validate_tensors(graph: Graph) -> None:
    count = len(graph.blocks)
    for block, flags, view in graph.tensors:
        lowest = 0 if view is None else STAND_IN
        if type(block) is not int or type(flags) is not int or not lowest <= block < count:
            require(False, "a tensor has no block")
        if view is not None:
            require(_well_formed(view), "a tensor has a bad shape or strides")
    for entry in graph.values:
        if entry[0] == "tensor":
            _, dtype, shape, trains, _, values, *_ = entry
            fits = type(shape) is tuple and type(trains) is bool and type(values) is tuple
            require(fits and _well_formed(View(dtype, shape, shape, 0)), "a tensor has a bad shape")
    pooled = [index for pool in graph.pools for index in pool]
    require(_all(int, pooled) and all(0 <= index < count for index in pooled), "a pool has no block")
    require(len(set(pooled)) == len(pooled), "a block lies in two pools")


def _well_formed(view: View) -> bool:
    numbers = [*view.shape, *view.stride, view.offset]
    return (
        type(view.dtype) is str
        and type(view.shape) is type(view.stride) is tuple
        and len(view.shape) == len(view.stride) <= limits.MAX_DIMENSIONS
        and _all(int, numbers)
        and all(0 <= number < 2**63 for number in numbers)
    )


def _all(kind: type, values: Iterable[Any]) -> bool:
    return {kind}.issuperset(map(type, values))
