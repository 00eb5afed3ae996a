"""Writes values that are no nodes by key: a checkpoint's other entries, and all of another tool's file."""

import re
from collections import defaultdict
from itertools import count, groupby, takewhile
from typing import NamedTuple

from graphser.transfer.stored import Stored
from graphser.views.overview.layout import Line, Span
from graphser.views.overview.runs import FEWEST_REPEATS
from graphser.views.summary import value_text

_MOST_LISTED = 6  # numbers on one line
_INDEX = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])")  # a whole step of a dotted key


def value_lines(values: dict[str, Stored], *, folds: bool) -> list[Line]:
    """Write a line for each value. With `folds`, tensors of one kind whose keys count up share a line.

    So do the numbers of a list.
    """
    texts = {key: value_text(stored.graph, stored.term) for key, stored in values.items()}
    labels = _run_labels({key: texts[key] for key in values if values[key].tensor}) if folds else {}
    by_label = {labels.get(key, key): text for key, text in texts.items()}
    if folds:
        by_label = _with_lists_joined(by_label)
    return [Line([Span(f"{label}: ", "bold"), Span(text)]) for label, text in by_label.items()]


def _with_lists_joined(texts: dict[str, str]) -> dict[str, str]:
    """Give one line to integers whose keys end in 0, 1, 2 and so on, such as a group's params."""

    def holder_of(key: str) -> str:
        holder, _, index = key.rpartition(".")
        return holder if holder and index.isdecimal() and texts[key].isdecimal() else key

    joined = {}
    for holder, group in groupby(texts, holder_of):
        keys = list(group)
        if len(keys) >= FEWEST_REPEATS and keys == [f"{holder}.{index}" for index in range(len(keys))]:
            items = [texts[key] for key in keys]
            if len(items) > _MOST_LISTED:
                items[_MOST_LISTED - 1 : -1] = ["…"]
            joined[f"{holder}.{{0..{len(keys) - 1}}}"] = ", ".join(items)
        else:
            joined |= {key: texts[key] for key in keys}
    return joined


class _Pattern(NamedTuple):
    """What the members of a run have in common: their keys but for the first index, and their text."""

    before: str
    after: str
    text: str


def _run_labels(texts: dict[str, str]) -> dict[str, str]:
    """Give each key that is part of a run the label of that, such as `layers.{0..29}.weight`."""
    keys_by_pattern: dict[_Pattern, dict[int, str]] = defaultdict(dict)
    for key, text in texts.items():
        if found := _INDEX.search(key):
            pattern = _Pattern(key[: found.start()], key[found.end() :], text)
            keys_by_pattern[pattern][int(found[0])] = key

    labels = {}
    for pattern, keys in keys_by_pattern.items():
        starts = [index for index in keys if index - 1 not in keys]
        for start in starts:
            run = list(takewhile(keys.__contains__, count(start)))
            if len(run) >= FEWEST_REPEATS:
                label = f"{pattern.before}{{{start}..{run[-1]}}}{pattern.after}"
                labels.update({keys[index]: label for index in run})
    return labels
