"""Finds the nodes that the keys of `override=` name."""

import fnmatch
from collections.abc import Mapping
from typing import Any

from graphser._core.capture.argument_snapshot import ArgumentSnapshot
from graphser._core.state import join_path
from graphser.errors import RestoreError, suggest
from graphser.graph import Graph, Name


def overrides_by_node(
    override: Any,
    graph: Graph,
    nodes: list[str],
    classes: dict[Name, type],
    prefix: str,
    root_node: str | None,
) -> dict[str, ArgumentSnapshot]:
    """Return the new arguments of each node. An exact key wins over a glob, a later glob over an earlier.

    A class counts as a glob. `classes`, `prefix` and `root_node` are those of the `Plan`.
    """
    if not isinstance(override, Mapping) or not all(map(_is_arguments, override.values())):
        raise RestoreError('override takes arguments by node, such as {"fc": {"out_features": 3}}.')
    paths = _paths(graph, nodes)
    held = {path: node for path, node in paths.items() if graph.nodes[node].held}
    from_globs: dict[str, dict[str, Any]] = {}
    from_names: dict[str, dict[str, Any]] = {}
    for key, arguments in override.items():
        spellings = (str(key), join_path(prefix, key)) if root_node is None else (join_path(root_node, key),)
        if exact := [paths[spelling] for spelling in spellings if spelling in paths]:
            from_names.setdefault(exact[0], {}).update(arguments)
            continue
        if isinstance(key, type):
            matches = [node for node in held.values() if issubclass(classes[graph.nodes[node].cls], key)]
        else:
            matches = [node for path, node in held.items() if _matches(path, spellings)]
        if not matches:
            raise RestoreError(f"override: there is no node {key!r}. {suggest(str(key), nodes)}")
        for node in matches:
            from_globs.setdefault(node, {}).update(arguments)
    merged = {node: from_globs.get(node, {}) | from_names.get(node, {}) for node in nodes}
    return {node: ArgumentSnapshot(arguments) for node, arguments in merged.items() if arguments}


def _is_arguments(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(name, str) for name in value)


def _paths(graph: Graph, nodes: list[str]) -> dict[str, str]:
    """Map paths to nodes. A shared module also answers to its name in each of its other parents."""
    paths = {node: node for node in nodes}
    for node in nodes:
        for key, child in graph.nodes[node].children.items():
            if child is not None:
                paths.setdefault(join_path(node, key), child.target_id)
    return paths


def _matches(path: str, globs: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(path, glob) for glob in globs)
