"""Rank kernels by how much of their prior predicts the data well, with the sampler in `smc`.

Each kernel is first fitted by marginal likelihood. That gives the sampler its hint, and the user a
fitted kernel, which no particle is: the error of a prediction says nothing of a kernel's overall scale.
"""

import dataclasses

import numpy as np

from graphser._terminal import progress
from graphser.selection import fitting, smc
from graphser.selection.data import Data
from graphser.selection.journal import Journal
from graphser.selection.priors import Priors
from graphser.selection.result import Ranked, ranked
from graphser.selection.starts import fit_all
from graphser.selection.structures import Candidate
from graphser.selection.workers import Failure, Workers

_TASK = 256  # particles sent to a worker at once


@dataclasses.dataclass
class _Model:
    candidate: Candidate
    priors: Priors
    outcome: fitting.Fit | Failure
    hint: np.ndarray


def search(
    candidates: list[Candidate],
    data: Data,
    settings: smc.Settings,
    seed: int,
    workers: Workers,
    journal: Journal,
) -> list[Ranked]:
    stored = {candidate.identity: journal.recall(candidate) for candidate in candidates}
    if all(stored.values()):
        return _in_order([entry for entry in stored.values() if entry])
    models, entries = [], []
    for candidate, outcome in fit_all(candidates, data, seed, workers, "Fitting"):
        if isinstance(outcome, Failure):
            entries.append(ranked(candidate, outcome, data))
        elif (priors := Priors(candidate.kernel, data)).undrawable:
            remedy = 'Put each prior on one hyperparameter, within its constraint, or use method="bic".'
            entries.append(Ranked(candidate.key, error=f"cannot draw from {priors.undrawable[0]}. {remedy}"))
        else:
            models.append(_Model(candidate, priors, outcome, priors.levels(outcome.point)))
    models.sort(key=lambda model: model.candidate.identity)
    earlier = [entry for model in models if (entry := stored[model.candidate.identity])]
    if len(earlier) == len(models):  # only those that failed were missing, and they still fail
        return _in_order(entries + earlier)
    for model, probability in zip(models, _probabilities(models, data, settings, seed, workers, journal)):
        entries.append(
            dataclasses.replace(ranked(model.candidate, model.outcome, data), probability=probability)
        )
        journal.record(model.candidate, entries[-1])
    journal.finish()
    return _in_order(entries)


def _in_order(entries: list[Ranked]) -> list[Ranked]:
    return sorted(entries, key=lambda entry: (-entry.probability, entry.bic, entry.key))


def _probabilities(
    models: list[_Model], data: Data, settings: smc.Settings, seed: int, workers: Workers, journal: Journal
) -> list[float]:
    def measure(cubes: list[np.ndarray]) -> list[np.ndarray]:
        """A kernel that raises has failed, and from then on is infinitely far from the data."""
        distances = [np.full(len(cube), np.inf) for cube in cubes]
        jobs, places = [], []
        for model, cube, out in zip(models, cubes, distances):
            for start in range(0, 0 if isinstance(model.outcome, Failure) else len(cube), _TASK):
                jobs.append((model.candidate, (model.priors.at(cube[start : start + _TASK]),)))
                places.append((model, out[start : start + _TASK]))
        for job, outcome in workers.run(fitting.errors, jobs):
            model, out = places[job]
            if isinstance(outcome, Failure):
                model.outcome = outcome
            else:
                out[:] = outcome
        return distances

    names = [model.candidate.identity for model in models]
    population = journal.population(names)
    generations = smc.populations([model.hint for model in models], measure, settings, seed, population)
    with progress("Generations", settings.generations) as advance:
        for population in generations:
            journal.keep(names, population)
            advance(1)
    shares = np.array(population.probabilities() if population else [0.0] * len(models))
    shares[[isinstance(model.outcome, Failure) for model in models]] = 0
    return (shares / (shares.sum() or 1)).tolist()
