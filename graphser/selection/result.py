"""Holds the result of a search, and shows it as a table in a terminal or a notebook."""

import math
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch
from gpytorch.kernels import Kernel
from numpy.typing import ArrayLike

from graphser._notebook import folded_html, table_html, text_html
from graphser._terminal import printable
from graphser.description.formulas import kernel_formula
from graphser.errors import GraphserError
from graphser.selection.candidates import Candidate, convert
from graphser.selection.data import Data
from graphser.selection.fitting import Fit
from graphser.selection.model import SelectedGP, fitted_model
from graphser.selection.plotting import FittedKernel, draw
from graphser.selection.space import NOISE, Space
from graphser.selection.workers import Failure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEAST_GAIN = 2.0  # in BIC; a smaller one is odds of under three to one, which chance often gives
_UNFOLDED_ROWS = 10  # in a notebook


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


class Selection:
    """The result of `select_kernel`, which shows itself as a table, printed or in a notebook.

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
        lines = _text_table(_rows(self.ranking))
        if verdict := noise_verdict(self.ranking[0], self._data):
            lines.append(verdict)
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        """Show the ranking in a notebook. Of a long one, the later entries are folded away."""
        rows = _rows(self.ranking)
        html = table_html(_HEADER, rows[:_UNFOLDED_ROWS])
        if later := rows[_UNFOLDED_ROWS:]:
            failures = sum(entry.error is not None for entry in self.ranking[_UNFOLDED_ROWS:])
            summary = f"{len(later)} more" + (f", of which {failures} failed" if failures else "")
            html += folded_html(summary, table_html(_HEADER, later))
        if verdict := noise_verdict(self.ranking[0], self._data):
            html += text_html(verdict)
        return html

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


def make_entry(candidate: Candidate, outcome: Fit | Failure, data: Data) -> Ranked:
    """Make the entry of a fit or a failure. Its probability is left for the method to set."""
    if isinstance(outcome, Failure):
        return Ranked(candidate.key, error=outcome.reason)
    kernel = Space(candidate.kernel).kernel_at(torch.tensor(outcome.point))
    return Ranked(
        candidate.key,
        convert(kernel, data.device, data.dtype),
        bic=outcome.bic,
        noise=math.exp(outcome.point[NOISE]),
        mean=outcome.mean,
    )


def noise_verdict(best: Ranked, data: Data) -> str | None:
    """Return a message if the best kernel is no better than noise alone."""
    baseline = _bic_of_noise(data)
    if best.bic < baseline - _LEAST_GAIN:
        return None
    return (
        f"The best kernel is no better than noise alone: its BIC is {best.bic:.1f}, and that of a constant "
        f"mean with noise is {baseline:.1f}. Try other candidates, or more data."
    )


def _bic_of_noise(data: Data) -> float:
    """Return the BIC of a constant mean and Gaussian noise, with no kernel."""
    count = len(data.y)
    variance = data.y.var(correction=0).item()
    return count * (math.log(2 * math.pi * variance) + 1) + 2 * math.log(count)


# The table.


class _Row(NamedTuple):
    """The cells of one entry. A kernel that failed has no scores, and the reason in place of a formula."""

    rank: str
    key: str
    probability: str = ""
    bic: str = ""
    noise: str = ""
    formula: str = ""


_HEADER = _Row("rank", "kernel", "probability", "BIC", "noise", "formula")


def _rows(ranking: list[Ranked]) -> list[_Row]:
    return [_row(rank, entry) for rank, entry in enumerate(ranking, 1)]


def _row(rank: int, entry: Ranked) -> _Row:
    key = printable(entry.key)
    if entry.error is not None:
        return _Row("-", key, formula=f"failed: {printable(entry.error)}")
    return _Row(
        rank=str(rank),
        key=key,
        probability=f"{entry.probability:.3f}",
        bic=f"{entry.bic:.1f}",
        noise=f"{entry.noise:.3g}",
        formula=kernel_formula(entry.kernel),
    )


def _text_table(rows: list[_Row]) -> list[str]:
    """Return the header and the rows as aligned lines."""
    key_width = max(len(row.key) for row in rows)
    lines = []
    for row in [_HEADER, *rows]:
        scores = f"{row.probability:>11}  {row.bic:>9}  {row.noise:>9}  " if row.bic else ""
        lines.append(f"{row.rank:>4}  {row.key:<{key_width}}  {scores}{row.formula}")
    return lines
