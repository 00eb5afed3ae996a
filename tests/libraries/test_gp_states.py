"""GPs come back, and stay, as they are in each state: after predicting, conditioned, copied, sampled."""

import copy
import pickle

import catalogue_botorch as catalogue
import gpytorch
import pytest
import torch
from format_two_gp import POINT, Regression, conditioned
from helpers import assert_same, graph_of, roundtrip, run_code
from torch import nn

import graphser

pytestmark = pytest.mark.filterwarnings("ignore::Warning:botorch", "ignore::Warning:gpytorch")


def variance(model, **keywords):
    """Only with this setting, which is BoTorch's default, does GPyTorch use the factors."""
    with gpytorch.settings.fast_pred_var():
        return model(POINT, **keywords).variance.detach()


def again(obj, **options):
    return roundtrip(obj, trust=[__name__, Regression], **options)


def regression(points):
    inputs = torch.linspace(0, 1, points, dtype=torch.double)
    model = Regression(inputs, inputs.sin()).double().eval()
    variance(model)
    return model


def test_botorch_in_a_new_process(tmp_path):
    cases = [("single task", state) for state in catalogue.MODEL_STATES]
    cases += [(name, "conditioned") for name in ("fixed noise", "list", "grid", "linear kernel", "pairwise")]
    cases += [("two outputs", "fantasized"), ("pairwise", "copied"), ("qJES", "used"), ("Sobol", "used")]
    verdicts = catalogue.compare_in_new_process(cases, tmp_path)
    good = "exact", "equal but for rounding"
    assert {case: ours for case, (ours, _) in verdicts.items() if ours not in good} == {}


@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"device": "cpu"}, {"dtype": torch.double}])
def test_options_keep_the_conditioning(options):
    model = conditioned()
    assert graph_of(model).untrusted == ["format_two_gp.Regression"]
    torch.testing.assert_close(variance(again(model, **options)), variance(model))
    assert variance(model) < 2e-4


def test_saving_again_keeps_it_before_and_after_use():
    model = conditioned()
    loaded = again(model)
    assert torch.equal(variance(again(loaded)), variance(model))
    assert torch.equal(variance(loaded), variance(again(loaded)))


def test_a_pickle_of_a_loaded_gp_needs_no_graphser():
    for model in (conditioned(), regression(5)):
        data = pickle.dumps(again(model))
        assert b"graphser" not in data
        torch.testing.assert_close(variance(pickle.loads(data)), variance(model))
    assert copy.deepcopy(again(conditioned())).prediction_strategy is None  # as for the original


class Holder(nn.Module):
    def __init__(self, gp):
        super().__init__()
        self.gp = gp

    def forward(self, x):
        return self.gp(x)

    @graphser.autoflow()
    def variance(self, x):
        return self.gp(x).variance


def test_live_changes_keep_the_conditioning():
    holder = Holder(conditioned())  # which is in train mode, around a GP in eval mode
    expected = variance(holder.gp)
    with gpytorch.settings.fast_pred_var():
        for _ in range(2):
            assert graphser.predict(holder, POINT.numpy())[1] == pytest.approx(expected.numpy())
            assert holder.variance(POINT.numpy()) == pytest.approx(expected.numpy())
            graphser.apply(holder, freeze=True)
    assert holder.training and torch.equal(variance(holder.gp), expected)


def test_new_hyperparameters_end_the_conditioning_aloud():
    model = conditioned()
    graphser.predict(model, POINT.numpy())
    model.covar_module.outputscale = 3.0
    with pytest.warns(UserWarning, match="conditioned with noise="):
        graphser.predict(model, POINT.numpy())
    torch.testing.assert_close(variance(model), variance(copy.deepcopy(model)))
    with pytest.warns(UserWarning, match="conditioned with noise="):
        again(conditioned(), override={"covar_module.base_kernel": {"nu": 0.5}})


@pytest.mark.filterwarnings("error")
def test_a_constraint_that_fits_keeps_the_conditioning():
    model = conditioned()
    wide = {"lengthscale_constraint": gpytorch.constraints.Interval(0.01, 10)}
    loaded = again(model, override={"covar_module.base_kernel": wide})
    torch.testing.assert_close(variance(loaded), variance(model))


