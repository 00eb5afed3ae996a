"""Grow a fitted kernel into larger ones, by sums and products with the user's candidates."""

from collections.abc import Iterator

from gpytorch.kernels import AdditiveKernel, Kernel, ProductKernel, ScaleKernel
from torch import nn

from graphser.selection.identity import form_of, is_plain_scale, parts_of
from graphser.selection.structures import Candidate, ParentFit, amplitude_of, working_copy


def grown(parent: Candidate, fitted: Kernel, noise: float, bases: list[Kernel]) -> Iterator[Candidate]:
    """Yield the parent plus each base, times each base, and with one of its terms times each base.

    Each is built from unfitted kernels, just as the user would give it. The parent's fit goes beside it.
    """
    # A fit that a repository kept may list its terms in another order than the parent does.
    values = [parameter.detach() for parameter in form_of(working_copy(fitted)).parameters]

    def copy_parent() -> tuple[Kernel, ParentFit]:
        kernel = working_copy(parent.kernel)
        return kernel, ParentFit(dict(zip(form_of(kernel).parameters, values, strict=True)), noise)

    term_count = len(_terms(parent.kernel))
    for base in bases:
        kernel, parent_fit = copy_parent()
        yield Candidate(AdditiveKernel(*_terms(kernel), *_terms(working_copy(base))), parent_fit)

        kernel, parent_fit = copy_parent()
        yield Candidate(_times(kernel, base), parent_fit)

        for index in range(term_count if term_count > 1 else 0):
            kernel, parent_fit = copy_parent()
            terms = _terms(kernel)
            terms[index] = _times(terms[index], base)
            yield Candidate(AdditiveKernel(*terms), parent_fit)


def without_spare_scale(candidate: Candidate) -> Candidate:
    """Take the parent's `ScaleKernel` out of a product whose new factor has an amplitude of its own.

    `Scale(RBF) * Linear` fits no better than `RBF * Linear`, but BIC would charge for its second amplitude.
    The candidate's kernel is changed in place.
    """
    assert candidate.parent_fit is not None
    inherited = candidate.parent_fit.values

    def has_new_amplitude(factor: Kernel) -> bool:
        if (amplitude := amplitude_of(factor)) is None:
            return False
        parameter = getattr(*amplitude)
        return parameter.requires_grad and parameter not in inherited

    for term in _terms(candidate.kernel):
        if type(term) is ProductKernel and any(map(has_new_amplitude, term.kernels)):
            factors = []
            for factor in term.kernels:
                is_spare = is_plain_scale(factor) and factor.raw_outputscale in inherited
                factors += _factors(factor.base_kernel) if is_spare else [factor]
            term.kernels = nn.ModuleList(factors)
    return Candidate(candidate.kernel, candidate.parent_fit)


def _times(kernel: Kernel, base: Kernel) -> Kernel:
    """Multiply a kernel by a copy of a base. The base's `ScaleKernel` goes, since one amplitude is enough."""
    factor = working_copy(base)
    if type(factor) is ScaleKernel:
        factor.base_kernel.active_dims = factor.active_dims  # the ScaleKernel's choice is the one in force
        factor = factor.base_kernel
    return ProductKernel(*_factors(kernel), *_factors(factor))


def _terms(kernel: Kernel) -> list[Kernel]:
    return parts_of(kernel, AdditiveKernel)


def _factors(kernel: Kernel) -> list[Kernel]:
    return parts_of(kernel, ProductKernel)
