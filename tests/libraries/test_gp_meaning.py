"""Hyperparameters are carried only where they mean the same, and keep their values."""

import gpytorch
import pytest
import torch
from gpytorch.constraints import Interval, Positive
from gpytorch.kernels import RBFKernel, ScaleKernel

import graphser

botorch = pytest.importorskip("botorch")
pytestmark = pytest.mark.filterwarnings("ignore::Warning:botorch", "ignore::Warning:gpytorch")
X = torch.linspace(0, 1, 20, dtype=torch.double).reshape(10, 2)
Y = X.sum(1, keepdim=True).sin()


@pytest.mark.parametrize(
    "build",
    [
        lambda: botorch.models.SingleTaskVariationalGP(X, Y, inducing_points=4),
        lambda: botorch.models.KroneckerMultiTaskGP(
            X, X, outcome_transform=botorch.models.transforms.Standardize(2)
        ),
        lambda: botorch.models.HigherOrderGP(X, X[:, :, None] * X[:, None, :]),
    ],
)
def test_models_whose_own_load_state_dict_fails(build):
    source, target = build(), build()
    for parameter in source.parameters():
        parameter.detach().add_(0.25)
    graphser.load_into(target, source)
    torch.testing.assert_close(list(target.parameters()), list(source.parameters()))
    assert "load_state_dict" not in vars(target)


def test_a_constraint_that_was_given_no_inverse():
    kernel = RBFKernel()
    kernel.lengthscale = 2.0
    target = RBFKernel(lengthscale_constraint=Positive(transform=torch.exp))
    graphser.load_into(target, kernel)
    rebuilt = graphser.rebuild(
        kernel, override={"": {"lengthscale_constraint": Positive(transform=torch.exp)}}
    )
    assert [target.lengthscale.item(), rebuilt.lengthscale.item()] == pytest.approx([2, 2])


def test_a_new_constraint_that_fits_gives_no_warning(recwarn):
    model = botorch.models.SingleTaskGP(X, Y)
    rebuilt = graphser.rebuild(
        model, override={"covar_module": {"lengthscale_constraint": Interval(0.01, 10)}}
    )
    torch.testing.assert_close(rebuilt.covar_module.lengthscale, model.covar_module.lengthscale)
    assert not [each for each in recwarn if "override" in str(each.message)]


def test_values_in_other_units_or_for_other_columns_are_refused():
    unscaled = botorch.models.SingleTaskGP(X, Y, outcome_transform=None)
    with pytest.raises(graphser.RestoreError, match="outcome_transform.means"):
        graphser.load_into(botorch.models.SingleTaskGP(X, Y), unscaled)
    with pytest.raises(graphser.RestoreError, match=r"the columns \[0\]"):
        graphser.load_into(RBFKernel(active_dims=[1]), RBFKernel(active_dims=[0]))


def test_sampled_values_and_entries_are_described(tmp_path):
    kernel = ScaleKernel(RBFKernel(lengthscale_prior=gpytorch.priors.GammaPrior(2.0, 2.0)))
    sampled = kernel.pyro_sample_from_prior()
    assert f"lengthscale={sampled.base_kernel.lengthscale.item():.3g}" in str(graphser.describe(sampled))
    with graphser.Repository(tmp_path / "kernels.sqlite") as repository:
        repository.add(kernel)
        assert str(graphser.describe(repository.find()[0])) == str(graphser.describe(kernel))


def test_torchs_losses_get_the_mean_of_a_gp():
    model = botorch.models.SingleTaskGP(X, Y)
    expected = (model.posterior(X).mean - Y).square().mean().item()
    assert graphser.evaluate(model, X, targets=Y, loss=torch.nn.MSELoss()) == pytest.approx(expected)


def test_botorchs_list_takes_an_input_for_each_model():
    models = [botorch.models.SingleTaskGP(X, Y), botorch.models.SingleTaskGP(X[:, :1], -Y)]
    inputs = [X[:3], X[3:6, :1]]
    results = graphser.predict(botorch.models.ModelListGP(*models), *inputs)
    for result, model, points in zip(results, models, inputs, strict=True):
        assert result.mean.tolist() == pytest.approx(model.posterior(points).mean.flatten().tolist())
