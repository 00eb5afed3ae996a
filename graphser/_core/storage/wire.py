"""A graph's structure as msgpack. docs/reference/file-format.md specifies it.

Atoms and tuples are msgpack's own types, and references are extension types. A model may have tens of
thousands of nodes, so the loops over them leave as much as they can to msgpack's C code.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable
from itertools import islice
from typing import Any

import msgpack

from graphser._core.backend import BACKEND
from graphser._core.storage.forms import Form
from graphser._core.storage.validation import malformed, require, validate, validate_fields, validate_nesting
from graphser.errors import FormatError, GraphserError
from graphser.graph import Block, Fingerprint, Graph, NodeDescriptor, Source, TensorSpec, View
from graphser.graph.descriptors import ORIGINS, STATE_KINDS, descriptor_class
from graphser.graph.state_dicts import StateDict
from graphser.graph.terms import ATOMS, Name, NodePointer, ParamPointer, TensorRef, Term, ValueRef

# The codes of the extension types.
_NAME, _NODE, _PARAM, _TENSOR, _VALUE, _INTEGER, _LIST, _ORDERED = range(8)

_UNICODE_ERRORS = "surrogatepass"  # a str may hold lone surrogates, as that of an odd file name does
_SHORT_INDICES = 1 << 16  # an index below this takes two bytes, and any other four


def _extension(code: int, payload: bytes) -> msgpack.ExtType:
    return tuple.__new__(msgpack.ExtType, (code, payload))  # skips checks that cost more than the packing


# An array stands for a tuple, unless its first item is one of these.
_LIST_MARK = _extension(_LIST, b"")
_ORDERED_MARK = _extension(_ORDERED, b"")
_PACKED_MARKS = msgpack.packb(_LIST_MARK), msgpack.packb(_ORDERED_MARK)
_NEEDS_NO_MARK = ATOMS | {NodePointer}


def _index_bytes(index: int) -> bytes:
    return index.to_bytes(2 if index < _SHORT_INDICES else 4)


_INDEX_CODES = {TensorRef: _TENSOR, ValueRef: _VALUE}
# What to write for the rarer types that msgpack does not write by itself. It writes a list as an array,
# and an int only if that fits in 64 bits.
_PACKERS: dict[type, Callable[[Any], Any]] = {
    Name: lambda name: _extension(_NAME, f"{name.module}:{name.qualname}".encode()),
    ParamPointer: lambda pointer: _extension(_PARAM, msgpack.packb([pointer.target_id, pointer.param_name])),
    TensorRef: lambda ref: _extension(_TENSOR, _index_bytes(ref)),
    ValueRef: lambda ref: _extension(_VALUE, _index_bytes(ref)),
    int: lambda big: _extension(_INTEGER, big.to_bytes(big.bit_length() // 8 + 1, signed=True)),
    View: list,
}
_UNPACKERS: dict[int, Callable[[bytes], Any]] = {
    _NAME: lambda payload: Name(*payload.decode().split(":")),
    _NODE: lambda payload: NodePointer(payload.decode(errors=_UNICODE_ERRORS)),
    _PARAM: lambda payload: ParamPointer(*msgpack.unpackb(payload)),
    _TENSOR: TensorRef.from_bytes,
    _VALUE: ValueRef.from_bytes,
    _INTEGER: lambda payload: int.from_bytes(payload, signed=True),
    _LIST: lambda payload: _LIST_MARK,
    _ORDERED: lambda payload: _ORDERED_MARK,
}


def pack_graph(graph: Graph) -> bytes:
    """Pack all of a graph but its blocks."""
    packer = msgpack.Packer(default=_packable, strict_types=True, unicode_errors=_UNICODE_ERRORS)
    nodes, packed_forms, defaults = _split_into_forms(graph, packer)
    fields: dict[str, Any] = {
        "versions": graph.versions,
        "metadata": _marked(graph.metadata),
        "root": graph.root,
        "nodes": nodes,
        "values": list(map(list, graph.values)),  # msgpack would call back for each tuple
        "blocks": [spec.block for spec in graph.tensors],
        "flags": [spec.flags for spec in graph.tensors],
        "views": {index: spec.view for index, spec in enumerate(graph.tensors) if spec.view},
        "pools": graph.pools,
    }
    if defaults:
        fields["defaults"] = defaults
    if graph.fingerprints:
        fields["fingerprints"] = {str(cls): tuple(each) for cls, each in graph.fingerprints.items()}
    if graph.needed_rules:
        fields["rules"] = graph.needed_rules
    if graph.state_dicts:
        fields["state_dicts"] = {name: tuple(each) for name, each in graph.state_dicts.items()}

    # The forms are packed already, so the map of all fields is put together by hand.
    pieces = [
        packer.pack_map_header(len(fields) + 1),
        packer.pack("forms"),
        packer.pack_array_header(len(packed_forms)),
        *packed_forms,
    ]
    for key, value in fields.items():
        pieces += [packer.pack(key), packer.pack(value)]
    return b"".join(pieces)


def _split_into_forms(graph: Graph, packer: msgpack.Packer) -> tuple[list[Any], list[bytes], dict[int, Term]]:
    """Return a row for each node, the packed forms that the rows number, and the forms' defaults by number.

    Forms are compared as packed bytes, which is fast, and tells `1` from `1.0` and `True`. Nodes share a
    form only if the defaults of their calls are equal too.
    """
    class_names = {node.cls for node in graph.nodes.values()}
    classes = {cls: _packable(_as_name(cls)) for cls in class_names}
    form_numbers: dict[tuple[bytes, bytes], int] = {}  # by the packed form and its packed defaults
    defaults = {}
    rows = []
    for name, node in graph.nodes.items():
        # The fields of a `Form`, as lists: msgpack writes those without calling back into Python.
        form = packer.pack(
            [
                classes[node.cls],
                ORIGINS.index(node.origin),
                node.kwargs and _marked(node.kwargs),
                node.attributes,
                [*node.parameters],
                [*node.buffers],
                [*node.children],
                [*node.deleted],
                [*node.skipped],
                [*node.shadowed],
                node.held,
                STATE_KINDS.index(node.state_kind),
                node.reduction,
                node.shared_tables or None,
            ]
        )
        if node.defaults:
            marked = _marked(node.defaults)
            number = form_numbers.setdefault((form, packer.pack(marked)), len(form_numbers))
            defaults[number] = marked
        else:
            number = form_numbers.setdefault((form, b""), len(form_numbers))
        members = [*node.parameters.values(), *node.buffers.values(), *node.children.values()]
        rows.append([name, number, _marked(node.args), members])
    return rows, [form for form, _ in form_numbers], defaults


def _as_name(cls: str) -> Name:
    return cls if type(cls) is Name else Name(*cls.rsplit(".", 1))


def _packable(value: Any) -> Any:
    """Return what msgpack is to write for a value that it does not know."""
    # Nearly all are indices, pointers to nodes and tuples, so these are spared further calls.
    kind = type(value)
    if kind in _INDEX_CODES and value < _SHORT_INDICES:
        return tuple.__new__(msgpack.ExtType, (_INDEX_CODES[kind], value.to_bytes(2)))
    if kind is NodePointer:
        return tuple.__new__(msgpack.ExtType, (_NODE, value.target_id.encode("utf-8", _UNICODE_ERRORS)))
    if kind is tuple:
        return list(value)
    if kind not in _PACKERS:
        raise FormatError(f"The graph holds a {kind.__name__}, which is not a stored value.")
    return _PACKERS[kind](value)


def _marked(term: Term) -> Any:
    """Mark the lists and ordered dicts that arguments and metadata hold in place, to keep their types."""
    kind = type(term)
    if kind is tuple:
        if _NEEDS_NO_MARK.issuperset(map(type, term)):  # as the arguments of most calls
            return list(term)
        return [_marked(item) for item in term]
    if kind is dict:
        return {key: _marked(item) for key, item in term.items()}
    if kind is list:
        return [_LIST_MARK, *map(_marked, term)]
    if kind is OrderedDict:
        return [_ORDERED_MARK, _marked(dict(term))]
    return term


def _unmarked(array: tuple[Any, ...]) -> Term:
    """Turn an unpacked array into the list or ordered dict that its mark asks for, if it has one."""
    if not array or type(array[0]) is not msgpack.ExtType:
        return array
    if array[0] is _LIST_MARK:
        return list(array[1:])
    return OrderedDict(array[1])


def unpack_graph(data: bytes, blocks: list[Block], source: Source) -> Graph:
    """Rebuild a graph, and check that its parts fit together. Whatever is wrong raises `FormatError`."""
    try:
        return _unpack(data, blocks, source)
    except GraphserError:
        raise
    except Exception as error:
        raise FormatError(f"The graph is malformed ({error!r}). Get an undamaged copy of it.") from error


def _unpack(data: bytes, blocks: list[Block], source: Source) -> Graph:
    # References are noted as msgpack meets them, so that checking them takes no walk through the graph.
    seen: dict[int, dict[bytes, Any]] = {code: {} for code in _UNPACKERS}

    def note_extension(code: int, payload: bytes) -> Term:
        term = seen[code][payload] = _unpack_extension(code, payload)
        return term

    may_have_marks = any(mark in data for mark in _PACKED_MARKS)  # if not, each array is spared a call
    fields = msgpack.unpackb(
        data,
        use_list=False,
        strict_map_key=False,
        unicode_errors=_UNICODE_ERRORS,
        ext_hook=note_extension,
        list_hook=_unmarked if may_have_marks else None,
    )
    validate_nesting(fields)
    forms = [Form(*stored) for stored in fields["forms"]]
    validate_fields(fields, forms, len(data))
    nodes = _unpack_nodes(fields, forms)
    tensors = _unpack_tensors(fields)
    graph = Graph(
        nodes=nodes,
        metadata=fields["metadata"],
        root=fields["root"],
        values=list(fields["values"]),
        tensors=tensors,
        blocks=blocks,
        pools=list(fields["pools"]),
        names=set(seen[_NAME].values()),
        versions=fields["versions"],
        fingerprints={cls: Fingerprint(*each) for cls, each in fields.get("fingerprints", {}).items()},
        source=source,
        backend=BACKEND,
        state_dicts={name: StateDict(*each) for name, each in fields.get("state_dicts", {}).items()},
        needed_rules=fields.get("rules", {}),
    )
    validate(
        graph,
        node_pointers=seen[_NODE].values(),
        param_pointers=seen[_PARAM].values(),
        tensor_refs=seen[_TENSOR].values(),
        value_refs=seen[_VALUE].values(),
    )
    return graph


@functools.lru_cache(maxsize=1024)  # references are immutable, and small files share most of theirs
def _unpack_extension(code: int, payload: bytes) -> Term:
    return _UNPACKERS[code](payload)


def _unpack_nodes(fields: dict[str, Any], forms: list[Form]) -> dict[str, NodeDescriptor]:
    rows = fields["nodes"]
    nodes = {name: _descriptor(forms[number], args, members) for name, number, args, members in rows}
    require(len(nodes) == len(rows), "two nodes have one name")
    if defaults := fields.get("defaults"):
        for name, number, _args, _members in rows:
            nodes[name].defaults = defaults.get(number, {})
    return nodes


def _descriptor(form: Form, args: tuple[Term, ...], members: tuple[Term, ...]) -> NodeDescriptor:
    """Make a node from its form. `members` are the terms of its parameters, buffers and children, in a row.

    This runs for every node, so it passes arguments by position and spares empty tables their `zip`.
    """
    parameters = form.parameter_names
    buffers = form.buffer_names
    children = form.child_names
    if type(args) is not tuple or len(members) != len(parameters) + len(buffers) + len(children):
        raise malformed("a node does not fit its form")
    return descriptor_class(form.cls)(
        form.cls,
        args,
        form.kwargs.copy(),
        ORIGINS[form.origin],
        form.attributes,
        dict(zip(parameters, members)) if parameters else {},
        dict(zip(buffers, islice(members, len(parameters), None))) if buffers else {},
        dict(zip(children, members[-len(children) :])) if children else {},
        form.deleted,
        form.skipped,
        form.shadowed,
        form.held,
        STATE_KINDS[form.state_kind],
        form.reduction,
        form.shared_tables or {},
    )


def _unpack_tensors(fields: dict[str, Any]) -> list[TensorSpec]:
    views: list[View | None] = [None] * len(fields["blocks"])
    for index, view in fields["views"].items():
        views[index] = View(*view)
    rows = zip(fields["blocks"], fields["flags"], views, strict=True)
    return [tuple.__new__(TensorSpec, row) for row in rows]  # spares each a call in Python
