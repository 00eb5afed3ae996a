"""The graph of one saved object."""

import abc
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from graphser.graph import blocks
from graphser.graph.blocks import Block, Source, TensorSpec
from graphser.graph.descriptors import Fingerprint, NodeDescriptor
from graphser.graph.entries import OBJECT_KINDS, Entry, TensorEntry, entry_of, object_fields
from graphser.graph.state_dicts import StateDict
from graphser.graph.terms import Name, NodePointer, ParamPointer, TensorRef, Term, ValueRef, references

if TYPE_CHECKING:
    import networkx


class TensorInfo(NamedTuple):
    """What the header says of a tensor."""

    dtype: str
    shape: tuple[int, ...]
    requires_grad: bool


class Backend(abc.ABC):
    """Answers the two questions about a graph that take more than its data.

    The core implements it, so that this package imports neither the core nor torch.
    """

    @abc.abstractmethod
    def untrusted(self, graph: "Graph") -> list[str]: ...

    @abc.abstractmethod
    def param_values(self, graph: "Graph") -> Mapping[str, dict[str, Any]]: ...


@dataclass(repr=False, eq=False)
class Graph:
    """A saved object as data: its nodes, and values that are read on demand.

    `graphser.inspect` returns one. Making it imports nothing that the file names, and reads no tensor.
    In a notebook it shows itself as the tree that the command `graphser inspect` prints.
    The fields that are not listed here are internal.

    Attributes:
        nodes: A `NodeDescriptor` for each module and optimizer, by name. Within a saved model the names
            are those of `named_modules()`, so the model itself is "".
        metadata: What was given to `save` as `metadata`.
        untrusted: The names that `load` must be told to trust.

    Example:
        >>> graph = graphser.inspect("model.gser")
        >>> graph.nodes["fc"].args
        (512, 10)
        >>> graph.untrusted
        ['my_project.models.Net']
    """

    nodes: dict[str, NodeDescriptor]
    metadata: dict[Any, Any]
    root: Term  # the saved object
    values: list[Entry]  # what a `ValueRef` indexes
    tensors: list[TensorSpec]  # what a `TensorRef` indexes
    blocks: list[Block]
    pools: list[tuple[int, ...]]  # blocks that lay in one storage, and come back in one
    names: set[Name]  # every class and function that the graph names
    versions: dict[str, str]  # by package, at the time of the save
    fingerprints: dict[str, Fingerprint]  # by dotted name, for the classes outside the default table
    source: Source
    backend: Backend
    live: Mapping[Name, Any] = field(default_factory=dict)  # in `rebuild`: what each name stands for
    state_dicts: dict[str, StateDict] = field(default_factory=dict)  # by node, where the members do not tell
    needed_rules: dict[str, str] = field(default_factory=dict)  # by class: the rules that complete it at load

    def __repr__(self) -> str:
        nbytes = sum(block.nbytes for block in self.blocks)
        return f"<Graph of {len(self.nodes)} nodes and {nbytes:,} bytes>"

    def _repr_html_(self) -> str:
        """Show in a notebook what `graphser inspect` prints."""
        # The one import against the layers, declared in setup.cfg: a notebook asks the object itself.
        from graphser.views.overview.report import overview_html

        return overview_html(self)

    @property
    def untrusted(self) -> list[str]:
        """The names that `load` must be told to trust."""
        return self.backend.untrusted(self)

    def param_values(self) -> Mapping[str, dict[str, Any]]:
        """Give the values of the parameters and buffers, without building the model.

        Returns:
            A mapping `{node: {name: tensor}}`. A node's tensors are read each time that it is looked up.

        Example:
            >>> graph.param_values()["fc"]["weight"].shape
            torch.Size([10, 512])
        """
        return self.backend.param_values(self)

    def to_networkx(self) -> "networkx.DiGraph":
        """Give the nodes, and which of them refers to which, as a networkx graph.

        Returns:
            A directed graph of the nodes' names, with an edge from each node to every node that points to
            it or to one of its parameters. Nodes have the attributes `cls`, `origin` and `descriptor`.

        Example:
            >>> list(graph.to_networkx().successors("fc"))
            ['']
        """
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


def outermost(graph: Graph) -> list[str]:
    """List the held nodes that are no other node's child."""
    held = {name: node for name, node in graph.nodes.items() if node.held}
    children = {child.target_id for node in held.values() for child in node.children.values() if child}
    return [name for name in held if name not in children]


def within(graph: Graph, term: Term, seen: set[int] | None = None) -> Iterator[Term]:
    """Yield the references in a term and in the values that it holds. Pointers are not followed.

    Each value is visited once, and its index is added to `seen`, which several calls may share.
    """
    if seen is None:
        seen = set()
    pending = [term]
    while pending:
        for found in references(pending.pop()):
            if type(found) is ValueRef:
                if found in seen:
                    continue
                seen.add(found)
                pending.append(graph.values[found])
            yield found


def called_names(graph: Graph, indices: Iterable[int]) -> set[Name]:
    """Return the names that are called with a file's arguments in order to rebuild these values."""
    names: set[Name] = set()
    for index in indices:
        entry = graph.values[index]
        if entry[0] in OBJECT_KINDS:
            fields = object_fields(entry)
            called = [fields.get("state_setter"), None if entry[0] == "object" else fields.get("builder")]
            names.update(term for term in called if type(term) is Name)
    return names


def owned(graph: Graph, term: Term) -> Term:
    """Follow a `ParamPointer` to the term of its parameter. Any other term is returned as it is."""
    if type(term) is ParamPointer:
        return graph.nodes[term.target_id].parameters[term.param_name]
    return term


def tensor_info(graph: Graph, term: Term) -> TensorInfo | None:
    """Describe the tensor that a term stands for, or return None if it is something else."""
    term = owned(graph, term)
    if type(term) is TensorRef:
        spec = graph.tensors[term]
        requires_grad = bool(spec.flags & blocks.REQUIRES_GRAD)
        if spec.view is not None:
            return TensorInfo(spec.view.dtype, spec.view.shape, requires_grad)
        block = graph.blocks[spec.block]
        return TensorInfo(blocks.DTYPES[block.dtype].torch_name, block.shape, requires_grad)
    entry = entry_of(graph, term)
    if entry[0] == "tensor":
        tensor = TensorEntry(*entry)
        return TensorInfo(tensor.dtype, tensor.shape, tensor.requires_grad)
    return None
