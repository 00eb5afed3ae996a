"""`diff`: what differs between two models."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from graphser._terminal import printable
from graphser.errors import RestoreError, SaveError
from graphser.graph import Graph, NodeDescriptor
from graphser.graph.graph import owned
from graphser.transfer.finding import find_weights, flatten
from graphser.transfer.sources import Contents, open_contents
from graphser.transfer.stored import Stored
from graphser.views import summary
from graphser.views.changes import ABSENT, Change, Comparison
from graphser.views.hyperparameter_changes import Moved, moved_hyperparameters
from graphser.views.plotting import ModelOrFile
from graphser.views.reading import graph_of, is_stored


@dataclass(repr=False)
class Diff:
    """The differences between two models. It is true if there are any, and prints as one line for each.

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
    # The lines that are printed for a GP's hyperparameters, in place of those for their raw parameters.
    _moved: dict[str, Moved] = field(default_factory=dict, init=False, compare=False)

    def __bool__(self) -> bool:
        return any((self.added, self.removed, self.changed, self.tensors))

    def __repr__(self) -> str:
        lines = [f"- {name or '(root)'}: {call}" for name, call in self.removed.items()]
        lines += [f"+ {name or '(root)'}: {call}" for name, call in self.added.items()]
        changes = self.changed | {
            path: each for path, each in self.tensors.items() if path not in self._moved
        }
        lines += [f"~ {moved.path}: {moved.text}" for moved in self._moved.values()]
        lines += [f"~ {path or '(root)'}: {change}" for path, change in changes.items()]
        return "\n".join(map(printable, lines)) or "No differences."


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
        there are any, and prints as one line for each. A GP's hyperparameters are printed with their
        constrained values, while `tensors` holds the raw parameters.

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
    before, after = ({name: node for name, node in g.nodes.items() if node.held} for g in (old, new))
    result = Diff(
        added={name: summary.call_text(new, node) for name, node in after.items() if name not in before},
        removed={name: summary.call_text(old, node) for name, node in before.items() if name not in after},
    )
    comparison = Comparison(old, new)
    found = [pair for name in before if name in after for pair in _node_changes(comparison, name)]
    found += comparison.changes("", old.root, new.root)
    if with_metadata:
        found += comparison.changes("(metadata)", old.metadata, new.metadata)
    for path, change in found:
        _enter(result.tensors if change.is_tensor else result.changed, path.lstrip("."), change)
    result._moved = moved_hyperparameters(old, new, result.tensors)
    return result


def _diff_weights(old: Contents, new: Contents) -> Diff:
    """Compare by key, where a file is another tool's. Two checkpoints of one layout are compared whole."""
    are_alike = old.graph is None and new.graph is None and not old.entries.keys().isdisjoint(new.entries)
    before, after = (flatten(each) if are_alike else _weights_or_all(each) for each in (old, new))
    result = Diff()
    for key in before | after:
        present = before.get(key) or after[key]
        first, second = (values.get(key, Stored(present.graph, ABSENT)) for values in (before, after))
        terms = owned(first.graph, first.term), owned(second.graph, second.term)
        for path, change in Comparison(first.graph, second.graph).changes(key, *terms):
            if change.is_tensor:
                _enter(result.tensors, path, change)
            elif not present.tensor:  # such a file does not say what was a parameter, or trained
                _enter(result.changed, path, change)
    return result


def _weights_or_all(contents: Contents) -> dict[str, Stored]:
    try:
        return find_weights(contents).unwrapped().values
    except RestoreError:
        if contents.graph is not None:
            raise
        return flatten(contents)


def _enter(table: dict[str, Change], path: str, change: Change) -> None:
    """Places that have no name of their own, such as the items of a tuple, share a path and are numbered."""
    paths = (path if number == 1 else f"{path} ({number})" for number in itertools.count(1))
    table[next(each for each in paths if table.get(each, change) == change)] = change


def _open(source: Any) -> contextlib.AbstractContextManager[Contents]:
    return open_contents(source if is_stored(source) else _graph(source))


def _graph(source: Any) -> Graph:
    """A live model is described as `save` would do it if that works, so that it equals its file."""
    if hasattr(source, "state_dict") or isinstance(source, dict | list | tuple):
        from graphser._core import graph_to_save

        with contextlib.suppress(SaveError):
            return graph_to_save(source)
    return graph_of(source)


def _node_changes(comparison: Comparison, name: str) -> Iterator[tuple[str, Change]]:
    graphs = old, new = comparison.old, comparison.new
    a, b = old.nodes[name], new.nodes[name]
    calls = Change(summary.call_text(old, a), summary.call_text(new, b))
    if a.cls != b.cls:
        yield name, Change(a.cls, b.cls) if calls.old == calls.new else calls
    elif a.origin == b.origin and calls.old != calls.new:  # else one call may be spelt in two ways
        yield name, calls
    tables = [{**node.parameters, **node.buffers} for node in (a, b)]
    for key in tables[0] | tables[1]:
        terms = [table.get(key, ABSENT) for table in tables]
        yield from comparison.changes(f"{name}.{key}", *map(owned, graphs, terms))
        roles = [_role(graph, node, key) for graph, node in zip(graphs, (a, b))]
        if ABSENT not in terms and roles[0] != roles[1]:
            yield f"{name}.{key} (role)", Change(roles[0], roles[1])
    if a.cls != b.cls:
        return
    reductions = [ABSENT if node.reduction is None else node.reduction for node in (a, b)]
    if reductions != [ABSENT, ABSENT]:
        yield from comparison.changes(f"{name} (pickle state)", *reductions)
    for key in a.attributes | b.attributes:
        default = True if key == "training" else ABSENT
        yield from comparison.changes(
            f"{name}.{key}", a.attributes.get(key, default), b.attributes.get(key, default)
        )
    for key in a.children | b.children:
        x, y = (node.children.get(key, ABSENT) for node in (a, b))
        if not all(
            term is ABSENT or (term and term.target_id == f"{name}.{key}".lstrip(".")) for term in (x, y)
        ):
            yield from comparison.changes(f"{name}.{key}", x, y)
    orders = [[key for key in one.children if key in other.children] for one, other in ((a, b), (b, a))]
    if orders[0] != orders[1]:
        yield f"{name} (order)", Change(", ".join(orders[0]), ", ".join(orders[1]))


def _role(graph: Graph, node: NodeDescriptor, key: str) -> str:
    term = node.parameters.get(key)
    if owned(graph, term) is not term:
        return f"tied to {summary.term_text(graph, term)}"
    return "parameter" if key in node.parameters else "buffer"
