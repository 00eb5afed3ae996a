"""The algebra of an exact Gaussian process whose constant mean is estimated from the data.

Each function takes the covariance matrix of the noisy observations. Those that return a loss also
take a batch of matrices, and give infinity for one that is not positive definite.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Solved(NamedTuple):
    factor: Tensor  # Cholesky's
    mean: Tensor
    weights: Tensor  # the inverse of the covariance, times y less the mean
    of_ones: Tensor  # the same inverse, times a vector of ones
    failed: Tensor


def solve(covariance: Tensor, y: Tensor) -> Solved:
    factor, status = torch.linalg.cholesky_ex(covariance)
    failed = (status != 0) | ~factor.diagonal(dim1=-2, dim2=-1).isfinite().all(-1)
    if failed.any():
        factor = torch.where(failed[..., None, None], torch.eye(len(y), dtype=y.dtype), factor)
    sides = torch.stack([y - y.mean(), torch.ones_like(y)], -1)
    of_y, of_ones = torch.cholesky_solve(sides, factor).unbind(-1)
    shift = of_y.sum(-1) / of_ones.sum(-1)
    return Solved(factor, y.mean() + shift, of_y - shift[..., None] * of_ones, of_ones, failed)


def negative_log_likelihood(solved: Solved, y: Tensor) -> Tensor:
    misfit = ((y - solved.mean[..., None]) * solved.weights).sum(-1)
    volume = solved.factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    return _unless_failed(misfit / 2 + volume + len(y) / 2 * math.log(2 * math.pi), solved)


def likelihood_gradient(solved: Solved) -> Tensor:
    """Return the derivative of the negative log likelihood with respect to the covariance matrix."""
    return (torch.cholesky_inverse(solved.factor) - solved.weights.outer(solved.weights)) / 2


def leave_one_out_error(solved: Solved, y: Tensor) -> Tensor:
    """Return the RMS error of predicting each y from the others, over the standard deviation of y."""
    inverse = torch.linalg.solve_triangular(solved.factor, torch.eye(len(y), dtype=y.dtype), upper=False)
    precision = inverse.square().sum(-2) - solved.of_ones.square() / solved.of_ones.sum(-1, keepdim=True)
    return _unless_failed((solved.weights / precision).square().mean(-1).sqrt() / y.std(), solved)


def posterior(joint: Tensor, noise: float, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of new observations, given the kernel's matrix on old, then new, x."""
    seen = len(y)
    solved = solve(joint[:seen, :seen] + noise * torch.eye(seen, dtype=y.dtype), y)
    explained = torch.linalg.solve_triangular(solved.factor, joint[:seen, seen:], upper=False)
    variance = (joint.diagonal()[seen:] - explained.square().sum(0)).clamp(min=0) + noise
    return solved.mean + joint[seen:, :seen] @ solved.weights, variance


def _unless_failed(loss: Tensor, solved: Solved) -> Tensor:
    return torch.where(solved.failed | ~loss.isfinite(), torch.inf, loss)
