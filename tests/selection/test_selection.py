import math
import runpy

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import constraints as C
from gpytorch import kernels as K
from gpytorch import priors as P
from helpers import ROOT

from graphser import GraphserError, Repository, select_kernel

EXAMPLE = ROOT / "examples" / "mauna_loa.py"
FAMILIES = {
    "Scale(Periodic)": lambda: K.PeriodicKernel().initialize(period_length=2.3),
    "Linear": K.LinearKernel,
    "Scale(Matern)": lambda: K.MaternKernel(0.5).initialize(lengthscale=2.0),
}
METHODS = [{"method": "bic"}, {"method": "abc-smc", "particles": 50}]
each_method = pytest.mark.parametrize("options", METHODS, ids=["bic", "abc-smc"])


def drawn(family, seed=0, count=50):
    generator = torch.Generator().manual_seed(seed)
    x = 10 * torch.rand(count, generator=generator, dtype=torch.float64)
    with torch.no_grad():
        factor = torch.linalg.cholesky(FAMILIES[family]().double()(x).to_dense() + 0.001 * torch.eye(count))
    return x, factor @ torch.randn(count, generator=generator, dtype=torch.float64)


def label(entry):
    return entry.key.partition("@")[0]


class Triangle(K.Kernel):
    """A user's kernel, with a parameter of its own, that knows nothing of batches."""

    def __init__(self):
        super().__init__()
        self.log_width = torch.nn.Parameter(torch.zeros(()))
        self.projection = torch.eye(1)

    def forward(self, x1, x2, **params):
        return (1 - (x1 @ self.projection - x2.t()).abs() / self.log_width.exp()).clamp(min=0)


class Broken(K.Kernel):
    def __init__(self, raises):
        super().__init__()
        self.raises = raises

    def forward(self, x1, x2, **params):
        if self.raises:
            raise torch.linalg.LinAlgError("singular")
        return x1 @ x2.mT * math.nan


@each_method
@pytest.mark.parametrize("family", FAMILIES)
def test_the_true_family_ranks_first_for_most_seeds(family, options):
    candidates = [K.RBFKernel(), K.PeriodicKernel(), K.LinearKernel(), K.MaternKernel(0.5)]
    winners = []
    for seed in range(3):
        if winners.count(family) < 2:  # after two wins, the third seed decides nothing
            ranking = select_kernel(candidates, *drawn(family, seed), seed=seed, **options).ranking
            assert sum(entry.probability for entry in ranking) == pytest.approx(1)
            winners.append(label(ranking[0]))
    assert winners.count(family) == 2


def test_the_score_is_gpytorchs_likelihood_at_its_maximum():
    x, y = drawn("Scale(Matern)")
    prior = P.GammaPrior(3.0, 2.0)
    (entry,) = select_kernel([K.MaternKernel(1.5, lengthscale_prior=prior)], x, 30 * y + 5, seed=0).ranking
    model = entry.model().train()
    total = len(y) * gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), 30 * y + 5)
    likelihood = total - prior.log_prob(entry.kernel.base_kernel.lengthscale).sum()
    assert entry.bic == pytest.approx(-2 * likelihood.item() + 4 * math.log(len(y)), abs=1e-3)
    total.backward()
    assert max(parameter.grad.abs().max() for parameter in model.parameters()) < 0.05


def test_random_features_come_back_as_they_were_fitted():
    x, y = drawn("Scale(Matern)", count=20)
    (entry,) = select_kernel([K.RFFKernel(4)], x, y, seed=0).ranking
    covariance = entry.kernel(x).to_dense() + entry.noise * torch.eye(20)
    likelihood = torch.distributions.MultivariateNormal(0 * y + entry.mean, covariance).log_prob(y)
    assert entry.bic == pytest.approx(-2 * likelihood.item() + 4 * math.log(20), abs=1e-3)


