"""Turns a graph into boxes within boxes, which have their text but not yet their places.

A module is a frame around its children, of which helpers are left out and equal ones are stacked. A kernel,
mean or likelihood is the root of a tree instead, and a `Network` is a frame around its steps and their flow.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from graphser._core import join_path
from graphser.description.nodes import Node, walk
from graphser.graph import Graph, Term
from graphser.graph.graph import outermost, tensor_info, within
from graphser.views import summary
from graphser.views.picture import captions
from graphser.views.picture.captions import Mark
from graphser.views.reading import StoredStep, flows, steps

_MOST_STEPS = 32  # beyond these, a traced Network's steps are gathered by the modules that they came from
_DEEPEST = 12
_MANY_NODES = 40  # beyond these, stages that differ only in their sizes are drawn once
_LONGEST_GROUP = 4  # of boxes that repeat together, as a convolution, its norm and its activation do
_OPERATORS = {"AdditiveKernel": "+", "ProductKernel": "×"}
_CONTAINERS = "torch.nn.modules.container."
_IDENTITY = "torch.nn.modules.linear.Identity"
_NAMING_STEP = "graphser.network.ops.identity"  # with which a trace names a module's output


class Edge(NamedTuple):
    """A value that flows from one step of a `Network` to another."""

    source: "Box"
    target: "Box"
    label: str


@dataclass(eq=False)
class Box:
    """A layer; with `parts` a frame around others; or with `branches` the root of a tree."""

    name: str
    title: str
    family: str = "other"
    details: list[str] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    values: list[str] = field(default_factory=list)  # the hyperparameters of a GP's module
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # not drawn, but they tell boxes apart
    parts: list["Box"] = field(default_factory=list)
    edges: list[Edge] | None = None  # between the parts of a Network
    branches: list["Box"] = field(default_factory=list)
    operator: str = ""  # what joins the branches
    repeats: int = 1

    @property
    def is_stage(self) -> bool:
        """Whether it is a frame around other frames."""
        return any(part.parts for part in self.parts)

    def outline(self, with_sizes: bool = True) -> tuple[Any, ...]:
        """Return all but its own name, in a form that is equal for boxes that are alike."""
        sizes = (self.details, self.shapes) if with_sizes else None
        inner = [(box.name, box.outline(with_sizes)) for box in self.parts + self.branches]
        edges = [(edge.source.name, edge.target.name, edge.label) for edge in self.edges or ()]
        return self.title, sizes, self.values, self.marks, self.repeats, inner, edges


def root_box(graph: Graph, live_modules: Mapping[str, Any]) -> Box:
    """Make the box that holds all others."""
    tops = _Builder(graph, live_modules).top_boxes()
    root = tops[0] if len(tops) == 1 else Box("", "", parts=tops)
    if root.branches:  # the totals are those of the whole tree, and not of its root
        root = Box("", "", parts=[root])
    root.details += captions.totals(graph)
    return root


class _Builder:
    """Makes the boxes of a graph. A module that is held in several places is shown in full at the first."""

    def __init__(self, graph: Graph, live_modules: Mapping[str, Any]) -> None:
        self._graph = graph
        self._live_modules = live_modules
        self._marks = captions.Marks(graph)
        self._done: set[str] = set()  # the nodes that are shown, or were left out
        self._unregistered = _unregistered_modules(graph)

    def top_boxes(self) -> list[Box]:
        boxes = []
        for name, node in self._graph.nodes.items():
            if node.held and name not in self._done:
                boxes.append(self._box(self._module(name), name, depth=0))
        return boxes

    def _module(self, name: str) -> Node:
        return Node(self._graph, name, self._live_modules)

    def _box(self, module: Node, label: str, depth: int) -> Box:
        box = Box(label, module.class_name, captions.family(module))
        if module.name in self._done:
            box.marks = [Mark("shared", f"same as {module.name or 'the model'}")]
            return box
        self._done.add(module.name)
        box.details = captions.details(module)
        box.shapes = captions.shapes(module)
        box.marks = self._marks.of(module.name)
        box.values = captions.values(module)

        if depth >= _DEEPEST and module.children():
            box.details.append(f"{len(self._pass_over(module)) - 1:,} modules inside")
        elif stored_steps := steps(self._graph, module.descriptor):
            self._add_steps(box, module, stored_steps, depth + 1)
        elif module.is_kernel or module.is_likelihood or (module.is_mean and module.is_gpytorch_module):
            self._add_branches(box, module, depth + 1)
        else:
            self._add_parts(box, module, depth + 1)
        if module.is_container and len(box.parts) == 1 and box.parts[0].repeats == 1 and not box.marks:
            box = box.parts[0]  # a frame around one box says no more than its name does
            box.name = join_path(label, box.name)
        return box

    def _members(self, module: Node) -> dict[str, Node]:
        """Return the modules in this one that get a box of their own, and pass over the others."""
        unregistered = {key: self._module(name) for key, name in self._unregistered[module.name].items()}
        as_text = captions.priors_and_constraints(module)
        shown = {}
        for key, member in (module.children() | unregistered).items():
            if key in as_text or _is_helper(key, member):
                self._pass_over(member)
            else:
                shown[key] = member
        return shown

    def _pass_over(self, module: Node) -> list[Node]:
        """List a module and all below it, and note that they need no box."""
        below = walk([module])
        self._done.update(each.name for each in below)
        return below

    def _add_parts(self, box: Box, module: Node, depth: int) -> None:
        parts = [self._box(member, key, depth) for key, member in self._members(module).items()]
        box.parts = _stacked(parts, ignore_sizes=len(self._graph.nodes) > _MANY_NODES)

    def _add_branches(self, box: Box, module: Node, depth: int) -> None:
        """Give a kernel a branch for each operand. Only a user's class has names for them that tell much."""
        if module.is_from_library:
            box.operator = _OPERATORS.get(module.class_name, "")
        for key, member in self._members(module).items():
            operands = {key: member}
            if member.is_container:
                self._done.add(member.name)
                operands = {join_path(key, index): item for index, item in self._members(member).items()}
            for path, operand in operands.items():
                box.branches.append(self._box(operand, "" if module.is_from_library else path, depth))

    def _add_steps(self, box: Box, network: Node, stored: dict[str, StoredStep], depth: int) -> None:
        """Give a Network's box a part for each step, or for each run of steps from one module."""
        shown = {key: step for key, step in stored.items() if step.kind not in ("training", "fixed")}
        part_of: dict[str, Box] = {}
        for scope, keys in _runs_by_scope(list(shown)):
            step = shown[keys[0]]
            if len(keys) > 1:
                part = self._run_box(network, scope, len(keys))
            elif (source := self._passed_on(step)) and source in part_of:
                part = part_of[source]
            else:
                part = self._step_box(network, keys[0], step, depth)
            part_of.update(dict.fromkeys(keys, part))
        box.parts = list(dict.fromkeys(part_of.values()))

        reads: list[tuple[Box, Term]] = [
            (part_of[key], (step.args, step.kwargs)) for key, step in shown.items()
        ]
        if (result := network.descriptor.attributes.get("_result")) is not None:
            box.parts.append(Box("", "output", "end"))
            reads.append((box.parts[-1], result))
        box.edges = self._edges(reads, part_of)
        self._pass_over(network)

    def _edges(self, reads: list[tuple[Box, Term]], part_of: dict[str, Box]) -> list[Edge]:
        """Join each box to the earlier ones whose values its terms read, in the order of the readers."""
        position = {part: number for number, part in enumerate(dict.fromkeys(part for part, _ in reads))}
        edges = []
        for target, terms in reads:
            for key, index in flows(self._graph, terms):
                if key in part_of and position[part_of[key]] < position[target]:
                    edges.append(Edge(part_of[key], target, "" if index is None else str(index)))
        return list(dict.fromkeys(edges))

    def _passed_on(self, step: StoredStep) -> str | None:
        """If a step only gives another name to an earlier step's whole value, return that step's key."""
        if step.kind != "function" or step.target != _NAMING_STEP:
            return None
        whole_values = [key for key, index in flows(self._graph, step.args) if index is None]
        return whole_values[0] if len(whole_values) == 1 else None

    def _step_box(self, network: Node, key: str, step: StoredStep, depth: int) -> Box:
        if step.kind == "module" and (layer := _module_at(network, str(step.target))):
            return self._box(layer, key, depth)
        if step.kind == "function":
            return Box(key, summary.term_text(self._graph, step.target).partition("@")[0], "function")
        return Box(key, str(step.kind), "end")

    def _run_box(self, network: Node, scope: str, step_count: int) -> Box:
        """Make one box for the steps that came from one module, with its commonest layers and its marks."""
        module = _module_at(network, scope)
        below = self._pass_over(module) if module else []
        layers = Counter(each.class_name for each in below if not each.children())
        commonest = ", ".join(f"{count} {name}" for name, count in layers.most_common(2))
        kinds = dict.fromkeys(mark.kind for each in below for mark in self._marks.of(each.name))
        marks = [Mark(kind, f"has {kind}") for kind in kinds]
        return Box(scope, f"{step_count} steps", details=[commonest], marks=marks)


