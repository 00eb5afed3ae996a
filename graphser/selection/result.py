"""What a search returns."""

import math
import os
from dataclasses import dataclass, field
from typing import Any

import torch
from gpytorch.kernels import Kernel

from graphser._terminal import printable
from graphser.selection.data import Data
from graphser.selection.fitting import Fit
from graphser.selection.space import Space
from graphser.selection.structures import Candidate, converted
from graphser.selection.workers import Failure


@dataclass(frozen=True)
class Ranked:
    """One kernel of the ranking. If it failed, `error` says why and `kernel` is None."""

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
    """`best` is the fitted kernel that ranks first, and `ranking` lists every kernel tried, best first."""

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

    def plot(self, path: str | os.PathLike[str] | None = None, *, x: Any = None, y: Any = None) -> Any:
        """Draw the best kernel's fit and the probabilities, and return the matplotlib figure.

        With `path` the figure is written there. `x` and `y` are held-out data to draw as well.
        """
        from graphser.selection.plotting import draw

        return draw(self.ranking, self._data, path, x, y)
