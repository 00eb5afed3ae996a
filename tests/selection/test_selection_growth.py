"""How kernels are grown and told apart: starting points, the beam, columns and keys."""

import numpy as np
import pytest
import torch
from gpytorch import kernels as K
from gpytorch import priors as P
from test_selection import drawn, each_method, label
from test_selection_resuming import counted, repo  # noqa: F401

from graphser import Repository, select_kernel
from graphser.selection import fitting
from graphser.selection.bic import grow
from graphser.selection.candidates import Candidate, copy_with_amplitudes
from graphser.selection.data import as_training_data
from graphser.selection.identity import identity_of, release_1_identity_of
from graphser.selection.space import Space


def frozen_at(period):
    kernel = K.PeriodicKernel().initialize(period_length=period)
    kernel.raw_period_length.requires_grad_(False)
    return kernel


def periods_of(kernel):
    parts = [part for part in kernel.modules() if isinstance(part, K.PeriodicKernel)]
    return [round(part.period_length.item(), 3) for part in parts]


def cold_matrices(candidate, data, seed):
    """Return the covariance at each cold starting point, which does not depend on a kernel's spelling."""
    cold = fitting.plan_fit(candidate, data, seed).cold_groups
    return Space(candidate.kernel).covariances(torch.tensor(np.concatenate(cold)), data.x)


@pytest.mark.parametrize(
    "spell",
    [
        lambda rbf, periodic: rbf * periodic,
        lambda rbf, periodic: periodic * rbf,
        lambda rbf, periodic: K.ScaleKernel(periodic) * rbf,
        lambda rbf, periodic: periodic + rbf,
    ],
)
def test_a_grown_kernel_gets_the_starting_points_of_a_candidate(spell):
    def rbf():
        return K.RBFKernel(lengthscale_prior=P.GammaPrior(2.0, 1.0)).initialize(lengthscale=3.0)

    data = as_training_data(*drawn("Scale(Periodic)", count=12))
    alone = Candidate(copy_with_amplitudes(spell(rbf(), K.PeriodicKernel())))
    fitted = copy_with_amplitudes(rbf().initialize(lengthscale=0.01))
    children = grow(
        Candidate(copy_with_amplitudes(rbf())), fitted, 0.1, [copy_with_amplitudes(K.PeriodicKernel())]
    )
    (child,) = (child for child in children if child.form.text == alone.form.text)
    torch.testing.assert_close(cold_matrices(child, data, seed=3), cold_matrices(alone, data, seed=3))


def test_a_grown_kernel_also_starts_from_its_parents_fit_in_any_order():
    parent = Candidate(copy_with_amplitudes(K.RBFKernel() + K.MaternKernel()))
    matern, rbf = K.MaternKernel().initialize(lengthscale=2.0), K.RBFKernel().initialize(lengthscale=5.0)
    child = next(
        grow(parent, copy_with_amplitudes(matern + rbf), 0.1, [copy_with_amplitudes(K.LinearKernel())])
    )
    warm = fitting.plan_fit(child, as_training_data(*drawn("Linear", count=12)), seed=0).warm_groups
    terms = Space(child.kernel).kernel_at(torch.tensor(warm[0][0])).kernels
    assert [term.base_kernel.lengthscale.item() for term in terms[:2]] == pytest.approx([5.0, 2.0])


def test_a_product_on_the_sunspots_fits_as_well_as_it_does_alone():
    from statsmodels.datasets import sunspots

    years = sunspots.load_pandas().data[:100]
    x, y = years.YEAR, years.SUNACTIVITY
    (alone,) = select_kernel([K.RBFKernel() * K.PeriodicKernel()], x, y, seed=0).ranking
    ranking = select_kernel([K.RBFKernel(), K.PeriodicKernel()], x, y, depth=2, seed=0).ranking
    (product,) = (entry for entry in ranking if label(entry) == "Periodic*Scale(RBF)")
    assert product.bic <= alone.bic + 0.01


