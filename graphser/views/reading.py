"""Reads what the views share: the graph of whatever they are given, and a Network's steps as stored."""

import os
from typing import Any, NamedTuple

from graphser import api
from graphser.errors import FormatError, GraphserError
from graphser.graph import Graph, NodeDescriptor, Term
from graphser.graph.entries import ObjectEntry, entry_of, pairs_of
from graphser.graph.graph import within

NETWORK = "graphser.network.network.Network"
STEP = "graphser.network.steps.Step"
VALUE = "graphser.network.steps.Value"


def is_stored(source: Any) -> bool:
    """Tell whether a source is a `Graph`, a path, a URL or an open file, and not a live object."""
    if isinstance(source, Graph | str | os.PathLike):
        return True
    return hasattr(source, "read") and not hasattr(source, "named_modules")


def graph_of(source: Any, *, lenient: bool = False) -> Graph:
    """Read a file's header, or describe a live object. `lenient` passes over what cannot be stored."""
    return graph_and_modules(source, lenient=lenient)[0]


def graph_and_modules(source: Any, *, lenient: bool = False) -> tuple[Graph, dict[str, Any]]:
    """Return what `graph_of` does, and the live modules by the names of their nodes. A file has none."""
    if is_stored(source):
        return api.inspect(source), {}
    if hasattr(source, "_read_graph"):  # an entry of a repository
        return source._read_graph(), {}
    if not (hasattr(source, "state_dict") or isinstance(source, dict | list | tuple)):
        raise GraphserError(f"Expected a model, a Graph or a file, but got {type(source).__name__}.")
    from graphser._core import Walker

    walker = Walker(live=True, lenient=lenient, by_attributes=True)
    return walker.walk(source), walker.objects


def children(node: NodeDescriptor) -> dict[str, str]:
    """Map each child's key to the name of its node."""
    return {key: term.target_id for key, term in node.children.items() if term is not None}


def is_object_of(graph: Graph, term: Term, cls: str) -> bool:
    """Tell whether a term is a plain object of the class with this dotted name."""
    match entry_of(graph, term):
        case ("object", builder, *_):
            return builder == cls
    return False


def mapping(graph: Graph, term: Term) -> dict[Any, Term]:
    """Return the items of a stored dict, or the attributes of a stored object."""
    stored = entry_of(graph, term)
    if stored[0] == "object":
        stored = entry_of(graph, ObjectEntry(*stored).state)
    kind, *pairs = stored
    return dict(pairs_of(pairs)) if kind in ("dict", "ordered") else {}


class StoredStep(NamedTuple):
    """A step of a Network, with terms for its values."""

    kind: str
    target: Term
    args: tuple[Term, ...]
    kwargs: Term
    no_grad: bool


def steps(graph: Graph, node: NodeDescriptor) -> dict[str, StoredStep]:
    """Return the steps of a Network, and none for any other node."""
    stored = mapping(graph, node.attributes.get("_steps")) if node.cls == NETWORK else {}
    fields = {name: mapping(graph, term) for name, term in stored.items()}
    try:
        return {name: StoredStep(*[step[key] for key in StoredStep._fields]) for name, step in fields.items()}
    except KeyError as error:
        raise FormatError(f"A Network's step has no {error}. Get an undamaged copy of the file.") from error


def flows(graph: Graph, term: Term) -> list[tuple[str, int | None]]:
    """List the values that a term reads: each is a step's name, and which of its outputs."""
    values = [mapping(graph, ref) for ref in within(graph, term) if is_object_of(graph, ref, VALUE)]
    return [(fields["node"], fields["index"]) for fields in values]


def are_equal_atoms(old: Term, new: Term) -> bool:
    """Tell whether two stored values without parts, such as numbers, are equal. NaN equals NaN."""
    both_nan = old != old and new != new
    return type(old) is type(new) and (old == new or both_nan)
