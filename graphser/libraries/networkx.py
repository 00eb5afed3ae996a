"""networkx: a graph's cache has a dunder name, which a file may not set."""

from typing import Any

from networkx import Graph

from graphser.rules import Rule, add_rule

_CACHE = "__networkx_cache__"


class GraphRule(Rule):
    def before_save(self, obj: Any, state: dict[str, Any]) -> None:
        state.pop(_CACHE, None)

    def after_load(self, obj: Any) -> None:
        if hasattr(Graph(), _CACHE):  # older releases have none
            vars(obj)[_CACHE] = {}


add_rule(Graph, GraphRule())
