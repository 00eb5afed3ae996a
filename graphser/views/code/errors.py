"""Refuses what cannot be written as code, and says where it lies."""

import contextlib
from collections.abc import Iterator

from graphser._terminal import printable
from graphser.errors import GraphserError
from graphser.graph import Graph, NodePointer, Term
from graphser.graph.parts import entries
from graphser.views.code.stored import is_optimizer

CHANGE_OR_RECORD = (
    "Change or remove that; if a constructor makes it, build the model inside "
    "`with graphser.GraphManager():`, and pass the live model."
)


def choose_an_entry(graph: Graph) -> str:
    """Return the remedy for what lies beside the model in a checkpoint."""
    remedy = "Write the model alone: pass it by itself, or give `graphser code` its key with --only."
    keys = [str(key) for key, term in entries(graph).items() if _is_module(graph, term)]
    return f"{remedy} These keys hold a module: {printable(', '.join(keys))}." if keys else remedy


def _is_module(graph: Graph, term: Term) -> bool:
    return type(term) is NodePointer and not is_optimizer(graph.nodes[term.target_id])


class Unwritable(Exception):
    """Something has no form in source. The text says what it is, and `writing` adds where."""


@contextlib.contextmanager
def writing(node: str, member: str = "", *, remedy: str = CHANGE_OR_RECORD) -> Iterator[None]:
    """Turn an `Unwritable` in the block into an error that names this node or member."""
    try:
        yield
    except Unwritable as error:
        path = printable(f"{node}.{member}".strip(".")) or "the model"
        raise GraphserError(f"Cannot write {path} as code: {error}. {remedy}") from error
