"""Finds the state dict in a checkpoint, which may hold several beside optimizers and counters.

A *candidate* is a module with weights, or a dict with a model's tensors, at any depth. If there is one, it
is meant. Of several, one under usual names such as "state_dict" is, unless another has keys of the same
model. Anything else is an error that lists them.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

from graphser._core import join_path
from graphser.errors import RestoreError, suggest
from graphser.graph import NodePointer, ValueRef
from graphser.graph.entries import MAPPING_KINDS, entry_of
from graphser.graph.parts import find_node
from graphser.transfer.sources import Contents
from graphser.transfer.stored import Stored
from graphser.transfer.weights import Weights, wrapper_prefix

_USUAL_KEYS = {"state_dict", "model", "model_state_dict"}


class _Branch(NamedTuple):
    """A value somewhere in a checkpoint."""

    path: str
    stored: Stored | None  # None for a dict that is spread over shards
    entries: dict[Any, Stored]  # what it holds, if it is a dict, list or tuple

    def branches(self, opened: set[Stored]) -> list["_Branch"]:
        """List what it holds. A container may hold itself, so one that is among the `opened` stays shut."""
        found = []
        for key, stored in self.entries.items():
            entries = {}
            if type(stored.term) is not ValueRef:
                entries = stored.entries()
            elif stored not in opened:
                opened.add(stored)
                entries = stored.entries()
            found.append(_Branch(join_path(self.path, key), stored, entries))
        return found


def find_weights(contents: Contents, only: Hashable | None = None) -> Weights:
    """Return the weights of the entry or node that `only` names, or else the one set that can be meant.

    Raises:
        RestoreError: There are no such weights, or several.
    """
    if isinstance(only, list | tuple | set | dict):
        raise RestoreError(f"only= takes the name of one entry or node here, not a {type(only).__name__}.")
    if contents.graph and only not in contents.entries:
        node = find_node(contents.graph, only)
        if node is not None:
            return _weights_in(contents, _Branch(node, Stored(contents.graph, NodePointer(node)), {}))

    root = _Branch("", contents.root, contents.entries)
    branch, submodule = _follow(root, join_path(only))
    if not submodule and only is not None and _has_weights_among_others(branch):
        return Weights.of_dict(branch.entries, branch.stored)
    if not submodule:
        return _weights_in(contents, branch)
    candidates = _candidates(branch)
    parts = {join_path(path, submodule): _part_of(each, submodule) for path, each in candidates.items()}
    if having := {path: part for path, part in parts.items() if part.values}:
        return _choose(contents, having)
    hint = suggest(str(only), _names(contents, candidates))
    raise RestoreError(f"{contents.label} has no entry or node {only!r}. {hint}")


def flatten(contents: Contents) -> dict[str, Stored]:
    """Return all that the nested dicts and lists of a checkpoint hold, by its dotted path."""
    values = {}
    opened: set[Stored] = set()
    pending = [_Branch("", contents.root, contents.entries)]
    while pending:
        branch = pending.pop()
        if branch.entries:
            pending += reversed(branch.branches(opened))
        elif branch.stored:
            values[branch.path] = branch.stored
    return values


def _follow(branch: _Branch, path: str) -> tuple[_Branch, str]:
    """Follow a dotted path through nested containers as far as it goes. Return also what is left of it."""
    while path:
        keys = [key for key in branch.entries if f"{path}.".startswith(f"{key}.")]
        if not keys:
            break
        key = max(keys, key=lambda key: len(str(key)))  # a key may have dots of its own
        stored = branch.entries[key]
        branch = _Branch(join_path(branch.path, key), stored, stored.entries())
        path = path[len(f"{key}.") :]
    return branch, path


def _part_of(weights: Weights, submodule: str) -> Weights:
    part = weights.unwrapped().under(f"{submodule}.")
    return part if part.values else weights.under(f"{submodule}.")


def _names(contents: Contents, candidates: dict[str, Weights]) -> list[str]:
    """List what `only` might have been."""
    if contents.graph and contents.graph.nodes:
        return [*candidates, *contents.graph.nodes]
    keys = [key for weights in candidates.values() for key in weights.unwrapped().values]
    return [*candidates, *(key.rpartition(".")[0] for key in keys)]


def _weights_in(contents: Contents, branch: _Branch) -> Weights:
    if candidates := _candidates(branch):
        return _choose(contents, candidates)
    if stored := branch.stored:
        is_empty_dict = entry_of(stored.graph, stored.term)[0] in MAPPING_KINDS and not stored.entries()
        if stored.is_module or is_empty_dict:
            return Weights({}, {})  # a model without weights, or its state dict
    where = f" under {branch.path!r}" if branch.path else ""
    names = [*map(str, contents.entries), *(contents.graph.nodes if contents.graph else ())]
    raise RestoreError(
        f"{contents.label} holds no module and no dict of tensors{where}. Name one with only=. "
        f"{suggest('model', names)}"
    )


def _candidates(top: _Branch) -> dict[str, Weights]:
    """Find each module with weights and each state dict at or under a value, by its path."""
    found = {}
    opened: set[Stored] = set()
    pending = [top]
    for branch in pending:  # it grows, level by level
        if branch.stored and branch.stored.is_module:
            found[branch.path] = Weights.of_module(branch.stored)
        elif _is_state_dict(branch.entries):
            found[branch.path] = Weights.of_dict(branch.entries, branch.stored)
        elif "param_groups" not in branch.entries:  # which the state of an optimizer has
            if _has_weights_among_others(branch):
                found[branch.path] = Weights.of_dict(branch.entries, branch.stored)
            pending += branch.branches(opened)
    found = {path: weights for path, weights in found.items() if weights.values}
    if not found and any(_is_name(key) and stored.tensor for key, stored in top.entries.items()):
        return {top.path: Weights.of_dict(top.entries, top.stored)}  # they lie beside a counter or the like
    return found


def _is_name(key: object) -> bool:
    return type(key) is str and key != ""


def _is_state_dict(entries: dict[Any, Stored]) -> bool:
    if not all(map(_is_name, entries)):
        return False
    others = [key for key, stored in entries.items() if not stored.tensor]
    # What a state dict holds beside tensors, such as extra state, has the key of a module's member.
    return len(others) < len(entries) and all("." in key or key == "_extra_state" for key in others)


def _has_weights_among_others(branch: _Branch) -> bool:
    """Tell a state dict to which a counter or the like was added from a checkpoint with a loose tensor."""
    keys = [key for key, stored in branch.entries.items() if _is_name(key) and stored.tensor]
    return any("." in key for key in keys) or bool(keys and branch.path and _is_usual(branch.path))


def _is_usual(path: str) -> bool:
    return not path or _USUAL_KEYS.issuperset(path.split("."))


def _choose(contents: Contents, candidates: dict[str, Weights]) -> Weights:
    """Take the one candidate, or that with a usual name if no other has weights for the same model."""
    usual = list(filter(_is_usual, candidates))
    chosen = candidates[(usual or list(candidates))[0]]
    keys = set(chosen.unwrapped().values)
    for path, other in candidates.items():
        is_rival = other is not chosen and (not usual or path in usual or _shares_a_key(other, keys))
        if is_rival and _places(other) != _places(chosen):
            raise RestoreError(
                f"{contents.label} holds several sets of weights: {', '.join(map(repr, candidates))}. "
                "Choose one with only=."
            )
    return chosen


def _shares_a_key(weights: Weights, keys: set[str]) -> bool:
    # An averaged model has `module.` before all of its keys but one, so each is unwrapped by itself.
    return any(key.removeprefix(wrapper_prefix([key])) in keys for key in weights.values)


def _places(weights: Weights) -> dict[str, object]:
    """Tell where weights lie. A checkpoint of Lightning's has the same as a module and as a state dict."""
    return {key: stored.place() for key, stored in weights.values.items() if stored.tensor}
