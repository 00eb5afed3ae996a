"""Draws a search: the best kernel's fit above, and the probabilities of the best few below."""

import os
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from numpy.typing import ArrayLike
from torch import Tensor

from graphser._terminal import printable
from graphser.errors import GraphserError
from graphser.selection import gaussian
from graphser.selection.candidates import copy_with_amplitudes
from graphser.selection.data import Data, as_data
from graphser.selection.space import gram_matrix

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_BARS = 8
_FIT_COLOUR = "#2a6fb0"
_TRAINING_COLOUR = "#333333"
_HELD_OUT_COLOUR = "#d9730d"


class FittedKernel(NamedTuple):
    """What the figure needs to know of one kernel."""

    key: str
    kernel: Kernel
    probability: float
    bic: float
    noise: float


class _Points(NamedTuple):
    """Observations that are drawn in one colour."""

    label: str
    colour: str
    data: Data


def draw(
    ranking: list[FittedKernel],
    data: Data,
    path: str | os.PathLike[str] | None,
    held_out_x: Tensor | ArrayLike | None,
    held_out_y: Tensor | ArrayLike | None,
) -> "Figure":
    """Return a figure of these kernels, which come best first, and write it to `path` if there is one."""
    try:
        from matplotlib import pyplot
        from matplotlib.figure import Figure
    except ImportError:
        raise GraphserError("Plotting needs matplotlib: pip install 'graphser[plot]'") from None
    point_sets = [_Points("fitted to", _TRAINING_COLOUR, data)]
    if held_out_x is not None or held_out_y is not None:
        point_sets.append(_Points("held out", _HELD_OUT_COLOUR, _held_out_data(held_out_x, held_out_y, data)))

    shown = ranking[:_MOST_BARS]
    heights = [4, 0.8 + 0.25 * len(shown)]  # in inches
    # Only a figure of pyplot's can open a window. But pyplot keeps it until it is closed.
    make_figure = pyplot.figure if path is None else Figure
    figure: Any = make_figure(figsize=(9, sum(heights)), layout="constrained")
    above, below = (part.subplots() for part in figure.subfigures(2, 1, height_ratios=heights))
    _draw_fit(above, ranking[0], data, point_sets)
    _draw_probabilities(below, shown)
    for axes in (above, below):
        axes.spines[["top", "right"]].set_visible(False)
    if path is not None:
        figure.savefig(path, dpi=110)
    return figure


def _held_out_data(x: Tensor | ArrayLike | None, y: Tensor | ArrayLike | None, training: Data) -> Data:
    if x is None or y is None:
        raise GraphserError("Give both x and y of the held-out data, or neither.")
    held_out = as_data(x, y)
    columns = held_out.x.shape[1]
    expected = training.x.shape[1]
    if columns != expected:
        raise GraphserError(f"The held-out x has {columns} columns, but the search's had {expected}.")
    return held_out


def _draw_fit(axes: "Axes", best: FittedKernel, data: Data, point_sets: list[_Points]) -> None:
    if data.x.shape[1] == 1:
        _draw_curve(axes, best, data, point_sets)
    else:
        _draw_predicted_against_observed(axes, best, data, point_sets)
    axes.set_title(printable(best.key), parse_math=False, fontsize="medium")
    axes.legend(frameon=False)


def _draw_curve(axes: "Axes", best: FittedKernel, data: Data, point_sets: list[_Points]) -> None:
    inputs = torch.cat([points.data.x for points in point_sets])
    grid = torch.linspace(inputs.min(), inputs.max(), 1000, dtype=torch.float64)
    mean, variance = _predict(best, data, grid[:, None])
    margin = 1.96 * variance.sqrt()
    lower = (mean - margin).tolist()
    upper = (mean + margin).tolist()
    axes.fill_between(
        grid.tolist(), lower, upper, color=_FIT_COLOUR, alpha=0.2, linewidth=0, label="95% interval"
    )
    axes.plot(grid.tolist(), mean.tolist(), color=_FIT_COLOUR, linewidth=1, label="prediction")
    for label, colour, observed in point_sets:
        x = observed.x[:, 0]
        axes.plot(x.tolist(), observed.y.tolist(), ".", color=colour, markersize=3, label=label)
    axes.set(xlabel="x", ylabel="y")


def _draw_predicted_against_observed(
    axes: "Axes", best: FittedKernel, data: Data, point_sets: list[_Points]
) -> None:
    for label, colour, observed in point_sets:
        predicted = _predict(best, data, observed.x).mean
        axes.plot(observed.y.tolist(), predicted.tolist(), ".", color=colour, label=label)
    centre = data.y.mean().item()
    axes.axline((centre, centre), slope=1, color=_FIT_COLOUR, linewidth=1)
    axes.set(xlabel="observed y", ylabel="predicted y")


def _draw_probabilities(axes: "Axes", ranking: list[FittedKernel]) -> None:
    rows = range(len(ranking))
    bars = axes.barh(rows, [each.probability for each in ranking], color=_FIT_COLOUR)
    axes.bar_label(bars, [f"{each.probability:.2f}  (BIC {each.bic:.0f})" for each in ranking], padding=3)
    axes.set_yticks(rows, [printable(each.key) for each in ranking], parse_math=False, size=8)
    axes.set(xlabel="probability", xlim=(0, 1.4), xticks=[0, 0.5, 1])
    axes.invert_yaxis()


@torch.no_grad()
def _predict(best: FittedKernel, data: Data, x: Tensor) -> gaussian.Prediction:
    joint = gram_matrix(copy_with_amplitudes(best.kernel), torch.cat([data.x, x]))
    return gaussian.predict(joint, best.noise, data.y)
