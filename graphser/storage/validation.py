"""Checks that the parts of an unpacked graph fit together, so that later steps can rely on them."""

from collections.abc import Collection, Iterable
from typing import Any

from graphser.errors import FormatError
from graphser.graph import Graph, Name, NodePointer, ParamPointer, TensorRef, ValueRef, View
from graphser.graph.blocks import STAND_IN
from graphser.graph.limits import MAX_NODES
from graphser.graph.terms import is_dunder, references

_NONE = type(None)
_CHILDREN = {NodePointer, _NONE}
_TENSORS = {TensorRef, ValueRef, ParamPointer, _NONE}


def require(condition: object, problem: str) -> None:
    if not condition:
        raise FormatError(f"The graph is malformed: {problem}. Get an undamaged copy of it.")


def validate_form(form: tuple[Any, ...]) -> None:
    cls, origin, kwargs, attributes, parameters, buffers, children, deleted, skipped, shadowed, held = form
    require(type(cls) is Name and origin in (0, 1, 2) and type(held) is bool, "a node has no class or origin")
    require(type(kwargs) is dict and type(attributes) is dict, "a node's arguments are not a map")
    keys = [*attributes, *parameters, *buffers, *children, *skipped, *shadowed]
    require(_all(str, [*keys, *kwargs, *(deleted or ())]), "a member's name is not text")
    require(not any(map(is_dunder, keys)), "it sets a dunder attribute")


def validate(
    graph: Graph,
    node_pointers: Iterable[NodePointer],
    param_pointers: Iterable[ParamPointer],
    tensor_refs: Collection[int],
    value_refs: Collection[int],
) -> None:
    nodes = graph.nodes
    require(len(nodes) <= MAX_NODES, f"it has more than {MAX_NODES:,} nodes")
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


def _validate_tensors(graph: Graph) -> None:
    count = len(graph.blocks)
    for block, flags, view in graph.tensors:
        lowest = 0 if view is None else STAND_IN
        if type(block) is not int or type(flags) is not int or not lowest <= block < count:
            require(False, "a tensor has no block")
        if view is not None:
            require(_well_formed(view), "a tensor has a bad shape or strides")
    pooled = [index for pool in graph.pools for index in pool]
    require(_all(int, pooled) and all(0 <= index < count for index in pooled), "a pool has no block")
    require(len(set(pooled)) == len(pooled), "a block lies in two pools")


def _well_formed(view: View) -> bool:
    numbers = [*view.shape, *view.stride, view.offset]
    return (
        type(view.dtype) is str
        and len(view.shape) == len(view.stride)
        and _all(int, numbers)
        and all(0 <= number < 2**63 for number in numbers)
    )


def _all(kind: type, values: Iterable[Any]) -> bool:
    return set(map(type, values)) <= {kind}
