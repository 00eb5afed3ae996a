"""Plan the fits of several candidates, and run them."""

import math
from collections.abc import Iterator

import numpy as np
import xxhash

from graphser._terminal import progress
from graphser.selection import fitting
from graphser.selection.data import Data
from graphser.selection.priors import Priors
from graphser.selection.structures import Candidate
from graphser.selection.workers import Failure, Workers, attempt

_GROUP = 24  # starting points, of which the likeliest is climbed from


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


def _plan(candidate: Candidate, data: Data, seed: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Return groups of starting points, and the bounds of the fit. They depend on no other candidate."""
    rng = np.random.default_rng([seed, xxhash.xxh3_64_intdigest(candidate.identity.encode())])
    priors = Priors(candidate.kernel, data)
    groups = [priors.at(rng.random((_GROUP, priors.space.size))) for _ in range(3)]
    for slot, values in priors.likely.items():
        table = np.array(values.tolist())
        for group, rows in ((groups[0], len(table)), (groups[1], 1 if data.x.shape[1] == 1 else len(table))):
            chosen = table[rng.integers(rows, size=(_GROUP, table.shape[1])), np.arange(table.shape[1])]
            group[:, slot.columns] = np.where(np.isfinite(chosen), chosen, group[:, slot.columns])
    current = np.array(priors.current.tolist())
    if candidate.added is None or candidate.noise is None:
        groups[2][: _GROUP // 4, :-1] = current[:-1]  # the values that the user gave it
    else:
        added = set(map(id, candidate.added.parameters()))
        trainable = [parameter for parameter in candidate.kernel.parameters() if parameter.requires_grad]
        for group in (groups[0], groups[2]):  # what is fitted already stays as it is
            group[: _GROUP // 2, -1] = math.log(candidate.noise)
            for slot, parameter in zip(priors.space.slots, trainable, strict=True):
                if id(parameter) not in added:
                    group[:, slot.columns] = current[slot.columns]
    return groups, priors.bounds()
