"""Files that were saved under GPyTorch 1.9.1 load on the installed release, and predict the same."""

import json
import warnings
from pathlib import Path

import pytest
import torch
import zoo
from gpytorch import constraints as C
from gpytorch import kernels as K
from gpytorch import likelihoods as L
from gpytorch import priors as P
from torch import nn

import graphser

FOLDER = Path(__file__).parent / "fixtures" / "gpytorch-1.9.1"


def kernels():
    gamma, log_normal = P.GammaPrior(3.0, 6.0), P.LogNormalPrior(0.2, 0.7)
    matern = K.MaternKernel(1.5, ard_num_dims=2, lengthscale_prior=gamma)
    members = [
        K.ScaleKernel(matern, outputscale_prior=log_normal, outputscale_constraint=C.Interval(0.01, 9.0)),
        K.PeriodicKernel(active_dims=[1], period_length_prior=P.SmoothedBoxPrior(0.1, 3.0)),
        K.RBFKernel() * K.LinearKernel(variance_prior=P.HalfCauchyPrior(1.0)),
        K.MultitaskKernel(K.RQKernel(), 2, task_covar_prior=P.LKJCovariancePrior(2, 1.5, gamma)),
        K.SpectralMixtureKernel(2, ard_num_dims=2),
    ]
    members[2].kernels[0].register_prior("by_name", P.NormalPrior(0.0, 1.0), "raw_lengthscale")
    return zoo.nudge(nn.ModuleList(members))


def exact_gp():
    likelihood = L.GaussianLikelihood(noise_prior=P.HalfNormalPrior(1.0))
    return zoo.nudge(zoo.Exact(zoo.X, zoo.Y, likelihood)).eval()


def variational_gp():
    model = zoo.Variational(zoo.X[:5])
    model.variational_strategy.jitter_val = 0.1
    model(zoo.X)
    return zoo.nudge(model).eval()


MODELS = {
    "kernels": (kernels, False),
    "exact_gp": (exact_gp, False),
    "exact_gp_recorded": (exact_gp, True),
    "variational_gp": (variational_gp, False),
    "variational_gp_recorded": (variational_gp, True),
}


def predictions(model):
    if isinstance(model, nn.ModuleList):
        return [values for kernel in model for values in zoo.gram(zoo.TEST)(kernel)]
    return zoo.posterior(zoo.TEST)(model)


def load(name):
    """The model, and the warnings that loading it gave."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = graphser.load(FOLDER / f"{name}.gser", trust=[zoo.Exact, zoo.Variational])
    return model, [str(warning.message) for warning in caught]


def assert_predicts_as_saved(model, name):
    expected = json.loads((FOLDER / "expected.json").read_text())[name]
    torch.testing.assert_close(predictions(model), list(map(torch.tensor, expected)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_it_predicts_the_same(name):
    assert_predicts_as_saved(load(name)[0], name)


@pytest.mark.parametrize("name", ["kernels", "exact_gp_recorded", "variational_gp_recorded"])
def test_what_comes_back_by_constructor_needs_no_warning(name):
    assert load(name)[1] == []


@pytest.mark.parametrize("name", MODELS)
def test_it_can_be_saved_again(name):
    again = graphser.loads(graphser.dumps(load(name)[0]), trust=[zoo.Exact, zoo.Variational])
    assert_predicts_as_saved(again, name)


@pytest.mark.parametrize("name", ["variational_gp", "variational_gp_recorded"])
def test_an_attribute_that_has_become_a_property_keeps_its_value(name):
    model, _ = load(name)
    assert model.variational_strategy.jitter_val == 0.1
    model.variational_strategy.jitter_val = 1e-4
    with pytest.raises(AssertionError):
        assert_predicts_as_saved(model, name)


def test_a_prior_that_was_registered_by_name_can_still_set_its_parameter():
    kernel = load("kernels")[0][2].kernels[0]
    before = kernel.raw_lengthscale.clone()
    kernel.sample_from_prior("by_name")
    assert not torch.equal(kernel.raw_lengthscale, before)
