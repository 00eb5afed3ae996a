"""Writes the text of a diff: a summary, and a line for each difference."""

from typing import NamedTuple

from graphser._core import join_path
from graphser._terminal import printable
from graphser.description.nodes import Node, walk
from graphser.graph import Graph
from graphser.graph.graph import tensor_info
from graphser.libraries.torch.optim import PINNED_ATTRIBUTE
from graphser.views import summary
from graphser.views.changes import Change, Comparison, Finding
from graphser.views.difference.folding import Line, fold
from graphser.views.difference.hyperparameters import hyperparameter_lines
from graphser.views.difference.wrappers import Unwrapped, Wrapping

_MOST_UNFOLDED = 10  # lines
# By attribute, all that the modes of a batch norm put there. See `graphser.transforms.modes`.
_TEXTS_OF_MODES = {
    "_forward_pre_hooks": {"(absent)", "[predict]", "[const]"},
    "reset_running_stats": {"(absent)", "keep"},
}


class Text(NamedTuple):
    """The text of a diff, safe to print."""

    summary: str
    lines: list[str]
    folded: list[str]


class Findings(NamedTuple):
    """All that a comparison of two graphs found."""

    comparison: Comparison
    by_node: dict[str, list[Finding]]  # for each held node that both graphs have
    others: list[Finding]  # in the rest of what was saved, and in the metadata

    def all(self) -> list[Finding]:
        listed = [finding for findings in self.by_node.values() for finding in findings] + self.others
        return [finding._replace(path=finding.path.lstrip(".")) for finding in listed]

    def nodes_with_changed_tensors(self) -> set[str]:
        return {name for name, found in self.by_node.items() if any(each.change.is_tensor for each in found)}


def text_of_graphs(findings: Findings, old: Unwrapped, new: Unwrapped) -> Text:
    """Write the differences between two graphs, which were compared without their wrappers."""
    removed = _unmatched_nodes(old, findings)
    added = _unmatched_nodes(new, findings)
    changes = _without_bookkeeping(findings).all()
    tensors = {each.path: each.change for each in changes if each.change.is_tensor}
    hyperparameters = hyperparameter_lines(old.graph, new.graph, tensors)
    lines = [
        *_wrapping_lines("unwrapped from", old, new, findings),
        *_wrapping_lines("wrapped in", new, old, findings),
        *_unmatched_lines("-", old, removed),
        *_unmatched_lines("+", new, added),
        *hyperparameters.values(),
        *_change_lines([each for each in changes if each.path not in hyperparameters]),
    ]

    module_counts = {
        "wrapped": len(new.wrappings),
        "unwrapped": len(old.wrappings),
        "removed": len(removed),
        "added": len(added),
    }
    sentences = [_counts("Modules", module_counts)]
    old_size = summary.total_counts(old.graph).parameters
    new_size = summary.total_counts(new.graph).parameters
    if old_size != new_size:
        sentences.append(f"Parameters: {old_size:,} -> {new_size:,}.")
    sentences += _change_counts(changes, findings.comparison.equal_tensors)
    return _text(sentences, lines, findings.comparison.paths)


def text_of_weights(changes: list[Finding], compared: set[str], equal_tensors: int) -> Text:
    """Write the differences between two state dicts."""
    return _text(_change_counts(changes, equal_tensors), _change_lines(changes), compared)


def _without_bookkeeping(findings: Findings) -> Findings:
    """Give a batch norm's mode as one change, and leave out what only repeats another change."""
    old = findings.comparison.old
    new = findings.comparison.new
    by_node = {}
    for name, found in findings.by_node.items():
        old_mode = summary.batchnorm_mode(old, old.nodes[name]) or "train"
        new_mode = summary.batchnorm_mode(new, new.nodes[name]) or "train"
        if old_mode != new_mode:
            change = Change(old_mode, new_mode)
            found = [each for each in found if not _is_part_of_mode(each)]
            found.append(Finding(f"{name} (batchnorm)", change, str(change)))
        by_node[name] = [each for each in found if not _only_repeats(each)]
    return findings._replace(by_node=by_node)


def _only_repeats(finding: Finding) -> bool:
    """Tell whether a finding follows from others, as an optimizer's pinned parameters do from its steps."""
    return finding.is_redundant or finding.path.endswith(PINNED_ATTRIBUTE)


