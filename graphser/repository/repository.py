"""`Repository`: checks the arguments of the public methods, and hands the work to the other files."""

import dataclasses
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any, Self, TypeGuard, Unpack

from graphser import api
from graphser._core import require_valid_path
from graphser.errors import GraphserError, InvalidTypeError, InvalidValueError, MissingKey, SaveError
from graphser.graph import Graph
from graphser.graph.metadata import plain_metadata
from graphser.options import OptionsWithoutTrust, Patterns, Trust
from graphser.repository import catalog, entries, finding, former_keys
from graphser.repository.database import Database
from graphser.repository.entries import Entry

_LARGEST_VERSION = 2**63 - 1  # SQLite's largest integer


class Repository(MutableMapping[str, Any]):
    """A mapping from keys to models in one SQLite file, like `shelve`, but with versions, tags and no pickle.

    Storing under a key that exists adds a version, and `repo[key]` rebuilds the newest. A missing key raises
    an error that is both a `KeyError` and a `GraphserError`. Threads and processes may share a repository.

    Args:
        path: The file, which is created if it does not exist. Keep it on a local disk.
        trust: The classes and functions that every load may use, as for `graphser.load`.
        readonly: Whether to refuse all changes. The file must then exist.

    Raises:
        FormatError: The file cannot be opened or created, is no repository, or has a newer schema.
        GraphserError: `path` is no path. The error is a `TypeError` or a `ValueError` too.

    Example:
        >>> with graphser.Repository("kernels.db") as repo:
        ...     repo["default kernel"] = kernel
        ...     key = repo.add(kernel, tags="baseline", metadata={"rmse": 0.3})
        ...     kernel = repo[key]
    """

    def __init__(self, path: str | os.PathLike[str], *, trust: Trust = (), readonly: bool = False) -> None:
        self._path = _resolve_path(path)
        self._trust = _as_list(trust)
        self._readonly = readonly
        self._database = Database(self._path, readonly, create=not readonly)

    @staticmethod
    def key_for(model: object) -> str:
        """Compute the automatic key that `add` gives a model, without storing it.

        The key follows the structure: classes, settings, shapes, priors and constraints. Trained values,
        freezing, dtype and device do not change it.

        Args:
            model: A module, or a dict, list or tuple of them.

        Returns:
            A label, `@`, and eight digits of a hash. The label names the kernels, or else the class. A
            lambda or inner function among the settings adds `-fn` and eight more digits.

        Raises:
            GraphserError: `model` is none of those, or is nested hundreds of levels deep.

        Example:
            >>> Repository.key_for(RBFKernel() * PolynomialKernel(2) + ScaleKernel(LinearKernel()))
            '(Polynomial*RBF)+Scale(Linear)@86977e77'
        """
        from graphser.repository.keys import key_for  # late, since it imports torch

        return key_for(model)

    def add(
        self,
        model: object,
        *,
        key: str | None = None,
        tags: str | Iterable[str] = (),
        metadata: Mapping[Any, Any] | None = None,
        skip: Patterns = (),
    ) -> str:
        """Store a model as the newest version of a key. Earlier versions stay.

        Args:
            model: Anything that `graphser.save` takes, a `Graph` included.
            key: The key. The default is `key_for(model)`, for which a `Graph` is first rebuilt with the
                repository's `trust`.
            tags: A tag or several, for `find`. They belong to this version.
            metadata: Plain values to store with this version, which `find` can filter and sort by.
            skip: The names of attributes to leave out of a live model, or globs.

        Returns:
            The key.

        Raises:
            SaveError: Something cannot be stored exactly, `key` is no string, or the repository is
                read-only or cannot be written.
            GraphserError: A tag is no string, or no automatic key can be computed.

        Example:
            >>> key = repo.add(kernel, tags=["baseline"], metadata={"rmse": 0.31})
        """
        tags = _as_tags(tags)
        if key is not None and not _is_valid_unicode(key):
            raise SaveError(f"A key must be a string of valid Unicode, not {key!r}.")
        if isinstance(model, Graph):
            if skip:
                raise SaveError("skip= leaves out attributes of a live model. Load the Graph first.")
            graph = dataclasses.replace(model, metadata=model.metadata | plain_metadata(metadata))
            if key is None:
                key = self.key_for(api.load(graph, trust=self._trust))
        else:
            from graphser._core import graph_to_save  # late, since it imports torch

            graph = graph_to_save(model, metadata=metadata, skip=skip)
            if key is None:
                key = self.key_for(model)
        key = former_keys.key_to_store_under(self._database, key, graph)
        entries.write(self._database, key, graph, tags)
        return key

    def load(
        self,
        key: str | Entry,
        *,
        version: int | None = None,
        trust: Trust = (),
        **options: Unpack[OptionsWithoutTrust],
    ) -> Any:
        """Rebuild a stored model.

        Args:
            key: Its key, or an entry from `versions` or `find`, which stands for just that version.
            version: The number of the version, from 1. The default is the entry's, or else the newest.
            trust: Classes and functions to trust beside those that the repository was opened with.
            **options: The other options of `graphser.load`, such as `freeze` and `device`.

        Returns:
            What was stored, rebuilt anew.

        Raises:
            KeyError: There is no such key or version, or the entry is of a deleted version or of another
                repository. The error is a `GraphserError` too.
            FormatError: The stored model is damaged.
            UntrustedError: It names classes or functions that are not trusted.
            RestoreError: It cannot be rebuilt with these options.

        Example:
            >>> frozen = repo.load(key, version=1, freeze=True)
        """
        graph = self._graph(key, version, trust)
        return api.load(graph, trust=self._trust + _as_list(trust), **options)

    def versions(self, key: str) -> list[Entry]:
        """List the versions of a key.

        Args:
            key: The key.

        Returns:
            One entry for each version, oldest first, with its `key`, `version`, `created`, `tags`,
            `metadata`, `nbytes` and `formula`.

        Raises:
            KeyError: There is no such key. The error is a `GraphserError` too.

        Example:
            >>> first = repo.versions(key)[0]
            >>> model = repo[first]
        """
        key = self._require_key(key)
        former = list(former_keys.find_versions(self._database, key, self._trust))
        return former[::-1] or entries.read_versions(self._database, key)

    def find(
        self,
        *,
        tags: str | Iterable[str] = (),
        contains: type | str | Iterable[type | str] = (),
        metadata: Mapping[Any, Any] | None = None,
        sort_by: str | None = None,
        descending: bool = False,
    ) -> list[Entry]:
        """Search the versions of all keys. No model is built, so nothing needs trust.

        Args:
            tags: A tag, or several, that a version must have.
            contains: The exact class of some module of the model, or several: `RBFKernel`, "RBFKernel",
                "RBF" or "gpytorch.kernels.RBFKernel".
            metadata: For each name, a value to equal or a test to pass, such as `lambda rmse: rmse < 1`.
            sort_by: A name in the metadata to sort by, lowest first. Entries without it, or with NaN, come
                last. The default is oldest first.
            descending: Whether to reverse the order.

        Returns:
            The entries that meet every condition. Each can be used in place of a key.

        Raises:
            GraphserError: An argument is of the wrong type, or the entries found lack `sort_by` or cannot
                be ordered by it.

        Example:
            >>> best = repo.find(contains=PeriodicKernel, metadata={"data": "co2"}, sort_by="rmse")[0]
            >>> kernel = repo[best]
        """
        if metadata is not None and not isinstance(metadata, Mapping):
            raise GraphserError(f'metadata is a dict of values, such as {{"data": "co2"}}, not {metadata!r}.')
        found = finding.find(self._database, _as_tags(tags), _as_list(contains), metadata or {})
        if sort_by is None:
            return found[::-1] if descending else found
        return finding.sorted_by(found, sort_by, descending)

    def close(self) -> None:
        """Close the file, as the end of a `with` block does. Closing it again does nothing.

        Each write is on the disk as soon as it returns. Still, close a repository before you copy its file.

        Example:
            >>> repo.close()
            >>> shutil.copy("kernels.db", "backup.db")
        """
        self._database.close()

    def clear(self) -> None:
        """Delete all versions of all keys, and shrink the file.

        Raises:
            SaveError: The repository is read-only or cannot be written.

        Example:
            >>> repo.clear()
            >>> len(repo)
            0
        """
        entries.delete_all(self._database)

    def __getitem__(self, key: str | Entry) -> Any:
        """Rebuild the newest version of a key, or the one version that an entry names."""
        return self.load(key)

    def __setitem__(self, key: str, model: object) -> None:
        """Store a model as the newest version of a key."""
        if key is None:
            raise SaveError("A key must be a string, not None. For an automatic key, use add.")
        self.add(model, key=key)

    def __delitem__(self, key: str | Entry) -> None:
        """Delete all versions of a key, or the one version that an entry names."""
        self._delete(key)

    def __contains__(self, key: object) -> bool:
        if isinstance(key, Entry):
            return entries.find_id(self._database, key) is not None
        if not _is_valid_unicode(key):
            return False
        if catalog.newest_version(self._database, key) is not None:
            return True
        return any(former_keys.find_versions(self._database, key, self._trust))

    def __iter__(self) -> Iterator[str]:
        return iter(catalog.keys(self._database))

    def __len__(self) -> int:
        return catalog.count_keys(self._database)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Repository({str(self._path)!r})"

    # The command line and the kernel search use the next three too.

    def _graph(self, key: str | Entry, version: int | None = None, trust: Trust = ()) -> Graph:
        """Read the graph of a version, by default the newest. `trust` is only for checking a former key."""
        if isinstance(key, Entry) and version in (None, key.version):
            return entries.read_graph_of(self._database, key)
        key = self._require_key(key)
        version = _require_version(version)
        former = former_keys.find_versions(self._database, key, self._trust + _as_list(trust))
        if newest := next(self._with_version(former, key, version), None):
            return entries.read_graph_of(self._database, newest)
        return entries.read_graph(self._database, key, version)

    def _delete(self, key: str | Entry, version: int | None = None) -> None:
        """Delete one version of a key, or by default all of them."""
        if isinstance(key, Entry) and version in (None, key.version):
            entries.delete_entries(self._database, [key])
            return
        key = self._require_key(key)
        version = _require_version(version)
        former = former_keys.find_versions(self._database, key, self._trust, to_delete=True)
        if chosen := list(self._with_version(former, key, version)):
            entries.delete_entries(self._database, chosen)
        else:
            entries.delete(self._database, key, version)

    def _find_kernels(self) -> list[Entry]:
        """List the versions whose whole model is a GPyTorch kernel, oldest first."""
        return finding.find_kernels(self._database)

    def _require_key(self, given: Any) -> str:
        """Check a key from the caller. An entry gives its own."""
        key = given.key if isinstance(given, Entry) else given
        if not _is_valid_unicode(key):
            raise MissingKey(f"{self._path} has no key {key!r}: keys are strings.")
        return key

    def _with_version(self, found: Iterable[Entry], key: str, version: int | None) -> Iterator[Entry]:
        """Yield the one of a key's entries that has this version, or by default all of them."""
        if version is None:
            yield from found
            return
        by_version = {entry.version: entry for entry in found}
        if version in by_version:
            yield by_version[version]
        elif by_version:
            raise entries.missing_error(self._database, key, version, sorted(by_version))


