"""A graph as boxes within boxes: their text and their marks, but not yet their places."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from graphser.description.formulas import hyperparameter_texts
from graphser.description.nodes import Node
from graphser.errors import FormatError
from graphser.graph import Graph, NodeDescriptor, NodePointer, ParamPointer, Term
from graphser.graph.graph import owned
from graphser.graph.terms import ATOMS
from graphser.views import summary
from graphser.views.reading import StoredStep, children, flows, steps

_FAMILIES = {
    "kernel": ("Kernel", "Mean"),
    "prior": ("Prior", "Interval", "Positive", "GreaterThan", "LessThan"),
    "norm": ("Norm",),
    "convolution": ("Conv",),
    "linear": ("Linear", "Embedding", "Attention", "LSTM", "GRU", "RNN"),
}
_MOST_STEPS = 32  # beyond these, a traced Network's steps are gathered by the modules that they came from
_DEEPEST = 12
_MANY_NODES = 40  # beyond these, stages that differ only in their sizes are drawn once
_MINOR = "bias", "padding", "inplace"


@dataclass(eq=False)
class Box:
    """A layer, or with `parts` a frame around others. `edges` join parts by data flow."""

    name: str
    title: str
    family: str = "other"
    details: list[str] = field(default_factory=list)
    marks: list[tuple[str, str]] = field(default_factory=list)  # a kind, and its text
    parts: list["Box"] = field(default_factory=list)
    edges: list[tuple["Box", "Box", str]] | None = None
    repeats: int = 1
    values: list[str] = field(default_factory=list)  # the hyperparameters of a GP's module

    @property
    def is_stage(self) -> bool:
        return any(part.parts for part in self.parts)

    def outline(self, sizes: bool = True) -> Any:
        """All that is drawn but for its own name."""
        edges = [(a.name, b.name, label) for a, b, label in self.edges or ()]
        inner = [(part.name, part.outline(sizes)) for part in self.parts]
        return self.title, sizes and self.details, self.values, self.marks, self.repeats, inner, edges


class Boxes:
    def __init__(self, graph: Graph, live_modules: Mapping[str, Any]) -> None:
        self.graph = graph
        self._live_modules = live_modules
        self._shown: set[str] = set()
        held = [node for node in graph.nodes.values() if node.held]
        self._holders = Counter(child for node in held for child in children(node).values())
        terms = (term for node in held for term in node.parameters.values())
        self._tied = {term for term in terms if type(term) is ParamPointer}

    def all(self) -> list[Box]:
        tops = (name for name, node in self.graph.nodes.items() if node.held and name not in self._shown)
        return [self._box(name, name, 0) for name in tops]

    def _box(self, name: str, label: str, depth: int) -> Box:
        node = self.graph.nodes[name]
        title = summary.short(node.cls).partition("@")[0]
        family = next((key for key, words in _FAMILIES.items() if any(w in title for w in words)), "other")
        module = Node(self.graph, name, self._live_modules)
        if module.is_constraint:
            label = label.removeprefix("raw_")  # as the constructor's argument is called
        if name in self._shown:
            return Box(label, title, family, marks=[("shared", f"same as {name or 'the model'}")])
        self._shown.add(name)
        box = Box(label, title, family, self._details(node), self._marks(name), values=_values(module))
        if depth >= _DEEPEST and node.children:
            box.details.append(f"{len(self._take(name)) - 1:,} modules inside")
        elif wired := steps(self.graph, node):
            self._wire(box, name, wired, depth + 1)
        else:
            listed = [
                (key, child) for key, child in children(node).items() if not self._is_internal(key, child)
            ]
            self._shown.update(set(children(node).values()) - {child for _, child in listed})
            parts = [self._box(child, key, depth + 1) for key, child in listed]
            box.parts = _collapsed(parts, loosely=len(self.graph.nodes) > _MANY_NODES)
        return box

    def _is_internal(self, key: str, name: str) -> bool:
        """A private child that holds nothing, such as the Softplus of a constraint, is left out."""
        node = self.graph.nodes[name]
        return key.startswith("_") and not (node.parameters or node.buffers or node.children)

    def _take(self, name: str) -> list[str]:
        """List a node and all under it, which count as shown from now on."""
        found = {name: None}
        pending = [name]
        while pending:
            new = [
                child for child in children(self.graph.nodes[pending.pop()]).values() if child not in found
            ]
            found.update(dict.fromkeys(new))
            pending += new
        self._shown.update(found)
        return list(found)

    def _details(self, node: NodeDescriptor) -> list[str]:
        def text(term: Term) -> str:
            is_square = type(term) is tuple and len(term) > 1 and all(type(size) is int for size in term)
            return "×".join(map(str, term)) if is_square else summary.term_text(self.graph, term)

        def is_setting(term: Term) -> bool:
            items = term if type(term) in (tuple, list) else [term]
            return term is not None and all(type(item) in ATOMS for item in items)

        given = ", ".join(text(term) for term in node.args if is_setting(term))
        named = [
            f"{key}={text(term)}"
            for key, term in node.kwargs.items()
            if is_setting(term) and key not in _MINOR
        ]
        lines = [given] * bool(given) + named
        return lines if len(lines) <= 4 else [*lines[:3], "…"]

    def _marks(self, name: str) -> list[tuple[str, str]]:
        node = self.graph.nodes[name]
        count, frozen = summary.own_counts(self.graph, node)
        marks = [("frozen", "frozen" if frozen == count else "partly frozen")] if frozen else []
        if mode := summary.batchnorm_mode(self.graph, node):
            marks.append((mode, mode))
        if self._holders[name] > 1:
            marks.append(("shared", "shared"))
        for key, term in node.parameters.items():
            if owned(self.graph, term) is not term:
                marks.append(("shared", f"{key} = {summary.term_text(self.graph, term)[1:]}"))
            elif ParamPointer(name, key) in self._tied:
                marks.append(("shared", f"{key} shared"))
        return marks

    def _wire(self, box: Box, name: str, wired: dict[str, StoredStep], depth: int) -> None:
        """Give a Network's box a part for each step, or for each run of steps from one module."""
        shown = {key: step for key, step in wired.items() if step.kind not in ("training", "fixed")}
        for level in reversed(range(1, max((key.count(".") for key in shown), default=0) + 2)):
            scopes = {key: ".".join(key.split(".")[:level]) for key in shown}
            runs = [(label, list(run)) for label, run in groupby(shown, scopes.__getitem__)]
            if len(runs) <= _MOST_STEPS:
                break
        part_of: dict[str, Box] = {}
        for label, run in runs:
            scope = self._node_at(name, label) if len(run) > 1 else None
            part = (
                self._step(name, run[0], shown[run[0]], depth)
                if len(run) == 1
                else self._run(label, len(run), scope)
            )
            box.parts.append(part)
            part_of.update(dict.fromkeys(run, part))
        reads = [(part_of[key], (step.args, step.kwargs)) for key, step in shown.items()]
        if (result := self.graph.nodes[name].attributes.get("_result")) is not None:
            box.parts.append(Box("", "output", "end"))
            reads.append((box.parts[-1], result))
        edges = (
            (part_of[source], part, "" if index is None else str(index))
            for part, terms in reads
            for source, index in flows(self.graph, terms)
            if source in part_of and box.parts.index(part_of[source]) < box.parts.index(part)
        )
        box.edges = list(dict.fromkeys(edges))
        self._take(name)

    def _step(self, network: str, key: str, step: StoredStep, depth: int) -> Box:
        if step.kind == "module" and (layer := self._node_at(network, step.target)) is not None:
            return self._box(layer, key, depth)
        if step.kind == "function":
            return Box(key, summary.term_text(self.graph, step.target).partition("@")[0], "function")
        return Box(key, str(step.kind), "end")

    def _run(self, label: str, count: int, scope: str | None) -> Box:
        names = [] if scope is None else self._take(scope)
        nodes = [self.graph.nodes[name] for name in names]
        kinds = Counter(summary.short(node.cls) for node in nodes if not node.children)
        marks = dict.fromkeys((kind, f"has {kind}") for name in names for kind, _ in self._marks(name))
        details = [", ".join(f"{number} {kind}" for kind, number in kinds.most_common(2))]
        return Box(label, f"{count} steps", "other", details, list(marks))

    def _node_at(self, name: str, path: Term) -> str | None:
        for key in str(path).split("."):
            term = self.graph.nodes[name].children.get(key)
            if type(term) is not NodePointer:
                return None
            name = term.target_id
        return name


