"""The work that an executor may do: score many points of a kernel's Space, or climb to the best one."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.kernels import Kernel
from scipy import optimize
from torch import Tensor

from graphser.selection import gaussian, scales
from graphser.selection.data import Data
from graphser.selection.space import Space

_BATCH_ELEMENTS = 2**19  # of all the matrices in one batch
_TRIAL_STEPS, _FINAL_STEPS = 12, 100


class Fit(NamedTuple):
    point: np.ndarray
    mean: float
    bic: float


class _Reached(NamedTuple):
    loss: float
    point: np.ndarray


def errors(kernel: Kernel, data: Data, points: np.ndarray) -> np.ndarray:
    """Return the normalised leave-one-out error at each point."""
    return _losses(Space(kernel), data, points, gaussian.leave_one_out_error)


def fit(
    kernel: Kernel, data: Data, cold: list[np.ndarray], warm: list[np.ndarray], bounds: np.ndarray
) -> Fit:
    """Climb a little from the likeliest point of each group, then all the way from the best of those.

    The best cold start is followed to the end even if a warm one leads. A warm start begins at its parent's
    fit, so it often leads early and then stays there.
    """
    space = Space(kernel)
    from_cold = _best_trial(space, data, cold, bounds)
    from_warm = _best_trial(space, data, warm, bounds)
    trials = [from_cold, from_warm] if from_warm.loss < from_cold.loss else [from_cold]
    ends = [
        _climb(space, data, trial.point, bounds, _FINAL_STEPS) for trial in trials if trial.loss < math.inf
    ]
    if not ends:
        raise FloatingPointError("its matrix is not finite and positive definite at any starting point")
    point = min(ends, key=lambda end: end.loss).point
    with torch.no_grad():
        solved = gaussian.solve(space.covariance(torch.tensor(point), data.x), data.y)
    misfit = 2 * gaussian.negative_log_likelihood(solved, data.y).item()
    return Fit(point, solved.mean.item(), misfit + (space.size + 1) * math.log(len(data.y)))


def bic_of_noise(data: Data) -> float:
    """Return the BIC of a constant mean and Gaussian noise, with no kernel."""
    count = len(data.y)
    variance = data.y.var(correction=0).item()
    return count * (math.log(2 * math.pi * variance) + 1) + 2 * math.log(count)


def _best_trial(space: Space, data: Data, groups: list[np.ndarray], bounds: np.ndarray) -> _Reached:
    """Climb a little from the likeliest point of each group. The loss is infinite if none is usable."""
    trials = []
    for group in groups:
        points = group.clip(*bounds)
        losses = _losses(space, data, points, gaussian.negative_log_likelihood)
        if np.isfinite(losses.min()):
            trials.append(_climb(space, data, points[losses.argmin()], bounds, _TRIAL_STEPS))
    return min(trials, key=lambda trial: trial.loss, default=_Reached(math.inf, bounds[0]))


@torch.no_grad()
def _losses(
    space: Space, data: Data, points: np.ndarray, loss: Callable[[gaussian.Solved, Tensor], Tensor]
) -> np.ndarray:
    batches = torch.tensor(points).split(max(1, _BATCH_ELEMENTS // (len(data.x) * data.x.numel())))
    losses = [loss(gaussian.solve(space.covariances(batch, data.x), data.y), data.y) for batch in batches]
    return np.array(torch.cat(losses).tolist())


def _climb(space: Space, data: Data, start: np.ndarray, bounds: np.ndarray, steps: int) -> _Reached:
    """Run L-BFGS, and return the lowest loss that it met, and where."""
    best = _Reached(math.inf, start)
    stride = _strides(space, data, start)

    def objective(offset: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        point = (start + stride * offset).clip(*bounds)
        loss, gradient = _loss_and_gradient(space, data, point)
        if not (math.isfinite(loss) and np.isfinite(gradient).all()):
            return (best.loss - origin + 1 if best.loss < math.inf else 0), np.zeros_like(point)  # turn back
        if loss < best.loss:
            best = _Reached(loss, point)
        return loss - origin, gradient * stride

    origin = math.log(data.y.std())  # taken off, so that stopping does not depend on the units of y
    box = optimize.Bounds(*((bounds - start) / stride))
    options = {"maxiter": steps, "maxfun": 3 * steps, "ftol": 1e-7, "gtol": 1e-4, "maxcor": 20}
    optimize.minimize(
        objective, np.zeros_like(start), jac=True, method="L-BFGS-B", bounds=box, options=options
    )
    return best


@torch.enable_grad()
def _loss_and_gradient(space: Space, data: Data, at: np.ndarray) -> tuple[float, np.ndarray]:
    """The loss is that of GPyTorch's ExactMarginalLogLikelihood: per point, with the kernel's priors."""
    point = torch.tensor(at, requires_grad=True)
    covariance = space.covariance(point, data.x)
    solved = gaussian.solve(covariance.detach(), data.y)
    penalty = torch.zeros((), dtype=torch.float64)
    for _, module, prior, closure, _ in space.kernel.named_priors():
        penalty = penalty - prior.log_prob(closure(module)).sum()
    (gradient,) = torch.autograd.grad(
        (covariance * gaussian.likelihood_gradient(solved)).sum() + penalty, point
    )
    loss = gaussian.negative_log_likelihood(solved, data.y) + penalty
    return loss.item() / len(data.y), np.array(gradient.tolist()) / len(data.y)


def _strides(space: Space, data: Data, point: np.ndarray) -> np.ndarray:
    """Shorten the steps in a period by the number of its cycles, or they would leap over its narrow peak."""
    stride = np.ones_like(point)
    inputs = dict(scales.inputs_of(space.kernel, data.x))
    for slot in space.slots:
        if slot.name in ("period_length", "mixture_means") and slot.limits[1] is None:
            x = inputs[slot.owner]
            span = (x.amax(0) - x.amin(0)).max().item() or 1.0  # a column may be constant
            sign = 1 if slot.name == "period_length" else -1
            stride[slot.columns] = np.clip(np.exp(sign * point[slot.columns]) / span / 10, 1e-4, 1)
    return stride
