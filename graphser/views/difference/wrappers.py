"""Finds the modules that one model has bare and the other inside a wrapper, and takes the wrappers out.

No class is known to be a wrapper. A module counts as one if it stands in another's place and holds a
module like that one.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from graphser._core import join_path
from graphser.graph import Graph, NodePointer, ParamPointer, Term
from graphser.graph.graph import owned, tensor_info
from graphser.views.changes import Comparison
from graphser.views.reading import children

_DEEPEST = 6  # levels between a wrapper and what it wraps. Wrappers are stacked, and peft's alone has two.
_FIELDS_WITH_POINTERS = ("args", "kwargs", "attributes", "parameters", "buffers", "children", "reduction")


class Wrapping(NamedTuple):
    """A module that is inside a wrapper in one of two graphs."""

    path: str  # the module's name once all wrappers are taken out
    graph: Graph  # the one that has the wrapper
    wrapper: str
    inner: str  # the module's name in that graph


class Unwrapped(NamedTuple):
    """A graph whose wrapped modules have the places and names of their wrappers."""

    graph: Graph
    original: Graph
    original_names: dict[str, str]
    wrappings: list[Wrapping]  # those that were taken out of it


class _Module(NamedTuple):
    """A node, with its graph."""

    graph: Graph
    name: str

    @property
    def cls(self) -> str:
        return self.graph.nodes[self.name].cls

    def children(self) -> dict[str, "_Module"]:
        """Return the children that are named after this place. They form a tree, whatever is shared."""
        found = {}
        for key, name in children(self.graph.nodes[self.name]).items():
            if key and name == join_path(self.name, key):
                found[key] = _Module(self.graph, name)
        return found

    def tensors(self) -> dict[str, Term]:
        """Return its own parameters and buffers."""
        node = self.graph.nodes[self.name]
        members = (node.parameters | node.buffers).items()
        return {key: owned(self.graph, term) for key, term in members if term is not None}

    def shapes(self) -> dict[str, object]:
        infos = {key: tensor_info(self.graph, term) for key, term in self.tensors().items()}
        return {key: info.shape for key, info in infos.items() if info}

    def all_tensors(self) -> dict[str, Term]:
        """Return the parameters and buffers at and below it, by their paths from here."""
        found = {}
        pending = [("", self)]
        while pending:
            path, module = pending.pop()
            found.update({join_path(path, key): term for key, term in module.tensors().items()})
            pending += [(join_path(path, key), child) for key, child in module.children().items()]
        return found


def find_wrappings(comparison: Comparison) -> list[Wrapping]:
    """Descend through both graphs side by side, and step into each wrapper that only one of them has."""
    found = []
    pending = []
    for name in reversed(_tops(comparison.old)):
        if name in comparison.new.nodes:
            pending.append((name, _Module(comparison.old, name), _Module(comparison.new, name)))
    while pending:
        path, old, new = pending.pop()
        if inner := _find_inside(new, old, comparison):
            found.append(Wrapping(path, new.graph, new.name, inner.name))
            new = inner
        elif inner := _find_inside(old, new, comparison):
            found.append(Wrapping(path, old.graph, old.name, inner.name))
            old = inner
        new_children = new.children()
        for key, child in reversed(old.children().items()):
            if key in new_children:
                pending.append((join_path(path, key), child, new_children[key]))
    return found


def _tops(graph: Graph) -> list[str]:
    held = [_Module(graph, name) for name, node in graph.nodes.items() if node.held]
    below = {child for module in held for child in module.children().values()}
    return [module.name for module in held if module not in below]


def _find_inside(outer: _Module, bare: _Module, comparison: Comparison) -> _Module | None:
    """Find the module below `outer` that is `bare`, or return None if `outer` is no wrapper around it."""
    if outer.cls == bare.cls and _child_classes(bare).items() <= _child_classes(outer).items():
        return None
    candidates_by_depth = [[each for each in level if _is_like(each, bare)] for level in _levels_below(outer)]
    for candidates in candidates_by_depth:
        for candidate in candidates:
            if _has_weights_of(candidate, bare, comparison):
                return candidate
    # The module may have been trained since, or have wrappers inside. Then only its structure can tell.
    nearest = next(filter(None, candidates_by_depth), [])
    return nearest[0] if len(nearest) == 1 and outer.cls != bare.cls else None


def _child_classes(module: _Module) -> dict[str, str]:
    return {key: child.cls for key, child in module.children().items()}


def _levels_below(module: _Module) -> Iterator[list[_Module]]:
    level = [module]
    for _ in range(_DEEPEST):
        level = [child for each in level for child in each.children().values()]
        yield level


def _is_like(candidate: _Module, bare: _Module) -> bool:
    if candidate.cls != bare.cls or candidate.shapes() != bare.shapes():
        return False
    return candidate.children().keys() >= bare.children().keys()


def _has_weights_of(candidate: _Module, bare: _Module, comparison: Comparison) -> bool:
    offered = candidate.all_tensors()
    wanted = bare.all_tensors()
    if not offered.keys() >= wanted.keys():
        return False
    old = wanted if bare.graph is comparison.old else offered
    new = offered if bare.graph is comparison.old else wanted
    trial = comparison.restarted(comparison.old, comparison.new)  # so that its counts stay as they are
    findings = (finding for key in wanted for finding in trial.changes(key, old[key], new[key]))
    return not any(finding.change.is_tensor for finding in findings)


def unwrap(old: Graph, new: Graph, wrappings: list[Wrapping]) -> list[Unwrapped]:
    """Rename the nodes of both graphs as if there were no wrappers.

    No node is lost. The wrappers, and all else that they hold, get names that the other graph does not have.
    """
    bare_names = [_bare_names(graph, wrappings) for graph in (old, new)]
    taken = {name for names in bare_names for name in names.values()}
    unwrapped = []
    for graph, names in zip((old, new), bare_names):
        for name in graph.nodes:
            if name not in names:
                names[name] = _take_name(name, taken)
        own = [each for each in wrappings if each.graph is graph]
        places = {each.wrapper: names[each.inner] for each in own}
        original_names = {bare: name for name, bare in names.items()}
        unwrapped.append(Unwrapped(_renamed(graph, names, places), graph, original_names, own))
    return unwrapped


def _bare_names(graph: Graph, wrappings: list[Wrapping]) -> dict[str, str]:
    """Give the new name of each node that is not a wrapper or a part of one."""
    paths = {each.inner: each.path for each in wrappings if each.graph is graph}
    wrappers = {each.wrapper for each in wrappings if each.graph is graph}
    original_names: dict[str, str] = {}  # by the new name, which only the first to ask for it gets
    for name in graph.nodes:
        start = name
        while start and start not in paths and start not in wrappers:
            start = _parent(start)
        if start in paths:
            bare = paths[start] + name.removeprefix(start)
            original_names.setdefault(bare.removeprefix("."), name)
        elif start not in wrappers:
            original_names.setdefault(name, name)
    return {name: bare for bare, name in original_names.items()}


def _parent(name: str) -> str:
    """Take the last step off a node's name. A `#` leads into a plain attribute."""
    return name[: max(name.rfind("."), name.rfind("#"), 0)]


def _take_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "'"
    taken.add(name)
    return name


def _renamed(graph: Graph, names: dict[str, str], places: dict[str, str]) -> Graph:
    """Copy a graph with other names. A pointer to a wrapper then leads to the module that has its place."""
    targets = names | places

    def rename(term: Term) -> Term:
        if type(term) is NodePointer:
            return NodePointer(targets[term.target_id])
        if type(term) is ParamPointer:
            return ParamPointer(names[term.target_id], term.param_name)
        if type(term) in (tuple, list):
            return type(term)(map(rename, term))
        if isinstance(term, dict):
            return {rename(key): rename(value) for key, value in term.items()}
        return term

    nodes = {}
    for name, node in graph.nodes.items():
        fields = {field: rename(getattr(node, field)) for field in _FIELDS_WITH_POINTERS}
        nodes[names[name]] = dataclasses.replace(node, **fields)
    return dataclasses.replace(graph, nodes=nodes, values=rename(list(graph.values)), root=rename(graph.root))
