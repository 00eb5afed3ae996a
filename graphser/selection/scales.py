"""What the data says of hyperparameters that have no prior: plausible ranges, and likely periods."""

from collections.abc import Iterator

import numpy as np
import torch
from gpytorch.kernels import CosineKernel, Kernel, PeriodicKernel
from scipy import signal
from torch import Tensor, nn

from graphser.selection.space import Slot

_PEAKS = 3


def inputs_of(module: nn.Module, x: Tensor) -> Iterator[tuple[nn.Module, Tensor]]:
    """Yield each module, children first, with the columns of x that reach it."""
    if (dims := getattr(module, "active_dims", None)) is not None and x.shape[1] != len(dims):
        x = x.index_select(1, dims)  # a ScaleKernel repeats its base's choice, which applies once
    for child in module.children():
        yield from inputs_of(child, x)
    yield module, x


def default_range(slot: Slot, x: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the values between which the default prior is log-uniform, if the name tells the meaning."""
    if not isinstance(slot.owner, Kernel):
        return None
    span = x.amax(0) - x.amin(0)
    span = torch.where(span > 0, span, 1.0)
    gap = span / len(x.unique(dim=0)) ** (1 / x.shape[1])
    finest = span / torch.tensor([max(len(column.unique()) - 1, 5) for column in x.T])
    one = torch.ones_like(span)
    ranges = {
        "lengthscale": (0.1 * one, 10 * one) if isinstance(slot.owner, PeriodicKernel) else (gap, span),
        "period_length": (2 * finest / _cycle(slot), span / 2 / _cycle(slot)),
        "mixture_means": (0.1 / span, 0.5 / finest),
        "mixture_scales": (0.1 / span, 0.1 / gap),
        "alpha": (0.1 * one, 10 * one),
        "offset": (0.01 * one * x.square().sum(1).mean(), 10 * one * x.square().sum(1).mean()),
        "variance": (0.01 / span.square(), 100 / span.square()),
    }
    if slot.name not in ranges:
        return None
    low, high = ranges[slot.name]
    return (low, high) if slot.parameter.shape[-1:] == span.shape else (low.min(), high.max())


def likely_values(slot: Slot, x: Tensor, y: Tensor) -> Tensor | None:
    """Return values, one row each, at which a period or frequency matches a peak of the periodogram."""
    if slot.name not in ("period_length", "mixture_means"):
        return None
    peaks = torch.tensor(
        np.array([_peaks(np.array(column.tolist()), np.array(y.tolist())) for column in x.T])
    )
    peaks = peaks.T if slot.parameter.shape[-1:] == x.shape[1:] else peaks.reshape(-1, 1)
    return peaks if slot.name == "mixture_means" else 1 / peaks / _cycle(slot)


def _cycle(slot: Slot) -> int:
    return 2 if isinstance(slot.owner, CosineKernel) else 1  # it computes cos(pi * distance / period_length)


def _peaks(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the strongest frequencies of what a cubic trend leaves, padded with NaN."""
    found = np.full(_PEAKS, np.nan)
    if (distinct := len(np.unique(x))) >= 8:
        unit = (x - x.min()) / np.ptp(x)
        rest = y - np.polynomial.Polynomial.fit(unit, y, 3)(unit)
        cycles = np.arange(1.5, min(distinct / 2, 1000), 0.1)
        power = np.concatenate(
            [signal.lombscargle(unit, rest, 2 * np.pi * part) for part in np.array_split(cycles, 8)]
        )
        peaks = signal.find_peaks(power)[0]
        peaks = peaks[np.argsort(-power[peaks])[:_PEAKS]]
        found[: len(peaks)] = cycles[peaks] / np.ptp(x)
    return np.append(found, [found[0] / 2, found[0] / 3])  # the strongest may be an overtone
