"""Metadata: plain data that can be read without importing anything."""

import numbers
from collections.abc import Mapping
from typing import Any

from graphser.errors import SaveError
from graphser.graph.limits import MAX_INLINE
from graphser.graph.terms import ATOMS


def plain_metadata(metadata: Mapping[Any, Any] | None) -> dict[Any, Any]:
    """Copy metadata, turning NumPy's and torch's scalars into Python's."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise SaveError(f"metadata must be a dict, not a {type(metadata).__name__}.")
    return _plain(metadata, "metadata", 0)


def _plain(value: Any, path: str, depth: int) -> Any:
    """Copy a value into built-in types, so that no subclass has to be named. `path` is for errors."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if type(value) in ATOMS or type(value) is bytes:
        return value
    if depth >= MAX_INLINE:
        raise SaveError(f"{path} is nested more than {MAX_INLINE} deep. Save it in a dict beside the model.")
    if isinstance(value, Mapping):
        return {
            _plain(key, path, depth + 1): _plain(item, f"{path}[{key!r}]", depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [_plain(item, f"{path}[{i}]", depth + 1) for i, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, str):
        return str.__str__(value)  # the text itself, whatever a subclass's `__str__` says
    if isinstance(value, float):
        return float(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    raise SaveError(
        f"{path} is a {type(value).__name__}, but metadata holds only numbers, strings, lists and dicts. "
        'Convert it, or save it in a dict beside the model: {"model": model, "extra": value}.'
    )
