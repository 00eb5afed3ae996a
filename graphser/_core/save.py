"""The start of a save: the graph of whatever is to be saved. `capture/walker.py` does the work."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from graphser.errors import SaveError
from graphser.graph import Graph
from graphser.graph.metadata import plain_metadata
from graphser.options import Patterns


def graph_to_save(obj: Any, metadata: Mapping[Any, Any] | None = None, skip: Patterns = ()) -> Graph:
    """Describe an object, unless it is a `Graph`. The result reads its values from the live tensors."""
    if not isinstance(obj, Graph):
        from graphser._core.capture.state_dicts import StateDictWalker  # late: a `Graph` needs no torch

        return StateDictWalker(skip=skip).walk(obj, metadata)
    if skip:
        raise SaveError("skip= applies to a live model, not to a Graph. Load the graph first.")
    return obj if metadata is None else dataclasses.replace(obj, metadata=plain_metadata(metadata))
