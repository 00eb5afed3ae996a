"""Joins the lines of a diff that say the same about several paths.

The joined line has a pattern that stands for exactly those paths. Braces list alternatives, as in
`layers.{0..29}.{query,value}`. A star, as in `encoder.*.training`, means every such member below `encoder`.
"""

import itertools
import math
import re
import string
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from graphser.views.changes import Gap

_FEWEST = 3  # lines that are worth joining
_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]{0,8})", re.DOTALL)

Pattern = tuple[tuple[str, ...], ...]  # the alternatives for each step of a path


class Line(NamedTuple):
    """One difference."""

    sign: str  # "+" for added, "-" for removed and "~" for changed
    path: str
    text: str
    gist: str  # Lines with the same sign and gist say the same.
    gap: Gap | None = None  # for a tensor whose values differ

    def __str__(self) -> str:
        return f"{self.sign} {self.path or '(root)'}: {self.text}"


def fold(lines: list[Line], compared: set[str]) -> list[Line]:
    """Join the lines that say the same. `compared` has the paths of all values, changed or not."""
    groups: defaultdict[object, list[Line]] = defaultdict(list)
    for line in lines:
        groups[_group_key(line)].append(line)

    compared_by_member = defaultdict(set)
    for path in compared:
        compared_by_member[_member(path)].add(path)

    folded = []
    for line in lines:
        group = groups[_group_key(line)]
        if len(group) < _FEWEST:
            folded.append(line)
        elif line is group[0]:
            patterns = _with_braces(_with_stars(group, compared_by_member))
            folded += [_joined(pattern, joined) for pattern, joined in patterns.items()]
    return folded


def _group_key(line: Line) -> tuple[object, ...]:
    """Return what lines must share to be joined.

    Tensors whose values differ are joined with those of their name, which have a like scale. Those with
    a NaN or an infinity stay apart, so that they are seen.
    """
    if line.gap is None:
        return line.sign, line.gist
    return line.sign, line.gist, _member(line.path).rstrip(string.digits), math.isfinite(line.gap.max_abs)


def _member(path: str) -> str:
    return path.rpartition(".")[2]


def _prefixes(path: str) -> list[tuple[str, ...]]:
    """List the steps to all that a path lies below, from the root down."""
    steps = tuple(path.split("."))
    return [steps[:length] for length in range(len(steps))]


def _with_stars(group: list[Line], compared_by_member: dict[str, set[str]]) -> dict[Pattern, list[Line]]:
    """Give each line a pattern: with a star where all members of one name below a prefix are in the group."""
    paths = {line.path for line in group}
    # The pairs of a prefix and a member that also lead to a path outside the group.
    mixed: set[tuple[tuple[str, ...], str]] = set()
    for member in {_member(path) for path in paths}:
        for path in compared_by_member[member] - paths:
            mixed.update((prefix, member) for prefix in _prefixes(path))

    by_steps = defaultdict(list)
    for line in group:
        member = _member(line.path)
        is_value = line.sign == "~" and line.path in compared_by_member[member]  # and not a whole node
        prefixes = _prefixes(line.path) if is_value else []
        widest = next((prefix for prefix in prefixes if (prefix, member) not in mixed), None)
        steps = tuple(line.path.split(".")) if widest is None else (*widest, "*", member)
        by_steps[steps].append(line)

    patterns: defaultdict[Pattern, list[Line]] = defaultdict(list)
    for steps, lines in by_steps.items():
        is_worth_a_star = len({line.path for line in lines}) >= _FEWEST
        for line in lines:
            shown = steps if is_worth_a_star else line.path.split(".")
            patterns[tuple((step,) for step in shown)].append(line)
    return patterns


def _with_braces(patterns: dict[Pattern, list[Line]]) -> dict[Pattern, list[Line]]:
    """Merge the patterns that differ in one step. Indices go first, since most repeats are of layers."""
    positions = range(max(map(len, patterns)))
    for position in positions:
        patterns = _merged_at(patterns, position, only_indices=True)
    for position in reversed(positions):
        patterns = _merged_at(patterns, position, only_indices=False)
    return patterns


def _merged_at(
    patterns: dict[Pattern, list[Line]], position: int, *, only_indices: bool
) -> dict[Pattern, list[Line]]:
    """Merge the patterns that are equal but for the step at one position."""
    alike = defaultdict(list)
    for pattern in patterns:
        step = pattern[position][0] if position < len(pattern) else ""
        can_merge = step.isdigit() if only_indices else step not in ("", "*")
        key = (pattern[:position], pattern[position + 1 :]) if can_merge else (pattern,)
        alike[key].append(pattern)

    merged = {}
    for first, *others in alike.values():
        pattern = first
        if others:
            steps = dict.fromkeys(step for each in (first, *others) for step in each[position])
            pattern = (*first[:position], tuple(steps), *first[position + 1 :])
        merged[pattern] = [line for each in (first, *others) for line in patterns[each]]
    return merged


def _joined(pattern: Pattern, lines: list[Line]) -> Line:
    """Write one line for several. For tensors, it says where the largest difference is."""
    first = lines[0]
    if len(lines) == 1:
        return first
    path = ".".join(map(_step_text, pattern))
    gaps = [line.gap for line in lines if line.gap]
    if not gaps:
        return Line(first.sign, path, f"{first.gist} ({len(lines):,} times)", first.gist)
    largest = max(gaps, key=lambda gap: gap.max_abs)
    elements = sum(gap.elements for gap in gaps)
    text = f"{len(lines):,} tensors of {first.gist}, {elements:,} differ, by up to {largest.max_abs:.3g}"
    where = lines[gaps.index(largest)].path
    return Line(first.sign, path, text if where == path else f"{text} (in {where})", first.gist)


def _step_text(alternatives: tuple[str, ...]) -> str:
    """Write the alternatives for one step: `{query,value}`, or `layer{1..4}` if they are numbered."""
    if len(alternatives) == 1:
        return alternatives[0]
    numbered = [match for step in alternatives if (match := _NUMBERED.fullmatch(step))]
    stems = {match[1] for match in numbered}
    if len(numbered) < len(alternatives) or len(stems) > 1:
        return "{" + ",".join(alternatives) + "}"
    return stems.pop() + "{" + _ranges(int(match[2]) for match in numbered) + "}"


def _ranges(numbers: Iterable[int]) -> str:
    """Write numbers as `0..6,8,9`."""
    texts = []
    # Within a run of consecutive numbers, each lies equally far from its position.
    for _, pairs in itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        texts += [f"{run[0]}..{run[-1]}"] if len(run) > 2 else run
    return ",".join(texts)