@each_method
def test_the_units_of_the_data_do_not_matter(options):
    x, y = drawn("Scale(Periodic)", count=30)
    candidates = [K.PeriodicKernel(), K.RBFKernel()]
    plain = select_kernel(candidates, x, y, seed=0, **options)
    scaled = select_kernel(candidates, 1e5 * x + 1e7, 1e-4 * y + 3, seed=0, **options)
    assert plain.best.base_kernel.period_length.item() == pytest.approx(2.3, rel=0.02)
    assert scaled.best.base_kernel.period_length.item() == pytest.approx(2.3e5, rel=0.02)
    assert scaled.ranking[0].noise == pytest.approx(1e-8 * plain.ranking[0].noise, rel=0.05)


def test_depth_grows_sums_and_products_and_tries_each_once():
    x, y = drawn("Scale(Periodic)", count=40)
    candidates = [K.LinearKernel(), K.PeriodicKernel(), K.ScaleKernel(K.PeriodicKernel())]
    result = select_kernel(candidates, x, y + 2 * x, depth=2, seed=0)
    assert label(result.ranking[0]) == "Linear+Scale(Periodic)"
    assert Repository.key_for(result.best) == result.ranking[0].key
    assert len({entry.key for entry in result.ranking}) == len(result.ranking) == 6
    assert any("*" in entry.key for entry in result.ranking)


@each_method
def test_a_seed_repeats_and_nothing_outside_changes(options):
    kernels = [K.RBFKernel(lengthscale_prior=P.GammaPrior(2.0, 1.0)), K.LinearKernel()]
    x, y = drawn("Linear", count=20)
    state = torch.get_rng_state()
    first = select_kernel(kernels, x, y, seed=1, **options)
    with torch.inference_mode():
        assert str(select_kernel(kernels[::-1], x, y, seed=1, **options)) == str(first)
    assert torch.equal(state, torch.get_rng_state())
    assert all(p.dtype == torch.float32 and not p.any() for kernel in kernels for p in kernel.parameters())


@pytest.mark.filterwarnings("ignore:The best kernel is no better")
@pytest.mark.parametrize(("low", "high"), [(4.0, 5.0), (2.0, 2.5), (3.0, 3.01), (0.001, 0.002)])
def test_a_fit_may_end_at_the_edge_of_a_bounded_prior(low, high):
    x = torch.linspace(0, 10, 30)
    kernel = K.RBFKernel(lengthscale_prior=P.UniformPrior(low, high))
    best = select_kernel([kernel], x, torch.sin(x) + 0.3 * torch.sin(7 * x), seed=0).best
    assert low <= best.base_kernel.lengthscale <= high


@each_method
def test_priors_constraints_and_frozen_values_hold(options):
    frozen = [K.PeriodicKernel().initialize(period_length=period) for period in (1.7, 2.3)]
    for kernel in frozen:
        kernel.raw_period_length.requires_grad_(False)
    uniform = K.RBFKernel(lengthscale_prior=P.UniformPrior(4.0, 5.0))
    interval = K.MaternKernel(lengthscale_constraint=C.Interval(6.0, 7.0))
    result = select_kernel(
        [*frozen, uniform, interval], *drawn("Scale(Periodic)", count=30), seed=0, **options
    )
    fitted = {label(entry): entry.kernel.base_kernel for entry in result.ranking}
    assert len(result.ranking) == 4
    assert result.best.base_kernel.period_length.item() == pytest.approx(2.3)
    assert 4 <= fitted["Scale(RBF)"].lengthscale <= 5 and 6 <= fitted["Scale(Matern)"].lengthscale <= 7


@each_method
def test_users_kernels_compete_and_failures_are_reported(options):
    candidates = [Broken(True), Broken(False), K.RBFKernel(ard_num_dims=3), Triangle(), K.LinearKernel()]
    with pytest.warns(UserWarning, match="could not be fitted") as caught:
        result = select_kernel(candidates, *drawn("Scale(Matern)", count=30), seed=0, **options)
    assert caught[0].filename == __file__
    assert isinstance(result.best.base_kernel, Triangle) and result.best.base_kernel.log_width != 0
    assert [entry.error is None for entry in result.ranking] == [True, True, False, False, False]
    for cause in ("LinAlgError: singular", "not finite", "ard_num_dims=3"):
        assert cause in str(result)
    with pytest.raises(GraphserError, match="No candidate could be fitted"):
        select_kernel(candidates[:2], *drawn("Linear"), **options)