def _unregistered_modules(graph: Graph) -> defaultdict[str, dict[str, str]]:
    """Find the modules that lie in a plain attribute of another. Return `{owner: {path from it: name}}`."""
    found: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in outermost(graph):
        owner, separator, path = name.rpartition("#")
        if separator:
            found[owner][path] = name
    return found


def _is_helper(key: str, module: Node) -> bool:
    """Tell whether a module holds no tensor and, as far as a graph can show, computes nothing.

    That is true of an `Identity`, and of containers with nothing else in them. It is assumed of a module
    under a private name, unless it is one of torch's layers.
    """
    is_private = key.startswith("_")
    pending = [module]
    seen = {module}
    while pending:
        each = pending.pop()
        cls = each.descriptor.cls
        is_idle = cls == _IDENTITY or cls.startswith(_CONTAINERS)
        if _holds_tensor(each) or not (is_idle or (is_private and cls.package != "torch")):
            return False
        pending += [child for child in each.children().values() if child not in seen]
        seen.update(pending)
    return True


def _holds_tensor(module: Node) -> bool:
    terms = within(module.graph, module.descriptor.state_terms())
    return any(tensor_info(module.graph, term) for term in terms)


def _module_at(start: Node, path: str) -> Node | None:
    module: Node | None = start
    for key in path.split("."):
        module = module.child(key) if module else None
    return module


