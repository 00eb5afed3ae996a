"""A graph's structure as msgpack. docs/file-format.md specifies it."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from itertools import islice
from typing import Any

import msgpack

from graphser._core.backend import BACKEND
from graphser._core.storage.validation import require, validate, validate_fields, validate_form
from graphser.errors import FormatError, GraphserError
from graphser.graph import Block, Fingerprint, Graph, NodeDescriptor, Source, TensorSpec, View
from graphser.graph.descriptors import ORIGINS, descriptor_class
from graphser.graph.terms import ATOMS, Name, NodePointer, ParamPointer, TensorRef, ValueRef

_NAME, _NODE, _PARAM, _TENSOR, _VALUE, _INTEGER, _LIST, _ORDERED = range(8)
_TEXT = "surrogatepass"


def _ext(code: int, data: bytes) -> msgpack.ExtType:
    return tuple.__new__(msgpack.ExtType, (code, data))  # skips checks that cost more than the packing


def _index(code: int) -> Callable[[int], msgpack.ExtType]:
    return lambda index: _ext(code, index.to_bytes(2 if index < 65536 else 4))


# msgpack writes a list as an array, and hands any other type to these.
_PACKERS: dict[type, Callable[[Any], Any]] = {
    Name: lambda name: _ext(_NAME, f"{name.module}:{name.qualname}".encode()),
    NodePointer: lambda pointer: _ext(_NODE, pointer.target_id.encode(errors=_TEXT)),
    ParamPointer: lambda pointer: _ext(_PARAM, msgpack.packb([pointer.target_id, pointer.param_name])),
    TensorRef: _index(_TENSOR),
    ValueRef: _index(_VALUE),
    int: lambda big: _ext(_INTEGER, big.to_bytes(big.bit_length() // 8 + 1, signed=True)),
    tuple: list,
    View: list,
}
_UNMARKED = ATOMS | {NodePointer}
_LIST_MARK, _ORDERED_MARK = _ext(_LIST, b""), _ext(_ORDERED, b"")


def _marked(term: Any) -> Any:
    """Mark the lists and ordered dicts that arguments and metadata hold in place: an array is a tuple."""
    kind = type(term)
    if kind is tuple:
        return list(term) if _UNMARKED.issuperset(map(type, term)) else [_marked(item) for item in term]
    if kind is dict:
        return {key: _marked(item) for key, item in term.items()}
    if kind is list:
        return [_LIST_MARK, *map(_marked, term)]
    if kind is OrderedDict:
        return [_ORDERED_MARK, _marked(dict(term))]
    return term


def _default(value: Any) -> Any:
    if type(value) is TensorRef and value < 65536:  # by far the most frequent
        return tuple.__new__(msgpack.ExtType, (_TENSOR, value.to_bytes(2)))
    if type(value) not in _PACKERS:
        raise FormatError(f"The graph holds a {type(value).__name__}, which is not a stored value.")
    return _PACKERS[type(value)](value)


def _as_name(cls: str) -> Name:
    return cls if type(cls) is Name else Name(*cls.rsplit(".", 1))


def pack_graph(graph: Graph) -> bytes:
    """Pack all of a graph but its blocks. Nodes that differ only in arguments and members share a form."""
    packer = msgpack.Packer(default=_default, strict_types=True, unicode_errors=_TEXT)
    forms: dict[tuple[bytes, bytes], int] = {}  # by the packed form and its packed defaults
    defaults = {}
    classes = {cls: _default(_as_name(cls)) for cls in {node.cls for node in graph.nodes.values()}}
    nodes = []
    for name, node in graph.nodes.items():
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
            ]
        )
        members = [*node.parameters.values(), *node.buffers.values(), *node.children.values()]
        if node.defaults:
            marked = _marked(node.defaults)
            number = forms.setdefault((form, packer.pack(marked)), len(forms))
            defaults[number] = marked
        else:
            number = forms.setdefault((form, b""), len(forms))
        nodes.append([name, number, _marked(node.args), members])
    fields: dict[str, Any] = {
        "versions": graph.versions,
        "metadata": _marked(graph.metadata),
        "root": graph.root,
        "nodes": nodes,
        "values": graph.values,
        "blocks": [spec.block for spec in graph.tensors],
        "flags": [spec.flags for spec in graph.tensors],
        "views": {index: spec.view for index, spec in enumerate(graph.tensors) if spec.view},
        "pools": graph.pools,
    }
    if defaults:
        fields["defaults"] = defaults
    if graph.fingerprints:
        fields["fingerprints"] = {str(cls): tuple(each) for cls, each in graph.fingerprints.items()}
    pieces = [packer.pack_map_header(len(fields) + 1), packer.pack("forms")]
    pieces += [packer.pack_array_header(len(forms)), *(form for form, _ in forms)]
    for key, value in fields.items():
        pieces += [packer.pack(key), packer.pack(value)]
    return b"".join(pieces)


def unpack_graph(data: bytes, blocks: list[Block], source: Source) -> Graph:
    """Rebuild a graph, and check that its parts fit together."""
    try:
        return _unpack(data, blocks, source)
    except GraphserError:
        raise
    except Exception as error:
        raise FormatError(f"The graph is malformed ({error!r}). Get an undamaged copy of it.") from error


def _unpack(data: bytes, blocks: list[Block], source: Source) -> Graph:
    seen: dict[int, dict[bytes, Any]] = {code: {} for code in _UNPACKERS}

    def reference(code: int, payload: bytes) -> Any:
        term = seen[code][payload] = _reference(code, payload)
        return term

    fields = msgpack.unpackb(
        data,
        use_list=False,
        strict_map_key=False,
        unicode_errors=_TEXT,
        ext_hook=reference,
        list_hook=_unmarked,
    )
    validate_fields(fields, len(data))
    forms = fields["forms"]
    for form in forms:
        validate_form(form)
    nodes = {name: _descriptor(forms[form], args, members) for name, form, args, members in fields["nodes"]}
    require(len(nodes) == len(fields["nodes"]), "two nodes have one name")
    if defaults := fields.get("defaults"):
        for name, form, _, _ in fields["nodes"]:
            nodes[name].defaults = defaults.get(form, {})
    views: list[View | None] = [None] * len(fields["blocks"])
    for index, view in fields["views"].items():
        views[index] = View(*view)
    graph = Graph(
        nodes=nodes,
        metadata=fields["metadata"],
        root=fields["root"],
        values=list(fields["values"]),
        tensors=list(map(TensorSpec._make, zip(fields["blocks"], fields["flags"], views, strict=True))),
        blocks=blocks,
        pools=list(fields["pools"]),
        names=set(seen[_NAME].values()),
        versions=fields["versions"],
        fingerprints={cls: Fingerprint(*each) for cls, each in fields.get("fingerprints", {}).items()},
        source=source,
        backend=BACKEND,
    )
    validate(graph, *(seen[code].values() for code in (_NODE, _PARAM, _TENSOR, _VALUE)))
    return graph


_UNPACKERS: dict[int, Callable[[bytes], Any]] = {
    _NAME: lambda data: Name(*data.decode().split(":")),
    _NODE: lambda data: NodePointer(data.decode(errors=_TEXT)),
    _PARAM: lambda data: ParamPointer(*msgpack.unpackb(data)),
    _TENSOR: lambda data: TensorRef(int.from_bytes(data)),
    _VALUE: lambda data: ValueRef(int.from_bytes(data)),
    _INTEGER: lambda data: int.from_bytes(data, signed=True),
    _LIST: lambda data: _LIST_MARK,
    _ORDERED: lambda data: _ORDERED_MARK,
}


@functools.lru_cache(maxsize=1024)  # references are immutable, and small files share most of theirs
def _reference(code: int, payload: bytes) -> Any:
    return _UNPACKERS[code](payload)


def _unmarked(array: tuple[Any, ...]) -> Any:
    if array and type(array[0]) is msgpack.ExtType:
        return list(array[1:]) if array[0] is _LIST_MARK else OrderedDict(array[1])
    return array


def _descriptor(form: tuple[Any, ...], args: tuple[Any, ...], members: tuple[Any, ...]) -> NodeDescriptor:
    cls, origin, kwargs, attributes, parameters, buffers, children, *rest = form
    if type(args) is not tuple or len(members) != len(parameters) + len(buffers) + len(children):
        require(False, "a node does not fit its form")
    return descriptor_class(cls)(
        cls,
        args,
        kwargs.copy(),
        ORIGINS[origin],
        attributes,
        dict(zip(parameters, members)) if parameters else {},
        dict(zip(buffers, islice(members, len(parameters), None))) if buffers else {},
        dict(zip(children, members[-len(children) :])) if children else {},
        *rest,
    )
