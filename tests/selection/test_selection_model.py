"""The Gaussian process of an entry, and the verdict that no kernel beats noise."""

import dataclasses
import math
import warnings

import pytest
import torch
from gpytorch import kernels as K
from helpers import assert_same, roundtrip, run_code
from test_selection import METHODS, Broken, drawn, each_method

import graphser
from graphser import GraphserError, select_kernel
from graphser.description.formulas import kernel_formula
from graphser.selection.data import as_training_data
from graphser.selection.model import fitted_model


@torch.no_grad()
def textbook_posterior(kernel, noise, mean, x, y, new_x):
    """Return the mean and variance of new observations."""
    x, y, new_x = x.double(), y.double(), new_x.double()
    covariance = kernel(x).to_dense() + noise * torch.eye(len(x), dtype=torch.float64)
    across = kernel(x, new_x).to_dense()
    weights = torch.linalg.solve(covariance, across)
    return mean + (y - mean) @ weights, kernel(new_x, diag=True) - (across * weights).sum(0) + noise


@pytest.mark.parametrize(("unit", "options"), list(zip([1e-3, 1e4], METHODS)))
def test_each_entry_predicts_in_the_units_of_the_data(unit, options):
    x, y = drawn("Scale(Periodic)", count=25)
    x, y, new_x = 100 * x, unit * (y + 50), torch.tensor([-20.0, 333.0, 1010.0])
    result = select_kernel([K.PeriodicKernel(), K.LinearKernel()], x, y, seed=0, **options)
    for entry in result.ranking:
        model = entry.model()
        predicted = model.likelihood(model(new_x))
        mean, variance = textbook_posterior(entry.kernel, entry.noise, entry.mean, x, y, new_x)
        torch.testing.assert_close(predicted.mean, mean, rtol=1e-8, atol=0)
        torch.testing.assert_close(predicted.variance, variance, rtol=1e-6, atol=0)
    assert_same(result.model(), result.ranking[0].model())


def test_noiseless_data_in_single_precision():
    x = torch.linspace(0, 1, 30)
    result = select_kernel([K.RBFKernel() + K.LinearKernel()], x, 1e6 * (6 * x).sin(), seed=0)
    new_x = torch.linspace(0.01, 0.99, 200)
    assert (result.model()(new_x).mean / 1e6 - (6 * new_x).sin()).abs().max() < 1e-4


def test_many_points_are_solved_exactly():
    x = torch.linspace(0, 100, 900, dtype=torch.float64)
    y = x.sin() + 1e-3 * torch.randn(900, generator=torch.Generator().manual_seed(0))
    kernel, new_x = K.RBFKernel().double(), torch.tensor([3.3, 100.5])
    mean, _ = textbook_posterior(kernel, 1e-6, 0.0, x, y, new_x)
    torch.testing.assert_close(fitted_model(kernel, 1e-6, 0.0, as_training_data(x, y))(new_x).mean, mean)


def test_the_model_loads_with_no_trust_in_a_new_process(tmp_path):
    x, y = drawn("Scale(Periodic)", count=25)
    model = select_kernel([K.PeriodicKernel() + K.LinearKernel()], x, y, seed=0).model()
    assert_same(roundtrip(model), model)
    expected = model.likelihood(model(torch.tensor([2.5, 11.0])))
    graphser.save(model, tmp_path / "best.gser")
    code = """
        import sys, torch, graphser
        model = graphser.load(sys.argv[1])
        predicted = model.likelihood(model(torch.tensor([2.5, 11.0])))
        print(predicted.mean.tolist(), predicted.variance.tolist())
    """
    printed = run_code(code, tmp_path / "best.gser")
    assert printed.strip() == f"{expected.mean.tolist()} {expected.variance.tolist()}"


def test_changing_a_model_changes_nothing_else():
    x, y = drawn("Linear", count=20)
    result = select_kernel([K.LinearKernel()], x, y, seed=0)
    untouched, changed = roundtrip(result.model()), result.model()
    for tensor in (*changed.parameters(), *changed.train_inputs, changed.train_targets):
        tensor.detach().zero_()
    assert_same(result.model(), untouched)
    assert "_data" not in dataclasses.asdict(result.ranking[0])


def test_a_failed_entry_has_no_model():
    with pytest.warns(UserWarning, match="could not be fitted"):
        result = select_kernel([K.LinearKernel(), Broken(True)], *drawn("Linear", count=20), seed=0)
    with pytest.raises(GraphserError, match="has no model.*singular"):
        result.ranking[1].model()


@each_method
def test_noise_alone_is_named(options):
    x = torch.arange(40.0)
    y = 7 + 3 * torch.randn(40, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    with pytest.warns(UserWarning, match="no better than noise alone") as caught:
        result = select_kernel([K.RBFKernel(), K.LinearKernel()], x, y, seed=0, **options)
    likelihood = torch.distributions.Normal(y.mean(), y.std(correction=0)).log_prob(y).sum()
    assert f"with noise is {-2 * likelihood + 2 * math.log(40):.1f}." in str(result)
    assert [warning.filename for warning in caught] == [__file__]

    with warnings.catch_warnings(action="error"):
        result = select_kernel([K.LinearKernel()], x, y + x, seed=0, **options)
    assert "noise alone" not in str(result)
    assert str(result).splitlines()[1].endswith(kernel_formula(result.best))