def test_large_factors_stay_out_unless_they_hold_noise():
    model = regression(300)
    plain = model.get_fantasy_model(POINT, torch.ones(1).double())
    noisy = model.get_fantasy_model(POINT, torch.ones(1).double(), noise=torch.tensor([1e-4]).double())
    sizes = [len(graphser.dumps(each)) for each in (model, plain, noisy)]
    assert max(sizes[:2]) < 40_000 < 300 * 300 * 8 < sizes[2]
    for each in (plain, noisy):
        torch.testing.assert_close(variance(again(each)), variance(each), rtol=1e-10, atol=0)


class Variational(gpytorch.models.ApproximateGP):
    def __init__(self):
        distribution = gpytorch.variational.CholeskyVariationalDistribution(4)
        points = torch.linspace(0, 1, 4).unsqueeze(-1)
        super().__init__(gpytorch.variational.VariationalStrategy(self, points, distribution))
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.MaternKernel()
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood()

    forward = Regression.forward


def test_fantasies_of_a_variational_gp_need_no_trust(tmp_path):
    model = Variational().double().eval()
    model(POINT)
    model.variational_strategy._variational_distribution.chol_variational_covar.data.mul_(0.2)
    fantasy = model.get_fantasy_model(POINT + 0.2, torch.ones(1).double())
    both = [fantasy, model.variational_strategy.amortized_exact_gp()]
    graphser.save(both, tmp_path / "gp.gser")
    code = """
        import sys, gpytorch, graphser, torch
        with gpytorch.settings.fast_pred_var():
            for model in graphser.load(sys.argv[1]):
                print(model(torch.tensor([[0.55]], dtype=torch.double)).variance.item())
    """
    found = list(map(float, run_code(code, tmp_path / "gp.gser").split()))
    assert found == pytest.approx([variance(each).item() for each in both], rel=1e-10)
    assert variance(copy.deepcopy(fantasy)) > 2 * found[0]  # which has lost the state


class Scaled(Regression):
    def forward(self, x, scale=1.0):
        return super().forward(x * scale)


def test_a_prior_keeps_the_arguments_of_its_call():
    model = Scaled(torch.rand(5).double(), torch.rand(5).double()).double().eval()
    assert again(model).prediction_strategy is None  # the first call is yet to give them
    expected = variance(model, scale=4.0)
    torch.testing.assert_close(variance(again(model), scale=4.0), expected)
    fantasy = again(model).get_fantasy_model(POINT, torch.ones(1).double(), scale=4.0)
    assert variance(fantasy, scale=4.0) < expected


def test_a_gp_on_a_grid_is_conditioned_with_gradients_on():
    model = catalogue.build("grid", "predicted")
    loaded = roundtrip(model, trust=["botorch"])
    torch.testing.assert_close(*(catalogue.behaviour(catalogue.condition(each)) for each in (loaded, model)))


def test_a_module_sampled_from_its_priors():
    base = gpytorch.kernels.RBFKernel(lengthscale_prior=gpytorch.priors.GammaPrior(3.0, 6.0))
    sampled = gpytorch.kernels.ScaleKernel(base).pyro_sample_from_prior()
    loaded = roundtrip(sampled)
    assert_same(loaded, sampled)
    assert_same(roundtrip(loaded), sampled)


def test_a_copied_pairwise_gp_copies_as_before():
    original = catalogue.build("pairwise", "predicted")
    copied = copy.deepcopy(original)
    assert "__deepcopy__" in vars(original)
    assert roundtrip(original, trust=["botorch"]).__deepcopy__ is not None
    assert roundtrip(copied, trust=["botorch"]).__deepcopy__ is None


def test_a_script_is_written_only_for_a_conditioning_that_the_gp_computes_again():
    with pytest.raises(graphser.GraphserError, match="noise of their own"):
        graphser.to_python(conditioned())
    fantasy = regression(5).get_fantasy_model(POINT, torch.zeros(1, dtype=torch.double))
    assert "Conditioning" not in graphser.to_python(fantasy)
    with pytest.raises(graphser.GraphserError, match="only a load can make"):
        graphser.to_python(gpytorch.kernels.RBFKernel().to_random_module())


def test_removing_a_batch_norm_inside_a_conditioned_gp_ends_the_conditioning_aloud():
    model = conditioned()
    model.features = nn.BatchNorm1d(1).eval()
    with pytest.warns(UserWarning, match="conditioned with noise="):
        graphser.apply(model, batchnorm="remove")
