"""Gives each coordinate of a kernel's `Space` a prior: the kernel's own, or a default scaled to the data.

Each prior is held as a table of its inverse distribution function. Drawing is then the same for every prior,
whatever constraint cuts it short: choose quantiles uniformly in the unit cube, and look the point up.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.kernels import Kernel, PeriodicKernel
from gpytorch.priors import Prior
from torch import Tensor, nn

from graphser.selection.candidates import amplitude_of, fixed_randomness
from graphser.selection.data import Data
from graphser.selection.periodogram import FREQUENCY, PERIOD, period_length
from graphser.selection.space import (
    NOISE,
    Space,
    TrainableParameter,
    dense_forward,
    finite_coordinates,
    modules_with_inputs,
)

_QUANTILES = torch.linspace(0, 1, 513, dtype=torch.float64)  # one for each row of the table
_MEDIAN_ROW = len(_QUANTILES) // 2

# The defaults are uniform in the coordinates, which for a positive value means log-uniform.
_HALF_WIDTH = 3  # around the given value, if the data says nothing of the parameter
_AMPLITUDE_HALF_WIDTH = math.log(100)
_INTERVAL_HALF_WIDTH = 4  # from 2% to 98% of the way across an `Interval` constraint
_LEAST_NOISE = 1e-4  # as a share of the variance of y
_LEEWAY = 12.0  # how far beyond its prior's range a fit may take a coordinate

# A kernel's own prior is tabulated from draws.
_DRAWS = 20_000
_FEWEST_USABLE_DRAWS = 20
_GRID = torch.linspace(-30, 30, 6001, dtype=torch.float64)  # of coordinates
_GRID_ERROR = 1e-4  # more than interpolating on the grid can put a draw outside its prior's support


class Bounds(NamedTuple):
    """The lowest and highest value that a fit may give each coordinate."""

    lower: np.ndarray
    upper: np.ndarray


class _OwnPrior(NamedTuple):
    """A prior of the kernel's, as GPyTorch's `named_priors` lists it. It is on `closure(module)`."""

    name: str
    module: nn.Module
    distribution: Prior
    closure: Callable[[nn.Module], Tensor]
    setting_closure: object


class _Range(NamedTuple):
    low: Tensor
    high: Tensor


class Priors:
    """The priors of one kernel for one data set. The coordinates are independent of each other.

    Attributes:
        space: The kernel's space.
        given: The point with the values that the user gave the kernel.
        undrawable: The names of the kernel's own priors that could not be tabulated.
    """

    def __init__(self, kernel: Kernel, data: Data) -> None:
        self.space = Space(kernel)
        self.undrawable: list[str] = []
        self._with_own_prior: set[TrainableParameter] = set()
        self._with_bounded_prior: set[TrainableParameter] = set()
        self._shortest_periods: dict[TrainableParameter, Tensor] = {}

        log_variance = math.log(data.y.var())
        given = [parameter.coordinates_of_raw(parameter.raw.detach()) for parameter in self.space.parameters]
        self.given = finite_coordinates(torch.cat([*given, torch.tensor([log_variance - 3])]))

        # The table has a row for each quantile, and a column for each coordinate. It starts with the
        # vaguest defaults, and each later step overwrites the columns of which it knows more.
        self._table = _uniform_around(self.given, _HALF_WIDTH)
        self._table[:, NOISE] = log_variance + math.log(_LEAST_NOISE) * (1 - _QUANTILES)
        for prior in self.space.kernel.named_priors():
            self._use_own_prior(_OwnPrior(*prior))
        self._scale_to_data(data)

    def points_at(self, quantiles: np.ndarray) -> np.ndarray:
        """Return the point for each row of quantiles."""
        pairs = zip(quantiles.T, self._table.T)
        return np.column_stack([np.interp(wanted, _QUANTILES, column) for wanted, column in pairs])

    def quantiles_of(self, point: np.ndarray) -> np.ndarray:
        """Return the quantiles at which a point lies."""
        pairs = zip(point, self._table.T)
        return np.array([np.interp(coordinate, column, _QUANTILES) for coordinate, column in pairs])

    def bounds(self) -> Bounds:
        """Return the bounds of a fit. They are far wider than the priors, unless a prior forbids that."""
        lowest, highest = self._table[0], self._table[-1]
        lower = lowest - _LEEWAY
        upper = highest + _LEEWAY
        for parameter in self._with_bounded_prior:
            middle = self._table[_MEDIAN_ROW, parameter.indices]
            lower[parameter.indices] = middle.minimum(lowest[parameter.indices] + _GRID_ERROR)
            upper[parameter.indices] = middle.maximum(highest[parameter.indices] - _GRID_ERROR)
        for parameter, shortest in self._shortest_periods.items():
            lower[parameter.indices] = shortest
        return Bounds(np.from_dlpack(lower), np.from_dlpack(upper))

    # The kernel's own priors.

    def _use_own_prior(self, prior: _OwnPrior) -> None:
        """Put a prior in the table, if it is on a monotonic function of just one trainable parameter."""
        self.space.move_to(self.given.clone())
        parameters = [parameter for parameter in self.space.parameters if self._depends_on(prior, parameter)]
        if not parameters:  # it is on a frozen value
            return
        if len(parameters) > 1:
            self.undrawable.append(prior.name)
            return
        (parameter,) = parameters
        try:
            self._table[:, parameter.indices] = _tabulate(prior, parameter)
        except (RuntimeError, ValueError, IndexError):
            self.undrawable.append(prior.name)
            return
        self._with_own_prior.add(parameter)
        if hasattr(prior.distribution.support, "upper_bound"):
            self._with_bounded_prior.add(parameter)

    @torch.enable_grad()
    def _depends_on(self, prior: _OwnPrior, parameter: TrainableParameter) -> bool:
        """Tell whether the value that a prior is on depends on a parameter, by asking autograd."""
        given = self.given[parameter.indices]
        parameter.move_to(given.clone().requires_grad_())
        depends = prior.closure(prior.module).requires_grad
        parameter.move_to(given)
        return depends

    # The defaults.

    @torch.no_grad()
    def _scale_to_data(self, data: Data) -> None:
        """Set the default priors. Children come first, since an amplitude's depends on those below it."""
        without_prior = [each for each in self.space.parameters if each not in self._with_own_prior]
        for module, x in modules_with_inputs(self.space.kernel, data.x):
            for parameter in without_prior:
                if parameter.owner is module:
                    self._scale_to_inputs(parameter, x)
            amplitude = amplitude_of(module)
            for parameter in without_prior:
                if amplitude in parameter.places:
                    self._scale_to_outputs(parameter, module, x, data.y)

    def _scale_to_inputs(self, parameter: TrainableParameter, x: Tensor) -> None:
        """Spread a prior over the values that are plausible for the inputs, such as the lengths in them."""
        plausible = _plausible_range(parameter, x)
        if plausible is None:
            return
        low = parameter.coordinates_of(plausible.low)
        high = parameter.coordinates_of(plausible.high)
        if parameter.upper_bound is not None:  # the user's interval says more than the data does
            low = torch.full_like(low, -_INTERVAL_HALF_WIDTH)
            high = torch.full_like(high, _INTERVAL_HALF_WIDTH)
        elif parameter.name == PERIOD and low.isfinite().all():
            self._shortest_periods[parameter] = low  # a shorter period only aliases a longer one
        # The constraint may forbid either end.
        high = torch.where(high.isfinite(), high, self.given[parameter.indices] + _HALF_WIDTH)
        low = torch.where(low.isfinite() & (low < high), low, high - 2 * _HALF_WIDTH)
        self._table[:, parameter.indices] = low + (high - low) * _QUANTILES[:, None]

    def _scale_to_outputs(self, amplitude: TrainableParameter, kernel: Kernel, x: Tensor, y: Tensor) -> None:
        """Centre the prior of a kernel's amplitude where draws from the kernel vary as much as y does."""
        is_logarithmic = amplitude.lower_bound is not None and amplitude.upper_bound is None
        if not is_logarithmic:
            return
        median = self._table[_MEDIAN_ROW]
        self.space.move_to(median)
        shift = (y.var() / _variance_within_draws(kernel, x)).log()
        if shift.isfinite():
            centre = median[amplitude.indices] + shift
            self._table[:, amplitude.indices] = _uniform_around(centre, _AMPLITUDE_HALF_WIDTH)


