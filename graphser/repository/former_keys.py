"""Leads from a model's automatic key to the shorter one under which release 1 has stored it.

The two differ if the model has a lambda or inner function among its settings.
"""

import re
from typing import Any

from graphser.errors import MissingKey
from graphser.graph import Graph
from graphser.graph.entries import InnerFunctionEntry
from graphser.repository import entries
from graphser.repository.database import Database

FUNCTIONS_MARK = "-fn"  # stands between the key of release 1 and the digest of the functions
_LONG_KEY = re.compile(rf"(?P<former>.*@[0-9a-f]{{8}}){FUNCTIONS_MARK}[0-9a-f]{{8}}")


def key_in_use(database: Database, key: str, to_store: Graph | None = None) -> str:
    """Return the former key if the repository has only that one, and else the key itself.

    A model to be stored joins the former key only if it has the functions of the newest version there.
    """
    match = _LONG_KEY.fullmatch(key)
    if match is None:
        return key
    former_key = match["former"]
    stored = _newest_graph(database, former_key)
    if stored is None or _newest_graph(database, key) is not None:
        return key
    if to_store is not None and _functions(to_store) != _functions(stored):
        return key
    return former_key


def _newest_graph(database: Database, key: str) -> Graph | None:
    try:
        return entries.read_graph(database, key, None)
    except MissingKey:
        return None


def _functions(graph: Graph) -> set[Any]:
    """Return what tells the lambdas and inner functions of a graph apart: their source and defaults."""
    functions = [InnerFunctionEntry(*value) for value in graph.values if value[0] == "inner"]
    return {(function.digest, function.defaults) for function in functions}
