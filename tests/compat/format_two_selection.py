"""What fixtures/format-2/selected_gp.gser holds: the model of a kernel search.

The file was written once, by running this module, and is never written again: every later release
must open it as it is.
"""

import pathlib

import torch
from gpytorch import kernels

import graphser
from graphser.selection.data import as_training_data
from graphser.selection.model import fitted_model

PATH = pathlib.Path(__file__).parent / "fixtures" / "format-2" / "selected_gp.gser"
X = torch.arange(6, dtype=torch.float64)
Y = torch.tensor([10.5, 12.0, 11.0, 8.5, 8.0, 10.0], dtype=torch.float64)
LENGTHSCALE, OUTPUTSCALE, NOISE, MEAN = 1.5, 4.0, 0.25, 10.0


def selected_gp():
    """Build the model from chosen values, so that the file owes nothing to an optimizer."""
    kernel = kernels.ScaleKernel(kernels.RBFKernel()).double()
    kernel.outputscale = OUTPUTSCALE
    kernel.base_kernel.lengthscale = LENGTHSCALE
    return fitted_model(kernel, NOISE, MEAN, as_training_data(X, Y))


if __name__ == "__main__":
    PATH.parent.mkdir(exist_ok=True)
    with open(PATH, "xb") as file:
        graphser.save(selected_gp(), file)
