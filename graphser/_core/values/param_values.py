"""A graph's parameters and buffers, read node by node without building or importing anything."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from graphser._core.tensors.placement import Placement
from graphser._core.tensors.store import TensorStore
from graphser._core.values.decoder import Decoder
from graphser._core.values.tensor_data import decode_data
from graphser.errors import FormatError, GraphserError, RestoreError
from graphser.graph import Graph, TensorRef, Term
from graphser.graph.entries import TensorEntry
from graphser.graph.graph import owned, tensor_info


class NodeValues(Mapping[str, dict[str, Tensor]]):
    """What `Graph.param_values` returns. It keeps no tensor, so each look-up reads the node's again."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def __getitem__(self, name: str) -> dict[str, Tensor]:
        node = self._graph.nodes[name]
        members = {**node.parameters, **node.buffers}
        return {
            key: read_tensor(self._graph, term)
            for key, term in members.items()
            if tensor_info(self._graph, term)
        }

    def __contains__(self, name: object) -> bool:
        return name in self._graph.nodes  # Mapping's own would read the tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._graph.nodes)

    def __len__(self) -> int:
        return len(self._graph.nodes)


def read_tensor(graph: Graph, term: Term) -> Tensor:
    """Read the values of a term that `tensor_info` describes, as a plain tensor."""
    try:
        return _read(graph, owned(graph, term))
    except GraphserError:
        raise
    except Exception as error:
        raise FormatError(f"The file holds a malformed tensor ({error!r}). Get an undamaged copy.") from error


def _read(graph: Graph, term: Term) -> Tensor:
    store = TensorStore(graph, Placement())
    if type(term) is TensorRef:
        return store.get(term).detach()
    entry = TensorEntry(*graph.values[term])
    if entry.is_wrapper:
        raise RestoreError(f"Only its class can give the values of a {entry.cls}. Load the file to get them.")
    nothing: Any = None  # the values of a tensor name no class and no node
    decoder = Decoder(graph, names=nothing, tensors=store, node=nothing)
    return decode_data(decoder, entry.shape, *entry.data)
