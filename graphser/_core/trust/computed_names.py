"""Finds the names of the default table with which a file could get or set an attribute of its choice.

The libraries' checks cover the strings that a file stores. But a partial, a hook or a `Network` can also
compute one while the model runs. So a few names need trust where they would allow that, and nowhere else.
"""

from collections.abc import Iterator, Set

from graphser.graph import Graph, Name, Term
from graphser.graph.entries import OBJECT_KINDS
from graphser.graph.terms import references

_PARAMETER_DICT = "torch.nn.modules.container.ParameterDict"
# A stored instance is checked. The class itself, held as a value, could be called with any names.
CLASSES_THAT_TAKE_NAMES = frozenset(
    {
        _PARAMETER_DICT,
        "argparse.Namespace",
        "types.SimpleNamespace",
        "torch.nn.utils.spectral_norm.SpectralNorm",
        "torch.nn.utils.weight_norm.WeightNorm",
    }
)
_UPDATE = "_operator.ior"
# These hand one mapping's keys to another, and a `ParameterDict` takes each key for an attribute.
_PASSERS_OF_KEYS = frozenset({_UPDATE, "_operator.or_", "collections.ChainMap"})


def names_that_reach_attributes(graph: Graph, names: Set[str]) -> set[str]:
    """Return those of the names that need trust in this graph, although the default table lists them."""
    found: set[str] = set()
    if classes := CLASSES_THAT_TAKE_NAMES & names:
        found |= classes.intersection(_names_held_as_values(graph))
    if _PARAMETER_DICT in names:
        found |= _PASSERS_OF_KEYS & names
    if _UPDATE in names and any(node.shared_tables for node in graph.nodes.values()):
        found.add(_UPDATE)  # it could add a member to such a table, under a name that nobody has checked
    return found


def _names_held_as_values(graph: Graph) -> Iterator[Name]:
    """Yield the names in a graph, except where one gives the class of a node or of an object."""
    terms: list[Term] = [graph.root]
    for node in graph.nodes.values():
        terms += node.args, node.kwargs, node.defaults, node.state_terms()
    for entry in graph.values:
        terms.append(entry[2:] if entry[0] in OBJECT_KINDS else entry)
    return (term for term in references(terms) if type(term) is Name)
