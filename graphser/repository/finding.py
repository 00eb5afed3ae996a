"""Search a repository's entries, without building any model."""

import numbers
from collections.abc import Hashable, Mapping
from typing import Any

from graphser.errors import GraphserError, InvalidTypeError, suggest
from graphser.repository import catalog
from graphser.repository.database import Database
from graphser.repository.entries import Entry, listed


def find(database: Database, tags: list[str], classes: list[Any], metadata: Mapping[Any, Any]) -> list[Entry]:
    with database.reading():
        matches = [set(catalog.ids_labelled(database, "tag", tag)) for tag in tags]
        matches += [_ids_containing(database, wanted) for wanted in classes]
        ids = sorted(set.intersection(*matches)) if matches else catalog.all_ids(database)
        found = listed(database, ids)
    return [entry for entry in found if _has(entry.metadata, metadata)]


def kernels(database: Database) -> list[Entry]:
    with database.reading():
        return listed(database, catalog.ids_labelled(database, "root", "kernel"))


def ordered(entries: list[Entry], metric: str, descending: bool) -> list[Entry]:
    """Sort by a value of the metadata. Entries that lack it, or have NaN, come last."""
    if entries and not isinstance(metric, Hashable):
        raise InvalidTypeError(f"sort_by takes one name in the metadata, such as 'rmse', not {metric!r}.")
    if entries and not any(metric in entry.metadata for entry in entries):
        names = (str(name) for entry in entries for name in entry.metadata)
        raise GraphserError(f"No entry found has {metric!r} in its metadata. {suggest(str(metric), names)}")
    scored: list[Entry] = []
    unscored: list[Entry] = []
    for entry in entries:
        value = entry.metadata.get(metric)
        (scored if value is not None and value == value else unscored).append(entry)
    values = [entry.metadata[metric] for entry in scored]
    if not any(all(isinstance(value, kind) for value in values) for kind in (numbers.Real, str)):
        raise GraphserError(
            f"{metric!r} is not a number in every entry. Narrow the search, or sort by another."
        )
    return sorted(scored, key=lambda entry: entry.metadata[metric], reverse=descending) + unscored


def _ids_containing(database: Database, wanted: type | str) -> set[int]:
    names = [name for name in catalog.label_names(database, "class") if _names(wanted, name)]
    return {entry_id for name in names for entry_id in catalog.ids_labelled(database, "class", name)}


def _names(wanted: type | str, dotted: str) -> bool:
    """A class may be given as itself, "RBF", "RBFKernel", or "gpytorch.kernels.RBFKernel"."""
    if isinstance(wanted, type):
        return dotted == f"{wanted.__module__}.{wanted.__qualname__}"
    if not isinstance(wanted, str):
        raise GraphserError(f"contains= takes classes or their names, not a {type(wanted).__name__}.")
    package, _, name = wanted.rpartition(".")
    return dotted.endswith((f".{name}", f".{name}Kernel")) and (
        not package or dotted.startswith(f"{package}.")
    )


def _has(metadata: dict[Any, Any], wanted: Mapping[Any, Any]) -> bool:
    return all(
        name in metadata and (value(metadata[name]) if callable(value) else metadata[name] == value)
        for name, value in wanted.items()
    )
