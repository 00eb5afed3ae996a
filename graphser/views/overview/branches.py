"""Arranges the nodes of a graph as a tree, in which each is opened once."""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from graphser.graph import Graph

_LAST_NUMBER = re.compile(r"([0-9]{1,9})([^0-9]*)$")


class Numbering(NamedTuple):
    """A key such as "block7", taken apart."""

    stem: tuple[str, str]  # what stands before the number, and after it
    number: int


@dataclass(eq=False)
class Branch:
    """One place in the tree."""

    key: str  # in its parent; for a branch at the top, the name of its node
    node: str
    is_alias: bool  # its node is opened at an earlier place, so this one has no children
    children: list["Branch"] = field(default_factory=list)

    @functools.cached_property
    def numbering(self) -> Numbering | None:
        found = _LAST_NUMBER.search(self.key)
        if found is None:
            return None
        return Numbering((self.key[: found.start()], found[2]), int(found[1]))

    def steps_from(self, other: "Branch") -> int | None:
        """Subtract the number in another's key from that in its own, if the keys differ in nothing else."""
        if self.numbering and other.numbering and self.numbering.stem == other.numbering.stem:
            return self.numbering.number - other.numbering.number
        return None

    def walk(self) -> list["Branch"]:
        """List it and all below it, parents first."""
        found = []
        pending = [self]
        while pending:
            branch = pending.pop()
            found.append(branch)
            pending += reversed(branch.children)
        return found


def top_branches(graph: Graph) -> list[Branch]:
    """Build the tree, and return the branches at its top: one for a model, several for a checkpoint."""
    below = _nodes_below(graph)
    tops: list[Branch] = []
    opened: set[str] = set()
    for top in graph.nodes:
        pending = [] if top in opened else [(tops, top, top)]
        while pending:
            siblings, key, name = pending.pop()
            branch = Branch(key, name, is_alias=name in opened)
            siblings.append(branch)
            if not branch.is_alias:
                opened.add(name)
                pending += [(branch.children, *child) for child in reversed(below[name].items())]
    return tops


def _nodes_below(graph: Graph) -> dict[str, dict[str, str]]:
    """Give each node's children by key, and then the modules that only its attributes or its call hold.

    Those are named after their holder, as in "layers.0#args.1".
    """
    below: dict[str, dict[str, str]] = defaultdict(dict)
    for name, node in graph.nodes.items():
        below[name] = {key: term.target_id for key, term in node.children.items() if term is not None}
    children = {child for by_key in below.values() for child in by_key.values()}
    for name in graph.nodes:
        holder, mark, place = name.rpartition("#")
        if mark and holder in graph.nodes and name not in children:
            below[holder].setdefault(mark + place, name)
    return below