def _values(module: Node) -> list[str]:
    """Write the hyperparameters of a GP's module. The parameters of a variational posterior are none."""
    if not module.is_gpytorch_module or module.descriptor.cls.startswith("gpytorch.variational."):
        return []
    try:
        return hyperparameter_texts(module)
    except FormatError:  # the rest of the picture needs only the header, so a missing base must not stop it
        return ["values cannot be read"]


def _collapsed(boxes: list[Box], *, loosely: bool) -> list[Box]:
    """Draw a run of equal boxes, or of equal groups of up to four, once."""
    outlines = [box.outline(sizes=not (loosely and box.is_stage)) for box in boxes]
    kept, start = [], 0
    while start < len(boxes):
        for size in range(1, 5):
            count, group = 1, outlines[start : start + size]
            while outlines[start + count * size : start + (count + 1) * size] == group:
                count += 1
            if count > 1 and (size == 1 or boxes[start].name.isdigit()):
                break
        else:
            size = count = 1
        run = boxes[start : start + size * count]
        box = run[0] if size == 1 else Box("", "", parts=run[:size])
        if any(later.outline() != first.outline() for first, later in zip(run, run[size:])):
            box.details.append("the first is shown; sizes differ")
        if count > 1:
            box.name, box.repeats = f"{run[0].name}{', ' if len(run) == 2 else ' … '}{run[-1].name}", count
        kept.append(box)
        start += len(run)
    return kept
