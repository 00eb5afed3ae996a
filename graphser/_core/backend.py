"""What a `Graph` asks of the core. It is handed to each graph, so that `graphser.graph` imports no core."""

from collections.abc import Mapping
from typing import Any

from graphser._core.trust.computed_names import names_that_reach_attributes
from graphser._core.trust.table import untrusted
from graphser.graph import Graph
from graphser.graph.graph import Backend, called_names


class CoreBackend(Backend):
    def untrusted(self, graph: Graph) -> list[str]:
        outside_the_table = untrusted(graph.names, called_names(graph, range(len(graph.values))))
        return sorted(map(str, {*outside_the_table, *names_that_reach_attributes(graph, graph.names)}))

    def param_values(self, graph: Graph) -> Mapping[str, dict[str, Any]]:
        from graphser._core.values.param_values import NodeValues  # late, since it needs torch

        return NodeValues(graph)


BACKEND = CoreBackend()
