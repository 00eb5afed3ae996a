"""A search's results in a Repository, stored as they come and found again when it is repeated."""

import math
from typing import Any

import xxhash

from graphser import api
from graphser.repository import Repository
from graphser.selection import smc
from graphser.selection.data import Data
from graphser.selection.result import Ranked
from graphser.selection.structures import Candidate
from graphser.selection.workers import names_in

TAG = "select_kernel"


class Journal:
    """Without a repository it keeps nothing. `terms` are all else that the results depend on."""

    def __init__(self, repository: Repository | None, data: Data, method: str, *terms: Any) -> None:
        self._repository = repository
        self._device = data.device
        search = xxhash.xxh3_64_hexdigest(repr((data.digest(), method, terms)).encode())
        self._facts = {"method": method, "data": data.digest(), "search": search}
        self._unfinished = f"unfinished {method}@{search}"
        found = [] if repository is None else repository.find(metadata=self._facts)
        self._stored = {entry.metadata.get("candidate"): entry for entry in found}

    def recall(self, candidate: Candidate) -> Ranked | None:
        entry = self._stored.get(candidate.identity)
        if entry is None or self._repository is None:
            return None
        trust = names_in(candidate.kernel, api.dumps(candidate.kernel))
        kernel = self._repository.load(entry.key, version=entry.version, trust=trust, device=self._device)
        figures = {name: entry.metadata[name] for name in self._figures()}
        return Ranked(candidate.key, kernel, **figures)

    def record(self, candidate: Candidate, entry: Ranked) -> None:
        if self._repository is not None and math.isfinite(entry.bic):
            figures = {name: getattr(entry, name) for name in self._figures()}
            metadata = {**figures, **self._facts, "candidate": candidate.identity}
            self._repository.add(entry.kernel, tags=TAG, metadata=metadata)

    def population(self, names: list[str]) -> smc.Population | None:
        """Return the last generation of an interrupted sampler over these candidates."""
        if self._repository is None or self._unfinished not in self._repository:
            return None
        kept, generation, tolerance, models = self._repository[self._unfinished]
        particles = [smc.Particles(*model) for model in models]
        return smc.Population(generation, tolerance, particles) if kept == names else None

    def keep(self, names: list[str], population: smc.Population) -> None:
        if self._repository is not None:
            models = [list(model) for model in population.models]
            self._repository[self._unfinished] = [names, population.generation, population.tolerance, models]

    def finish(self) -> None:
        if self._repository is not None and self._unfinished in self._repository:
            del self._repository[self._unfinished]

    def _figures(self) -> list[str]:
        """A probability by BIC is left out: it changes with every kernel that is tried later."""
        return ["bic", "noise", "mean"] + ([] if self._facts["method"] == "bic" else ["probability"])
