"""Reads a module of a graph, and tells the role that it has in a GP.

A file does not list a class's bases. So a role is told from what GPyTorch's base classes put in every
instance, which also holds for a user's subclass.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from graphser import _core
from graphser.errors import RestoreError
from graphser.graph import Graph, NodeDescriptor, NodePointer, Term
from graphser.graph.graph import tensor_info, within

if TYPE_CHECKING:
    from torch import Tensor

_LIBRARIES = ("gpytorch", "botorch")
_MOST_ELEMENTS = 1_000_000  # of a tensor that is read in order to be shown


@dataclass(frozen=True)
class Node:
    """One module of a graph, with the graph that it takes to follow its children and read its tensors."""

    graph: Graph
    name: str
    # If the graph was made from a live model: its modules, by the names of their nodes.
    live_modules: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def descriptor(self) -> NodeDescriptor:
        return self.graph.nodes[self.name]

    @property
    def live(self) -> Any:
        """The module itself, or None if the graph is a file's."""
        return self.live_modules.get(self.name)

    @property
    def class_name(self) -> str:
        return self.descriptor.cls.rpartition(".")[2].partition("@")[0]

    @property
    def is_from_library(self) -> bool:
        return self.descriptor.cls.package in _LIBRARIES

    def is_library_class(self, *class_names: str) -> bool:
        """Tell whether its class is exactly one of these classes of GPyTorch or BoTorch."""
        return self.is_from_library and self.class_name in class_names

    @property
    def is_kernel(self) -> bool:
        return "active_dims" in self.descriptor.buffers

    @property
    def is_likelihood(self) -> bool:
        is_list = self.is_library_class("LikelihoodList")
        return "max_plate_nesting" in self.descriptor.attributes and not is_list

    @property
    def is_gp(self) -> bool:
        is_exact = "train_inputs" in self.descriptor.attributes
        return is_exact or "variational_strategy" in self.descriptor.children

    @property
    def is_prior(self) -> bool:
        return "_event_shape" in self.descriptor.attributes or self.class_name.endswith("Prior")

    @property
    def is_constraint(self) -> bool:
        return self.member("lower_bound") is not None and self.member("upper_bound") is not None

    @property
    def is_mean(self) -> bool:
        """Whether it is a mean. A mean holds nothing that marks it, so its name has to tell."""
        return self.descriptor.cls.startswith("gpytorch.means.") or self.class_name.endswith("Mean")

    @property
    def is_container(self) -> bool:
        return self.descriptor.cls in (
            "torch.nn.modules.container.ModuleList",
            "torch.nn.modules.container.ModuleDict",
        )

    @property
    def is_gpytorch_module(self) -> bool:
        """Whether it is a `gpytorch.Module`, which is what can have priors and constraints."""
        return "_constraints" in self.descriptor.attributes

    def at(self, term: Term) -> "Node | None":
        """Return the node that a term points to, or None for any other term."""
        return Node(self.graph, term.target_id, self.live_modules) if type(term) is NodePointer else None

    def child(self, key: str) -> "Node | None":
        """Return the child with this key, or None."""
        return self.at(self.descriptor.children.get(key))

    def children(self) -> dict[str, "Node"]:
        """Return the children by key, without the empty places."""
        return {key: child for key in self.descriptor.children if (child := self.child(key))}

    def member(self, key: str) -> Term:
        """Return the term of a parameter, buffer, child or attribute, or None if there is none."""
        descriptor = self.descriptor
        tables = (descriptor.parameters, descriptor.buffers, descriptor.children, descriptor.attributes)
        return next((table[key] for table in tables if key in table), None)

    def tensor(self, key: str) -> "Tensor | None":
        """Read a member, as `read_values` does."""
        return read_values(self.graph, self.member(key))


def read_values(graph: Graph, term: Term) -> "Tensor | None":
    """Read a tensor. Return None if the term is something else, is very large, or has no real values."""
    info = tensor_info(graph, term)
    if info is None or math.prod(info.shape) > _MOST_ELEMENTS:
        return None
    try:
        tensor = _core.read_tensor(graph, term)
    except RestoreError:  # it is of a class that alone can give its values
        return None
    if tensor.is_meta or tensor.is_complex() or tensor.is_quantized:
        return None
    return tensor.to_dense()


def top_nodes(graph: Graph, live_modules: Mapping[str, Any] | None = None) -> list[Node]:
    """List the saved module, or the modules in a saved dict or list."""
    pointers = (term for term in within(graph, graph.root) if type(term) is NodePointer)
    return [Node(graph, pointer.target_id, live_modules or {}) for pointer in dict.fromkeys(pointers)]


def walk(starts: Iterable[Node], stop_at: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """List nodes and all below them, each once and parents first. A node to `stop_at` is not entered."""
    found: dict[Node, None] = {}
    pending = list(starts)[::-1]
    while pending:
        node = pending.pop()
        if node in found:
            continue
        found[node] = None
        if not stop_at(node):
            pending.extend(reversed(node.children().values()))
    return list(found)
