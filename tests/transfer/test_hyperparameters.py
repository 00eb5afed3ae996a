"""Saved hyperparameters on new data, and under new constraints: `load_into` and `override=`."""

import io

import pytest
import torch
from botorch import models
from botorch.models.transforms import Normalize, Warp
from catalogue_botorch import BOUNDS, PAIRS, PROBE, X, Y, fitted
from format_two_gp import Regression
from gpytorch import constraints, kernels, likelihoods
from helpers import roundtrip

import graphser

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:::botorch", "ignore:::gpytorch")

NEW_X = torch.cat([0.5 * X + 0.1, PROBE])
NEW_Y = 40 * (3 * NEW_X[:, :1]).cos() + 7

BUILDERS = {
    "single task": lambda x, y: models.SingleTaskGP(x, y, input_transform=Normalize(2)),
    "two outputs": lambda x, y: models.SingleTaskGP(x, torch.cat([y, -y], -1), input_transform=Normalize(2)),
    "fixed noise": lambda x, y: models.SingleTaskGP(x, y, y.abs() / 99, input_transform=Normalize(2)),
    "warped": lambda x, y: models.SingleTaskGP(x, y, input_transform=Warp(2, [0, 1], bounds=BOUNDS)),
    "list": lambda x, y: models.ModelListGP(BUILDERS["single task"](x, y), BUILDERS["warped"](x, y)),
    "pairwise": lambda x, y: models.PairwiseGP(x, PAIRS, input_transform=Normalize(2)),
}


def with_parameters_of(old, new):
    """Do by hand what is to be tested."""
    for (_, target), (_, value) in zip(new.named_parameters(), old.named_parameters(), strict=True):
        target.data.copy_(value)
    if isinstance(new, models.PairwiseGP):
        new._update(new.transform_inputs(new.datapoints))
    return new


def assert_same_posterior(got, want):
    ours, theirs = got.posterior(PROBE + 0.01), want.posterior(PROBE + 0.01)
    torch.testing.assert_close((ours.mean, ours.variance), (theirs.mean, theirs.variance))


@pytest.mark.parametrize("has_predicted", [False, True])
@pytest.mark.parametrize("name", BUILDERS)
def test_load_into_leaves_the_data(name, has_predicted):
    build = BUILDERS[name]
    old = fitted(build(X, Y))
    new = build(NEW_X, NEW_Y)
    if has_predicted:
        new.posterior(PROBE)
    modes = [module.training for module in new.modules()]
    report = graphser.load_into(new, io.BytesIO(graphser.dumps(old)))
    assert report.left and f"{len(report.left)} left:" in str(report)
    assert [module.training for module in new.modules()] == modes
    expected = with_parameters_of(old, build(NEW_X, NEW_Y))
    assert_same_posterior(new, expected)
    torch.testing.assert_close(new.train_targets, expected.train_targets, rtol=0, atol=0)
    torch.testing.assert_close(new.train().train_inputs, expected.train().train_inputs, rtol=0, atol=0)


def test_a_model_from_a_repository_is_a_source(tmp_path):
    old = fitted(BUILDERS["single task"](X, Y))
    new = BUILDERS["single task"](NEW_X, NEW_Y)
    with graphser.Repository(tmp_path / "models.db", trust=["botorch"]) as repo:
        repo["gp"] = old
        report = graphser.load_into(new, repo["gp"])
    assert {"train_inputs", "outcome_transform.means", "input_transform._offset"} <= set(report.left)
    assert torch.equal(new.covar_module.lengthscale, old.covar_module.lengthscale)


def rbf(lengthscale, **arguments):
    kernel = kernels.RBFKernel(**arguments)
    kernel.lengthscale = lengthscale
    return kernel


def test_load_into_copies_raw_values_under_the_same_kind_of_constraint():
    kernel, source = rbf(1.0), rbf(2.0)
    assert graphser.load_into(kernel, source).left == []
    assert torch.equal(kernel.raw_lengthscale, source.raw_lengthscale)


