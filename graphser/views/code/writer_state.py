"""What the parts of the writer share: the script so far, and what running it would have made."""

import abc
import contextlib
from collections.abc import Iterator

from graphser._terminal import printable
from graphser.errors import GraphserError
from graphser.graph import Graph
from graphser.views.code.imports import RESERVED, Imports
from graphser.views.code.places import Place
from graphser.views.code.script import Code, Script, Unwritable
from graphser.views.code.simulation import Simulation
from graphser.views.code.values import Values


class WriterState(abc.ABC):
    """All that `settings`, `tensors` and `wiring` need of `modules.Writer`, which calls them in order."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = graph.nodes
        self.script = Script(RESERVED)
        self.simulation = Simulation(graph)
        self.imports = Imports(self.script)
        self.values = Values(graph, self.imports, self.simulation, self.reference)
        self.places: dict[str, Place] = {}  # the nodes that are in their final place
        self.blanks: set[str] = set()  # the nodes that are made without their constructor
        self.written: set[tuple[str, str]] = set()  # attributes that need no comparison

    @abc.abstractmethod
    def reference(self, name: str) -> Code:
        """Return the code for a node's module, having written its call if there is none yet."""

    @contextlib.contextmanager
    def at(self, name: str, key: str = "") -> Iterator[None]:
        """Say where it was, if something cannot be written."""
        try:
            yield
        except Unwritable as error:
            path = printable(f"{name}.{key}".strip(".")) or "the model"
            remedy = (
                "Change or remove that; if a constructor makes it, build the model inside "
                "`with graphser.GraphManager():`, and pass the live model."
            )
            raise GraphserError(f"Cannot write {path} as code: {error}. {remedy}") from error
