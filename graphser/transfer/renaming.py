"""Brings the keys of a file into line with those of a model: `prefixes=`, and the prefixes of wrappers."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from graphser._terminal import warn
from graphser.errors import RestoreError
from graphser.transfer.stored import Stored
from graphser.transfer.weights import Weights, wrapper_prefix

_MOST_SAMPLES = 50  # keys of the file from which a prefix is guessed, and guesses that are tried out


class _Renamed(NamedTuple):
    items: list[tuple[str, Stored]]
    used_prefixes: set[str]


def rename_keys(
    weights: Weights, own: Collection[str], prefixes: Mapping[str, str] | None
) -> dict[str, Stored]:
    """Apply `prefixes` to the keys of a file. A wrapper's prefix is dropped or added where that fits `own`.

    Raises:
        RestoreError: `prefixes` is no dict of strings, or gives two keys one name.
    """
    prefixes = prefixes or {}
    if not _is_dict_of_strings(prefixes):
        raise RestoreError('prefixes takes a dict of strings, such as {"backbone.": "encoder."}.')
    readings = [
        _renamed(values, prefixes, added)
        for added in dict.fromkeys(["", wrapper_prefix(own)])
        for values in (weights.unwrapped().values, weights.values)
    ]

    def fit(reading: _Renamed) -> tuple[int, int]:
        return sum(key in own for key, _stored in reading.items), len(reading.used_prefixes)

    best = max(readings, key=fit)
    counts = Counter(key for key, _stored in best.items)
    if clashes := [key for key, count in counts.items() if count > 1]:
        raise RestoreError(
            f"prefixes gives the name {clashes[0]!r} to two keys of the file. Rename one away."
        )
    if unused := [old for old in prefixes if old not in best.used_prefixes]:
        warn(f"prefixes: no key of the file starts with {' or '.join(map(repr, unused))}.")
    return dict(best.items)


def _is_dict_of_strings(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(each, str) for each in (*value, *value.values()))


def _renamed(values: dict[str, Stored], prefixes: Mapping[str, str], added: str) -> _Renamed:
    """Replace the longest prefix that each key has, and then put `added` before it."""
    longest_first = sorted(prefixes, key=len, reverse=True)
    renamed = _Renamed([], set())
    for key, stored in values.items():
        old = next((prefix for prefix in longest_first if key.startswith(prefix)), None)
        if old is not None:
            renamed.used_prefixes.add(old)
            key = prefixes[old] + key.removeprefix(old)
        renamed.items.append((added + key, stored))
    return renamed


def suggest_prefix(theirs: Mapping[str, object], own: Mapping[str, object]) -> str:
    """Return a sentence with the `prefixes` under which most keys would match, or "" if none would.

    Both mappings give the shape for each key.
    """
    own_by_end = defaultdict(list)  # by the last part of the key, and the shape
    for key, shape in own.items():
        own_by_end[key.rpartition(".")[2], shape].append(key)
    guesses: Counter[tuple[str, str]] = Counter()
    for key in itertools.islice(theirs, 0, None, 1 + len(theirs) // _MOST_SAMPLES):
        alike = own_by_end[key.rpartition(".")[2], theirs[key]]
        guesses.update(_differing_starts(key, other) for other in alike)
    if not guesses:
        return ""

    def match_count(guess: tuple[str, str]) -> int:
        old, new = guess
        renamed = {new + key.removeprefix(old): shape for key, shape in theirs.items() if key.startswith(old)}
        return sum(key in own and own[key] == shape for key, shape in renamed.items())

    old, new = max((guess for guess, _count in guesses.most_common(_MOST_SAMPLES)), key=match_count)
    return f"With prefixes={ {old: new}!r}, {match_count((old, new))} of them would match."


def _differing_starts(first: str, second: str) -> tuple[str, str]:
    """Return what is left of two dotted keys without the parts that both end in."""
    paths = first.split("."), second.split(".")
    shared_count = len(os.path.commonprefix([path[::-1] for path in paths]))
    old, new = ("".join(f"{part}." for part in path[: len(path) - shared_count]) for path in paths)
    return old, new
