"""Computes with an exact Gaussian process whose constant mean is estimated from the data.

`solve` factorises the covariance matrix K of the noisy observations, and the losses work on its result. They
take a batch of matrices too, and give infinity for one that is not positive definite.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Solution(NamedTuple):
    """What the losses need of a covariance matrix K and the outputs y."""

    cholesky: Tensor
    mean: Tensor
    weights: Tensor  # K⁻¹ (y - mean)
    weights_of_ones: Tensor  # K⁻¹ 1
    failed: Tensor  # whether K is not positive definite, in which case the other fields mean nothing


class Prediction(NamedTuple):
    """The distribution of a new observation at each of some inputs."""

    mean: Tensor
    variance: Tensor


def solve(covariance: Tensor, y: Tensor) -> Solution:
    """Factorise the covariance, and estimate the mean by generalised least squares."""
    cholesky, status = torch.linalg.cholesky_ex(covariance)
    failed = (status != 0) | ~_diagonal(cholesky).isfinite().all(-1)
    if failed.any():  # the rest of the batch goes on
        cholesky = torch.where(failed[..., None, None], torch.eye(len(y), dtype=y.dtype), cholesky)
    right_sides = torch.stack([y - y.mean(), torch.ones_like(y)], -1)
    weights_of_y, weights_of_ones = torch.cholesky_solve(right_sides, cholesky).unbind(-1)
    shift = weights_of_y.sum(-1) / weights_of_ones.sum(-1)  # from the plain mean to the estimate
    weights = weights_of_y - shift[..., None] * weights_of_ones
    return Solution(cholesky, y.mean() + shift, weights, weights_of_ones, failed)


def negative_log_likelihood(solution: Solution, y: Tensor) -> Tensor:
    """Return the negative logarithm of the marginal likelihood of y."""
    misfit = ((y - solution.mean[..., None]) * solution.weights).sum(-1)
    half_log_determinant = _diagonal(solution.cholesky).log().sum(-1)
    loss = misfit / 2 + half_log_determinant + len(y) / 2 * math.log(2 * math.pi)
    return _infinite_where_failed(loss, solution)


def likelihood_gradient(solution: Solution) -> Tensor:
    """Return the derivative of the negative log likelihood with respect to one covariance matrix."""
    return (torch.cholesky_inverse(solution.cholesky) - solution.weights.outer(solution.weights)) / 2


def leave_one_out_error(solution: Solution, y: Tensor) -> Tensor:
    """Return the RMS error of predicting each y from the others, over the standard deviation of y.

    Nothing is refitted: each error is a weight over a diagonal element of K⁻¹. A correction to that diagonal
    has the mean estimated without the point too.
    """
    identity = torch.eye(len(y), dtype=y.dtype)
    inverse_cholesky = torch.linalg.solve_triangular(solution.cholesky, identity, upper=False)
    diagonal_of_inverse = inverse_cholesky.square().sum(-2)
    correction = solution.weights_of_ones.square() / solution.weights_of_ones.sum(-1, keepdim=True)
    errors = solution.weights / (diagonal_of_inverse - correction)
    return _infinite_where_failed(errors.square().mean(-1).sqrt() / y.std(), solution)


def predict(joint: Tensor, noise: float, y: Tensor) -> Prediction:
    """Predict new observations. `joint` is the kernel's matrix on the inputs of y and then the new inputs."""
    old = slice(None, len(y))
    new = slice(len(y), None)
    solution = solve(joint[old, old] + noise * torch.eye(len(y), dtype=y.dtype), y)
    mean = solution.mean + joint[new, old] @ solution.weights
    explained = torch.linalg.solve_triangular(solution.cholesky, joint[old, new], upper=False).square().sum(0)
    variance = (joint.diagonal()[new] - explained).clamp(min=0) + noise
    return Prediction(mean, variance)


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)


def _infinite_where_failed(loss: Tensor, solution: Solution) -> Tensor:
    return torch.where(solution.failed | ~loss.isfinite(), torch.inf, loss)
