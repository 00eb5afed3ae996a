"""What a search returns."""

import math
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import torch
from gpytorch.kernels import Kernel
from numpy.typing import ArrayLike

from graphser._terminal import printable
from graphser.description.formulas import kernel_formula
from graphser.errors import GraphserError
from graphser.selection.data import Data
from graphser.selection.fitting import Fit, bic_of_noise
from graphser.selection.model import SelectedGP, fitted_model
from graphser.selection.plotting import FittedKernel, draw
from graphser.selection.space import Space
from graphser.selection.structures import Candidate, converted
from graphser.selection.workers import Failure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEAST_GAIN = 2.0  # in BIC; a smaller one is odds of under three to one, which chance often gives


@dataclass(frozen=True)
class Ranked:
    """One kernel of a ranking, with how well it fits.

    Attributes:
        key: The key that a `Repository` would give it. If an earlier kernel of the search has that key,
            this one has a suffix, such as `-2`.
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

    # The Selection sets this. It is no field, so that a table made of entries does not hold the data.
    _data: ClassVar[Data | None] = None

    def model(self) -> SelectedGP:
        """Build the Gaussian process of this kernel, with its fitted mean and noise and the search's data.

        Returns:
            A new GPyTorch `ExactGP` in evaluation mode, which predicts in the units of the data. It has
            double precision and is on the device of `x`. It loads with no more trust than its kernel needs.

        Raises:
            GraphserError: The kernel could not be fitted.

        Example:
            >>> runner_up = result.ranking[1].model()
        """
        if self.kernel is None:
            raise GraphserError(
                f"{self.key} has no model, because it could not be fitted ({self.error}). "
                "Take an entry whose `error` is None."
            )
        if self._data is None:
            raise GraphserError("This entry has no data to make a model of. Take one from `result.ranking`.")
        return fitted_model(self.kernel, self.noise, self.mean, self._data)


def ranked(candidate: Candidate, outcome: Fit | Failure, data: Data) -> Ranked:
    if isinstance(outcome, Failure):
        return Ranked(candidate.key, error=outcome.reason)
    kernel = converted(Space(candidate.kernel).settle(torch.tensor(outcome.point)), data.device, data.dtype)
    return Ranked(
        candidate.key, kernel, bic=outcome.bic, noise=math.exp(outcome.point[-1]), mean=outcome.mean
    )


def noise_verdict(best: Ranked, data: Data) -> str | None:
    """Return a message if the best kernel is no better than noise alone."""
    baseline = bic_of_noise(data)
    if best.bic < baseline - _LEAST_GAIN:
        return None
    return (
        f"The best kernel is no better than noise alone: its BIC is {best.bic:.1f}, and that of a constant "
        f"mean with noise is {baseline:.1f}. Try other candidates, or more data."
    )


def _table(ranking: list[Ranked]) -> list[str]:
    """Return the lines of the printed ranking."""
    keys = [printable(entry.key) for entry in ranking]
    width = max(map(len, keys))
    lines = [f"rank  {'kernel':<{width}}  probability        BIC      noise  formula"]
    for rank, (key, entry) in enumerate(zip(keys, ranking), 1):
        if entry.error is None:
            figures = f"{entry.probability:11.3f}  {entry.bic:9.1f}  {entry.noise:9.3g}"
            lines.append(f"{rank:4}  {key:<{width}}  {figures}  {kernel_formula(entry.kernel)}")
        else:
            lines.append(f"   -  {key:<{width}}  failed: {printable(entry.error)}")
    return lines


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
        for entry in ranking:
            object.__setattr__(entry, "_data", data)  # an entry is frozen

    def __repr__(self) -> str:
        lines = _table(self.ranking)
        if verdict := noise_verdict(self.ranking[0], self._data):
            lines.append(verdict)
        return "\n".join(lines)

    def model(self) -> SelectedGP:
        """Build the Gaussian process of the best kernel, as `ranking[0].model()` does.

        Returns:
            A new GPyTorch `ExactGP` in evaluation mode, which predicts in the units of the data.

        Example:
            >>> model = result.model()
            >>> forecast = model(new_x).mean
            >>> graphser.save(model, "best.gser")
        """
        return self.ranking[0].model()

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
