"""What one load has to work with, once its names are audited."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from graphser._core.registry import version_of
from graphser._core.restore.overriding import Overrides
from graphser._core.tensors.placement import Placement
from graphser._core.trust import table as trusted
from graphser._core.trust.resolver import Resolver
from graphser.errors import FormatError, RestoreError, Unresolved
from graphser.graph import Graph, Name
from graphser.graph.parts import Part


@dataclass
class Plan:
    graph: Graph
    part: Part
    names: Resolver
    placement: Placement
    overrides: Overrides
    held: list[str] = field(init=False)  # the nodes of the model, as opposed to mere arguments
    _classes: dict[Name, Any] = field(default_factory=dict)
    _unchanged: dict[Name, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        nodes = self.graph.nodes
        self.held = [name for name in self.part.nodes if nodes[name].held]
        missing = []
        for name in {nodes[name].cls: name for name in self.held}.values():
            try:
                self.class_of(name)
            except Unresolved as error:
                missing.append(str(error))
        if missing:
            raise RestoreError("\n".join(missing))

    def class_of(self, name: str) -> Any:
        dotted = self.graph.nodes[name].cls
        if dotted not in self._classes:
            cls = self.names.resolve(dotted)
            if not (isinstance(cls, type) and issubclass(cls, nn.Module | Optimizer)):
                raise FormatError(f"The file takes {dotted} for a class of modules, which it is not.")
            self._classes[dotted] = cls
        return self._classes[dotted]

    def is_stock(self, dotted: Name) -> bool:
        """Tell whether a class is in the default table."""
        return dotted in trusted.TRUSTED_NAMES and self.names.renamed(dotted) is dotted

    def is_unchanged(self, dotted: Name) -> bool:
        """Tell whether a class is known to be as it was: not renamed, and of the same release."""
        if dotted not in self._unchanged:
            saved = self.graph.versions.get(dotted.package)
            same = saved is not None and saved == version_of(dotted.package)
            self._unchanged[dotted] = same and self.names.renamed(dotted) == dotted
        return self._unchanged[dotted]