def _is_part_of_mode(finding: Finding) -> bool:
    texts = _TEXTS_OF_MODES.get(finding.path.rpartition(".")[2], set())
    return texts.issuperset(finding.gist.split(" -> "))


def _text(sentences: list[str], lines: list[Line], compared: set[str]) -> Text:
    folded = lines if len(lines) <= _MOST_UNFOLDED else fold(lines, compared)
    return Text(
        summary=" ".join(filter(None, sentences)),
        lines=[printable(str(line)) for line in lines],
        folded=[printable(str(line)) for line in folded],
    )


def _change_counts(changes: list[Finding], equal_tensors: int) -> list[str]:
    tensors = sum(each.change.is_tensor for each in changes)
    return [
        _counts("Settings", {"changed": len(changes) - tensors}),
        _counts("Tensors", {"changed": tensors, "unchanged": equal_tensors}),
    ]


def _counts(subject: str, counts: dict[str, int]) -> str:
    """Write "Modules: 2 wrapped, 1 added.", or nothing if all counts are zero."""
    listed = [f"{count:,} {word}" for word, count in counts.items() if count]
    return f"{subject}: {', '.join(listed)}." if listed else ""


def _change_lines(changes: list[Finding]) -> list[Line]:
    """Write the changes to settings, and then those to tensors."""
    lines = []
    for each in sorted(changes, key=lambda each: each.change.is_tensor):
        text = str(each.change) if each.change.is_tensor else each.gist
        lines.append(Line("~", each.path, text, each.gist, each.gap))
    return lines


def _unmatched_nodes(side: Unwrapped, findings: Findings) -> list[str]:
    """List the original names of the nodes that only this side has, but for the wrappers themselves."""
    wrappers = {each.wrapper for each in side.wrappings}
    held = [name for name, node in side.graph.nodes.items() if node.held]
    names = [side.original_names[name] for name in held if name not in findings.by_node]
    return [name for name in names if name not in wrappers]


def _unmatched_lines(sign: str, side: Unwrapped, names: list[str]) -> list[Line]:
    """Write these nodes, and then the tensors of the wrappers themselves, such as a LoRA's two matrices."""
    graph = side.original
    texts = [(name, _call(graph, name)) for name in names]
    for wrapping in side.wrappings:
        for key, term in _own_tensors(graph, wrapping.wrapper).items():
            texts.append((join_path(wrapping.wrapper, key), summary.term_text(graph, term)))
    return [Line(sign, path, text, gist=text) for path, text in texts]


def _wrapping_lines(verb: str, wrapped: Unwrapped, bare: Unwrapped, findings: Findings) -> list[Line]:
    """Write a line for each wrapper that one side has."""
    altered = findings.nodes_with_changed_tensors()
    lines = []
    for wrapping in wrapped.wrappings:
        call = _call(wrapping.graph, wrapping.wrapper)
        package = wrapping.graph.nodes[wrapping.wrapper].cls.package
        if package != "torch":  # peft calls its wrapper of a Linear a Linear
            call = f"{package}.{call}"
        key = wrapping.inner.removeprefix(wrapping.wrapper).removeprefix(".")
        text = f"{verb} {call} as {key}"
        if weights := _weights(wrapping, bare.graph, wrapped.graph, altered):
            text += f", weights {weights}"
        lines.append(Line("~", wrapping.path, text, gist=text))
    return lines


def _call(graph: Graph, name: str) -> str:
    return summary.call_text(graph, graph.nodes[name], relative_to=name)


def _own_tensors(graph: Graph, name: str) -> dict[str, object]:
    node = graph.nodes[name]
    return {key: term for key, term in (node.parameters | node.buffers).items() if tensor_info(graph, term)}


def _weights(wrapping: Wrapping, bare: Graph, wrapped: Graph, altered: set[str]) -> str | None:
    """Say "changed" or "unchanged" of the bare module's tensors, or None if it has none."""
    held = {node.name for node in walk([Node(bare, wrapping.path)])}
    still_held = {node.name for node in walk([Node(wrapped, wrapping.path)])}
    holders = {name for name in held if _own_tensors(bare, name)}
    # Modules in plain attributes are found only by their names.
    prefixes = (f"{wrapping.path}.", f"{wrapping.path}#") if wrapping.path else ("",)
    if not holders <= still_held or any(name in held or name.startswith(prefixes) for name in altered):
        return "changed"
    return "unchanged" if holders else None
