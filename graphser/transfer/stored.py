"""A value in an open file, which is read only when it is asked for."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from graphser import _core, api
from graphser.errors import UntrustedError
from graphser.graph import Graph, NodePointer, TensorRef, Term
from graphser.graph.blocks import CONJUGATE, NEGATIVE
from graphser.graph.entries import TensorEntry, entry_of
from graphser.graph.graph import TensorInfo, owned, tensor_info, within
from graphser.graph.parts import entries_in
from graphser.graph.terms import ATOMS
from graphser.options import Trust


class Unreadable(Exception):
    """A value cannot be given. The text says why."""


class Stored(NamedTuple):
    """A term with its graph. The values of one state dict may lie in several files."""

    graph: Graph
    term: Term
    is_held: bool = True  # False for a value of a state dict that `save` could not store

    @property
    def tensor(self) -> TensorInfo | None:
        """The dtype and shape, or None for anything but a tensor."""
        return tensor_info(self.graph, self.term)

    @property
    def is_module(self) -> bool:
        """Whether it is a node other than an optimizer. Its class cannot be asked, since that takes trust."""
        is_node = type(self.term) is NodePointer
        return is_node and "param_groups" not in self.graph.nodes[self.term.target_id].attributes

    @property
    def needs_its_class(self) -> bool:
        """Whether it is a tensor whose values only its class can give, as one of torchao's is."""
        entry = entry_of(self.graph, owned(self.graph, self.term))
        return entry[0] == "tensor" and TensorEntry(*entry).is_wrapper

    def entries(self) -> dict[Any, "Stored"]:
        """Return what a dict, list or tuple holds by key, and nothing for any other value."""
        return {key: Stored(self.graph, term) for key, term in entries_in(self.graph, self.term).items()}

    def blocks(self) -> list[int]:
        """List the blocks of the tensors in this value. That of a tensor without values is negative."""
        terms = within(self.graph, owned(self.graph, self.term))
        return [self.graph.tensors[term].block for term in terms if type(term) is TensorRef]

    def place(self) -> object:
        """Return what is equal for tensors that are one and the same, or look at the same bytes alike."""
        term = owned(self.graph, self.term)
        if type(term) is not TensorRef:
            return self.graph, term
        block, flags, view = self.graph.tensors[term]
        return self.graph, block, flags & (CONJUGATE | NEGATIVE), view

    def read(self, trust: Trust = ()) -> Any:
        """Read the value. A tensor comes back plain and without trust, unless it `needs_its_class`.

        Raises:
            Unreadable: The value is not in the file, or needs more trust.
        """
        if not self.is_held:
            raise Unreadable("a value that the file could not store")
        if type(self.term) in ATOMS:
            return self.term
        if self.tensor and not self.needs_its_class:
            return _core.read_tensor(self.graph, self.term)
        try:
            return _load(self.graph, self.term, trust)
        except UntrustedError as error:
            raise Unreadable(f"a value that needs trust in {', '.join(error.names)}") from error


def read_plain_tensors(values: Mapping[str, Stored]) -> dict[str, Any]:
    """Read those of the values that are ordinary tensors in one go, so that tied ones share their memory."""
    by_graph: defaultdict[Graph, dict[str, Term]] = defaultdict(dict)
    for key, stored in values.items():
        term = owned(stored.graph, stored.term)
        if type(term) is TensorRef:
            by_graph[stored.graph][key] = term
    tensors = {}
    for graph, terms in by_graph.items():
        tensors.update({key: tensor.detach() for key, tensor in _load(graph, terms).items()})
    return tensors


def verify(values: Iterable[Stored]) -> None:
    """Check the bytes of these values against their checksums, in the files that have any."""
    by_graph: defaultdict[Graph, set[int]] = defaultdict(set)
    for stored in values:
        by_graph[stored.graph].update(block for block in stored.blocks() if block >= 0)
    for graph, blocks in by_graph.items():
        graph.source.verify(blocks)


def _load(graph: Graph, term: Term, trust: Trust = ()) -> Any:
    """Load one term, as the only entry of a saved tuple, so that nothing else is read or needs trust."""
    return api.load(dataclasses.replace(graph, root=(term,)), only=0, trust=trust)
