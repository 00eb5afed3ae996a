"""The graph of one saved object."""

import abc
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from graphser.graph import blocks
from graphser.graph.blocks import Block, Source, TensorSpec
from graphser.graph.descriptors import Fingerprint, NodeDescriptor
from graphser.graph.terms import Name, NodePointer, ParamPointer, TensorRef, Term, ValueRef, references

if TYPE_CHECKING:
    import networkx


class TensorInfo(NamedTuple):
    """What the header says of a tensor."""

    dtype: str
    shape: tuple[int, ...]
    requires_grad: bool


class Backend(abc.ABC):
    """Answers the two questions about a graph that take more than its data."""

    @abc.abstractmethod
    def untrusted(self, graph: "Graph") -> list[str]: ...

    @abc.abstractmethod
    def param_values(self, graph: "Graph") -> Mapping[str, dict[str, Any]]: ...


@dataclass(repr=False, eq=False)
class Graph:
    """A saved object as data: its nodes, and values that are read on demand.

    >>> graph = graphser.inspect("model.gser")
    >>> graph.nodes["fc"].args
    (512, 10)

    `nodes`, `metadata`, `untrusted`, `to_networkx` and `param_values` are public. The rest is internal.
    """

    nodes: dict[str, NodeDescriptor]
    metadata: dict[Any, Any]
    root: Term
    values: list[tuple[Term, ...]]
    tensors: list[TensorSpec]
    blocks: list[Block]
    pools: list[tuple[int, ...]]  # blocks that lay in one storage, and come back in one
    names: set[Name]
    versions: dict[str, str]
    fingerprints: dict[str, Fingerprint]  # by dotted name, for the classes outside the default table
    source: Source
    backend: Backend
    live: Mapping[Name, Any] = field(default_factory=dict)  # in `rebuild`: what each name stands for

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes and {sum(b.nbytes for b in self.blocks):,} bytes>"

    @property
    def untrusted(self) -> list[str]:
        """The names that `load` must be told to trust."""
        return self.backend.untrusted(self)

    def param_values(self) -> Mapping[str, dict[str, Any]]:
        """Return `{node: {name: tensor}}` for parameters and buffers. A node is read when it is asked for."""
        return self.backend.param_values(self)

    def to_networkx(self) -> "networkx.DiGraph":
        """Return the nodes, with an edge from whatever is pointed to, to the node that holds it."""
        import networkx

        view = networkx.DiGraph()
        for name, node in self.nodes.items():
            view.add_node(name, cls=str(node.cls), origin=node.origin, descriptor=node)
        view.add_edges_from((target, name) for name in self.nodes for target in pointees(self, name))
        return view


def pointees(graph: Graph, name: str) -> list[str]:
    """List the other nodes that a node points to."""
    found = within(graph, graph.nodes[name].terms())
    targets = (term.target_id for term in found if isinstance(term, NodePointer | ParamPointer))
    return [target for target in dict.fromkeys(targets) if target != name]


def within(graph: Graph, term: Term, seen: set[int] | None = None) -> Iterator[Term]:
    """Yield the references in a term and in the values that it holds. Pointers are not followed."""
    pending, seen = [term], set() if seen is None else seen
    while pending:
        for found in references(pending.pop()):
            if type(found) is ValueRef:
                if found in seen:
                    continue
                seen.add(found)
                pending.append(graph.values[found])
            yield found


def called_names(graph: Graph, indices: Any) -> set[Name]:
    """Return the names that these values call in order to be rebuilt."""
    entries = (graph.values[index] for index in indices)
    return {entry[1] for entry in entries if entry[0] in ("call", "new") and type(entry[1]) is Name}


def owned(graph: Graph, term: Term) -> Term:
    """Follow a `ParamPointer` to the term of its parameter."""
    return graph.nodes[term.target_id].parameters[term.param_name] if type(term) is ParamPointer else term


def tensor_info(graph: Graph, term: Term) -> TensorInfo | None:
    """Describe the tensor that a term stands for, or return None if it is something else."""
    term = owned(graph, term)
    if type(term) is TensorRef:
        index, flags, view = graph.tensors[term]
        trains = bool(flags & blocks.REQUIRES_GRAD)
        if view is not None:
            return TensorInfo(view.dtype, view.shape, trains)
        return TensorInfo(blocks.DTYPES[graph.blocks[index].dtype][0], graph.blocks[index].shape, trains)
    if type(term) is ValueRef and graph.values[term][0] == "tensor":
        _, dtype, shape, trains, *_ = graph.values[term]
        return TensorInfo(dtype, shape, trains)
    return None
