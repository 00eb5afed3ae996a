"""Answers the writer's questions about a graph, from its data alone."""

from collections.abc import Iterable

from graphser._core import NON_PERSISTENT
from graphser.graph import Graph, Name, NodeDescriptor, NodePointer, TensorRef, Term, ValueRef
from graphser.graph.blocks import PARAMETER
from graphser.graph.entries import TensorEntry, entry_of
from graphser.graph.graph import owned, within
from graphser.views.reading import children

TermKey = tuple[type, Term]

_PARAMETER_CLASS = "torch.nn.parameter.Parameter"


def key_of(term: Term) -> TermKey:
    """Return a dict key for a reference. Tensors and values are numbered apart, but equal as integers."""
    return type(term), term


def branch(graph: Graph, tops: Iterable[str]) -> list[str]:
    """List these nodes and all under them, each once, in the order of `named_modules`."""
    found: dict[str, None] = {}
    pending = list(tops)[::-1]
    while pending:
        name = pending.pop()
        if name not in found:
            found[name] = None
            pending += reversed(children(graph.nodes[name]).values())
    return list(found)


def nodes_in(graph: Graph, term: Term) -> list[str]:
    """List the nodes that a term points to."""
    return [found.target_id for found in within(graph, term) if type(found) is NodePointer]


def is_outside_tree(name: str) -> bool:
    """Tell whether a node lies in an attribute or an argument, where `named_modules` does not find it."""
    return "#" in name


def is_optimizer(node: NodeDescriptor) -> bool:
    """Tell an optimizer by the attributes that every one has, since its class may not be imported."""
    return node.attributes.keys() >= {"defaults", "param_groups"}


def non_persistent_buffers(graph: Graph, node: NodeDescriptor) -> list[str]:
    _kind, *keys = entry_of(graph, node.attributes.get(NON_PERSISTENT))
    return keys


def state_dict_tensors(graph: Graph) -> set[TermKey]:
    """Return the tensors whose values `load_state_dict` can supply, once the script has run."""
    found = set()
    for name in branch(graph, nodes_in(graph, graph.root)):
        if is_outside_tree(name):
            continue
        node = graph.nodes[name]
        left_out = non_persistent_buffers(graph, node)
        for key, term in (node.parameters | node.buffers).items():
            if key not in left_out:
                found.add(key_of(owned(graph, term)))
    return found


def is_parameter(graph: Graph, term: Term) -> bool:
    """Tell whether a tensor's class is `nn.Parameter` itself."""
    if type(term) is TensorRef:
        return bool(graph.tensors[term].flags & PARAMETER)
    return TensorEntry(*entry_of(graph, term)).cls == _PARAMETER_CLASS


def is_plain_data(graph: Graph, term: Term) -> bool:
    """Tell whether a term holds no module, tensor, hook or inner function, at any depth."""
    for found in within(graph, term):
        if type(found) is Name:
            continue
        if type(found) is not ValueRef or graph.values[found][0] in ("hooks", "tensor", "inner"):
            return False
    return True


def is_attribute_object(graph: Graph, term: Term) -> bool:
    """Tell whether a term is an object that is stored as its class and a dict of attributes."""
    match entry_of(graph, term):
        case ("object", _, (), state, (), ()):
            return state is None or entry_of(graph, state)[0] == "dict"
    return False
