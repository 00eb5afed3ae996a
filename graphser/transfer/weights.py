"""A state dict in an open file, and the prefixes that wrappers put before its keys."""

from collections.abc import Collection
from typing import Any, NamedTuple, Self

from graphser.graph.entries import MappingEntry, entry_of
from graphser.graph.state_dicts import state_dict_of
from graphser.transfer.stored import Stored

_WRAPPERS = "module.", "_orig_mod."  # what DataParallel and torch.compile put before each key


class Weights(NamedTuple):
    """A state dict whose values have not been read."""

    values: dict[str, Stored]
    metadata: dict[str, Any]  # torch's `_metadata`, which tells the versions of modules by their path

    @classmethod
    def of_module(cls, module: Stored) -> Self:
        terms, unstored, metadata = state_dict_of(module.graph, module.term.target_id)
        values = {key: Stored(module.graph, term) for key, term in terms.items()}
        values.update({key: Stored(module.graph, None, is_held=False) for key in unstored})
        return cls(values, metadata)

    @classmethod
    def of_dict(cls, entries: dict[Any, Stored], stored: Stored | None) -> Self:
        """Take a dict's entries, and the dict itself unless it is spread over shards."""
        values = {str(key): item for key, item in entries.items()}
        return cls(values, _versions_in(stored) if stored else {})

    def under(self, prefix: str) -> "Weights":
        """Return the items whose keys have a prefix, which ends in a dot or is empty, without it."""
        keys = [key for key in self.values if key.startswith(prefix)]
        paths = [path for path in self.metadata if f"{path}.".startswith(prefix)]
        return Weights(
            values={key[len(prefix) :]: self.values[key] for key in keys},
            metadata={path[len(prefix) :]: self.metadata[path] for path in paths},
        )

    def unwrapped(self) -> "Weights":
        return self.under(wrapper_prefix(self.values))


def _versions_in(state_dict: Stored) -> dict[str, Any]:
    """Return the numbers in the attribute `_metadata` of a stored dict, if it has that."""
    entry = entry_of(state_dict.graph, state_dict.term)
    if entry[0] != "attributed":
        return {}
    [attributes] = MappingEntry.of(entry).extras
    metadata = Stored(state_dict.graph, attributes).entries().get("_metadata")
    by_path = metadata.entries() if metadata else {}
    return {
        str(path): {key: item.term for key, item in each.entries().items() if type(item.term) is int}
        for path, each in by_path.items()
    }


def wrapper_prefix(keys: Collection[str]) -> str:
    """Return the prefix that all keys have from wrappers around the model, which may be empty."""
    prefix = ""
    while keys:
        shared = [each for each in _WRAPPERS if all(key.startswith(prefix + each) for key in keys)]
        if not shared:
            break
        prefix += shared[0]
    return prefix
