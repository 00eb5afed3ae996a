"""What a search returns."""

import math
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from gpytorch.kernels import Kernel
from numpy.typing import ArrayLike

from graphser._terminal import printable
from graphser.selection.data import Data
from graphser.selection.fitting import Fit
from graphser.selection.plotting import FittedKernel, draw
from graphser.selection.space import Space
from graphser.selection.structures import Candidate, converted
from graphser.selection.workers import Failure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Ranked:
    """One kernel of a ranking, with how well it fits.

    Attributes:
        key: The key that a `Repository` would give it.
        kernel: The fitted kernel, or None if it failed.
        probability: Its probability by the method of the search. Those of a ranking sum to 1.
        bic: The Bayesian information criterion. Lower is better.
        noise: The fitted noise variance.
        mean: The fitted constant mean.
        error: Why it failed, or None.
    """

    key: str
    kernel: Kernel | None = field(default=None, repr=False)
    probability: float = 0.0
    bic: float = math.inf
    noise: float = math.nan
    mean: float = math.nan
    error: str | None = None


def ranked(candidate: Candidate, outcome: Fit | Failure, data: Data) -> Ranked:
    if isinstance(outcome, Failure):
        return Ranked(candidate.key, error=outcome.reason)
    kernel = converted(Space(candidate.kernel).settle(torch.tensor(outcome.point)), data.device, data.dtype)
    return Ranked(
        candidate.key, kernel, bic=outcome.bic, noise=math.exp(outcome.point[-1]), mean=outcome.mean
    )


class Selection:
    """The result of `select_kernel`, which prints as a table.

    Attributes:
        best: The fitted kernel that ranks first.
        ranking: Every kernel that was tried, best first.
    """

    def __init__(self, ranking: list[Ranked], data: Data) -> None:
        self.ranking = ranking
        self.best = ranking[0].kernel
        self._data = data

    def __repr__(self) -> str:
        keys = [printable(entry.key) for entry in self.ranking]
        width = max(map(len, keys))
        lines = [f"rank  {'kernel':<{width}}  probability        BIC      noise"]
        for rank, (key, entry) in enumerate(zip(keys, self.ranking), 1):
            if entry.error is None:
                figures = f"{entry.probability:11.3f}  {entry.bic:9.1f}  {entry.noise:9.3g}"
                lines.append(f"{rank:4}  {key:<{width}}  {figures}")
            else:
                lines.append(f"   -  {key:<{width}}  failed: {printable(entry.error)}")
        return "\n".join(lines)

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        x: torch.Tensor | ArrayLike | None = None,
        y: torch.Tensor | ArrayLike | None = None,
    ) -> "Figure":
        """Draw the best kernel's fit, and the probabilities of the best few.

        Args:
            path: Where to write the figure, if anywhere.
            x: Held-out inputs to draw as well.
            y: Their outputs.

        Returns:
            The matplotlib figure.

        Raises:
            GraphserError: matplotlib is missing, or the held-out data is incomplete or does not fit.

        Example:
            >>> result.plot("search.png", x=x_test, y=y_test)
        """
        fitted = [
            FittedKernel(entry.key, entry.kernel, entry.probability, entry.bic, entry.noise)
            for entry in self.ranking
            if entry.error is None
        ]
        return draw(fitted, self._data, path, x, y)
