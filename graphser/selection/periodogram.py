"""Finds likely periods in the data. A period's peak in the likelihood is too narrow to find by chance."""

import numpy as np
import torch
from gpytorch.kernels import CosineKernel
from scipy import signal
from torch import Tensor

from graphser.selection.space import TrainableParameter

PERIOD = "period_length"
FREQUENCY = "mixture_means"  # of a spectral mixture

_PEAKS = 3
_FEWEST_DISTINCT_INPUTS = 8
_MOST_CYCLES = 1000  # within the span of the inputs


def peak_coordinates(parameter: TrainableParameter, x: Tensor, y: Tensor) -> np.ndarray:
    """Return the coordinates of a period or frequency at each peak of the periodogram.

    There is one row for each peak, and the strongest comes first. NaN stands where there was no peak.
    """
    outputs = np.array(y.tolist())
    by_column = [_peak_frequencies(np.array(column.tolist()), outputs) for column in x.T]
    frequencies = torch.tensor(np.array(by_column))
    has_value_for_each_column = parameter.raw.shape[-1:] == x.shape[1:]
    frequencies = frequencies.T if has_value_for_each_column else frequencies.reshape(-1, 1)
    values = frequencies if parameter.name == FREQUENCY else period_length(parameter, 1 / frequencies)
    return np.array([parameter.coordinates_of(value).tolist() for value in values])


def period_length(parameter: TrainableParameter, period: Tensor) -> Tensor:
    """Return the value of `period_length` at which the parameter's kernel repeats after `period`."""
    if isinstance(parameter.owner, CosineKernel):  # it computes cos(pi * distance / period_length)
        return period / 2
    return period


def _peak_frequencies(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the strongest frequencies, padded with NaN, and then a half and a third of the strongest.

    The last two are there because the strongest peak may be an overtone.
    """
    frequencies = np.full(_PEAKS, np.nan)
    distinct_inputs = len(np.unique(x))
    if distinct_inputs >= _FEWEST_DISTINCT_INPUTS:
        cycles = np.arange(1.5, min(distinct_inputs / 2, _MOST_CYCLES), 0.1)
        power = _power(x, y, cycles)
        peaks, _ = signal.find_peaks(power)
        strongest = peaks[np.argsort(-power[peaks])[:_PEAKS]]
        frequencies[: len(strongest)] = cycles[strongest] / np.ptp(x)
    return np.append(frequencies, [frequencies[0] / 2, frequencies[0] / 3])


def _power(x: np.ndarray, y: np.ndarray, cycles: np.ndarray) -> np.ndarray:
    """Return the Lomb-Scargle periodogram of what a cubic trend leaves, at these cycles per span of x."""
    unit_x = (x - x.min()) / np.ptp(x)
    trend = np.polynomial.Polynomial.fit(unit_x, y, 3)
    residuals = y - trend(unit_x)
    parts = np.array_split(cycles, 8)  # SciPy's memory grows with points times frequencies
    return np.concatenate([signal.lombscargle(unit_x, residuals, 2 * np.pi * part) for part in parts])
