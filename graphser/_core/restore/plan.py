"""What `audit` decides, and every later step of a load reads."""

from typing import TYPE_CHECKING, Any, NamedTuple

from graphser._core.registry import rules_for
from graphser._core.state import NODE_CLASSES
from graphser._core.tensors.placement import Placement
from graphser._core.trust.resolver import Resolver
from graphser.errors import FormatError
from graphser.graph import Graph, Name
from graphser.graph.parts import Part

if TYPE_CHECKING:
    from graphser._core.capture.argument_snapshot import ArgumentSnapshot


class Plan(NamedTuple):
    graph: Graph
    part: Part  # all of the graph, or what `only=` picked
    prefix: str  # the key that `only=` gave, which names in other options may leave out
    root_node: str | None  # the node that `only=` named instead, from which names in other options start
    held: list[str]  # the part's nodes, parents first, without those that were only a call's argument
    names: Resolver
    classes: dict[Name, Any]  # of the held nodes
    changed_classes: frozenset[Name]  # those not stock whose code is not known to be the saved
    upgraded_classes: frozenset[Name]  # those that are or derive from stock ones of another release
    placement: Placement
    overrides: dict[str, "ArgumentSnapshot"]  # by node

    def class_of(self, node: str) -> Any:
        name = self.graph.nodes[node].cls
        return self.classes.get(name) or node_class(self.names, name)

    def is_of_class(self, node: str, obj: Any) -> bool:
        """Tell whether an object would be saved under a node's class."""
        return rules_for(type(obj)).stored_class is self.class_of(node)

    def is_stock(self, node: str) -> bool:
        """Tell whether a node's class is *stock*: one of the default table."""
        return self.names.is_stock(self.graph.nodes[node].cls)

    def override_arguments(self, node: str) -> dict[str, Any]:
        """Return a node's arguments from `override=`, as they were before any constructor edited them."""
        return self.overrides[node].recall() if node in self.overrides else {}


def node_class(names: Resolver, name: Name) -> type:
    """Resolve the class of a node."""
    cls = names.resolve(name)
    if not (isinstance(cls, type) and issubclass(cls, NODE_CLASSES)):
        raise FormatError(f"The file takes {name} for a class of modules, which it is not.")
    return cls
