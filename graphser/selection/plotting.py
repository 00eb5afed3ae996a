"""The picture of a search: the best kernel's fit above, the probabilities below."""

import os
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from graphser._terminal import printable
from graphser.errors import GraphserError
from graphser.selection import gaussian
from graphser.selection.data import Data, paired
from graphser.selection.space import gram
from graphser.selection.structures import prepared

_MOST_BARS = 8
_FIT, _SEEN, _HELD_OUT = "#2a6fb0", "#333333", "#d9730d"


class FittedKernel(NamedTuple):
    """What the picture needs to know of one kernel."""

    key: str
    kernel: Kernel
    probability: float
    bic: float
    noise: float


def draw(ranking: list[FittedKernel], data: Data, path: str | os.PathLike[str] | None, x: Any, y: Any) -> Any:
    """Return a figure of these kernels, which come best first. `x` and `y` are held-out data, or None."""
    try:
        from matplotlib import pyplot
        from matplotlib.figure import Figure
    except ImportError:
        raise GraphserError("Plotting needs matplotlib: pip install 'graphser[plot]'") from None
    if (x is None) != (y is None):
        raise GraphserError("Give both x and y of the held-out data, or neither.")
    sets = [("fitted to", _SEEN, data)] + ([] if x is None else [("held out", _HELD_OUT, paired(x, y))])
    if (columns := sets[-1][2].x.shape[1]) != data.x.shape[1]:
        raise GraphserError(f"The held-out x has {columns} columns, but the search's had {data.x.shape[1]}.")
    shown = ranking[:_MOST_BARS]
    heights = [4, 0.8 + 0.25 * len(shown)]
    figure: Any = (pyplot.figure if path is None else Figure)(figsize=(9, sum(heights)), layout="constrained")
    above, below = (part.subplots() for part in figure.subfigures(2, height_ratios=heights))
    (_curve if columns == 1 else _scatter)(above, ranking[0], data, sets)
    above.set_title(printable(ranking[0].key), parse_math=False, fontsize="medium")
    above.legend(frameon=False)
    bars = below.barh(range(len(shown)), [entry.probability for entry in shown], color=_FIT)
    below.bar_label(bars, [f"{entry.probability:.2f}  (BIC {entry.bic:.0f})" for entry in shown], padding=3)
    below.set_yticks(range(len(shown)), [printable(entry.key) for entry in shown], parse_math=False, size=8)
    below.set(xlabel="probability", xlim=(0, 1.4), xticks=[0, 0.5, 1])
    below.invert_yaxis()
    for axes in (above, below):
        axes.spines[["top", "right"]].set_visible(False)
    if path is not None:
        figure.savefig(path, dpi=110)
    return figure


def _curve(axes: Any, best: FittedKernel, data: Data, sets: list[tuple[str, str, Data]]) -> None:
    inputs = torch.cat([part.x for *_, part in sets])
    grid = torch.linspace(inputs.min(), inputs.max(), 1000, dtype=torch.float64)
    mean, variance = _predict(best, data, grid[:, None])
    band = [(mean + sign * 1.96 * variance.sqrt()).tolist() for sign in (-1, 1)]
    axes.fill_between(grid.tolist(), *band, color=_FIT, alpha=0.2, linewidth=0, label="95% interval")
    axes.plot(grid.tolist(), mean.tolist(), color=_FIT, linewidth=1, label="prediction")
    for label, colour, part in sets:
        axes.plot(part.x[:, 0].tolist(), part.y.tolist(), ".", color=colour, markersize=3, label=label)
    axes.set(xlabel="x", ylabel="y")


def _scatter(axes: Any, best: FittedKernel, data: Data, sets: list[tuple[str, str, Data]]) -> None:
    for label, colour, part in sets:
        axes.plot(part.y.tolist(), _predict(best, data, part.x)[0].tolist(), ".", color=colour, label=label)
    axes.axline((data.y.mean().item(),) * 2, slope=1, color=_FIT, linewidth=1)
    axes.set(xlabel="observed y", ylabel="predicted y")


@torch.no_grad()
def _predict(best: FittedKernel, data: Data, x: Tensor) -> tuple[Tensor, Tensor]:
    joint = gram(prepared(best.kernel), torch.cat([data.x, x]))
    return gaussian.posterior(joint, best.noise, data.y)