def _require_version(version: Any) -> int | None:
    """Check the number of a version from the caller, who may also have given none."""
    if version is None:
        return None
    if not (isinstance(version, numbers.Integral) and 1 <= int(version) <= _LARGEST_VERSION):
        raise MissingKey(f"There is no version {version!r}. Versions count from 1.")
    return int(version)


def _resolve_path(given: str | os.PathLike[str]) -> Path:
    """Return an absolute path without links, so that two names of one repository are equal."""
    try:
        path = Path(given)
    except TypeError as error:
        raise InvalidTypeError(f"A repository needs the path of its file, not {given!r}.") from error
    require_valid_path(path, InvalidValueError)
    return Path(os.path.expanduser(path)).resolve()


def _as_list(given: Any) -> list[Any]:
    """Turn an argument that takes none, one or several into a list."""
    if given is None:
        return []
    if isinstance(given, str | type) or not isinstance(given, Iterable):
        return [given]
    return list(given)


def _as_tags(given: Any) -> list[str]:
    """Check a tag or several, and return them sorted and without repeats."""
    tags = _as_list(given)
    if isinstance(given, Mapping) or not all(map(_is_valid_unicode, tags)):
        raise GraphserError(f"Tags are strings of valid Unicode, not {given!r}. Other values go in metadata.")
    return sorted(set(map(str, tags)))


def _is_valid_unicode(value: object) -> TypeGuard[str]:
    """Tell whether a value is a string that SQLite can store, which one with a lone surrogate is not."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value
