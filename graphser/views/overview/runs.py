"""Folds siblings into runs of equal subtrees, and relates each run to an earlier one."""

from collections import defaultdict
from dataclasses import dataclass, field

from graphser.views.overview.branches import Branch
from graphser.views.overview.differences import Comparer, Difference

FEWEST_REPEATS = 3
_LONGEST_PERIOD = 8  # of a pattern that repeats, such as convolution, norm, activation
_MOST_SETTINGS = 3  # in which a subtree may differ from an earlier one, and still take only one line
_MOST_PRECEDENTS = 8  # of one structure, with which each later run is compared


@dataclass
class Run:
    """Siblings that are equal, and whose keys count up in even steps. Often there is just one."""

    branches: list[Branch]
    counters: list[str] = field(default_factory=list)  # the paths of integers that count up with the keys
    precedent: Branch | None = None  # the earlier sibling of this structure that it resembles most
    differences: list[Difference] = field(default_factory=list)  # from the precedent, but for the counters

    @property
    def first(self) -> Branch:
        return self.branches[0]

    @property
    def is_variant(self) -> bool:
        """Whether its precedent and a few settings say all about it."""
        if self.precedent is None or not all(each.is_setting for each in self.differences):
            return False
        return sum(not each.is_counter for each in self.differences) <= _MOST_SETTINGS

    @property
    def label(self) -> str:
        """Its keys in short, such as "0..29" or "1, 3, …, 59"."""
        if len(self.branches) == 1:
            return self.first.key
        second = self.branches[1]
        last = self.branches[-1]
        if second.steps_from(self.first) == 1:
            return f"{self.first.key}..{last.key}"
        gap = "…, " if len(self.branches) > 3 else ""
        return f"{self.first.key}, {second.key}, {gap}{last.key}"


def fold(comparer: Comparer, siblings: list[Branch]) -> list[Run]:
    """Put each sibling in one run. A pattern of several siblings that repeats gives a run for each."""
    runs: list[Run] = []
    start = 0
    while start < len(siblings):
        found = _runs_at(comparer, siblings, start)
        runs += found
        start += sum(len(run.branches) for run in found)
    _find_precedents(comparer, runs)
    return runs


def _runs_at(comparer: Comparer, siblings: list[Branch], start: int) -> list[Run]:
    """Return the runs of the shortest pattern that repeats from here, or else this sibling alone."""
    longest = min(_LONGEST_PERIOD, (len(siblings) - start) // FEWEST_REPEATS)
    for period in range(1, longest + 1):
        runs = [Run([branch]) for branch in siblings[start : start + period]]
        for position in range(start + period, len(siblings)):
            if not _extend(comparer, runs[(position - start) % period], siblings[position]):
                break
        if len(runs[-1].branches) >= FEWEST_REPEATS:
            return runs
    return [Run([siblings[start]])]


def _extend(comparer: Comparer, run: Run, branch: Branch) -> bool:
    """Add a branch to a run if it continues that, and tell whether it did."""
    step = branch.steps_from(run.branches[-1])
    if step is None or step < 1 or comparer.structure(branch) != comparer.structure(run.first):
        return False
    differences = comparer.differences(run.first, branch)
    if not all(each.is_counter for each in differences):
        return False
    counters = [each.path for each in differences]
    if len(run.branches) > 1 and (counters != run.counters or step != run.branches[1].steps_from(run.first)):
        return False
    run.branches.append(branch)
    run.counters = counters
    return True


def _find_precedents(comparer: Comparer, runs: list[Run]) -> None:
    """Give each run the most similar of the earlier ones that are no variants."""
    originals: dict[int, list[Branch]] = defaultdict(list)  # by structure
    for run in runs:
        candidates = originals[comparer.structure(run.first)]
        for candidate in candidates:
            differences = comparer.differences(candidate, run.first)
            differences = [
                each for each in differences if not (each.is_counter and each.path in run.counters)
            ]
            if run.precedent is None or len(differences) < len(run.differences):
                run.precedent = candidate
                run.differences = differences
        if not run.is_variant and len(candidates) < _MOST_PRECEDENTS:
            candidates.append(run.first)
