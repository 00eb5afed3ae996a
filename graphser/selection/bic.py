"""Greedy search by the Bayesian information criterion."""

import dataclasses
import math

from graphser.selection.data import Data
from graphser.selection.journal import Journal
from graphser.selection.result import Ranked, ranked
from graphser.selection.starts import fit_all
from graphser.selection.structures import Candidate, grown
from graphser.selection.workers import Workers


def search(
    candidates: list[Candidate], data: Data, depth: int, seed: int, workers: Workers, journal: Journal
) -> list[Ranked]:
    results: dict[str, Ranked] = {}
    level = candidates
    for number in range(1, depth + 1):
        fresh = {}
        for candidate in level:
            if candidate.identity in results:
                continue
            if stored := journal.recall(candidate):
                results[candidate.identity] = stored
            else:
                fresh[candidate.identity] = candidate
        for candidate, outcome in fit_all(list(fresh.values()), data, seed, workers, f"Depth {number}"):
            results[candidate.identity] = ranked(candidate, outcome, data)
            journal.record(candidate, results[candidate.identity])
        ranking = sorted(results.values(), key=lambda entry: (entry.bic, entry.key))
        if (best := ranking[0]).kernel is None:
            return ranking
        if number < depth:
            bases = [base.kernel for base in candidates if results[base.identity].error is None]
            level = list(grown(best.kernel, best.noise, bases))
    odds = [math.exp((best.bic - entry.bic) / 2) for entry in ranking]
    return [dataclasses.replace(entry, probability=odd / sum(odds)) for entry, odd in zip(ranking, odds)]
