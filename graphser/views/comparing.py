"""`diff`: what differs between two models."""

import contextlib
import itertools
from dataclasses import dataclass, field
from typing import Any

from graphser._notebook import folded_html, text_html
from graphser.errors import RestoreError, SaveError
from graphser.graph import Graph
from graphser.graph.graph import owned
from graphser.transfer.finding import find_weights, flatten
from graphser.transfer.sources import Contents, open_contents
from graphser.transfer.stored import Stored
from graphser.views import summary
from graphser.views.changes import ABSENT, Change, Comparison, Finding
from graphser.views.difference.lines import Findings, Text, text_of_graphs, text_of_weights
from graphser.views.difference.wrappers import find_wrappings, unwrap
from graphser.views.plotting import ModelOrFile
from graphser.views.reading import graph_of, is_stored


@dataclass(repr=False)
class Diff:
    """The differences between two models. It is true if there are any.

    It prints as a summary and then the differences, with repeated ones folded, also in a notebook.

    Attributes:
        added: The call of each node that only the second model has, by its name.
        removed: The same for the nodes that only the first has.
        changed: The changes to classes, arguments, attributes, hooks, ties and metadata, by path.
        tensors: The changes to parameters, buffers and all other tensors, by path.
    """

    added: dict[str, str] = field(default_factory=dict)
    removed: dict[str, str] = field(default_factory=dict)
    changed: dict[str, Change] = field(default_factory=dict)
    tensors: dict[str, Change] = field(default_factory=dict)
    _text: Text = field(default=Text("", [], []), compare=False)

    def lines(self) -> list[str]:
        """List the summary, and then one line for each difference, with none folded.

        Returns:
            The lines, which are safe to print. There are none if nothing differs.

        Example:
            >>> print(*graphser.diff("before.gser", "after.gser").lines(), sep="\\n")
        """
        return [self._text.summary, *self._text.lines] if self else []

    def __bool__(self) -> bool:
        return any((self.added, self.removed, self.changed, self.tensors))

    def __repr__(self) -> str:
        return "\n".join([self._text.summary, *self._text.folded]) if self else "No differences."

    def _repr_html_(self) -> str:
        html = text_html(repr(self))
        if len(self._text.folded) < len(self._text.lines):
            every_line = text_html("\n".join(self._text.lines))
            html += folded_html(f"All {len(self._text.lines):,} differences", every_line)
        return html


def diff(a: ModelOrFile, b: ModelOrFile) -> Diff:
    """Compare two models: their structure, their settings and the values of their tensors.

    Nodes are matched by name, and tensors are read one by one. Nothing needs trust. Metadata is compared
    unless one of the two is a live model. If one is a file of weights that another tool wrote, the
    tensors are compared by their keys in the state dict.

    Args:
        a: The old one: a live model, a `Graph`, or a path, URL or binary file.
        b: The new one, in any of those forms.

    Returns:
        The differences, in the fields `added`, `removed`, `changed` and `tensors`. The result is true if
        there are any. It prints as a summary and the differences, with repeated ones folded, and its
        `lines()` gives every one. The text sees through wrappers such as LoRA's, and gives a GP's
        constrained values, while the fields go by name and hold the raw parameters.

    Raises:
        FormatError: A file is missing, damaged, or holds no weights that `graphser.state_dict` can read.
        GraphserError: An argument is neither a model nor a file.

    Example:
        >>> graphser.diff("before.gser", model).tensors["fc.weight"].max_abs
        0.0132
    """
    with _open(a) as old, _open(b) as new:
        if old.graph is None or new.graph is None:
            return _diff_weights(old, new)
        return _diff_graphs(old.graph, new.graph, with_metadata=is_stored(a) and is_stored(b))


def _diff_graphs(old: Graph, new: Graph, *, with_metadata: bool) -> Diff:
    """Compare by name for the fields. For the text, compare again without the wrappers, if there are any."""
    comparison = Comparison(old, new)
    by_name = _compare(comparison, with_metadata)

    wrappings = find_wrappings(comparison)
    bare_old, bare_new = unwrap(old, new, wrappings)
    for_text = by_name
    if wrappings:
        for_text = _compare(comparison.restarted(bare_old.graph, bare_new.graph), with_metadata)

    result = _result(by_name.all(), text_of_graphs(for_text, bare_old, bare_new))
    result.added = _unmatched_calls(new, by_name)
    result.removed = _unmatched_calls(old, by_name)
    return result


def _compare(comparison: Comparison, with_metadata: bool) -> Findings:
    old = comparison.old
    new = comparison.new
    by_node = {}
    for name, node in old.nodes.items():
        if node.held and name in new.nodes and new.nodes[name].held:
            by_node[name] = list(comparison.node_changes(name))
    others = list(comparison.changes("", old.root, new.root))
    if with_metadata:
        others += comparison.changes("(metadata)", old.metadata, new.metadata)
    return Findings(comparison, by_node, others)


def _unmatched_calls(graph: Graph, findings: Findings) -> dict[str, str]:
    held = {name: node for name, node in graph.nodes.items() if node.held}
    return {name: summary.call_text(graph, held[name]) for name in held if name not in findings.by_node}


def _diff_weights(old: Contents, new: Contents) -> Diff:
    """Compare by key, where a file is another tool's. Two checkpoints of one layout are compared whole."""
    are_alike = old.graph is None and new.graph is None and not old.entries.keys().isdisjoint(new.entries)
    read = flatten if are_alike else _weights_or_all
    before = read(old)
    after = read(new)
    findings = []
    compared: set[str] = set()
    equal_tensors = 0
    for key in before | after:
        present = before.get(key) or after[key]
        absent = Stored(present.graph, ABSENT)
        first = before.get(key, absent)
        second = after.get(key, absent)
        comparison = Comparison(first.graph, second.graph)
        found = comparison.changes(key, owned(first.graph, first.term), owned(second.graph, second.term))
        # Of a tensor only the values count: such a file does not say what was a parameter, or trained.
        findings += [each for each in found if each.change.is_tensor or not present.tensor]
        compared |= comparison.paths
        equal_tensors += comparison.equal_tensors
    return _result(findings, text_of_weights(findings, compared, equal_tensors))


def _weights_or_all(contents: Contents) -> dict[str, Stored]:
    """Return the state dict in a file, or all values of another tool's file in which none can be found."""
    try:
        return find_weights(contents).unwrapped().values
    except RestoreError:
        if contents.graph is not None:
            raise
        return flatten(contents)


def _result(findings: list[Finding], text: Text) -> Diff:
    result = Diff(_text=text)
    for finding in findings:
        table = result.tensors if finding.change.is_tensor else result.changed
        _enter(table, finding.path, finding.change)
    return result


def _enter(table: dict[str, Change], path: str, change: Change) -> None:
    """Add a change. Places without a name of their own, such as a tuple's items, get a number."""
    key = path
    numbers = itertools.count(2)
    while table.get(key, change) != change:
        key = f"{path} ({next(numbers)})"
    table[key] = change


def _open(source: Any) -> contextlib.AbstractContextManager[Contents]:
    return open_contents(source if is_stored(source) else _graph(source))


def _graph(source: Any) -> Graph:
    """Describe a live model as `save` would, if that works, so that it equals its file."""
    if hasattr(source, "state_dict") or isinstance(source, dict | list | tuple):
        from graphser._core import graph_to_save

        with contextlib.suppress(SaveError):
            return graph_to_save(source)
    return graph_of(source)