def test_load_into_converts_between_kinds_of_constraints(tmp_path):
    kernel = rbf(1.0, lengthscale_constraint=constraints.Interval(0.5, 4))
    graphser.load_into(kernel, rbf(2.0))
    assert (
        kernel.lengthscale.item() == pytest.approx(2) and kernel.raw_lengthscale_constraint.upper_bound == 4
    )
    with pytest.raises(graphser.RestoreError, match="does not allow"):
        graphser.load_into(kernel, rbf(9.0))
    torch.save(rbf(3.0).state_dict(), tmp_path / "bare.pt")
    with pytest.raises(graphser.RestoreError, match="another kind of constraint"):
        graphser.load_into(kernel, tmp_path / "bare.pt")
    assert kernel.lengthscale.item() == pytest.approx(2)


@pytest.mark.parametrize(
    "constraint", [constraints.Interval(0.1, 9), constraints.LessThan(5, transform=None)]
)
def test_override_of_a_constraint_keeps_the_value(constraint):
    kernel = roundtrip(
        kernels.ScaleKernel(rbf(2.0)), override={"base_kernel": {"lengthscale_constraint": constraint}}
    )
    assert kernel.base_kernel.lengthscale.item() == pytest.approx(2)
    likelihood = likelihoods.GaussianLikelihood().initialize(noise=0.3)
    assert roundtrip(
        likelihood, override={"": {"noise_constraint": constraint}}
    ).noise.item() == pytest.approx(0.3)
    bounded = roundtrip(likelihood, override={"*.raw_noise_constraint": {"lower_bound": 0.2}})
    assert bounded.noise.item() == pytest.approx(0.3)


@pytest.mark.parametrize("transform", [torch.sigmoid, None])
def test_override_warns_of_a_value_that_no_longer_fits(transform):
    narrow = {"lengthscale_constraint": constraints.Interval(0.1, 1, transform=transform)}
    with pytest.warns(UserWarning, match=r"lengthscale was 2, .* It is now 0\.999"):
        kernel = roundtrip(rbf(2.0), override={"": narrow})
    assert 0.99 < kernel.lengthscale < 1


def test_override_leaves_the_callers_module():
    given = kernels.RBFKernel(lengthscale_constraint=constraints.Interval(1, 3))
    roundtrip(kernels.ScaleKernel(kernels.RBFKernel()), override={"": {"base_kernel": given}})
    assert given.lengthscale.item() == 2


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["single task", "warped"])
@pytest.mark.parametrize("x, y", [(NEW_X, NEW_Y), (X / 2, None), (None, 2 - Y), (X / 2, Y * 0 + 5)])
def test_override_of_the_data(name, training, x, y):
    with graphser.GraphManager():
        old = BUILDERS[name](X, Y)
    fitted(old).train(training)
    data = {key: value for key, value in {"train_X": x, "train_Y": y}.items() if value is not None}
    x, y = data.get("train_X", X), data.get("train_Y", Y)
    loaded = roundtrip(old, trust=["botorch"], override={"": data})
    assert loaded.training == training
    assert_same_posterior(loaded, with_parameters_of(old, BUILDERS[name](x, y)))
    assert torch.equal(loaded.train().train_inputs[0], x)


def test_override_of_the_data_teaches_an_unrecorded_transform():
    transform = Normalize(2)
    with graphser.GraphManager():
        old = models.SingleTaskGP(X, Y, input_transform=transform)
    loaded = graphser.rebuild(fitted(old), override={"": {"train_X": NEW_X, "train_Y": NEW_Y}})
    assert_same_posterior(loaded, with_parameters_of(old, BUILDERS["single task"](NEW_X, NEW_Y)))


def test_override_of_a_pairwise_gps_data():
    with graphser.GraphManager():
        old = BUILDERS["pairwise"](X, Y)
    loaded = graphser.rebuild(fitted(old), override={"": {"datapoints": NEW_X}})
    assert_same_posterior(loaded, with_parameters_of(old, BUILDERS["pairwise"](NEW_X, NEW_Y)))


def test_override_of_half_the_data_is_refused():
    with graphser.GraphManager():
        model = Regression(X, Y.squeeze(-1))
    with pytest.raises(graphser.RestoreError, match="inputs and the targets together"):
        graphser.rebuild(model, override={"": {"inputs": NEW_X}})
