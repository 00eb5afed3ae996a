"""A search's results in a Repository, stored as they come and found again when it is repeated."""

import math
from typing import Any

import xxhash
from gpytorch.kernels import Kernel

from graphser import api
from graphser.repository import Repository
from graphser.repository.entries import Entry
from graphser.selection import smc
from graphser.selection.data import Data
from graphser.selection.identity import identity_of, short_identity_of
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

    def holds(self, candidate: Candidate) -> bool:
        """Tell whether an earlier run of this search stored the candidate's fit."""
        return self._entry_of(candidate) is not None

    def recall(self, candidate: Candidate) -> Ranked | None:
        """Return the candidate's stored fit, if there is one, and see that its key leads to it."""
        entry = self._entry_of(candidate)
        if entry is None or self._repository is None:
            return None
        figures = {name: entry.metadata[name] for name in self._figures()}
        recalled = Ranked(candidate.key, self._load(entry, candidate), **figures)
        # Which of two clashing candidates has the suffix depends on their order, and release 1 gave none.
        newest = self._repository.versions(entry.key)[-1]
        is_hidden = newest.metadata.get("candidate") not in (None, entry.metadata["candidate"])
        if entry.key != candidate.key or is_hidden:
            self.record(candidate, recalled)
        return recalled

    def record(self, candidate: Candidate, entry: Ranked) -> None:
        if self._repository is not None and math.isfinite(entry.bic):
            figures = {name: getattr(entry, name) for name in self._figures()}
            metadata = {**figures, **self._facts, "candidate": candidate.identity}
            self._repository.add(entry.kernel, key=entry.key, tags=TAG, metadata=metadata)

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

    def _entry_of(self, candidate: Candidate) -> Entry | None:
        if candidate.identity in self._stored:
            return self._stored[candidate.identity]
        # Release 1 stored the short identity, which several kernels can share. The stored kernel decides.
        entry = self._stored.get(short_identity_of(candidate.kernel))
        if entry is not None and identity_of(self._load(entry, candidate)) == candidate.identity:
            return entry
        return None

    def _load(self, entry: Entry, candidate: Candidate) -> Kernel:
        assert self._repository is not None
        trust = names_in(candidate.kernel, api.dumps(candidate.kernel))
        return self._repository.load(entry, trust=trust, device=self._device)

    def _figures(self) -> list[str]:
        """A probability by BIC is left out: it changes with every kernel that is tried later."""
        return ["bic", "noise", "mean"] + ([] if self._facts["method"] == "bic" else ["probability"])
