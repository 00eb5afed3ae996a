import numpy as np
import pytest
import torch
from gpytorch import kernels as K
from gpytorch import priors as P
from scipy import stats
from test_selection import Triangle, drawn

from graphser import select_kernel
from graphser.selection import abc_smc, smc
from graphser.selection.candidates import copy_with_amplitudes
from graphser.selection.data import as_training_data
from graphser.selection.priors import Priors
from graphser.selection.space import Space


def sampled(measure, hints, seed):
    settings = smc.Settings(particles=1000, generations=5, quantile=0.5)
    return list(smc.sample([np.array(hint) for hint in hints], measure, settings, seed))


@pytest.mark.parametrize("hints", [([0.5], [0.5]), ([0.9], [0.5]), ([0.5, 0.1, 0.9], [0.3])])
def test_the_known_answer_whatever_the_hints_and_idle_dimensions(hints):
    def measure(cubes):  # theta ~ U(-1, 1), and the distances are |theta| and 3 |theta|
        return [slope * abs(2 * cube[:, 0] - 1) for slope, cube in zip((1, 3), cubes)]

    runs = [sampled(measure, hints, seed) for seed in range(2)]
    assert np.mean([run[-1].probabilities() for run in runs], 0) == pytest.approx([0.75, 0.25], abs=0.03)
    tolerances = [population.tolerance for population in runs[0]]
    assert len(tolerances) == 5 and tolerances == sorted(tolerances, reverse=True) and tolerances[-1] < 0.1


def test_probabilities_are_weights_and_not_counts():
    def measure(cubes):  # within a tolerance t lie t of the first prior, and t squared of the second
        return [abs(2 * cube - 1).max(1) for cube in cubes]

    last = sampled(measure, ([0.5], [0.5, 0.5]), seed=0)[-1]
    expected = last.tolerance / (1 + last.tolerance)
    counts = [len(model.points) for model in last.models]
    assert last.probabilities()[1] == pytest.approx(expected, rel=0.2)
    assert counts[1] / sum(counts) > 2 * expected


def on_the_root():
    kernel = K.RBFKernel()
    kernel.register_prior("root_prior", P.UniformPrior(1.0, 2.0), lambda m: m.lengthscale.sqrt())
    return kernel


@pytest.mark.parametrize(
    ("kernel", "quantile"),
    [
        (K.RBFKernel(lengthscale_prior=P.GammaPrior(3.0, 2.0)), stats.gamma(3, scale=0.5).ppf),
        (K.RBFKernel(lengthscale_prior=P.NormalPrior(0.0, 1.0)), stats.halfnorm.ppf),
        (K.RBFKernel(lengthscale_prior=P.NormalPrior(0.0, 1.0, transform=torch.log)), stats.lognorm(1).ppf),
        (on_the_root(), lambda level: (1 + level) ** 2),
        (K.RBFKernel(), stats.loguniform(9 / 10, 9).ppf),
    ],
)
def test_draws_follow_the_kernels_prior_or_the_default(kernel, quantile):
    priors = Priors(kernel.double(), as_training_data(range(10), range(10)))
    for level in (0.2, 0.5, 0.9):
        point = torch.tensor(priors.points_at(np.full((1, 2), level))[0])
        assert Space(kernel).kernel_at(point).lengthscale.item() == pytest.approx(quantile(level), rel=0.04)


def test_a_prior_on_two_hyperparameters_is_for_bic_only():
    kernel = K.PeriodicKernel()
    kernel.register_prior("both", P.GammaPrior(2.0, 1.0), lambda m: m.lengthscale * m.period_length)
    x, y = drawn("Linear", count=20)
    assert select_kernel([kernel], x, y, seed=0).ranking[0].error is None
    with pytest.warns(UserWarning, match="cannot draw from base_kernel.both"):
        select_kernel([kernel, K.LinearKernel()], x, y, method="abc-smc", particles=20, seed=0)


@pytest.mark.parametrize(
    ("make", "batched"),
    [
        (lambda: K.RQKernel() * K.LinearKernel() + K.PeriodicKernel() + K.PolynomialKernel(2), True),
        (lambda: K.SpectralMixtureKernel(2), True),
        (Triangle, False),
    ],
)
def test_the_distance_is_the_error_of_really_leaving_each_point_out(make, batched):
    kernel, data = copy_with_amplitudes(make()), as_training_data(*drawn("Scale(Matern)", count=8))
    priors = Priors(kernel, data)
    points = priors.points_at(np.random.default_rng(0).random((4, priors.space.size)))
    for point, error in zip(torch.tensor(points), abc_smc.prediction_errors(kernel, data, points)):
        matrix = (
            Space(kernel).kernel_at(point)(data.x).to_dense().detach()
            + point[-1].exp() * torch.eye(8).double()
        )
        misses = []
        for left in range(8):
            rest = torch.arange(8) != left
            inverse = matrix[rest][:, rest].inverse()
            mean = (inverse @ data.y[rest]).sum() / inverse.sum()
            misses.append(mean + matrix[left, rest] @ inverse @ (data.y[rest] - mean) - data.y[left])
        assert error == pytest.approx(
            float(torch.stack(misses).square().mean().sqrt() / data.y.std()), rel=1e-5
        )
    priors.space.covariances(torch.tensor(points), data.x)
    assert priors.space._takes_batches is batched