def _uniform_around(centre: Tensor, half_width: float) -> Tensor:
    """Return the table's columns for uniform priors with these centres."""
    return centre + half_width * (2 * _QUANTILES[:, None] - 1)


def _tabulate(prior: _OwnPrior, parameter: TrainableParameter) -> Tensor:
    """Return the table's columns for a kernel's own prior, one for each element of the parameter.

    The prior is on some function of the coordinate. So evaluate that function on a grid, draw from the prior,
    and find the coordinate of each draw on the grid.
    """
    elements = parameter.raw.numel()
    parameter.move_to(_GRID[:, None].expand(-1, elements))
    curves = prior.closure(prior.module).detach()
    if hasattr(prior.distribution, "_transform"):
        curves = prior.distribution.transform(curves)
    curves = curves.reshape(len(_GRID), -1)

    with fixed_randomness():
        draws = prior.distribution.sample(torch.Size([_DRAWS]))
    draws = draws.double().reshape(_DRAWS, -1)
    draws = draws.repeat(1, elements // draws.shape[1])  # a scalar prior holds for each element

    pairs = zip(curves.T, draws.T, strict=True)
    return torch.stack([_coordinates_of_draws(*pair).quantile(_QUANTILES) for pair in pairs], 1)


def _coordinates_of_draws(curve: Tensor, draws: Tensor) -> Tensor:
    """Invert `curve`, a function on the grid, at each draw. Draws that it never reaches are left out."""
    grid = _GRID[curve.isfinite()]
    curve = curve[curve.isfinite()]
    if curve[0] > curve[-1]:
        curve = curve.flip(0)
        grid = grid.flip(0)
    draws = draws[(curve[0] < draws) & (draws < curve[-1])]
    if len(draws) < _FEWEST_USABLE_DRAWS:
        raise ValueError("the prior lies outside the constraint")
    if (curve.diff() < -1e-9 * curve[1:].abs()).any():
        raise ValueError("the prior is on a function that is not monotonic")
    return torch.from_numpy(np.interp(draws.tolist(), curve.tolist(), grid.tolist()))


def _plausible_range(parameter: TrainableParameter, x: Tensor) -> _Range | None:
    """Return the values that are plausible for these inputs, if the parameter's name tells its meaning."""
    if not isinstance(parameter.owner, Kernel):
        return None
    # Each of these has one element for each column of x.
    span = x.amax(0) - x.amin(0)
    span = torch.where(span > 0, span, 1.0)
    gap = span / len(x.unique(dim=0)) ** (1 / x.shape[1])  # between neighbours, if the points fill a box
    steps = torch.tensor([max(len(column.unique()) - 1, 5) for column in x.T])
    column_gap = span / steps  # between neighbours in that column alone
    one = torch.ones_like(span)

    without_units = _Range(0.1 * one, 10 * one)
    mean_square = x.square().sum(1).mean()
    ranges = {
        "lengthscale": without_units if isinstance(parameter.owner, PeriodicKernel) else _Range(gap, span),
        PERIOD: _Range(period_length(parameter, 2 * column_gap), period_length(parameter, span / 2)),
        FREQUENCY: _Range(0.1 / span, 0.5 / column_gap),
        "mixture_scales": _Range(0.1 / span, 0.1 / gap),
        "alpha": without_units,
        "offset": _Range(0.01 * one * mean_square, 10 * one * mean_square),
        "variance": _Range(0.01 / span.square(), 100 / span.square()),
    }
    by_column = ranges.get(parameter.name)
    if by_column is None or parameter.raw.shape[-1:] == span.shape:
        return by_column
    return _Range(by_column.low.min(), by_column.high.max())


def _variance_within_draws(kernel: Kernel, x: Tensor) -> Tensor:
    """Return how much a draw from the kernel varies over x. If draws are constant, return their variance."""
    matrix = dense_forward(kernel, x[:: len(x) // 100 + 1])  # a hundred points are enough
    total = matrix.diagonal().mean()
    within = total - matrix.mean()
    return within if within > 1e-12 * total else total