def test_several_columns_from_a_table():
    table = pd.DataFrame(
        np.random.default_rng(0).uniform(0, 10, (40, 2)).astype("float32"), columns=["a", "b"]
    )
    candidates = [K.RBFKernel(active_dims=[0]), K.RBFKernel(active_dims=[1]), K.RBFKernel(ard_num_dims=2)]
    result = select_kernel(
        candidates, table, np.sin(table[["b"]]) + 0.1 * np.cos(table[["a"]] * 99).values, seed=0
    )
    assert result.best.active_dims.tolist() == [1] and result.best.dtype == torch.float32


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"y": [1, 2, math.nan, 4, 5]}, "y has NaN .* row 2"),
        ({"y": np.ma.masked_equal([1, 2, 3, -99, 5], -99)}, "y has NaN .* row 3"),
        ({"x": [1, math.inf, 3, 4, 5]}, "x has NaN or infinite"),
        ({"y": [1, 2, 3, 4]}, "x has 5 rows and y has 4"),
        ({"y": np.eye(5)}, "one output"),
        ({"y": [2] * 5}, "y is constant"),
        ({"x": [], "y": []}, "0 points"),
        ({"x": pd.date_range("2020", periods=5)}, "Convert dates"),
        ({"candidates": []}, "no kernels"),
        ({"candidates": [K.RBFKernel]}, "the class RBFKernel"),
        ({"candidates": [K.RBFKernel(batch_shape=torch.Size([2]))]}, "batch shape"),
        ({"method": "abc"}, "no method 'abc'"),
        ({"depth": 0}, "depth is 0"),
        ({"method": "abc-smc", "depth": 2}, "Only method"),
        ({"beam": 0}, "beam is 0"),
        ({"beam": 1.5}, "beam is 1.5"),
        ({"method": "abc-smc", "beam": 2}, "Leave beam out"),
        ({"per_dimension": [0]}, "Give True or False"),
        ({"quantile": 1}, "between 0 and 1"),
        ({"repository": "kernels.db"}, "give a Repository"),
        ({"executor": 4}, "not a concurrent"),
    ],
)
def test_bad_input(change, cause):
    arguments = {"candidates": [K.RBFKernel()], "x": [1, 2, 3, 4, 5], "y": [1, 3, 2, 5, 4]}
    with pytest.raises(GraphserError, match=cause):
        select_kernel(**arguments | change)


def test_the_plot_shows_the_fit_and_the_probabilities(tmp_path):
    x, y = drawn("Linear", count=20)
    result = select_kernel([K.LinearKernel(), K.RBFKernel()], x, y, seed=0)
    above, below = result.plot(tmp_path / "fit.png", x=[12.0], y=[0.0]).axes
    grid, curve = above.lines[0].get_data()
    assert grid[-1] == 12 and curve == pytest.approx(
        np.polyval(np.polyfit(x.tolist(), y.tolist(), 1), grid), abs=0.05
    )
    assert [bar.get_width() for bar in below.patches] == [entry.probability for entry in result.ranking]
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
    wide = select_kernel([K.LinearKernel()], torch.stack([x, x.cos()], 1), y, seed=0)
    assert wide.plot(tmp_path / "wide.png").axes[0].lines[0].get_ydata() == pytest.approx(y.tolist(), abs=0.4)


def test_mauna_loa_has_a_yearly_period_and_a_trend():
    periods, errors = runpy.run_path(EXAMPLE)["main"]()
    assert periods == [pytest.approx(1, abs=0.01)]
    assert errors["best"] < errors["plain RBF"]