def test_the_sunspot_cycle_is_found_from_an_unlucky_seed():
    from statsmodels.datasets import sunspots

    years = sunspots.load_pandas().data[:280]
    # With this seed, each random starting point ends in a fit that has dropped the periodic factor.
    result = select_kernel([K.RBFKernel() * K.PeriodicKernel()], years.YEAR, years.SUNACTIVITY, seed=10)
    assert periods_of(result.best) == [pytest.approx(10.5, abs=1)]
    assert result.ranking[0].bic < 2375


def test_a_product_with_a_linear_kernel_is_charged_for_one_amplitude():
    x = torch.linspace(0, 10, 30, dtype=torch.float64)
    y = x * (2 * x).sin() + 0.1 * (99 * x.square()).sin()
    (alone,) = select_kernel([K.RBFKernel() * K.LinearKernel()], x, y, seed=0).ranking
    ranking = select_kernel([K.RBFKernel(), K.LinearKernel()], x, y, depth=2, seed=0).ranking
    (product,) = (entry for entry in ranking if entry.key == alone.key)
    assert product.bic <= alone.bic + 0.01


def test_a_beam_grows_the_runners_up_and_tries_each_structure_once(repo, monkeypatch):  # noqa: F811
    x, y = drawn("Scale(Periodic)", count=25)
    candidates = [K.RBFKernel(), K.PeriodicKernel()]
    fits = counted(monkeypatch, fitting, "fit")
    greedy = select_kernel(candidates, x, y, depth=2, seed=0, repository=repo).ranking
    wide = select_kernel(candidates, x, y, depth=2, seed=0, repository=repo, beam=2).ranking
    assert set(map(label, wide)) - set(map(label, greedy)) == {"RBF*Scale(RBF)", "Scale(RBF)+Scale(RBF)"}
    assert len(fits) == len(wide) == 8


def test_a_beam_with_nothing_to_grow_says_so():
    with pytest.warns(UserWarning, match="beam=3 has no effect") as caught:
        select_kernel([K.LinearKernel()], *drawn("Linear", count=10), beam=3)
    assert caught[0].filename == __file__


def two_columns():
    """Return data that is linear in the first column and periodic in the second, whose units differ."""
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(40, 2, generator=generator, dtype=torch.float64) * torch.tensor([1e6, 10])
    noise = 0.05 * torch.randn(40, generator=generator)
    return x, 3e-6 * x[:, 0] + (2 * torch.pi * x[:, 1] / 2.3).sin() + noise


def test_per_dimension_finds_what_each_column_does():
    x, y = two_columns()
    candidates = [K.LinearKernel(), K.PeriodicKernel()]
    result = select_kernel(candidates, x, y, depth=2, seed=0, per_dimension=True)
    truth = K.LinearKernel(active_dims=[0]) + K.ScaleKernel(K.PeriodicKernel(active_dims=[1]))
    assert result.ranking[0].key == Repository.key_for(truth)
    assert periods_of(result.best) == [pytest.approx(2.3, rel=0.01)]
    assert (result.model()(x[:5]).mean - y[:5]).abs().max() < 0.2
    assert all(kernel.active_dims is None for kernel in candidates)


@each_method
def test_per_dimension_reaches_into_products_and_names_what_it_leaves(options):
    tied = [K.RBFKernel(ard_num_dims=2), K.LinearKernel(active_dims=[0])]
    candidates = [K.ScaleKernel(K.RBFKernel()) * K.MaternKernel(), *tied]
    with pytest.warns(UserWarning, match="(?s)leaves these.*candidate 1: RBF.*candidate 2: Linear"):
        result = select_kernel(candidates, *two_columns(), seed=0, per_dimension=True, **options)
    expected = [K.ScaleKernel(tied[0]), tied[1]]
    for dims in ([0], [1]):
        expected.append(K.ScaleKernel(K.RBFKernel(active_dims=dims)) * K.MaternKernel(active_dims=dims))
    assert sorted(entry.key for entry in result.ranking) == sorted(map(Repository.key_for, expected))


