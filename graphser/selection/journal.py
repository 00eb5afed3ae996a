"""Stores a search's results in a repository as they come, and finds them again when the search is repeated.

A fit is stored under its kernel's key, for the user to load. The search itself finds it again by two items of
its metadata: "search", a hash of all that the results depend on, and "candidate", the kernel's identity (see
identity.py). The last generation of the ABC-SMC sampler has a key of its own.

In this file, `stored` is a repository's `Entry`, and `fit` is a `Ranked`: a fitted kernel with its scores.
"""

import math
from typing import Any

import xxhash
from gpytorch.kernels import Kernel

from graphser.repository import Repository
from graphser.repository.entries import Entry
from graphser.selection import smc
from graphser.selection.candidates import Candidate
from graphser.selection.data import Data
from graphser.selection.identity import identity_of, release_1_identity_of
from graphser.selection.result import Ranked
from graphser.selection.workers import save_kernel

_TAG = "select_kernel"


class Journal:
    """The stored results of one search. Without a repository it records and recalls nothing.

    `depends_on` is all that decides the results beside the data and the method, such as the seed. Its `repr`
    goes into the stored hash, so a change in that makes searches start again.
    """

    def __init__(
        self, repository: Repository | None, data: Data, method: str, depends_on: tuple[Any, ...]
    ) -> None:
        self._repository = repository
        self._device = data.device
        search = xxhash.xxh3_64_hexdigest(repr((data.digest(), method, depends_on)).encode())
        self._search_metadata = {"method": method, "data": data.digest(), "search": search}
        self._population_key = f"unfinished {method}@{search}"
        # The fields of `Ranked` to store. BIC's probabilities are left out: each further kernel changes them.
        self._score_names = ["bic", "noise", "mean"]
        if method != "bic":
            self._score_names.append("probability")
        found = [] if repository is None else repository.find(metadata=self._search_metadata)
        self._by_identity = {stored.metadata.get("candidate"): stored for stored in found}

    # Fits.

    def holds(self, candidate: Candidate) -> bool:
        """Tell whether an earlier run of this search stored the candidate's fit."""
        return self._find(candidate) is not None

    def recall(self, candidate: Candidate) -> Ranked | None:
        """Return the candidate's stored fit, if there is one.

        The fit is stored again if `repository[candidate.key]` would give another kernel. That happens where
        candidates share an automatic key: the suffixes `-2`, `-3` follow their order, which may have changed,
        and release 1 stored them all under the one key.
        """
        stored = self._find(candidate)
        if stored is None:
            return None
        scores = {name: stored.metadata[name] for name in self._score_names}
        fit = Ranked(candidate.key, self._load_kernel(stored, candidate), **scores)
        if stored.key != candidate.key or self._is_behind_another_candidate(stored):
            self.record(candidate, fit)
        return fit

    def record(self, candidate: Candidate, fit: Ranked) -> None:
        """Store a candidate's fit. A failure is not stored, so the next run tries it again."""
        if self._repository is None or not math.isfinite(fit.bic):
            return
        scores = {name: getattr(fit, name) for name in self._score_names}
        metadata = {**scores, **self._search_metadata, "candidate": candidate.identity}
        self._repository.add(fit.kernel, key=fit.key, tags=_TAG, metadata=metadata)

    def _find(self, candidate: Candidate) -> Entry | None:
        """Return the version that holds the candidate's fit from an earlier run of this search."""
        if candidate.identity in self._by_identity:
            return self._by_identity[candidate.identity]
        # Several kernels can share the identity that release 1 stored, so look at the stored kernel itself.
        stored = self._by_identity.get(release_1_identity_of(candidate.kernel))
        if stored is not None and identity_of(self._load_kernel(stored, candidate)) == candidate.identity:
            return stored
        return None

    def _is_behind_another_candidate(self, stored: Entry) -> bool:
        """Tell whether the newest version of a fit's key is the fit of another candidate."""
        assert self._repository is not None
        newest = self._repository.versions(stored.key)[-1]
        return newest.metadata.get("candidate") not in (None, stored.metadata["candidate"])

    def _load_kernel(self, stored: Entry, candidate: Candidate) -> Kernel:
        """Load a fitted kernel, with the trust that its candidate would need."""
        assert self._repository is not None
        return self._repository.load(stored, trust=save_kernel(candidate.kernel).trust, device=self._device)

    # The sampler's last generation.

    def recall_population(self, identities: list[str]) -> smc.Population | None:
        """Return the last generation of an interrupted sampler, if that had just these candidates."""
        if self._repository is None or self._population_key not in self._repository:
            return None
        stored_identities, generation, tolerance, models = self._repository[self._population_key]
        if stored_identities != identities:
            return None
        return smc.Population(generation, tolerance, [smc.Particles(*model) for model in models])

    def record_population(self, identities: list[str], population: smc.Population) -> None:
        """Store a generation. It goes as plain lists, which load with no trust."""
        if self._repository is None:
            return
        models = [list(model) for model in population.models]
        state = [identities, population.generation, population.tolerance, models]
        self._repository[self._population_key] = state

    def delete_population(self) -> None:
        """Delete the stored generations, once the sampler has finished."""
        if self._repository is not None and self._population_key in self._repository:
            del self._repository[self._population_key]
