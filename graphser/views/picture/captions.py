"""Writes what a module's box says: its settings, its marks, and a GP's hyperparameters."""

import math
from collections import Counter
from typing import NamedTuple

from graphser.description.formulas import formula, hyperparameter_texts
from graphser.description.nodes import Node
from graphser.description.value_text import number_text, values_text
from graphser.errors import FormatError
from graphser.graph import Graph, NodePointer, ParamPointer, Term
from graphser.graph.graph import tensor_info
from graphser.graph.parts import entries
from graphser.graph.terms import ATOMS
from graphser.views import summary
from graphser.views.reading import children

_FAMILIES = {  # by words in the name of the class
    "kernel": ("Kernel", "Mean"),
    "likelihood": ("Likelihood", "Noise"),
    "norm": ("Norm",),
    "convolution": ("Conv",),
    "linear": ("Linear", "Embedding", "Attention", "LSTM", "GRU", "RNN"),
}
_MINOR = "bias", "padding", "inplace"  # arguments that are left out
_SHOWN_BY_VALUES = "active_dims", "ard_num_dims"  # and those that a kernel's values tell
_MOST_DETAILS = 4


class Mark(NamedTuple):
    """A coloured tag on a box."""

    kind: str  # which chooses its colour
    text: str


class Marks:
    """Tells which modules of a graph are frozen, in a batch-norm mode, or shared."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        held = [node for node in graph.nodes.values() if node.held]
        self._holder_counts = Counter(child for node in held for child in children(node).values())
        parameters = [term for node in held for term in node.parameters.values()]
        self._tied = {term for term in parameters if type(term) is ParamPointer}

    def of(self, name: str) -> list[Mark]:
        node = self._graph.nodes[name]
        marks = []
        counts = summary.own_counts(self._graph, node)
        if counts.frozen:
            marks.append(Mark("frozen", "frozen" if counts.frozen == counts.parameters else "partly frozen"))
        if mode := summary.batchnorm_mode(self._graph, node):
            marks.append(Mark(mode, mode))
        if self._holder_counts[name] > 1:
            marks.append(Mark("shared", "shared"))
        for key, term in node.parameters.items():
            if type(term) is ParamPointer:
                owner = summary.term_text(self._graph, term).removeprefix("@")
                marks.append(Mark("shared", f"{key} = {owner}"))
            elif ParamPointer(name, key) in self._tied:
                marks.append(Mark("shared", f"{key} shared"))
        return marks


def family(module: Node) -> str:
    """Name the kind of layer, which chooses the colour of its box."""
    for name, words in _FAMILIES.items():
        if any(word in module.class_name for word in words):
            return name
    return "other"


def details(module: Node) -> list[str]:
    """Write a module's plain arguments. If it has none, the shapes of its parameters tell its size."""
    node = module.descriptor
    left_out = _MINOR + _SHOWN_BY_VALUES if module.is_kernel else _MINOR
    positional = [_setting_text(module.graph, term) for term in node.args if _is_setting(term)]
    lines = [", ".join(positional)] if positional else []
    for key, term in node.kwargs.items():
        if _is_setting(term) and key not in left_out:
            lines.append(f"{key}={_setting_text(module.graph, term)}")
    if not lines and not _has_hyperparameters(module):
        sizes = {key: shape for key, shape in shapes(module).items() if key not in _MINOR}
        lines = [f"{key} {'×'.join(map(str, shape))}".strip() for key, shape in sizes.items()]
    return _first_few(lines)


def shapes(module: Node) -> dict[str, tuple[int, ...]]:
    """Return the shapes of a module's own parameters."""
    infos = {key: tensor_info(module.graph, term) for key, term in module.descriptor.parameters.items()}
    return {key: info.shape for key, info in infos.items() if info}


def totals(graph: Graph) -> list[str]:
    """Write the number of parameters, and the entries of a checkpoint that hold no module."""
    counts = summary.total_counts(graph)
    size = f"{counts.parameters:,} parameters"
    if counts.frozen:
        size += f", {counts.frozen:,} frozen"
    others = []
    for key, term in entries(graph).items():
        if type(term) is not NodePointer:
            others.append(f"{key}={summary.value_text(graph, term, depth=1)}")
    return [size, *_first_few(others)]


def _first_few(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _MOST_DETAILS else [*lines[: _MOST_DETAILS - 1], "…"]


def _is_setting(term: Term) -> bool:
    items = term if type(term) in (tuple, list) else [term]
    return term is not None and all(type(item) in ATOMS for item in items)


def _setting_text(graph: Graph, term: Term) -> str:
    is_size = type(term) is tuple and term and all(type(size) is int for size in term)
    return "×".join(map(number_text, term)) if is_size else summary.term_text(graph, term)


def priors_and_constraints(module: Node) -> dict[str, Node]:
    """Return the children that say something about a hyperparameter. They are text in their owner's box."""
    if not module.is_gpytorch_module:
        return {}
    found = {}
    for key, child in module.children().items():
        if child.is_prior or (child.is_constraint and key.endswith("_constraint")):
            found[key] = child
    return found


def values(module: Node) -> list[str]:
    """Write the hyperparameters of a GP's module, and then their priors and bounds."""
    try:
        texts = hyperparameter_texts(module) if _has_hyperparameters(module) else []
        # A ScaleKernel only copies the columns of the kernel that it scales.
        columns = module.tensor("active_dims") if module.is_kernel else None
        if columns is not None and not module.is_library_class("ScaleKernel"):
            texts.insert(0, f"active_dims={number_text(columns.flatten().tolist())}")
        for key, child in priors_and_constraints(module).items():
            subject = key.removeprefix("raw_").removesuffix("_prior").removesuffix("_constraint")
            subject = "period" if subject == "period_length" else subject
            if child.is_prior:
                texts.append(f"{subject} ~ {formula(child)}")
            elif bounds := _bounds_text(child):
                texts.append(f"{subject} {bounds}")
    except FormatError:  # the rest of the picture needs only the header, so a missing base must not stop it
        return ["values cannot be read"]
    return texts


def _has_hyperparameters(module: Node) -> bool:
    """Tell a GP's module from others, and from a variational posterior, whose parameters are weights."""
    return module.is_gpytorch_module and not module.descriptor.cls.startswith("gpytorch.variational.")


def _bounds_text(constraint: Node) -> str | None:
    """Write a constraint's bounds. That a value is positive goes without saying."""
    lower = constraint.tensor("lower_bound")
    upper = constraint.tensor("upper_bound")
    if lower is None or upper is None:
        return None
    if (upper == math.inf).all():
        return None if (lower == 0).all() else f"> {values_text(lower)}"
    if (lower == -math.inf).all():
        return f"< {values_text(upper)}"
    return f"from {values_text(lower)} to {values_text(upper)}"
