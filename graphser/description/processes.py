"""Finds the GPs in a graph, and the nodes that belong to each."""

from dataclasses import dataclass, field

from graphser._terminal import printable
from graphser.description.formulas import formula
from graphser.description.nodes import Node, top_nodes, walk
from graphser.graph import Graph

_TRANSFORMS = {"input_transform": "inputs", "outcome_transform": "outputs"}


@dataclass
class Process:
    """One GP, or else one kernel or likelihood that belongs to no GP."""

    top: Node
    kernels: list[Node] = field(default_factory=list)
    means: list[Node] = field(default_factory=list)
    likelihood: Node | None = None
    transforms: dict[str, Node] = field(default_factory=dict)  # by what they transform
    others: dict[str, Node] = field(default_factory=dict)  # by key, such as a network that makes features

    def nodes(self) -> list[Node]:
        """List all its modules, but for any other GP that lies inside it."""
        starts = [*self.kernels, *self.means, *filter(None, [self.likelihood]), *self.transforms.values()]
        below = walk([*starts, *self.top.children().values()], stop_at=lambda node: node.is_gp)
        return list(dict.fromkeys([*(node for node in below if not node.is_gp), self.top]))


def find_processes(tops: list[Node]) -> list[Process]:
    """List the GPs at or below these nodes, and then the kernels and likelihoods that none of them has."""
    everything = walk(tops)
    processes = [_process_of(node, everything) for node in everything if node.is_gp]
    taken = {node for process in processes for node in process.nodes()}
    for node in walk(tops, stop_at=_is_component):
        if node.is_kernel and node not in taken:
            processes.append(Process(node, kernels=[node]))
        elif node.is_likelihood and node not in taken:
            processes.append(Process(node, likelihood=node))
    return processes


def graph_formula(graph: Graph) -> str:
    """Write the formulas of all kernels in a graph in one line, which is empty if there are none."""
    if not any("active_dims" in node.buffers for node in graph.nodes.values()):  # spares a large net the walk
        return ""
    kernels = [kernel for process in find_processes(top_nodes(graph)) for kernel in process.kernels]
    return printable("; ".join(map(formula, dict.fromkeys(kernels))))


def _is_component(node: Node) -> bool:
    return node.is_gp or node.is_kernel or node.is_likelihood or node.is_mean


def _process_of(gp: Node, everything: list[Node]) -> Process:
    """Gather what belongs to one GP."""
    children = gp.children()
    components = walk(children.values(), stop_at=_is_component)
    process = Process(
        gp,
        kernels=_outermost([node for node in components if node.is_kernel]),
        means=_outermost([node for node in components if node.is_mean or node == gp.child("mean_module")]),
    )
    holder = gp
    if not gp.child("likelihood"):
        holder = _wrapper_of(gp, everything) or gp
    process.likelihood = holder.child("likelihood")
    process.transforms = {what: node for key, what in _TRANSFORMS.items() if (node := holder.child(key))}

    shown = {*process.means, *process.transforms.values(), gp.child("variational_strategy")}
    for key, child in children.items():
        holds_component = any(map(_is_component, walk([child], stop_at=_is_component)))
        if not (child in shown or holds_component or child.is_prior or child.is_constraint):
            process.others[key] = child
    return process


def _outermost(nodes: list[Node]) -> list[Node]:
    """Leave out those that lie inside another, as the base of a sparse kernel does."""
    inner = set(walk(child for node in nodes for child in node.children().values()))
    return [node for node in nodes if node not in inner] or nodes[:1]


def _wrapper_of(gp: Node, everything: list[Node]) -> Node | None:
    """Find the module that pairs a variational GP with its likelihood, as BoTorch's models and an ELBO do."""
    for node in everything:
        likelihood = node.child("likelihood")
        if likelihood and likelihood.is_likelihood and node.child("model") == gp:
            return node
    return None
