"""Find the structure of the Mauna Loa CO2 record, and forecast years that the search never saw.

    python examples/mauna_loa.py [plot.png]

It needs matplotlib, and statsmodels, which ships the weekly series of C. D. Keeling and T. P. Whorf
(Scripps Institution of Oceanography).
"""

import sys

import torch
from gpytorch.kernels import LinearKernel, PeriodicKernel, RBFKernel
from statsmodels.datasets import co2

import graphser

ORIGIN, HELD_OUT_FROM = 1958, 1996


def series():
    """Return years since the origin, and CO2 in ppm, of every eighth week that was measured."""
    weeks = co2.load_pandas().data["co2"].dropna()[::8]
    years = weeks.index.year - ORIGIN + (weeks.index.day_of_year - 1) / 365.25
    return torch.tensor(years.to_numpy()), torch.tensor(weeks.to_numpy())


def main(plot=None):
    x, y = series()
    seen = x < HELD_OUT_FROM - ORIGIN
    result = graphser.select_kernel(
        [RBFKernel(), LinearKernel(), PeriodicKernel()], x[seen], y[seen], depth=3, seed=0
    )
    print(result)

    periods = [
        part.period_length.item() for part in result.best.modules() if isinstance(part, PeriodicKernel)
    ]
    print("\nperiods, in years:", ", ".join(f"{period:.4f}" for period in periods))
    plain = next(entry for entry in result.ranking if entry.key.startswith("Scale(RBF)@"))
    errors = {}
    for name, entry in [("best", result.ranking[0]), ("plain RBF", plain)]:
        with torch.no_grad():
            forecast = entry.model()(x[~seen]).mean
        errors[name] = (forecast - y[~seen]).square().mean().sqrt().item()
        print(f"RMS error from {HELD_OUT_FROM} on, {name}: {errors[name]:.2f} ppm")

    if plot:
        figure = result.plot(plot, x=x[~seen], y=y[~seen])
        figure.axes[0].set(xlabel=f"years since {ORIGIN}", ylabel="CO₂ (ppm)")
        figure.savefig(plot, dpi=110)
    return periods, errors


if __name__ == "__main__":
    main(*sys.argv[1:2])
