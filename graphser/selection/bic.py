"""Ranks kernels by the Bayesian information criterion, and grows the best of them in a beam search.

Level 1 fits the user's candidates. Each further level takes the `beam` best kernels so far as parents,
combines each with every candidate by a sum or a product, and fits the children that are new. With a beam of
one, the search is greedy. A level that leaves the best kernels unchanged leaves no new children to the next.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpytorch.kernels import AdditiveKernel, Kernel, ProductKernel, ScaleKernel
from torch import nn

from graphser.selection.candidates import Candidate, ParentFit, amplitude_of, make_keys_distinct, working_copy
from graphser.selection.data import Data
from graphser.selection.fitting import fit_all
from graphser.selection.identity import factors_of, form_of, is_plain_scale, terms_of
from graphser.selection.journal import Journal
from graphser.selection.result import Ranked, make_entry
from graphser.selection.workers import Workers


class _Tried(NamedTuple):
    """A candidate, and the entry of the ranking that holds its fit or its failure."""

    candidate: Candidate
    entry: Ranked


def rank(
    candidates: list[Candidate],
    data: Data,
    depth: int,
    beam: int,
    seed: int,
    workers: Workers,
    journal: Journal,
) -> list[Ranked]:
    """Run the search, and return an entry for every kernel that it tried, best first."""
    tried = sorted(_fit_level(1, candidates, data, seed, workers, journal), key=_best_first)
    failed = {each.candidate.identity for each in tried if each.entry.error is not None}
    bases = [candidate.kernel for candidate in candidates if candidate.identity not in failed]
    if not bases:
        return [each.entry for each in tried]

    for level in range(2, depth + 1):
        children = _untried(_children(tried[:beam], bases, journal), tried)
        make_keys_distinct(children, taken=[each.entry.key for each in tried])
        tried += _fit_level(level, children, data, seed, workers, journal)
        tried.sort(key=_best_first)
    return _with_probabilities([each.entry for each in tried])


def _fit_level(
    level: int, candidates: list[Candidate], data: Data, seed: int, workers: Workers, journal: Journal
) -> Iterator[_Tried]:
    """Yield each candidate with its entry. Only those that the journal does not hold are fitted."""
    unfitted = []
    for candidate in candidates:
        if entry := journal.recall(candidate):
            yield _Tried(candidate, entry)
        else:
            unfitted.append(candidate)
    for candidate, outcome in fit_all(unfitted, data, seed, workers, label=f"Depth {level}"):
        entry = make_entry(candidate, outcome, data)
        journal.record(candidate, entry)
        yield _Tried(candidate, entry)


def _children(parents: list[_Tried], bases: list[Kernel], journal: Journal) -> Iterator[Candidate]:
    """Yield the children of each parent that could be fitted."""
    for parent, entry in parents:
        if entry.kernel is None:
            continue
        for child in grow(parent, entry.kernel, entry.noise, bases):
            # Release 1 kept a spare scale. Its stored searches resume with the fits that they hold.
            yield child if journal.holds(child) else _drop_spare_scale(child)


def _untried(children: Iterable[Candidate], tried: list[_Tried]) -> list[Candidate]:
    """Return the first child of each form that has not been tried."""
    seen = {each.candidate.form.text for each in tried}
    untried = []
    for child in children:
        if child.form.text not in seen:
            seen.add(child.form.text)
            untried.append(child)
    return untried


def _best_first(tried: _Tried) -> tuple[float, str]:
    """Sort by BIC. The key breaks a tie, so that the order in which fits came does not matter."""
    return tried.entry.bic, tried.entry.key


def _with_probabilities(ranking: list[Ranked]) -> list[Ranked]:
    """Give each entry a probability in proportion to `exp(-BIC / 2)`."""
    best_bic = ranking[0].bic
    odds = [math.exp((best_bic - entry.bic) / 2) for entry in ranking]
    total = sum(odds)
    return [dataclasses.replace(entry, probability=own / total) for entry, own in zip(ranking, odds)]


# Growing.


def grow(parent: Candidate, fitted: Kernel, noise: float, bases: list[Kernel]) -> Iterator[Candidate]:
    """Yield the parent plus each base, times each base, and with one of its terms times each base.

    A child is built from unfitted kernels, just as the user would give it. The values of the `fitted` parent
    and its `noise` go beside it, for warm starts.
    """
    # A fit from a repository may list its terms in another order than the parent does. Their forms agree.
    fitted_values = [parameter.detach() for parameter in form_of(working_copy(fitted)).parameters]

    def copy_parent() -> tuple[Kernel, ParentFit]:
        kernel = working_copy(parent.kernel)
        values = dict(zip(form_of(kernel).parameters, fitted_values, strict=True))
        return kernel, ParentFit(values, noise)

    term_count = len(terms_of(parent.kernel))
    for base in bases:
        kernel, parent_fit = copy_parent()
        yield Candidate(AdditiveKernel(*terms_of(kernel), *terms_of(working_copy(base))), parent_fit)

        kernel, parent_fit = copy_parent()
        yield Candidate(_multiply(kernel, base), parent_fit)

        if term_count > 1:
            for index in range(term_count):
                kernel, parent_fit = copy_parent()
                terms = terms_of(kernel)
                terms[index] = _multiply(terms[index], base)
                yield Candidate(AdditiveKernel(*terms), parent_fit)


def _multiply(kernel: Kernel, base: Kernel) -> Kernel:
    """Multiply a kernel by a copy of a base. The base's `ScaleKernel` goes, since one amplitude is enough."""
    factor = working_copy(base)
    if type(factor) is ScaleKernel:
        factor.base_kernel.active_dims = factor.active_dims  # the ScaleKernel's choice is the one in force
        factor = factor.base_kernel
    return ProductKernel(*factors_of(kernel), *factors_of(factor))


def _drop_spare_scale(child: Candidate) -> Candidate:
    """Take the parent's `ScaleKernel` out of a product whose new factor has an amplitude of its own.

    `Scale(RBF) * Linear` fits no better than `RBF * Linear`, but BIC would charge for its second amplitude.
    The child's kernel is changed in place, and the candidate that is returned has its new key.
    """
    assert child.parent_fit is not None
    inherited = child.parent_fit.values

    def has_new_amplitude(factor: Kernel) -> bool:
        amplitude = amplitude_of(factor)
        if amplitude is None:
            return False
        parameter = amplitude.read()
        return parameter.requires_grad and parameter not in inherited

    for term in terms_of(child.kernel):
        if type(term) is ProductKernel and any(map(has_new_amplitude, term.kernels)):
            factors = []
            for factor in term.kernels:
                is_spare = is_plain_scale(factor) and factor.raw_outputscale in inherited
                factors += factors_of(factor.base_kernel) if is_spare else [factor]
            term.kernels = nn.ModuleList(factors)
    return Candidate(child.kernel, child.parent_fit)
