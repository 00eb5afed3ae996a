"""Writes the tree of a graph's nodes: a line for each run of equal siblings, with its call and its marks."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from graphser._core import join_path
from graphser.description.value_text import counted
from graphser.graph import Graph, NodeDescriptor, ParamPointer, TensorRef
from graphser.graph.graph import tensor_info
from graphser.views import summary
from graphser.views.overview.branches import Branch, top_branches
from graphser.views.overview.differences import Comparer, Holder
from graphser.views.overview.layout import Line, Span
from graphser.views.overview.runs import Run, fold

_DEEPEST_INDENT = 12  # levels; a deeper line states its level, so that there is room left for its text
_MOST_ASPECTS = 4  # that are named of the differences between two subtrees


def tree_lines(graph: Graph, *, depth: int | None, folds: bool) -> list[Line]:
    """Write the tree down to `depth` levels below its top. Without `folds`, each node gets its own line."""
    return list(_TreeWriter(graph, depth, folds).lines())


class _Position(NamedTuple):
    """Where a run is drawn."""

    run: Run
    level: int
    twig: str  # what is drawn before its line
    stem: str  # and before the lines under it


class _TreeWriter:
    def __init__(self, graph: Graph, depth: int | None, folds: bool) -> None:
        self._graph = graph
        self._depth = depth
        self._folds = folds
        self._comparer = Comparer(graph)
        dtypes = Counter(dtype for node in graph.nodes.values() for dtype in self._dtypes(node))
        self._usual_dtype = max(dtypes, key=dtypes.__getitem__, default=None)

    def lines(self) -> Iterator[Line]:
        pending = [_Position(run, 0, "", "") for run in reversed(self._runs(top_branches(self._graph)))]
        while pending:
            position = pending.pop()
            run = position.run
            is_abbreviated = self._can_abbreviate(run)
            is_open = not is_abbreviated and self._may_open(position)
            hanging = position.stem + ("│     " if is_open else "      ")
            yield Line(
                self._spans(run, is_abbreviated=is_abbreviated, is_open=is_open), position.twig, hanging
            )
            if is_open:
                pending += reversed(self._positions_below(position))

    def _runs(self, siblings: list[Branch]) -> list[Run]:
        return fold(self._comparer, siblings) if self._folds else [Run([branch]) for branch in siblings]

    def _can_abbreviate(self, run: Run) -> bool:
        """Tell whether a mark such as `[like layer1]` says all that the run's own lines would.

        The mark refers to the run's precedent: the earlier sibling that it resembles most.
        """
        if run.precedent is None:
            return False
        if run.is_variant and run.first.children:
            return True
        pairs = zip(run.precedent.walk(), run.first.walk())
        return all(self._node_spans(a, [a]) == self._node_spans(b, [b]) for a, b in pairs)

    def _may_open(self, position: _Position) -> bool:
        """Tell whether a run has children, and the options let them be shown."""
        branch = position.run.first
        if not branch.children or position.level == self._depth:
            return False
        return self._graph.nodes[branch.node].held or not self._folds

    def _positions_below(self, parent: _Position) -> list[_Position]:
        level = parent.level + 1
        runs = self._runs(parent.run.first.children)
        positions = []
        for run in runs:
            twig, stem = ("└── ", "    ") if run is runs[-1] else ("├── ", "│   ")
            if level > _DEEPEST_INDENT:
                twig, stem = f"({level}) ", ""
            positions.append(_Position(run, level, parent.stem + twig, parent.stem + stem))
        return positions

    def _spans(self, run: Run, *, is_abbreviated: bool, is_open: bool) -> list[Span]:
        """Write a run's line: its keys, its call and its marks."""
        is_repeated = len(run.branches) > 1
        label = f"{run.label}: " if run.label else ""
        repeats = f"{len(run.branches)} × " if is_repeated else ""
        covered = [run.first] if is_open else run.first.walk()
        call, *marks = self._node_spans(run.first, covered, each=is_repeated)
        if len(covered) > 1 and not is_abbreviated:
            marks.append(Span(f"[{counted(len(covered) - 1, 'node')} inside]", "dim"))
        if relation := self._relation(run, is_abbreviated):
            marks.append(Span(f"[{relation}]", "yellow"))
        if run.counters:
            verb = "counts" if len(run.counters) == 1 else "count"
            marks.append(Span(f"[{', '.join(run.counters)} {verb} up]", "yellow"))
        return [Span(label + repeats, "bold"), call, *[Span(f"  {mark.text}", mark.style) for mark in marks]]

    def _node_spans(self, branch: Branch, covered: list[Branch], *, each: bool = False) -> list[Span]:
        """Write a node's call and marks. Those of parameters are for all that its line has to cover."""
        node = self._graph.nodes[branch.node]
        if branch.is_alias and not (self._folds and summary.is_stateless(node)):
            return [Span(f"@{branch.node or '(root)'}", "cyan")]
        call = summary.call_text(self._graph, node, relative_to=branch.node)
        if branch.is_alias:
            return [Span(call, "green"), Span("[shared]", "cyan")]
        return [Span(call, "green"), *self._parameter_marks(covered, each), *self._node_marks(branch)]

    def _parameter_marks(self, branches: list[Branch], each: bool) -> Iterator[Span]:
        nodes = [self._graph.nodes[branch.node] for branch in branches if not branch.is_alias]
        counts = summary.joint_counts(self._graph, nodes)
        if counts.parameters:
            yield Span(counted(counts.parameters, "parameter") + (" each" if each else ""), "dim")
        if counts.frozen:
            yield Span("[frozen]" if counts.frozen == counts.parameters else "[partly frozen]", "blue")
        dtypes = dict.fromkeys(dtype for node in nodes for dtype in self._dtypes(node))
        if dtypes.keys() - {self._usual_dtype}:
            yield Span(f"[{', '.join(dtypes)}]", "blue")

    def _dtypes(self, node: NodeDescriptor) -> list[str]:
        return [info.dtype for term in node.parameters.values() if (info := tensor_info(self._graph, term))]

    def _node_marks(self, branch: Branch) -> Iterator[Span]:
        node = self._graph.nodes[branch.node]
        if mode := summary.batchnorm_mode(self._graph, node):
            yield Span(f"[batchnorm {mode}]", "magenta")
        for key, term in (node.parameters | node.buffers).items():
            if type(term) is ParamPointer:
                yield Span(f"[{key} tied to {summary.term_text(self._graph, term)}]", "cyan")
            elif type(term) is TensorRef:
                holder = self._comparer.holder_of(term)
                if holder not in (None, Holder(branch.node, key)):
                    yield Span(f"[{key} shares memory with @{join_path(*holder)}]", "cyan")
        if node.origin == "assembled":
            yield Span("[assembled]", "dim")
        if not node.held:
            yield Span("[argument only]", "dim")

    def _relation(self, run: Run, is_abbreviated: bool) -> str | None:
        """Say what a run differs in from its precedent. A leaf needs that only if its line hides it."""
        if run.precedent is None or not (run.first.children or (is_abbreviated and run.differences)):
            return None
        if not run.differences:
            return f"like {run.precedent.key}"
        if run.is_variant:
            values = {each.path: summary.term_text(self._graph, each.value) for each in run.differences}
            return f"like {run.precedent.key}, but " + ", ".join(map("=".join, values.items()))
        # An index says nothing about why two layers differ.
        aspects = list(dict.fromkeys(each.aspect for each in run.differences if not each.is_counter))
        if len(aspects) > _MOST_ASPECTS:
            aspects[_MOST_ASPECTS:] = ["…"]
        return f"differs from {run.precedent.key} in {', '.join(aspects)}"
