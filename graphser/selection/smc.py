"""Approximate Bayesian computation by sequential Monte Carlo, over several models at once.

Models are equally likely beforehand, and each has a uniform prior on a unit cube of its own dimension. The
caller measures the *distance* from the data of any point in a cube. Each generation then goes so:

1. Lower the *tolerance* to a quantile of the last generation's distances.
2. Propose points, mostly near the last generation's. Those within the tolerance are the new *particles*.
3. Weight each by its prior density over its proposal density. That undoes the proposal's preferences.

A model's probability is the sum of its particles' weights. Its *hint* is a point of its cube that is worth a
look. Some proposals lie near it, which finds a narrow peak, and step 3 keeps that from biasing the result.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_SHARE_FROM_PRIOR = 0.2  # of all proposals; it bounds every weight
_SHARE_NEAR_HINT = 0.2  # of the others
_WIDTH_AT_HINT = 0.2
_STEP_SCALES = np.array([1, 1 / 3, 1 / 10, 1 / 50])  # each coordinate takes one; a period needs the least
_MOST_PROPOSALS_PER_PARTICLE = 20
_STALLED = 0.995  # a tolerance above this share of the last one has stopped falling

# Takes an array of points for each model, and returns an array of distances for each.
Measure = Callable[[list[np.ndarray]], list[np.ndarray]]


@dataclass(frozen=True)
class Settings:
    """How long to sample. Journals store a hash of its `repr`, so its name and its fields must stay."""

    particles: int  # how many each generation accepts, over all models
    generations: int  # the most that are run
    quantile: float  # of the last distances, which becomes the next tolerance
    resolution: float = 0.0  # the tolerance stays this fraction above the least distance found


class Particles(NamedTuple):
    """The accepted points of one model. Journals store the fields in this order."""

    points: np.ndarray
    distances: np.ndarray
    weights: np.ndarray


class Population(NamedTuple):
    """The particles of one generation. The weights of all models together sum to 1."""

    generation: int
    tolerance: float
    models: list[Particles]

    def probabilities(self) -> list[float]:
        """Return the probability of each model."""
        return [float(model.weights.sum()) for model in self.models]


def sample(
    hints: Sequence[np.ndarray],
    measure: Measure,
    settings: Settings,
    seed: int,
    resume_from: Population | None = None,
) -> Iterator[Population]:
    """Yield the population of each generation, until a lower tolerance has no more to tell."""
    hint_distances = np.concatenate(measure([hint[None] for hint in hints]))
    last = resume_from
    first_generation = 0 if last is None else last.generation + 1
    for generation in range(first_generation, settings.generations):
        if last is None:
            tolerance = np.inf
            fewest_particles = 1.0
        else:
            tolerance = _next_tolerance(last, hint_distances, settings)
            fewest_particles = settings.particles / 4
            if tolerance > _STALLED * last.tolerance or _is_decided(last, hint_distances):
                return
        rng = np.random.default_rng([seed, generation])  # so that a resumed run draws the same numbers
        models = _run_generation(hints, measure, settings.particles, tolerance, last, rng)
        if sum(len(model.points) for model in models) < fewest_particles:
            return
        last = Population(generation, tolerance, _normalised(models))
        yield last


def _next_tolerance(last: Population, hint_distances: np.ndarray, settings: Settings) -> float:
    """Return a quantile of the last distances, but none that is too near the least distance known."""
    distances = np.concatenate([model.distances for model in last.models])
    least = min(distances.min(), hint_distances.min())
    return float(max(np.quantile(distances, settings.quantile), least * (1 + settings.resolution)))


def _is_decided(last: Population, hint_distances: np.ndarray) -> bool:
    """Tell whether only one model has particles, and no other is known to reach the tolerance."""
    has_particles = np.array([len(model.points) > 0 for model in last.models])
    is_in_the_running = has_particles | (hint_distances < last.tolerance)
    return is_in_the_running.sum() == 1


def _run_generation(
    hints: Sequence[np.ndarray],
    measure: Measure,
    wanted: int,
    tolerance: float,
    last: Population | None,
    rng: np.random.Generator,
) -> list[Particles]:
    """Propose points in rounds until `wanted` are accepted, or too many have been tried."""
    shares = np.full(len(hints), 1 / len(hints))  # of the proposals, for each model
    if last is None:
        proposals = [_Proposal(hint) for hint in hints]
    else:
        shares = (shares + last.probabilities()) / 2  # a model that fell behind still gets its tries
        proposals = [_Proposal(hint, particles) for hint, particles in zip(hints, last.models)]

    rounds_by_model: list[list[Particles]] = [[] for _ in hints]
    most_tries = _MOST_PROPOSALS_PER_PARTICLE * wanted
    tried = 0
    accepted = 0
    while accepted < wanted and tried < most_tries:
        needed = int(1.1 * (wanted - accepted) * (tried + 1) / (accepted + 1))  # at the rate so far
        counts = rng.multinomial(min(needed, most_tries - tried), shares / shares.sum())
        tried += counts.sum()
        drawn = [proposal.draw(count, rng) for proposal, count in zip(proposals, counts)]
        for index, distances in enumerate(measure(drawn)):
            is_accepted = np.isfinite(distances) & (distances <= tolerance)
            points = drawn[index][is_accepted]
            weights = 1 / (shares[index] * proposals[index].density(points))  # the prior's density is 1
            rounds_by_model[index].append(Particles(points, distances[is_accepted], weights))
            accepted += len(points)
    return [_concatenated(rounds) for rounds in rounds_by_model]


def _concatenated(rounds: list[Particles]) -> Particles:
    return Particles(
        points=np.concatenate([each.points for each in rounds]),
        distances=np.concatenate([each.distances for each in rounds]),
        weights=np.concatenate([each.weights for each in rounds]),
    )


def _normalised(models: list[Particles]) -> list[Particles]:
    total = sum(model.weights.sum() for model in models)
    return [model._replace(weights=model.weights / total) for model in models]


class _Proposal:
    """The distribution of one model's proposals: a mixture of its prior and of normal steps from centres.

    The centres are the hint and the last particles. Each has a weight, and a width in each coordinate.
    """

    def __init__(self, hint: np.ndarray, last: Particles | None = None) -> None:
        self.centres = hint[None]
        self.weights = np.ones(1)
        self.widths = np.full_like(self.centres, _WIDTH_AT_HINT)
        if last is None or len(last.points) == 0:
            return
        count = len(last.points)
        weights = last.weights / last.weights.sum()
        mean = weights @ last.points
        width = np.sqrt(weights @ (last.points - mean) ** 2) + 0.1 / count  # one particle has no spread
        evened_weights = (weights + 1 / count) / 2  # a light particle may be the first of a narrow peak
        self.centres = np.vstack([self.centres, last.points])
        self.weights = np.append(_SHARE_NEAR_HINT, (1 - _SHARE_NEAR_HINT) * evened_weights)
        self.widths = np.vstack([self.widths, np.tile(width, (count, 1))])

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw `count` points, and return those that lie in the unit cube."""
        shape = (count, self.centres.shape[1])
        chosen = rng.choice(len(self.centres), count, p=self.weights)
        widths = self.widths[chosen] * rng.choice(_STEP_SCALES, shape)
        near_centres = rng.normal(self.centres[chosen], widths)
        is_from_prior = rng.random((count, 1)) < _SHARE_FROM_PRIOR
        points = np.where(is_from_prior, rng.random(shape), near_centres)
        return points[((points >= 0) & (points <= 1)).all(1)]

    def density(self, points: np.ndarray) -> np.ndarray:
        """Return the density with which `draw` proposes each point."""
        widths = self.widths * _STEP_SCALES[:, None, None]  # (scales, centres, coordinates)
        near_centres = np.empty(len(points))
        for index, point in enumerate(points):
            exponents = np.minimum(((point - self.centres) / widths) ** 2 / 2, 100)  # against underflow
            by_coordinate = (np.exp(-exponents) / widths).mean(0) / np.sqrt(2 * np.pi)
            near_centres[index] = self.weights @ by_coordinate.prod(1)
        return _SHARE_FROM_PRIOR + (1 - _SHARE_FROM_PRIOR) * near_centres
