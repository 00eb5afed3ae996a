"""Pairs the hooks that a constructor registered with the saved ones, without decoding those.

A hook's id is new in each process, so it goes by its function.
"""

import types
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from graphser._core.reconcile.survey import names_missing_code
from graphser._core.restore.plan import Plan
from graphser._core.state import hook_name
from graphser._core.values.source_hash import source_hashes
from graphser.graph import Name, Term
from graphser.graph.entries import OBJECT_KINDS, HooksEntry, InnerFunctionEntry, ObjectEntry, entry_of

_DEEPEST = 8  # wrappers around a hook's function


class UnsavedHooks(NamedTuple):
    """The ids of the hooks in one table that are not among the saved ones."""

    successors: list[int]  # each takes the place of a saved hook whose function is gone
    new: list[int]


def unsaved_hooks(
    plan: Plan, live_hooks: dict[int, Any], table: Term, missing: Collection[Term]
) -> UnsavedHooks:
    """Compare a constructor's table of hooks with the term of the saved table."""
    entry = entry_of(plan.graph, table)
    terms = HooksEntry.of(entry).hooks if entry[0] == "hooks" else ()
    intact = [term for term in terms if not (missing and names_missing_code(plan, term, missing))]
    saved = Counter(_saved_label(plan, term) for term in intact)
    unsaved = []
    for hook_id, hook in live_hooks.items():
        label = next((label for label in _labels(hook) if saved[label] > 0), None) if intact else None
        if label is None:
            unsaved.append(hook_id)
        else:
            saved[label] -= 1
    gone = len(terms) - len(intact)
    return UnsavedHooks(successors=unsaved[:gone], new=unsaved[gone:])


def _labels(hook: Any) -> list[str]:
    """List the labels that a live hook may be saved under, the most telling first."""
    digests = source_hashes(hook.__code__, hook.__globals__) if type(hook) is types.FunctionType else ()
    return [*digests, hook_name(hook), type(hook).__name__]


def _saved_label(plan: Plan, term: Term) -> str | None:
    entry = entry_of(plan.graph, term)
    if entry[0] == "inner" and (digest := InnerFunctionEntry(*entry).digest):
        return digest  # since all lambdas have one name
    return _saved_name(plan, term, _DEEPEST)


def _saved_name(plan: Plan, term: Term, depth: int) -> str | None:
    """Return what `hook_name` would give for a saved hook."""
    if type(term) is Name:
        return hook_name(plan.names.resolve(term))
    entry = entry_of(plan.graph, term) if depth else (None,)
    if entry[0] in ("wrapped", "partial", "method"):
        _, function, *_ = entry
        return _saved_name(plan, function, depth - 1)
    if entry[0] in OBJECT_KINDS:
        return _saved_name(plan, ObjectEntry(*entry).builder, depth - 1)
    if entry[0] != "inner":
        return None
    inner = InnerFunctionEntry(*entry)
    if inner.wrapped is not None:
        return _saved_name(plan, inner.wrapped, depth - 1)
    if plan.names.is_live(inner.name):
        return hook_name(plan.names.resolve(inner.name))
    return inner.name.rpartition(".")[2]
