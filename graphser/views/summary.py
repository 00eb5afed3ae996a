"""What there is to say about a node from the header alone: its call, its size and its marks."""

import math
from collections import OrderedDict
from typing import Any, NamedTuple

from graphser.graph import Graph, Name, NodeDescriptor, NodePointer, ParamPointer, TensorRef, Term, ValueRef
from graphser.graph.blocks import STAND_IN
from graphser.graph.entries import Entry
from graphser.graph.graph import owned, tensor_info, within

_MODES = {"graphser.transforms.modes.predict": "predict", "graphser.transforms.modes.const": "const"}
_MOST_ITEMS = 6


class Counts(NamedTuple):
    """Numbers of elements in parameters."""

    parameters: int
    frozen: int


def own_counts(graph: Graph, node: NodeDescriptor) -> Counts:
    """Count a node's own parameters, those that it shares included."""
    return _count(graph, node.parameters.values())


def total_counts(graph: Graph) -> Counts:
    """Count every parameter of the model once."""
    terms = (
        owned(graph, term) for node in graph.nodes.values() if node.held for term in node.parameters.values()
    )
    return _count(graph, {(type(term), term): term for term in terms}.values())


def _count(graph: Graph, terms: Any) -> Counts:
    sizes = [
        (math.prod(info.shape), info.requires_grad) for term in terms if (info := tensor_info(graph, term))
    ]
    return Counts(sum(size for size, _ in sizes), sum(size for size, trains in sizes if not trains))


def batchnorm_mode(graph: Graph, node: NodeDescriptor) -> str | None:
    """Return "predict" or "const" for a batch norm that is in one of these modes."""
    hooks = within(graph, node.attributes.get("_forward_pre_hooks"))
    return next((_MODES[term] for term in hooks if type(term) is Name and term in _MODES), None)


def call_text(graph: Graph, node: NodeDescriptor) -> str:
    """Write a node's call in short. An assembled node has none."""
    if node.origin == "assembled":
        return short(node.cls)
    keywords = [f"{key}={term_text(graph, term)}" for key, term in node.kwargs.items()]
    return f"{short(node.cls)}({', '.join([*_texts(graph, node.args, 3), *keywords])})"


def short(name: str) -> str:
    return name.rpartition(".")[2]


def term_text(graph: Graph, term: Term, depth: int = 3) -> str:
    """Write a term in short, with `@` before a pointer."""
    kind = type(term)
    if kind is NodePointer:
        return f"@{term.target_id or '(root)'}"
    if kind is ParamPointer:
        return f"@{term.target_id}.{term.param_name}".replace("@.", "@")
    if info := tensor_info(graph, term):
        absent = kind is TensorRef and graph.tensors[term].block == STAND_IN
        return f"<{info.dtype}{list(info.shape)}{', not stored' if absent else ''}>"
    if kind is Name:
        return short(term)
    if kind in (tuple, list, dict, OrderedDict, ValueRef) and depth <= 0:
        return "…"
    if kind is ValueRef:
        return _entry_text(graph, graph.values[term], depth - 1)
    if isinstance(term, dict):
        pairs = [
            f"{key!r}: {term_text(graph, item, depth - 1)}" for key, item in list(term.items())[:_MOST_ITEMS]
        ]
        return f"{{{', '.join(pairs + ['…'] * (len(term) > _MOST_ITEMS))}}}"
    if isinstance(term, tuple | list):
        items = ", ".join(_texts(graph, term, depth - 1))
        return f"[{items}]" if kind is list else f"({items}{',' * (len(term) == 1)})"
    text = repr(term) if kind is not int or term.bit_length() < 1000 else "<a long integer>"
    return text if len(text) <= 60 else f"{text[:59]}…"


def _texts(graph: Graph, terms: Any, depth: int) -> list[str]:
    return [term_text(graph, term, depth) for term in terms[:_MOST_ITEMS]] + ["…"] * (
        len(terms) > _MOST_ITEMS
    )


def _entry_text(graph: Graph, entry: Entry, depth: int) -> str:
    match entry:
        case ("list" | "size" | "tuple", *items):
            return term_text(graph, items, depth + 1)
        case ("torch", name, *_):
            return f"torch.{name}"
        case ("enum", cls, member):
            return f"{term_text(graph, cls)}.{member}"
        case ("partial", function, *_):
            return f"<partial {term_text(graph, function, depth)}>"
        case ("object" | "new" | "call" | "inner" | "method", name, *_):
            return f"<{term_text(graph, name, depth)}>"
    kind, *fields = entry
    return f"{kind}({', '.join(_texts(graph, fields, depth))})"