def _runs_by_scope(keys: list[str]) -> list[tuple[str, list[str]]]:
    """Gather consecutive steps by the start of their names, which is as long as `_MOST_STEPS` allows."""
    runs: list[tuple[str, list[str]]] = []
    longest = max((key.count(".") + 1 for key in keys), default=0)
    for length in range(longest, 0, -1):
        scopes = {key: ".".join(key.split(".")[:length]) for key in keys}
        runs = [(scope, list(run)) for scope, run in groupby(keys, scopes.__getitem__)]
        if len(runs) <= _MOST_STEPS:
            break
    return runs


class _Repeat(NamedTuple):
    """A group of boxes that comes several times in a row."""

    length: int
    times: int


def _stacked(boxes: list[Box], *, ignore_sizes: bool) -> list[Box]:
    """Replace each run of equal boxes, or of equal groups of boxes, by a stack."""
    outlines = [box.outline(with_sizes=not (ignore_sizes and box.is_stage)) for box in boxes]
    kept = []
    start = 0
    while start < len(boxes):
        longest = _LONGEST_GROUP if boxes[start].name.isdigit() else 1  # a group would lose its names
        repeat = _repeat_at(outlines, start, longest)
        run = boxes[start : start + repeat.length * repeat.times]
        kept.append(_stack(run, repeat) if repeat.times > 1 else run[0])
        start += len(run)
    return kept


def _repeat_at(outlines: list[tuple[Any, ...]], start: int, longest: int) -> _Repeat:
    """Find the shortest group that begins at `start` and is followed by its like."""
    for length in range(1, longest + 1):
        group = outlines[start : start + length]
        end = start + length
        while outlines[end : end + length] == group:
            end += length
        if end > start + length:
            return _Repeat(length, (end - start) // length)
    return _Repeat(1, 1)


def _stack(run: list[Box], repeat: _Repeat) -> Box:
    stack = run[0] if repeat.length == 1 else Box("", "", parts=run[: repeat.length])
    if any(box.outline() != later.outline() for box, later in zip(run, run[repeat.length :])):
        stack.details.append("the first is shown; sizes differ")
    separator = ", " if len(run) == 2 else " … "
    stack.name = run[0].name + separator + run[-1].name
    stack.repeats = repeat.times
    return stack
