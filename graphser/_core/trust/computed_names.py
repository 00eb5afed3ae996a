"""Finds the names of the default table with which a file could get or set an attribute of its choice.

`checks.py` covers the attribute names that a file stores. But a partial, a hook or a `Network` can also
compute one while the model runs, and no check sees that. So the few classes and functions that would use
such a string as an attribute need trust, in the files where they could be given one.
"""

from collections.abc import Iterator, Set

from graphser.graph import Graph, Name, Term
from graphser.graph.entries import OBJECT_KINDS
from graphser.graph.terms import references

_PARAMETER_DICT = "torch.nn.modules.container.ParameterDict"
# Their constructors take attribute names. A stored instance is checked, but a file that holds the class
# itself as a value could call it later, with any names.
CLASSES_THAT_TAKE_NAMES = frozenset(
    {
        _PARAMETER_DICT,
        "argparse.Namespace",
        "types.SimpleNamespace",
        "torch.nn.utils.spectral_norm.SpectralNorm",
        "torch.nn.utils.weight_norm.WeightNorm",
    }
)
_IN_PLACE_OR = "_operator.ior"  # `a |= b`, which updates a mapping
# These hand one mapping's keys to another, and a `ParameterDict` takes each key for an attribute.
_MERGES_OF_MAPPINGS = frozenset({_IN_PLACE_OR, "_operator.or_", "collections.ChainMap"})


def names_that_reach_attributes(graph: Graph, names: Set[str]) -> set[str]:
    """Return the classes and functions that need trust in this graph, although the default table lists them.

    `names` are the dotted names that a load of the graph is going to use.
    """
    found: set[str] = set()
    if classes := CLASSES_THAT_TAKE_NAMES & names:
        found |= classes.intersection(_names_held_as_values(graph))
    if _PARAMETER_DICT in names:
        found |= _MERGES_OF_MAPPINGS & names
    # A shared table is a module's `_parameters`, `_buffers` or `_modules` that is also held as a value.
    # An update could add a member to it, under a name that nobody has checked.
    if _IN_PLACE_OR in names and any(node.shared_tables for node in graph.nodes.values()):
        found.add(_IN_PLACE_OR)
    return found


def _names_held_as_values(graph: Graph) -> Iterator[Name]:
    """Yield the names in a graph, except where one gives the class of a node or of an object."""
    terms: list[Term] = [graph.root]
    for node in graph.nodes.values():
        terms += node.args, node.kwargs, node.defaults, node.state_terms()
    for entry in graph.values:
        kind, *fields = entry
        if kind in OBJECT_KINDS:
            fields = fields[1:]  # without the class or function that builds the object
        terms += fields
    return (term for term in references(terms) if type(term) is Name)
