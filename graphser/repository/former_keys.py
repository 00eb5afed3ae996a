"""Finds the versions that release 1 stored of a model with a lambda or inner function among its settings.

The automatic key of such a model is `Apply@8e6eb659-fn07ca2a38`. The part before `-fn` is its *former key*:
the one that release 1 gave it. Models with different functions can share a former key, so each version
there has to be checked before it is taken for the model that was asked for.
"""

import re
import warnings
from collections.abc import Iterator
from typing import Any

from graphser import api
from graphser._terminal import warn
from graphser.errors import GraphserError, RestoreError, UntrustedError
from graphser.graph import Graph
from graphser.graph.entries import InnerFunctionEntry
from graphser.options import Trust
from graphser.repository import catalog, entries
from graphser.repository.database import Database
from graphser.repository.entries import Entry
from graphser.repository.schema import FUNCTIONS_MARK

_LONG_KEY = re.compile(rf"(?P<former>.*@[0-9a-f]{{8}}){FUNCTIONS_MARK}[0-9a-f]{{8}}")


def key_to_store_under(database: Database, key: str, graph: Graph) -> str:
    """Return the former key if a version there has this graph's functions, and else the key itself."""
    with database.reading():
        for entry in _candidates(database, key):
            if _functions(entries.read_graph_of(database, entry)) == _functions(graph):
                return entry.key
    return key


def find_versions(database: Database, key: str, trust: Trust, to_delete: bool = False) -> Iterator[Entry]:
    """Yield the versions under the former key whose automatic key is `key`, newest first.

    Only a rebuilt model tells its key. A version that `trust` does not cover is yielded unchecked, as
    release 1 would, with a warning. With `to_delete` it is an error instead.
    """
    for entry in reversed(_candidates(database, key)):
        try:
            is_match = _automatic_key(entries.read_graph_of(database, entry), trust) == key
        except UntrustedError as error:
            doubt = (
                f"The repository has no key {key!r}, only an older graphser's {entry.key!r}, which may hold "
                "a model with other functions. To have that checked, open the repository with the `trust` "
                "that the model needs. Or use the shorter key."
            )
            if to_delete:
                raise GraphserError(doubt) from error
            warn(doubt)
            is_match = True
        if is_match:
            yield entry


def _candidates(database: Database, key: str) -> list[Entry]:
    """List all versions of the former key, oldest first. There are none if the key itself is in use."""
    match = _LONG_KEY.fullmatch(key)
    if match is None:
        return []
    with database.reading():
        if catalog.newest_version(database, key) is not None:
            return []
        return entries.read_entries(database, catalog.ids_of(database, match["former"]))


def _automatic_key(graph: Graph, trust: Trust) -> str | None:
    """Rebuild a stored model and return its key, or None if the installed code can no longer make it."""
    from graphser.repository.keys import key_for  # late, since it imports torch

    try:
        with warnings.catch_warnings(action="ignore"):  # they are about a model that nobody gets
            model = api.load(graph, trust=trust, device="cpu")
    except RestoreError:  # as when one of its lambdas has been edited since
        return None
    return key_for(model)


def _functions(graph: Graph) -> set[Any]:
    """Return the source hash and the defaults of each lambda and inner function in a graph."""
    functions = [InnerFunctionEntry(*value) for value in graph.values if value[0] == "inner"]
    return {(function.digest, function.defaults) for function in functions}
