"""`Repository`: a mapping from keys to models, in one SQLite file."""

import dataclasses
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any, Self

from graphser import api
from graphser.errors import GraphserError, SaveError
from graphser.graph import Graph
from graphser.graph.metadata import plain_metadata
from graphser.repository import entries, finding
from graphser.repository.database import Database
from graphser.repository.entries import Entry, MissingKey


class Repository(MutableMapping[str, Any]):
    """Models under keys, like `shelve`, but with versions, tags and no pickle.

    >>> with Repository("kernels.db") as repo:
    ...     repo["default kernel"] = kernel
    ...     key = repo.add(kernel, tags="baseline", metadata={"rmse": 0.3})
    ...     kernel = repo[key]

    Storing under a key that exists adds a version. `trust` applies to every load.
    """

    def __init__(self, path: str | os.PathLike[str], *, trust: Any = (), readonly: bool = False) -> None:
        self._path = Path(path).expanduser().resolve()
        self._trust = _several(trust)
        self._readonly = readonly
        self._database = Database(self._path, readonly, create=not readonly)

    @staticmethod
    def key_for(model: Any) -> str:
        """Return the key that `add` gives a model. It follows the structure, not the trained values."""
        from graphser.repository.keys import key_for

        return key_for(model)

    def add(
        self,
        model: Any,
        *,
        key: str | None = None,
        tags: str | Iterable[str] = (),
        metadata: Mapping[Any, Any] | None = None,
        skip: Any = (),
    ) -> str:
        """Store a model, or a `Graph`, as the newest version of its automatic key, and return the key."""
        tags = _tags(tags)
        if key is not None and not _is_text(key):
            raise SaveError(f"A key must be a string of valid Unicode, not {key!r}.")
        if isinstance(model, Graph):
            graph = dataclasses.replace(model, metadata=model.metadata | plain_metadata(metadata))
            if skip:
                raise SaveError("skip= leaves out attributes of a live model. Load the Graph first.")
            model = api.load(graph, trust=self._trust) if key is None else None
        else:
            from graphser._core import capture_graph

            graph = capture_graph(model, metadata=metadata, skip=skip)
        key = self.key_for(model) if key is None else key
        entries.write(self._database, key, graph, tags)
        return key

    def load(self, key: str | Entry, *, version: int | None = None, trust: Any = (), **options: Any) -> Any:
        """Rebuild the newest version, or the one named. The options are those of `graphser.load`."""
        return api.load(self._graph(key, version), trust=self._trust + _several(trust), **options)

    def versions(self, key: str) -> list[Entry]:
        """List the versions of a key, oldest first."""
        key, _ = self._address(key)
        if found := entries.listed(self._database, "key = ?", key):
            return found
        raise entries.missing(self._database, key, None)

    def find(
        self,
        *,
        tags: str | Iterable[str] = (),
        contains: Any = (),
        metadata: Mapping[Any, Any] | None = None,
        sort_by: str | None = None,
        descending: bool = False,
    ) -> list[Entry]:
        """List the versions that have all these tags, classes and metadata. No model is built.

        >>> best = repo.find(contains=PeriodicKernel, metadata={"data": "co2"}, sort_by="rmse")[0]
        >>> kernel = repo[best]
        """
        if metadata is not None and not isinstance(metadata, Mapping):
            raise GraphserError(f'metadata is a dict of values, such as {{"data": "co2"}}, not {metadata!r}.')
        found = finding.find(self._database, _tags(tags), _several(contains), metadata or {})
        if sort_by is None:
            return found[::-1] if descending else found
        return finding.ordered(found, sort_by, descending)

    def close(self) -> None:
        self._database.close()

    def clear(self) -> None:
        with self._database.writing() as connection:
            connection.execute("DELETE FROM entries")
        self._database.shrink()

    def __getitem__(self, key: str | Entry) -> Any:
        return self.load(key)

    def __setitem__(self, key: str, model: Any) -> None:
        if key is None:
            raise SaveError("A key must be a string, not None. For an automatic key, use add.")
        self.add(model, key=key)

    def __delitem__(self, key: str | Entry) -> None:
        """Delete all versions of a key, or the one version that an entry names."""
        self._remove(key)

    def __contains__(self, key: object) -> bool:
        query = "SELECT 1 FROM entries WHERE key = ? AND version = coalesce(?, version) LIMIT 1"
        return (isinstance(key, Entry) or _is_text(key)) and bool(
            self._database.rows(query, *self._address(key))
        )

    def __iter__(self) -> Iterator[str]:
        return (
            key for (key,) in self._database.rows("SELECT key FROM entries GROUP BY key ORDER BY min(id)")
        )

    def __len__(self) -> int:
        return self._database.rows("SELECT count(DISTINCT key) FROM entries")[0][0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Repository({str(self._path)!r})"

    def _graph(self, key: str | Entry, version: int | None = None) -> Graph:
        return entries.read(self._database, *self._address(key, version))

    def _remove(self, key: str | Entry, version: int | None = None) -> None:
        entries.remove(self._database, *self._address(key, version))

    def _kernels(self) -> list[Entry]:
        return finding.kernels(self._database)

    def _address(self, key: Any, version: int | None = None) -> tuple[str, int | None]:
        if isinstance(key, Entry):
            key, version = key.key, key.version if version is None else version
        if not _is_text(key):
            raise MissingKey(f"{self._path} has no key {key!r}: keys are strings.")
        if version is not None and not (isinstance(version, numbers.Integral) and 0 < version < 2**63):
            raise MissingKey(f"There is no version {version!r}. Versions count from 1.")
        return key, None if version is None else int(version)


def _several(given: Any) -> list[Any]:
    if given is None:
        return []
    return [given] if isinstance(given, str | type) or not isinstance(given, Iterable) else list(given)


def _tags(given: Any) -> list[str]:
    tags = _several(given)
    if isinstance(given, Mapping) or not all(map(_is_text, tags)):
        raise GraphserError(f"Tags are strings of valid Unicode, not {given!r}. Other values go in metadata.")
    return sorted(set(map(str, tags)))


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value.encode(errors="replace").decode() == value
