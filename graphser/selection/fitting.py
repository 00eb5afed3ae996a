"""Fits a kernel by maximum marginal likelihood, with L-BFGS from many starting points.

A *point* has a coordinate for each trainable value, and a last one for the noise (space.py). To *climb* is to
run L-BFGS from a point, which raises the likelihood and so lowers the loss.

The likelihood has many local maxima, above all in a period, and a climb from every point would be slow. So:

1. `plan_fit` draws a few groups of starting points. *Cold* groups come from the priors and the periodogram.
   A kernel that was grown from a fitted parent gets *warm* groups too, which hold the parent's values.
2. `fit` evaluates each group in a batch, and climbs a few steps from its likeliest point: a *trial*.
3. It climbs to the end from the best of those, and scores the result by BIC.

Planning happens in the caller's process and takes all the random numbers, so any executor gives the same fit.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from gpytorch.kernels import Kernel
from scipy import optimize
from torch import Tensor, nn

from graphser._terminal import progress
from graphser.selection import gaussian
from graphser.selection.candidates import Candidate, ParentFit
from graphser.selection.data import Data
from graphser.selection.periodogram import FREQUENCY, PERIOD, peak_coordinates
from graphser.selection.priors import Bounds, Priors
from graphser.selection.space import NOISE, Space, TrainableParameter, finite_coordinates, modules_with_inputs
from graphser.selection.workers import Failure, Job, Workers, attempt

_GROUP_SIZE = 24  # points
_GRID_OF_LENGTHSCALES = np.linspace(0.1, 0.9, 6)  # as quantiles of the priors
_GRID_OF_NOISES = np.linspace(0.3, 0.9, 4)
_WITHOUT_NOISE = slice(None, NOISE)  # the coordinates of the kernel itself
_TRIAL_STEPS = 12
_FINAL_STEPS = 100
_BATCH_ELEMENTS = 2**19  # of all the matrices in one batch


class Fit(NamedTuple):
    """The best point that was found in a kernel's `Space`, with its constant mean and its score."""

    point: np.ndarray
    mean: float
    bic: float


class Plan(NamedTuple):
    """Where a fit starts, and how far it may go. A group is an array with one point in each row."""

    cold_groups: list[np.ndarray]
    warm_groups: list[np.ndarray]
    bounds: Bounds


def fit_all(
    candidates: list[Candidate], data: Data, seed: int, workers: Workers, label: str
) -> Iterator[tuple[Candidate, Fit | Failure]]:
    """Yield each candidate with its fit, as the fits come. `label` is for the progress bar."""
    jobs = []
    for candidate in candidates:
        plan = attempt(plan_fit, candidate, data, seed)
        if isinstance(plan, Failure):
            yield candidate, plan
        else:
            jobs.append(Job(candidate, plan))
    with progress(label, len(jobs)) as advance:
        for index, outcome in workers.run(fit, jobs):
            yield jobs[index].candidate, outcome
            advance(1)


# Starting points.


class _Peaks(NamedTuple):
    """What the periodogram suggests for one period or frequency."""

    coordinates: np.ndarray  # one row for each peak, the strongest first
    is_of_one_column: bool  # of x; peaks of different columns have no order of strength


class _RandomGroups(NamedTuple):
    """Draws from the priors, which differ in where their periods and frequencies lie."""

    at_any_peak: np.ndarray
    at_strongest_peak: np.ndarray
    anywhere: np.ndarray


