"""Beam search by the Bayesian information criterion. With a beam of one, it is greedy."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpytorch.kernels import Kernel

from graphser.selection.data import Data
from graphser.selection.growth import grown, without_spare_scale
from graphser.selection.journal import Journal
from graphser.selection.result import Ranked, ranked
from graphser.selection.starts import fit_all
from graphser.selection.structures import Candidate, make_keys_distinct
from graphser.selection.workers import Workers


class _Tried(NamedTuple):
    candidate: Candidate
    entry: Ranked


def search(
    candidates: list[Candidate],
    data: Data,
    depth: int,
    beam: int,
    seed: int,
    workers: Workers,
    journal: Journal,
) -> list[Ranked]:
    """Fit the candidates, grow the best `beam` kernels at each further level, and rank all of them."""
    tried = sorted(_fit(candidates, data, seed, workers, journal, "Depth 1"), key=_best_first)
    failed = {each.candidate.identity for each in tried if each.entry.error is not None}
    bases = [candidate.kernel for candidate in candidates if candidate.identity not in failed]
    if not bases:
        return [each.entry for each in tried]
    for number in range(2, depth + 1):
        level = _untried(_children(tried[:beam], bases, journal), tried)
        make_keys_distinct(level, taken=[each.entry.key for each in tried])
        tried += _fit(level, data, seed, workers, journal, f"Depth {number}")
        tried.sort(key=_best_first)
    return _with_probabilities([each.entry for each in tried])


def _fit(
    level: list[Candidate], data: Data, seed: int, workers: Workers, journal: Journal, label: str
) -> Iterator[_Tried]:
    """Yield each candidate with its entry, and fit only those that the journal does not hold."""
    fresh = []
    for candidate in level:
        if stored := journal.recall(candidate):
            yield _Tried(candidate, stored)
        else:
            fresh.append(candidate)
    for candidate, outcome in fit_all(fresh, data, seed, workers, label):
        entry = ranked(candidate, outcome, data)
        journal.record(candidate, entry)
        yield _Tried(candidate, entry)


def _children(parents: list[_Tried], bases: list[Kernel], journal: Journal) -> Iterator[Candidate]:
    for parent, entry in parents:
        if entry.kernel is None:
            continue
        for child in grown(parent, entry.kernel, entry.noise, bases):
            # Release 1 kept a spare scale. Its stored searches resume with the fits that they hold.
            yield child if journal.holds(child) else without_spare_scale(child)


def _untried(children: Iterable[Candidate], tried: list[_Tried]) -> list[Candidate]:
    """Return the first child of each form that has not been tried."""
    seen = {each.candidate.form.text for each in tried}
    untried = []
    for child in children:
        if child.form.text not in seen:
            seen.add(child.form.text)
            untried.append(child)
    return untried


def _best_first(tried: _Tried) -> tuple[float, str]:
    return tried.entry.bic, tried.entry.key


def _with_probabilities(ranking: list[Ranked]) -> list[Ranked]:
    odds = [math.exp((ranking[0].bic - entry.bic) / 2) for entry in ranking]
    return [dataclasses.replace(entry, probability=odd / sum(odds)) for entry, odd in zip(ranking, odds)]
