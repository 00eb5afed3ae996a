"""Finds the tensors that `dtype=` is not to convert as it does the others, by the libraries' rules."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphser._core.registry import rules_for
from graphser._core.restore.plan import Plan
from graphser._core.state import join_path
from graphser._core.tensors.memory import dtype_named
from graphser.errors import Unresolved
from graphser.graph import Graph, NodeDescriptor, ParamPointer, TensorRef, Term
from graphser.graph.entries import OBJECT_KINDS, ObjectEntry, TensorEntry
from graphser.graph.graph import owned, tensor_info, within


def dtypes_by_rule(plan: Plan) -> dict[int, torch.dtype]:
    """Return the dtype of each such tensor, by its number."""
    wanted = plan.placement.dtype
    if wanted is None:
        return {}
    dtypes: dict[int, torch.dtype] = {}
    for cls, rules, holdings in _holders_with_rules(plan):
        for path, term in holdings:
            for ref, saved in _floating_tensors(plan.graph, term):
                for rule in rules:
                    if (dtype := rule(cls, path, saved, wanted)) is not None:
                        dtypes[ref] = dtype
    return dtypes


def _holders_with_rules(
    plan: Plan,
) -> Iterator[tuple[type, tuple[Callable[..., Any], ...], list[tuple[str, Term]]]]:
    """Yield the class of each node or object that has rules, the rules, and its terms by their paths."""
    graph = plan.graph
    for name in plan.held:
        cls = plan.class_of(name)
        if rules := rules_for(cls).precision:
            yield cls, rules, list(_terms_under(graph, graph.nodes[name]))
    for entry in graph.values:
        if entry[0] == "tensor" and TensorEntry(*entry).is_wrapper:
            # Its parts mean something only to its class, which converts the whole afterwards.
            yield torch.Tensor, (_as_saved,), [("", entry)]
        elif entry[0] in OBJECT_KINDS and (builder := ObjectEntry(*entry).builder) in plan.part.names:
            with contextlib.suppress(Unresolved):
                cls = plan.names.resolve(builder)
                if isinstance(cls, type) and (rules := rules_for(cls).precision):
                    yield cls, rules, [("", entry)]


def _as_saved(cls: type, path: str, saved: torch.dtype, wanted: torch.dtype) -> torch.dtype:
    return saved


def _terms_under(graph: Graph, top: NodeDescriptor) -> Iterator[tuple[str, Term]]:
    pending = [("", top)]
    seen = set()
    while pending:
        path, node = pending.pop()
        for key, term in (node.attributes | node.parameters | node.buffers).items():
            yield join_path(path, key), term
        for key, child in node.children.items():
            if child is not None and child not in seen:
                seen.add(child)
                pending.append((join_path(path, key), graph.nodes[child.target_id]))


def _floating_tensors(graph: Graph, term: Term) -> Iterator[tuple[TensorRef, torch.dtype]]:
    if type(term) is ParamPointer:
        term = owned(graph, term)
    for found in within(graph, term):
        if type(found) is TensorRef and (info := tensor_info(graph, found)):
            dtype = dtype_named(info.dtype)
            if dtype.is_floating_point:
                yield found, dtype