def plan_fit(candidate: Candidate, data: Data, seed: int) -> Plan:
    """Choose the starting points and the bounds of a fit.

    The cold points depend only on the kernel's form, its given values and the seed. So a grown kernel gets
    all that it would get as a candidate, however that is spelled.
    """
    rng = np.random.default_rng([seed, xxhash.xxh3_64_intdigest(candidate.form.text.encode())])
    priors = Priors(candidate.kernel, data)
    # The space works on a copy of the kernel. Map each of the candidate's parameters to its counterpart.
    originals = [parameter for parameter in candidate.kernel.parameters() if parameter.requires_grad]
    counterparts = dict(zip(originals, priors.space.parameters, strict=True))
    in_order_of_form = [counterparts[original] for original in candidate.form.parameters]
    peaks = _find_peaks(priors.space, data)

    cold = _draw_groups(priors, in_order_of_form, peaks, rng)
    # The user may know best: a quarter of one group starts at the kernel's own values, with a random noise.
    cold.anywhere[: _GROUP_SIZE // 4, _WITHOUT_NOISE] = priors.given[_WITHOUT_NOISE].tolist()
    cold_groups = list(cold)
    if any(parameter.name == PERIOD for parameter in peaks):
        cold_groups.append(_grid_at_strongest_peak(priors, peaks))

    warm_groups = []
    if candidate.parent_fit is not None:
        warm = _draw_groups(priors, in_order_of_form, peaks, rng)
        warm_groups = [warm.at_any_peak, warm.anywhere]
        for group in warm_groups:
            _put_parent_values(group, candidate.parent_fit, counterparts)
    return Plan(cold_groups, warm_groups, priors.bounds())


def _find_peaks(space: Space, data: Data) -> dict[TrainableParameter, _Peaks]:
    """Return the peaks for each period and frequency, in the columns of x that its kernel sees."""
    inputs = dict(modules_with_inputs(space.kernel, data.x))
    peaks = {}
    for parameter in space.parameters:
        if parameter.name in (PERIOD, FREQUENCY):
            x = inputs[parameter.owner]
            coordinates = peak_coordinates(parameter, x, data.y)
            peaks[parameter] = _Peaks(coordinates, is_of_one_column=x.shape[1] == 1)
    return peaks


def _draw_groups(
    priors: Priors,
    parameters: list[TrainableParameter],
    peaks: dict[TrainableParameter, _Peaks],
    rng: np.random.Generator,
) -> _RandomGroups:
    """Draw three groups from the priors. The random numbers are handed out in the order of `parameters`."""
    indices = np.arange(priors.space.size)
    # For each random number of a row, the coordinate that gets it. The noise gets the last.
    order = np.concatenate([*(indices[parameter.indices] for parameter in parameters), indices[NOISE:]])

    def draw() -> np.ndarray:
        quantiles = np.empty((_GROUP_SIZE, len(order)))
        quantiles[:, order] = rng.random(quantiles.shape)
        return priors.points_at(quantiles)

    def move_to_peaks(group: np.ndarray, parameter: TrainableParameter, choices: np.ndarray) -> None:
        """Choose a peak for each element of the parameter, in each point."""
        peak_count, elements = choices.shape
        rows = rng.integers(peak_count, size=(_GROUP_SIZE, elements))
        _put_where_finite(group, parameter, choices[rows, np.arange(elements)])

    groups = _RandomGroups(at_any_peak=draw(), at_strongest_peak=draw(), anywhere=draw())
    for parameter in parameters:
        if parameter in peaks:
            every_peak = peaks[parameter].coordinates
            strongest = every_peak[:1] if peaks[parameter].is_of_one_column else every_peak
            move_to_peaks(groups.at_any_peak, parameter, every_peak)
            move_to_peaks(groups.at_strongest_peak, parameter, strongest)
    return groups


def _grid_at_strongest_peak(priors: Priors, peaks: dict[TrainableParameter, _Peaks]) -> np.ndarray:
    """Return a group on a fixed grid, with each period at the periodogram's strongest peak.

    The likeliest of a few random points often has a periodic part so flat that the fit then drops it. Here
    that part stays at the median of its priors, and only the other lengthscales and the noise vary.
    """
    periods = [parameter for parameter in peaks if parameter.name == PERIOD]
    periodic_parts = {period.owner for period in periods}
    lengthscales, noises = np.array(list(itertools.product(_GRID_OF_LENGTHSCALES, _GRID_OF_NOISES))).T

    quantiles = np.full((len(noises), priors.space.size), 0.5)
    quantiles[:, NOISE] = noises
    for parameter in priors.space.parameters:
        if parameter.name == "lengthscale" and parameter.owner not in periodic_parts:
            quantiles[:, parameter.indices] = lengthscales[:, None]
    group = priors.points_at(quantiles)
    for period in periods:
        _put_where_finite(group, period, peaks[period].coordinates[0])
    return group


def _put_where_finite(group: np.ndarray, parameter: TrainableParameter, coordinates: np.ndarray) -> None:
    """Set a parameter's coordinates in a group, except where a peak is missing or breaks the constraint."""
    drawn = group[:, parameter.indices]
    group[:, parameter.indices] = np.where(np.isfinite(coordinates), coordinates, drawn)


def _put_parent_values(
    group: np.ndarray, parent_fit: ParentFit, counterparts: dict[nn.Parameter, TrainableParameter]
) -> None:
    """Put the parent's fitted values in each point of a group, and its noise in half of them."""
    group[: _GROUP_SIZE // 2, NOISE] = math.log(parent_fit.noise)
    for original, parameter in counterparts.items():
        if original in parent_fit.values:
            fitted = parameter.coordinates_of_raw(parent_fit.values[original])
            group[:, parameter.indices] = finite_coordinates(fitted).tolist()


# Climbing.


class _BestPoint(NamedTuple):
    """The best point of a climb. The loss is infinite if it met no usable one."""

    loss: float
    point: np.ndarray


def fit(kernel: Kernel, data: Data, plan: Plan) -> Fit:
    """Climb a little from the likeliest point of each group, and then all the way from the best of those."""
    space = Space(kernel)
    from_cold = _best_trial(space, data, plan.cold_groups, plan.bounds)
    from_warm = _best_trial(space, data, plan.warm_groups, plan.bounds)
    # The cold trial always goes on. The warm one began at its parent's fit, so it often leads at first and
    # then gains no more: it goes on only if it leads.
    finalists = [from_cold] if from_cold.loss < math.inf else []
    if from_warm.loss < from_cold.loss:
        finalists.append(from_warm)
    if not finalists:
        raise FloatingPointError("its matrix is not finite and positive definite at any starting point")
    ends = [_climb(space, data, trial.point, plan.bounds, _FINAL_STEPS) for trial in finalists]
    best = min(ends, key=lambda end: end.loss)
    return _score(space, data, best.point)


@torch.no_grad()
def losses_at(
    space: Space, data: Data, points: np.ndarray, loss: Callable[[gaussian.Solution, Tensor], Tensor]
) -> np.ndarray:
    """Evaluate one of the losses in `gaussian` at many points, in batches of a bounded size."""
    batch_size = max(1, _BATCH_ELEMENTS // (len(data.x) * data.x.numel()))
    losses = []
    for batch in torch.tensor(points).split(batch_size):
        solution = gaussian.solve(space.covariances(batch, data.x), data.y)
        losses += loss(solution, data.y).tolist()
    return np.array(losses)


def _best_trial(space: Space, data: Data, groups: list[np.ndarray], bounds: Bounds) -> _BestPoint:
    """Climb a few steps from the likeliest point of each group, and return the best result."""
    trials = []
    for group in groups:
        points = group.clip(bounds.lower, bounds.upper)
        losses = losses_at(space, data, points, gaussian.negative_log_likelihood)
        if np.isfinite(losses.min()):
            trials.append(_climb(space, data, points[losses.argmin()], bounds, _TRIAL_STEPS))
    return min(trials, key=lambda trial: trial.loss, default=_BestPoint(math.inf, bounds.lower))


def _climb(space: Space, data: Data, start: np.ndarray, bounds: Bounds, steps: int) -> _BestPoint:
    """Run L-BFGS, and return the lowest loss that it met, and where.

    The optimizer sees the offset from `start`, measured in each coordinate's own step size.
    """
    best = _BestPoint(math.inf, start)
    step_sizes = _step_sizes(space, data, start)
    # Scaling y adds a constant to the loss. Take that off, since L-BFGS stops by the loss's relative change.
    baseline = math.log(data.y.std())

    def objective(offset: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        point = (start + step_sizes * offset).clip(bounds.lower, bounds.upper)
        loss, gradient = _loss_and_gradient(space, data, point)
        if not (math.isfinite(loss) and np.isfinite(gradient).all()):
            # L-BFGS gives up at NaN or infinity. A finite loss above the best makes it step back instead.
            worse = best.loss - baseline + 1 if best.loss < math.inf else 0
            return worse, np.zeros_like(point)
        if loss < best.loss:
            best = _BestPoint(loss, point)
        return loss - baseline, gradient * step_sizes

    optimize.minimize(
        objective,
        np.zeros_like(start),
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds((bounds.lower - start) / step_sizes, (bounds.upper - start) / step_sizes),
        options={"maxiter": steps, "maxfun": 3 * steps, "ftol": 1e-7, "gtol": 1e-4, "maxcor": 20},
    )
    return best


def _step_sizes(space: Space, data: Data, point: np.ndarray) -> np.ndarray:
    """Return a step size for each coordinate: 1, except in a period or frequency.

    There it shrinks with the number of cycles in the data, or a step would leap over the narrow peak.
    """
    step_sizes = np.ones_like(point)
    inputs = dict(modules_with_inputs(space.kernel, data.x))
    for parameter in space.parameters:
        if parameter.name in (PERIOD, FREQUENCY) and parameter.upper_bound is None:
            x = inputs[parameter.owner]
            span = (x.amax(0) - x.amin(0)).max().item() or 1.0  # a column may be constant
            logarithm = point[parameter.indices]
            period = np.exp(logarithm if parameter.name == PERIOD else -logarithm)
            step_sizes[parameter.indices] = np.clip(period / span / 10, 1e-4, 1)
    return step_sizes


@torch.enable_grad()
def _loss_and_gradient(space: Space, data: Data, coordinates: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the loss at a point, and its gradient.

    The loss is the negative of GPyTorch's `ExactMarginalLogLikelihood`: per observation, and with the
    kernel's own priors. The default priors of `priors.py` have no part in it.
    """
    point = torch.tensor(coordinates, requires_grad=True)
    covariance = space.covariance(point, data.x)
    solution = gaussian.solve(covariance.detach(), data.y)
    penalty = torch.zeros((), dtype=torch.float64)
    for _, module, prior, closure, _ in space.kernel.named_priors():
        penalty = penalty - prior.log_prob(closure(module)).sum()
    loss = gaussian.negative_log_likelihood(solution, data.y) + penalty
    # The loss's gradient with respect to the matrix is known in closed form. So by the chain rule this sum
    # has the gradient of the loss, and autograd need not go back through the Cholesky factor.
    surrogate = (covariance * gaussian.likelihood_gradient(solution)).sum() + penalty
    (gradient,) = torch.autograd.grad(surrogate, point)
    return loss.item() / len(data.y), np.array(gradient.tolist()) / len(data.y)


@torch.no_grad()
def _score(space: Space, data: Data, point: np.ndarray) -> Fit:
    """Estimate the constant mean at a point, and compute the BIC there."""
    solution = gaussian.solve(space.covariance(torch.tensor(point), data.x), data.y)
    deviance = 2 * gaussian.negative_log_likelihood(solution, data.y).item()
    fitted_values = space.size + 1  # the coordinates and the mean
    return Fit(point, solution.mean.item(), bic=deviance + fitted_values * math.log(len(data.y)))
