"""A conditioned GP of format 2 keeps its noise in this release."""

import gpytorch
import pytest
import torch
from format_two_gp import FILE, POINT, Regression, conditioned

import graphser


@pytest.mark.filterwarnings("ignore")  # about the releases of torch and GPyTorch, once they are others
def test_a_conditioned_gp():
    loaded = graphser.load(FILE, trust=[Regression])
    with gpytorch.settings.fast_pred_var():
        torch.testing.assert_close(loaded(POINT).variance, conditioned()(POINT).variance)
        assert loaded(POINT).variance < 2e-4
