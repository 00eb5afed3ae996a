"""Ranks kernels by how much of their prior predicts the data well, with the sampler in smc.py.

For the sampler, a kernel is a *model* whose unit cube holds the quantiles of its priors. The *distance* of a
point is the error of predicting each y from all the others.

Each kernel is first fitted by marginal likelihood. That gives the sampler its hint, and the user a fitted
kernel. No particle would do for that: the error of a prediction says nothing of a kernel's overall scale.
"""

import dataclasses
import functools
import math

import numpy as np
from gpytorch.kernels import Kernel

from graphser._terminal import progress
from graphser.selection import gaussian, smc
from graphser.selection.candidates import Candidate
from graphser.selection.data import Data
from graphser.selection.fitting import Fit, fit_all, losses_at
from graphser.selection.journal import Journal
from graphser.selection.priors import Priors
from graphser.selection.result import Ranked, make_entry
from graphser.selection.space import Space
from graphser.selection.workers import Failure, Job, Workers

_POINTS_PER_JOB = 256


@dataclasses.dataclass
class _Model:
    """A kernel that takes part in the sampling."""

    candidate: Candidate
    priors: Priors
    hint: np.ndarray  # the quantiles of its fit
    outcome: Fit | Failure  # its fit, until its code raises at some point of the sampler's

    @property
    def has_failed(self) -> bool:
        return isinstance(self.outcome, Failure)


def sampler_settings(data: Data, particles: int, generations: int, quantile: float) -> smc.Settings:
    """Add to the user's settings the least difference in distance that this much data can show."""
    resolution = 2 / math.sqrt(2 * len(data.y))  # two relative standard errors of a root mean square
    return smc.Settings(int(particles), int(generations), float(quantile), resolution)


def rank(
    candidates: list[Candidate],
    data: Data,
    settings: smc.Settings,
    seed: int,
    workers: Workers,
    journal: Journal,
) -> list[Ranked]:
    """Fit the candidates, sample their probabilities, and return an entry for each, likeliest first."""
    recalled = {each.identity: entry for each in candidates if (entry := journal.recall(each))}
    if len(recalled) == len(candidates):
        return _likeliest_first(list(recalled.values()))

    models, failures = _make_models(candidates, data, seed, workers)
    identities = [model.candidate.identity for model in models]
    if all(identity in recalled for identity in identities):  # the journal lacked only those that fail
        return _likeliest_first(failures + [recalled[identity] for identity in identities])

    entries = []
    for model, probability in zip(models, _sample_probabilities(models, settings, seed, workers, journal)):
        entry = make_entry(model.candidate, model.outcome, data)
        entry = dataclasses.replace(entry, probability=probability)
        journal.record(model.candidate, entry)
        entries.append(entry)
    journal.delete_population()
    return _likeliest_first(failures + entries)


def prediction_errors(kernel: Kernel, data: Data, points: np.ndarray) -> np.ndarray:
    """Return the leave-one-out error at each of these points of a kernel's space."""
    return losses_at(Space(kernel), data, points, gaussian.leave_one_out_error)


def _make_models(
    candidates: list[Candidate], data: Data, seed: int, workers: Workers
) -> tuple[list[_Model], list[Ranked]]:
    """Fit the candidates. Return the models, and the entries of those that cannot be fitted or drawn from."""
    models = []
    failures = []
    for candidate, outcome in fit_all(candidates, data, seed, workers, label="Fitting"):
        if isinstance(outcome, Failure):
            failures.append(make_entry(candidate, outcome, data))
            continue
        priors = Priors(candidate.kernel, data)
        if priors.undrawable:
            remedy = 'Put each prior on one hyperparameter, within its constraint, or use method="bic".'
            failures.append(Ranked(candidate.key, error=f"cannot draw from {priors.undrawable[0]}. {remedy}"))
        else:
            models.append(_Model(candidate, priors, priors.quantiles_of(outcome.point), outcome))
    # The sampler's random numbers must not depend on the order in which the candidates or their fits came.
    models.sort(key=lambda model: model.candidate.identity)
    return models, failures


def _sample_probabilities(
    models: list[_Model], settings: smc.Settings, seed: int, workers: Workers, journal: Journal
) -> list[float]:
    """Run the sampler on from the journal's last generation, and return the probability of each model."""
    identities = [model.candidate.identity for model in models]
    hints = [model.hint for model in models]
    measure = functools.partial(_measure_distances, models, workers)
    last = journal.recall_population(identities)
    with progress("Generations", settings.generations) as advance:
        for population in smc.sample(hints, measure, settings, seed, resume_from=last):
            journal.record_population(identities, population)
            last = population
            advance(1)

    probabilities = np.zeros(len(models)) if last is None else np.array(last.probabilities())
    probabilities[[model.has_failed for model in models]] = 0
    return (probabilities / (probabilities.sum() or 1)).tolist()


def _measure_distances(
    models: list[_Model], workers: Workers, proposals: list[np.ndarray]
) -> list[np.ndarray]:
    """Return the distances of each model's proposed quantiles.

    A kernel that raises has failed, and from then on is infinitely far from the data.
    """
    distances = [np.full(len(quantiles), np.inf) for quantiles in proposals]
    jobs = []
    destinations = []  # for each job: its model, and a view of the distances that it fills
    for model, quantiles, own_distances in zip(models, proposals, distances):
        if model.has_failed:
            continue
        for start in range(0, len(quantiles), _POINTS_PER_JOB):
            rows = slice(start, start + _POINTS_PER_JOB)
            jobs.append(Job(model.candidate, model.priors.points_at(quantiles[rows])))
            destinations.append((model, own_distances[rows]))

    for index, outcome in workers.run(prediction_errors, jobs):
        model, view = destinations[index]
        if isinstance(outcome, Failure):
            model.outcome = outcome
        else:
            view[:] = outcome
    return distances


def _likeliest_first(entries: list[Ranked]) -> list[Ranked]:
    return sorted(entries, key=lambda entry: (-entry.probability, entry.bic, entry.key))
