"""Approximate Bayesian computation by sequential Monte Carlo, over several models at once.

Models are equally likely beforehand, and each has a uniform prior on a unit cube of its own size.
A model's hint is a point of its cube that is worth a look. The weights undo the extra attention.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_FROM_PRIOR = 0.2  # this share of proposals ignores the last population, which bounds every weight
_FROM_HINT, _HINT_WIDTH = 0.2, 0.2
_STEPS = np.array([1, 1 / 3, 1 / 10, 1 / 50])  # each coordinate takes one of these; a period needs the least
_PATIENCE = 20  # the most proposals for each particle of a generation

Distances = Callable[[list[np.ndarray]], list[np.ndarray]]  # for each model: points -> their distances


@dataclass(frozen=True)
class Settings:
    particles: int
    generations: int
    quantile: float
    resolution: float = 0.0  # the tolerance stays this fraction above the least distance found


class Particles(NamedTuple):
    """Those of one model. The weights of all models together sum to 1."""

    points: np.ndarray
    distances: np.ndarray
    weights: np.ndarray


class Population(NamedTuple):
    generation: int
    tolerance: float
    models: list[Particles]

    def probabilities(self) -> list[float]:
        return [float(model.weights.sum()) for model in self.models]


def populations(
    hints: Sequence[np.ndarray],
    measure: Distances,
    settings: Settings,
    seed: int,
    last: Population | None = None,
) -> Iterator[Population]:
    """Yield each generation after `last`, until a lower tolerance has no more to tell or too few pass it."""
    at_hints = np.concatenate(measure([hint[None] for hint in hints]))
    for generation in range(last.generation + 1 if last else 0, settings.generations):
        tolerance = _next_tolerance(last, at_hints, settings) if last else np.inf
        if last and (tolerance > 0.995 * last.tolerance or _decided(last, at_hints)):
            return
        rng = np.random.default_rng([seed, generation])
        models = _generation(hints, measure, settings.particles, tolerance, last, rng)
        if sum(len(model.points) for model in models) < (settings.particles / 4 if last else 1):
            return
        total = sum(model.weights.sum() for model in models)
        models = [model._replace(weights=model.weights / total) for model in models]
        yield (last := Population(generation, tolerance, models))


def _next_tolerance(last: Population, at_hints: np.ndarray, settings: Settings) -> float:
    distances = np.concatenate([model.distances for model in last.models])
    least = min(distances.min(), at_hints.min())
    return float(max(np.quantile(distances, settings.quantile), least * (1 + settings.resolution)))


def _decided(last: Population, at_hints: np.ndarray) -> bool:
    """Tell whether only one model has particles, and no other is known to reach the tolerance."""
    return sum(len(m.points) > 0 or at < last.tolerance for m, at in zip(last.models, at_hints)) == 1


def _generation(
    hints: Sequence[np.ndarray],
    measure: Distances,
    wanted: int,
    tolerance: float,
    last: Population | None,
    rng: np.random.Generator,
) -> list[Particles]:
    shares = np.full(len(hints), 1 / len(hints))
    if last:
        shares = (shares + last.probabilities()) / 2  # a model that fell behind still gets its tries
    proposals = [_Proposal(hint, last.models[index] if last else None) for index, hint in enumerate(hints)]
    kept: list[list[Particles]] = [[] for _ in hints]
    tried = accepted = 0
    while accepted < wanted and tried < _PATIENCE * wanted:
        needed = int(1.1 * (wanted - accepted) * (tried + 1) / (accepted + 1))  # at the rate so far
        counts = rng.multinomial(min(needed, _PATIENCE * wanted - tried), shares / shares.sum())
        tried += counts.sum()
        drawn = [proposal.draw(count, rng) for proposal, count in zip(proposals, counts)]
        for index, (points, distances) in enumerate(zip(drawn, measure(drawn))):
            passed = np.isfinite(distances) & (distances <= tolerance)
            weights = 1 / (shares[index] * proposals[index].density(points[passed]))  # prior over proposal
            kept[index].append(Particles(points[passed], distances[passed], weights))
            accepted += len(weights)
    return [Particles(*map(np.concatenate, zip(*parts))) for parts in kept]


class _Proposal:
    """Perturb a model's resampled particles or its hint, or now and then draw from the prior."""

    def __init__(self, hint: np.ndarray, last: Particles | None) -> None:
        self.centres, self.weights = hint[None], np.ones(1)
        self.widths = np.full_like(self.centres, _HINT_WIDTH)
        if last and len(last.points):
            weights = last.weights / last.weights.sum()
            spread = np.sqrt(weights @ (last.points - weights @ last.points) ** 2) + 0.1 / len(weights)
            weights = (weights + 1 / len(weights)) / 2  # a light particle may be the first of a narrow peak
            self.centres = np.vstack([self.centres, last.points])
            self.widths = np.vstack([self.widths, np.tile(spread, (len(weights), 1))])
            self.weights = np.append(_FROM_HINT, (1 - _FROM_HINT) * weights)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return those of `count` proposals that the prior allows."""
        chosen = rng.choice(len(self.centres), count, p=self.weights)
        shape = (count, self.centres.shape[1])
        moved = rng.normal(self.centres[chosen], self.widths[chosen] * rng.choice(_STEPS, shape))
        points = np.where(rng.random((count, 1)) < _FROM_PRIOR, rng.random(shape), moved)
        return points[((points >= 0) & (points <= 1)).all(1)]

    def density(self, points: np.ndarray) -> np.ndarray:
        widths = self.widths * _STEPS[:, None, None]
        near = np.empty(len(points))
        for index, point in enumerate(points):
            bells = np.exp(-np.minimum(((point - self.centres) / widths) ** 2 / 2, 100)) / widths
            near[index] = self.weights @ (bells.mean(0) / np.sqrt(2 * np.pi)).prod(1)
        return _FROM_PRIOR + (1 - _FROM_PRIOR) * near
