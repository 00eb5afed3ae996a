"""Plan the fits of several candidates, and run them."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import xxhash
from torch import nn

from graphser._terminal import progress
from graphser.selection import fitting
from graphser.selection.data import Data
from graphser.selection.priors import Priors
from graphser.selection.space import Slot
from graphser.selection.structures import Candidate, ParentFit
from graphser.selection.workers import Failure, Workers, attempt

_GROUP = 24  # starting points, of which the likeliest is climbed from
_GRID_OF_LENGTHSCALES = np.linspace(0.1, 0.9, 6)  # as quantiles of the priors
_GRID_OF_NOISES = np.linspace(0.3, 0.9, 4)


def fit_all(
    candidates: list[Candidate], data: Data, seed: int, workers: Workers, label: str
) -> Iterator[tuple[Candidate, fitting.Fit | Failure]]:
    """Yield each candidate with its fit, as the fits come."""
    jobs = []
    for candidate in candidates:
        if isinstance(plan := attempt(_plan, candidate, data, seed), Failure):
            yield candidate, plan
        else:
            jobs.append((candidate, plan))
    with progress(label, len(jobs)) as advance:
        for index, outcome in workers.run(fitting.fit, jobs):
            yield jobs[index][0], outcome
            advance(1)


def _plan(
    candidate: Candidate, data: Data, seed: int
) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
    """Return groups of cold starting points, groups of warm ones, and the bounds of the fit.

    The cold points depend only on the kernel's form, its given values and the seed. So a grown kernel gets
    all that it would get as a candidate, however that is spelled. The warm points use its parent's fit.
    """
    rng = np.random.default_rng([seed, xxhash.xxh3_64_intdigest(candidate.form.text.encode())])
    priors = Priors(candidate.kernel, data)
    trainable = [parameter for parameter in candidate.kernel.parameters() if parameter.requires_grad]
    slots = dict(zip(trainable, priors.space.slots, strict=True))
    slots_in_order = [slots[parameter] for parameter in candidate.form.parameters]

    at_any_peak, at_strongest_peak, anywhere = _draw(priors, slots_in_order, rng)
    anywhere[: _GROUP // 4, :-1] = priors.current[:-1].tolist()  # the values that the user gave it
    cold = [at_any_peak, at_strongest_peak, anywhere]
    if periods := [slot for slot in priors.likely if slot.name == "period_length"]:
        cold.append(_grid_at_strongest_peak(priors, periods))
    if candidate.parent_fit is None:
        return cold, [], priors.bounds()

    at_any_peak, _, anywhere = _draw(priors, slots_in_order, rng)
    warm = [at_any_peak, anywhere]
    for group in warm:
        _inherit(group, candidate.parent_fit, slots)
    return cold, warm, priors.bounds()


def _draw(priors: Priors, slots: list[Slot], rng: np.random.Generator) -> list[np.ndarray]:
    """Draw three groups from the priors, handing out the random numbers in the order of `slots`.

    In the first, periods lie at any peak of the periodogram. In the second they lie at the strongest, if
    there is one column. The third is left as drawn.
    """
    coordinates = np.arange(priors.space.size)
    order = np.concatenate([*(coordinates[slot.columns] for slot in slots), coordinates[-1:]])
    groups = [priors.at(rng.random((_GROUP, len(order)))[:, order.argsort()]) for _ in range(3)]
    for slot in slots:
        if slot not in priors.likely:
            continue
        table = np.array(priors.likely[slot].tolist())
        has_one_column = priors.inputs[slot].shape[1] == 1
        for group, rows in ((groups[0], len(table)), (groups[1], 1 if has_one_column else len(table))):
            chosen = table[rng.integers(rows, size=(_GROUP, table.shape[1])), np.arange(table.shape[1])]
            group[:, slot.columns] = np.where(np.isfinite(chosen), chosen, group[:, slot.columns])
    return groups


def _grid_at_strongest_peak(priors: Priors, periods: list[Slot]) -> np.ndarray:
    """Return a group that owes nothing to chance, with each period at the periodogram's strongest peak.

    The likeliest of a few random points often has a periodic part so flat that the fit then drops it. Here
    that part stays at the middle of its priors, and only the other lengthscales and the noise vary.
    """
    grid = np.array(list(itertools.product(_GRID_OF_LENGTHSCALES, _GRID_OF_NOISES)))
    quantiles = np.full((len(grid), priors.space.size), 0.5)
    quantiles[:, -1] = grid[:, 1]
    periodic_parts = [slot.owner for slot in periods]
    for slot in priors.space.slots:
        if slot.name == "lengthscale" and slot.owner not in periodic_parts:
            quantiles[:, slot.columns] = grid[:, :1]
    group = priors.at(quantiles)
    for slot in periods:
        peak = np.array(priors.likely[slot][0].tolist())
        group[:, slot.columns] = np.where(np.isfinite(peak), peak, group[:, slot.columns])
    return group


def _inherit(group: np.ndarray, parent_fit: ParentFit, slots: dict[nn.Parameter, Slot]) -> None:
    """Put the parent's fitted values in each point of a group, and its noise in half of them."""
    group[: _GROUP // 2, -1] = math.log(parent_fit.noise)
    for parameter, slot in slots.items():
        if parameter in parent_fit.values:
            fitted = slot.coordinates_of_raw(parent_fit.values[parameter])
            # A value that was rounded onto the edge of its constraint has no finite coordinate.
            group[:, slot.columns] = fitted.nan_to_num(0.0).clamp(-100, 100).tolist()
