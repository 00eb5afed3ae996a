"""Searches and sorts a repository's entries, without building any model."""

import numbers
from collections.abc import Hashable, Mapping
from typing import Any

from graphser.errors import GraphserError, InvalidTypeError, suggest
from graphser.repository import catalog
from graphser.repository.catalog import KERNEL, LabelKind
from graphser.repository.database import Database
from graphser.repository.entries import Entry, read_entries


def find(
    database: Database, tags: list[str], classes: list[type | str], metadata: Mapping[Any, Any]
) -> list[Entry]:
    """Return the entries that meet every condition, oldest first.

    Tags and classes are looked up among the labels. Only the entries that pass are read for their metadata.
    """
    with database.reading():
        matches = [set(catalog.ids_with_label(database, LabelKind.TAG, tag)) for tag in tags]
        matches += [_ids_with_class(database, wanted) for wanted in classes]
        ids = sorted(set.intersection(*matches)) if matches else catalog.all_ids(database)
        found = read_entries(database, ids)
    return [entry for entry in found if _meets_conditions(entry.metadata, metadata)]


def find_kernels(database: Database) -> list[Entry]:
    """Return the entries whose whole model is a GPyTorch kernel, oldest first."""
    with database.reading():
        return read_entries(database, catalog.ids_with_label(database, LabelKind.ROOT, KERNEL))


def sorted_by(entries: list[Entry], name: str, descending: bool) -> list[Entry]:
    """Sort by a value of the metadata. Entries that lack it, or have NaN, come last."""
    if not entries:
        return []
    if not isinstance(name, Hashable):
        raise InvalidTypeError(f"sort_by takes one name in the metadata, such as 'rmse', not {name!r}.")
    if not any(name in entry.metadata for entry in entries):
        known = (str(each) for entry in entries for each in entry.metadata)
        raise GraphserError(f"No entry found has {name!r} in its metadata. {suggest(str(name), known)}")

    sortable = []
    unsortable = []
    for entry in entries:
        value = entry.metadata.get(name)
        if value is None or value != value:  # only NaN differs from itself
            unsortable.append(entry)
        else:
            sortable.append(entry)
    are_numbers = all(isinstance(entry.metadata[name], numbers.Real) for entry in sortable)
    are_texts = all(isinstance(entry.metadata[name], str) for entry in sortable)
    if not (are_numbers or are_texts):
        remedy = "Narrow the search, or sort by another."
        raise GraphserError(f"{name!r} is not a number in every entry. {remedy}")
    return sorted(sortable, key=lambda entry: entry.metadata[name], reverse=descending) + unsortable


def _ids_with_class(database: Database, wanted: type | str) -> set[int]:
    ids: set[int] = set()
    for name in catalog.label_names(database, LabelKind.CLASS):
        if _is_same_class(wanted, name):
            ids.update(catalog.ids_with_label(database, LabelKind.CLASS, name))
    return ids


def _is_same_class(wanted: type | str, stored_name: str) -> bool:
    """Match a stored class with one given as itself, "RBF", "RBFKernel" or "gpytorch.kernels.RBFKernel"."""
    if isinstance(wanted, type):
        return stored_name == f"{wanted.__module__}.{wanted.__qualname__}"
    if not isinstance(wanted, str):
        raise GraphserError(f"contains= takes classes or their names, not a {type(wanted).__name__}.")
    package, _, name = wanted.rpartition(".")
    if package and not stored_name.startswith(f"{package}."):
        return False
    return stored_name.endswith((f".{name}", f".{name}Kernel"))


def _meets_conditions(metadata: dict[Any, Any], conditions: Mapping[Any, Any]) -> bool:
    """Tell whether each named value is there, and equals its condition or passes it as a test."""
    for name, condition in conditions.items():
        if name not in metadata:
            return False
        is_met = condition(metadata[name]) if callable(condition) else metadata[name] == condition
        if not is_met:
            return False
    return True
