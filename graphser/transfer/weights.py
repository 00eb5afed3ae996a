"""Finds the state dict in a checkpoint, which may hold several beside optimizers and counters."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from graphser._core import join_path
from graphser.errors import RestoreError, suggest
from graphser.graph import NodePointer, ValueRef
from graphser.graph.entries import MAPPING_KINDS, MappingEntry, entry_of
from graphser.graph.parts import entries_in, find_node
from graphser.graph.state_dicts import state_dict_of
from graphser.transfer.sources import Contents
from graphser.transfer.stored import Stored

_USUAL_KEYS = {"state_dict", "model", "model_state_dict"}
_WRAPPERS = "module.", "_orig_mod."  # what DataParallel and torch.compile put before each key

Entries = dict[Any, Stored]


class Weights(NamedTuple):
    """A state dict whose values have not been read."""

    values: dict[str, Stored]
    metadata: dict[str, Any]  # torch's `_metadata`, which tells the versions of modules by their path

    def under(self, prefix: str) -> "Weights":
        """Return the items whose keys have a prefix, which ends in a dot or is empty, without it."""
        values = {
            key.removeprefix(prefix): each for key, each in self.values.items() if key.startswith(prefix)
        }
        inner = {f"{path}.": each for path, each in self.metadata.items() if f"{path}.".startswith(prefix)}
        return Weights(values, {path.removeprefix(prefix)[:-1]: each for path, each in inner.items()})

    def unwrapped(self) -> "Weights":
        return self.under(wrapper_prefix(self.values))


def wrapper_prefix(keys: Iterable[str]) -> str:
    """Return the prefix that all keys have from wrappers around the model, which may be empty."""
    keys = list(keys)
    prefix = ""
    while keys:
        shared = [each for each in _WRAPPERS if all(key.startswith(prefix + each) for key in keys)]
        if not shared:
            break
        prefix += shared[0]
    return prefix


def find_weights(contents: Contents, only: Hashable | None = None) -> Weights:
    """Return the weights of the entry or node that `only` names, or else the one set that can be meant.

    Raises:
        RestoreError: There are no such weights, or several.
    """
    if only is None:
        return _the_weights(contents, "", contents.root, contents.entries)
    if isinstance(only, list | tuple | set | dict):
        raise RestoreError(f"only= takes the name of one entry or node here, not a {type(only).__name__}.")
    if (
        only not in contents.entries
        and contents.graph
        and (node := find_node(contents.graph, only)) is not None
    ):
        module = Stored(contents.graph, NodePointer(node))
        return _the_weights(contents, node, module, {})

    # Follow the path through nested dicts. What is left of it is a prefix of the keys there.
    path = ""
    rest = str(only)
    stored = contents.root
    entries = contents.entries
    while rest and (steps := [key for key in entries if f"{rest}.".startswith(f"{key}.")]):
        key = max(steps, key=lambda step: len(str(step)))
        path = join_path(path, key)
        stored = entries[key]
        entries = stored.entries()
        rest = rest[len(f"{key}.") :]
    if not rest:
        return _the_weights(contents, path, stored, entries)
    candidates = _candidates(path, stored, entries)
    having = {name: part for name, weights in candidates.items() if (part := _part_of(weights, rest)).values}
    if not having:
        hint = suggest(str(only), _names(contents, candidates))
        raise RestoreError(f"{contents.label} has no entry or node {only!r}. {hint}")
    return _choose(contents, having, rest)


def _part_of(weights: Weights, name: str) -> Weights:
    """Return the weights of the submodule with this name."""
    part = weights.unwrapped().under(f"{name}.")
    return part if part.values else weights.under(f"{name}.")


def _names(contents: Contents, candidates: dict[str, Weights]) -> list[str]:
    """List what `only` might have been."""
    if contents.graph and contents.graph.nodes:
        return [*candidates, *contents.graph.nodes]
    modules = [
        key.rpartition(".")[0] for weights in candidates.values() for key in weights.unwrapped().values
    ]
    return [*candidates, *modules]


def _the_weights(contents: Contents, path: str, stored: Stored | None, entries: Entries) -> Weights:
    if stored and stored.is_module:
        return _of_module(stored)
    if candidates := _candidates(path, stored, entries):
        return _choose(contents, candidates)
    if stored and entry_of(stored.graph, stored.term)[0] in MAPPING_KINDS and not stored.entries():
        return Weights({}, {})  # the state dict of a model without weights
    where = f" under {path!r}" if path else ""
    names = [*map(str, contents.entries), *(contents.graph.nodes if contents.graph else ())]
    raise RestoreError(
        f"{contents.label} holds no module and no dict of tensors{where}. Name one with only=. "
        f"{suggest('model', names)}"
    )


def _candidates(path: str, stored: Stored | None, entries: Entries) -> dict[str, Weights]:
    """Find each module and dict of tensors at or under a value, by its path."""
    found = {}
    opened: set[Stored] = set()
    pending = [(path, stored, entries)]
    for inner_path, inner, inner_entries in pending:  # it grows, level by level
        weights = _as_weights(inner, inner_entries)
        if weights.values:
            found[inner_path] = weights
        elif "param_groups" not in inner_entries:  # as the state of an optimizer has
            for key, item in inner_entries.items():
                pending.append((join_path(inner_path, key), item, _open_once(item, opened)))
    if not found and any(key and type(key) is str and item.tensor for key, item in entries.items()):
        found[path] = _of_dict(stored, entries)  # the weights lie beside a counter or the like
    return found


def _open_once(stored: Stored, opened: set[Stored]) -> Entries:
    """Return the entries of a container the first time that it is met, since it may hold itself."""
    if type(stored.term) is ValueRef:
        if stored in opened:
            return {}
        opened.add(stored)
    return stored.entries()


def _as_weights(stored: Stored | None, entries: Entries) -> Weights:
    """Return the weights of a module or of a state dict, and none for anything else."""
    if stored and stored.is_module:
        return _of_module(stored)
    if not all(key and type(key) is str for key in entries):
        return Weights({}, {})
    others = [key for key, item in entries.items() if not item.tensor]
    # What else a state dict holds, such as extra state, has the key of a module's member.
    is_state_dict = len(others) < len(entries) and all("." in key or key == "_extra_state" for key in others)
    return _of_dict(stored, entries) if is_state_dict else Weights({}, {})


def _of_module(module: Stored) -> Weights:
    terms, unstored, metadata = state_dict_of(module.graph, module.term.target_id)
    values = {key: Stored(module.graph, term) for key, term in terms.items()}
    values.update({key: Stored(module.graph, None, is_held=False) for key in unstored})
    return Weights(values, metadata)


def _of_dict(stored: Stored | None, entries: Entries) -> Weights:
    values = {str(key): item for key, item in entries.items()}
    if stored is None or entry_of(stored.graph, stored.term)[0] != "attributed":
        return Weights(values, {})
    [attributes] = MappingEntry.of(entry_of(stored.graph, stored.term)).extras
    by_path = Stored(stored.graph, entries_in(stored.graph, attributes).get("_metadata")).entries()
    metadata = {
        str(path): {key: item.term for key, item in each.entries().items() if type(item.term) is int}
        for path, each in by_path.items()
    }
    return Weights(values, metadata)


def _choose(contents: Contents, candidates: dict[str, Weights], part: str = "") -> Weights:
    """Take the one candidate, or that with a usual name if no other has weights for the same model."""
    usual = [name for name in candidates if _USUAL_KEYS.intersection(name.split("."))]
    chosen = candidates[(usual or list(candidates))[0]]
    keys = set(chosen.unwrapped().values)
    for name, other in candidates.items():
        is_rival = not usual or name in usual or _shares_a_key(other, keys)
        if is_rival and _places(other) != _places(chosen):
            choices = ", ".join(repr(join_path(name, part)) for name in candidates)
            raise RestoreError(
                f"{contents.label} holds several sets of weights: {choices}. Choose one with only=."
            )
    return chosen


def _shares_a_key(weights: Weights, keys: set[str]) -> bool:
    """An averaged model has `module.` before all of its keys but one, so each is unwrapped by itself."""
    return any(key.removeprefix(wrapper_prefix([key])) in keys for key in weights.values)


def _places(weights: Weights) -> dict[str, object]:
    """Tell where weights lie. A checkpoint of Lightning's has the same as a module and as a state dict."""
    return {key: stored.place() for key, stored in weights.values.items() if stored.tensor}


def flatten(entries: Entries) -> dict[str, Stored]:
    """Return all that nested dicts and lists hold, by its dotted path."""
    values = {}
    opened: set[Stored] = set()
    pending = [(join_path(key), item) for key, item in reversed(entries.items())]
    while pending:
        path, stored = pending.pop()
        if inner := _open_once(stored, opened):
            pending += [(join_path(path, key), item) for key, item in reversed(inner.items())]
        else:
            values[path] = stored
    return values