def test_a_factor_keeps_the_columns_that_its_scale_chose():
    base = copy_with_amplitudes(K.ScaleKernel(K.RBFKernel(), active_dims=[1]))
    _, product = grow(Candidate(base), base, 0.1, [base])
    assert [factor.active_dims.tolist() for factor in product.kernel.kernels] == [[1], [1]]


def assert_each_key_leads_to_its_kernel(result, repository):
    assert len({entry.key for entry in result.ranking}) == len(result.ranking)
    for entry in result.ranking:
        assert periods_of(repository[entry.key]) == periods_of(entry.kernel)


@each_method
def test_the_later_of_two_frozen_kernels_gets_a_suffix(repo, options):  # noqa: F811
    x, y = drawn("Scale(Periodic)", count=20)
    options = options | ({"depth": 2} if options["method"] == "bic" else {})
    key = Repository.key_for(K.ScaleKernel(K.PeriodicKernel()))
    for periods in ([2.3, 1.7], [1.7, 2.3]):  # the second search recalls the fits, under each other's keys
        result = select_kernel(map(frozen_at, periods), x, y, seed=0, repository=repo, **options)
        assert_each_key_leads_to_its_kernel(result, repo)
        assert periods_of(repo[key]) + periods_of(repo[f"{key}-2"]) == periods
    stored = len(repo.find())
    select_kernel(map(frozen_at, periods), x, y, seed=0, repository=repo, **options)
    assert len(repo.find()) == stored


def test_it_matters_where_a_frozen_value_is():
    def kernel(in_product, alone):
        return frozen_at(in_product) * K.RBFKernel() + frozen_at(alone)

    assert identity_of(kernel(1, 2)) != identity_of(kernel(2, 1))
    assert identity_of(kernel(1, 2)) == identity_of(frozen_at(2) + K.RBFKernel() * frozen_at(1))


def test_a_frozen_layer_within_a_kernel_tells_it_apart():
    first, second = K.RBFKernel(), K.RBFKernel()
    for kernel, weight in ((first, 1.0), (second, 2.0)):
        kernel.features = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
        kernel.features.weight.fill_(weight)
    assert identity_of(first) != identity_of(second)


def test_identities_are_those_that_release_1_stored():
    assert (
        identity_of(copy_with_amplitudes(K.RBFKernel(active_dims=[0]) * K.RBFKernel(active_dims=[1])))
        == "Scale(RBF*RBF)@170344fe/bba2b66d977462f1"
    )
    assert (
        identity_of(copy_with_amplitudes(frozen_at(2.5) + K.LinearKernel()))
        == "Linear+Scale(Periodic)@738a43e2/0ad341716aa3c300"
    )


def test_a_search_stored_as_release_1_did_resumes_with_no_fit(repo, monkeypatch):  # noqa: F811
    x, y = drawn("Scale(Periodic)", count=20)
    candidates = [frozen_at(2.3), frozen_at(1.7), K.LinearKernel()]
    with monkeypatch.context() as release_1:
        release_1.setattr("graphser.selection.bic._drop_spare_scale", lambda candidate: candidate)
        release_1.setattr("graphser.selection.candidates.identity_of", release_1_identity_of)
        for module in ("bic", "candidates"):
            release_1.setattr(
                f"graphser.selection.{module}.make_keys_distinct", lambda candidates, taken=(): None
            )
        before = select_kernel(candidates, x, y, depth=2, seed=0, repository=repo)
    fits = counted(monkeypatch, fitting, "fit")
    resumed = select_kernel(candidates, x, y, depth=2, seed=0, repository=repo)
    assert not fits
    assert [entry.bic for entry in resumed.ranking] == [entry.bic for entry in before.ranking]
    assert_each_key_leads_to_its_kernel(resumed, repo)
