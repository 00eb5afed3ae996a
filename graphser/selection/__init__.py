"""Choose a Gaussian-process kernel for data, by BIC or by approximate Bayesian computation."""

from graphser.selection.search import select_kernel

__all__ = ["select_kernel"]
