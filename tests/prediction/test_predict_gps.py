"""`predict` and `evaluate` on GPs, against the libraries' own posteriors."""

import botorch_models as cases
import gpytorch
import numpy as np
import pytest
import torch
import zoo
from botorch.models import GenericDeterministicModel, ModelList
from botorch.models.latent_kronecker_gp import LatentKroneckerGP
from botorch.models.transforms import Normalize
from botorch_models import TEST, build
from gpytorch import likelihoods
from scipy import stats

from graphser import GraphserError, evaluate, predict

pytestmark = pytest.mark.filterwarnings("ignore::linear_operator.utils.warnings.NumericalWarning")


def close(actual, expected, rtol=1e-6):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else np.asarray(expected)
    assert np.shape(actual) == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=rtol * np.abs(expected).max())


def agree_with_moments(samples, mean, variance):
    count = len(samples)
    assert samples.shape[1:] == mean.shape
    assert (np.abs(samples.mean(0) - mean) < 5 * np.sqrt(variance / count)).all()
    np.testing.assert_allclose(samples.var(0), variance, rtol=0.2)


def exact(likelihood=None):
    return zoo.Exact(zoo.X, zoo.Y, likelihood or likelihoods.GaussianLikelihood()).eval()


@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("name", cases.GAUSSIAN)
def test_a_gaussian_posterior(name, noisy):
    # From a model of its own, in case `predict` should damage the one that it is given.
    posterior = build(name).posterior(TEST, observation_noise=noisy)
    model = build(name)
    was_training = model.training
    options = {"observation_noise": noisy, "batch_size": 3}
    mean, variance = predict(model, TEST.numpy(), **options)
    lower, upper = predict(model, TEST.numpy(), output="interval", level=0.8, **options)
    assert model.training == was_training

    close(mean, posterior.mean.squeeze(-1))
    close(variance, posterior.variance.squeeze(-1))
    close(lower, posterior.quantile(torch.tensor(0.1)).squeeze(-1))
    close(upper, posterior.quantile(torch.tensor(0.9)).squeeze(-1))
    if noisy:
        targets = (posterior.mean + 1).detach().reshape(-1, *posterior.mean.shape[-2:])[0].squeeze(-1)
        expected = -stats.norm(mean, np.sqrt(variance)).logpdf(targets.numpy()).mean()
        close(evaluate(model, TEST, targets=targets, batch_size=3), expected)


@pytest.mark.parametrize("name", ["single", "two outputs", "multitask", "list", "plain list", "ensemble"])
def test_samples_and_covariance_are_joint_over_all_batches(name):
    model, points = build(name), torch.cat([TEST[:3], TEST[:3] + 0.2])
    samples = predict(model, points, output="samples", number=4000, seed=0, batch_size=2)
    covariance = predict(model, points, output="covariance", batch_size=2)
    mean, variance = predict(model, points)
    agree_with_moments(samples, mean, variance)
    assert covariance.shape == mean.shape * 2
    matrix = covariance.reshape(mean.size, mean.size)
    close(matrix.diagonal(), variance.flatten())
    scales = np.outer(*[np.sqrt(matrix.diagonal())] * 2)
    assert np.abs((np.cov(samples.reshape(4000, -1).T) - matrix) / scales).max() < 0.12


def test_the_covariance_of_a_batch_and_of_interleaved_tasks():
    model = build("batch")
    close(predict(model, TEST, output="covariance"), model.posterior(TEST).distribution.covariance_matrix)
    model, _ = zoo.multitask_gp()
    covariance = predict(model, zoo.TEST, output="covariance")
    expected = model.eval()(zoo.TEST).covariance_matrix
    close(covariance.reshape(expected.shape), expected, 1e-4)


def test_a_seed_repeats_and_leaves_the_global_generator():
    model, state = exact(), torch.get_rng_state()
    first, again, other = (predict(model, zoo.TEST, output="samples", seed=seed) for seed in (1, 1, 2))
    assert first.shape == (1, 4) and (first == again).all() and (first != other).all()
    assert torch.equal(torch.get_rng_state(), state)


def test_samples_at_many_points_keep_their_variance():
    model, points = exact().double(), torch.rand(900, 2, generator=torch.Generator().manual_seed(0))
    samples = predict(model, points, output="samples", number=300, seed=0, observation_noise=True)
    variance = predict(model, points, observation_noise=True).variance
    assert samples.var(0).mean() == pytest.approx(variance.mean(), rel=0.05)


@pytest.mark.parametrize(
    "name", ["log", "list with a log", "plain list", "kronecker", "higher order", "pairwise"]
)
def test_the_moments_of_other_posteriors(name):
    model, points = build(name), TEST / 10
    mean, variance = predict(model, points, batch_size=4)
    posterior = model.posterior(points)
    close(mean, posterior.mean.squeeze(-1), 1e-4)
    close(variance, posterior.variance.squeeze(-1), 1e-4)


@pytest.mark.parametrize("name", ["log", "bilog", "list with a log", "kronecker", "higher order", "ensemble"])
def test_an_interval_holds_its_share_of_the_samples(name):
    model, points = build(name), TEST[:3] / 10
    lower, upper = predict(model, points, output="interval", level=0.8, batch_size=2)
    samples = predict(model, points, output="samples", number=3000, seed=0)
    assert samples.shape[1:] == lower.shape
    assert np.abs((samples < lower).mean(0) - 0.1).max() < 0.03
    assert np.abs((samples > upper).mean(0) - 0.1).max() < 0.03


@pytest.mark.parametrize("name", ["log", "bilog", "ensemble"])
def test_the_density_is_in_the_units_of_the_data(name):
    """Between two close quantiles, the density is their probability over their distance."""
    model = build(name)
    inner, outer = (
        predict(model, TEST, output="interval", level=level, observation_noise=True).upper
        for level in (0.5, 0.52)
    )
    expected = -np.log(0.01 / (outer - inner)).mean()
    assert evaluate(model, TEST, targets=(inner + outer) / 2, batch_size=3) == pytest.approx(
        expected, abs=2e-3
    )


def test_a_fully_bayesian_model_gives_its_mixture():
    model = build("ensemble")
    mean, variance = predict(model, TEST, batch_size=3)
    close(mean, model.posterior(TEST).mixture_mean[:, 0])
    close(variance, model.posterior(TEST).mixture_variance[:, 0])


def test_a_latent_kronecker_gp_gives_no_moments_in_other_units():
    times, values = torch.linspace(0, 1, 3).double()[:, None], zoo.data(12, 3).double()
    plain = LatentKroneckerGP(cases.X / 10, times, values, outcome_transform=None)
    samples = predict(plain, TEST / 10, output="samples", number=2000, seed=0)
    mean, variance = predict(plain, TEST / 10, batch_size=4)
    close(variance, plain.eval().posterior(TEST / 10).variance.reshape(7, 3), 1e-4)
    assert np.abs(samples.mean(0) - mean).max() < 0.06
    standardized = LatentKroneckerGP(cases.X / 10, times, values + 100)
    assert predict(standardized, TEST / 10, output="samples").min() > 90
    with pytest.raises(GraphserError, match="no mean in the data's units"):
        predict(standardized, TEST / 10)


def test_a_list_with_a_deterministic_model():
    model = ModelList(build("single"), GenericDeterministicModel(lambda x: x.sum(-1, True)))
    close(predict(model, TEST, batch_size=4).mean, model.posterior(TEST).mean)


def test_what_a_posterior_lacks_is_refused():
    for name, options, message in [
        ("bilog", {}, "no mean and variance"),
        ("log", {"output": "covariance"}, "no exact covariance"),
        ("kronecker", {"output": "covariance"}, "covariance"),
        ("pairwise", {"observation_noise": True}, "comparisons"),
        ("student", {"observation_noise": True, "output": "interval"}, "no exact interval"),
    ]:
        with pytest.raises(GraphserError, match=message):
            predict(build(name), TEST, **options)


def test_forms_of_input_for_botorch():
    model = build("single")
    close(predict(model, [[1, 2], [3, 4]]).mean, predict(model, [[1.0, 2.0], [3.0, 4.0]]).mean)
    sets = TEST[:6].reshape(3, 2, 2)
    close(predict(model, sets, batch_size=2).mean, model.posterior(sets).mean[..., 0])
    assert predict(model, np.empty((0, 2)), output="interval").lower.shape == (0,)
    line = cases.single(x=cases.X[:, :1], input_transform=Normalize(1))
    close(predict(line, TEST[:, 0]).mean, line.posterior(TEST[:, :1]).mean[:, 0])
    with pytest.raises(GraphserError, match="takes one input"):
        predict(model, TEST, TEST)


def test_a_deterministic_model_gives_an_array():
    close(predict(GenericDeterministicModel(lambda x: x.sum(-1, True)), TEST), TEST.sum(-1, True))


def test_a_botorch_classifier_transforms_its_inputs():
    model = cases.variational(likelihood=likelihoods.BernoulliLikelihood())
    model.posterior(TEST)  # the first call sets the variational distribution
    model.model.variational_strategy._variational_distribution.variational_mean.data.normal_()
    expected = model.likelihood(model.posterior(TEST).distribution).probs.detach()
    close(predict(model, TEST, output="probabilities"), expected)
    close(predict(model, TEST, observation_noise=True).mean, expected)
    close(evaluate(model, TEST, targets=[1] * 7), -expected.log().mean(), 1e-2)


@pytest.mark.parametrize("case", ["exact_gp_after_predicting", "multitask_gp"])
def test_gpytorch_noise_and_default_loss(case):
    model, _ = zoo.CASES[case]()
    expected = model.eval().likelihood(model(zoo.TEST))
    close(predict(model, zoo.TEST, observation_noise=True, batch_size=3).variance, expected.variance, 1e-4)
    targets = torch.ones_like(expected.mean)
    density = torch.distributions.Normal(expected.mean, expected.stddev).log_prob(targets)
    close(evaluate(model, zoo.TEST, targets=targets, batch_size=3), -density.mean(), 1e-4)


@pytest.mark.parametrize("rows", [4, len(zoo.X)])
def test_fixed_noise_at_new_points_is_its_mean(rows):
    model = exact(likelihoods.FixedNoiseGaussianLikelihood(zoo.Y + 0.1, learn_additional_noise=True))
    points = zoo.X[:rows] + 0.05
    with pytest.warns(UserWarning, match="Its mean is used"):
        noisy = predict(model, points, observation_noise=True).variance
    noise = (zoo.Y + 0.1).mean() + model.likelihood.second_noise
    close(noisy - predict(model, points).variance, noise.expand(rows), 1e-4)


def test_a_likelihood_that_is_not_gaussian():
    model = build("student")
    latent = predict(model, TEST)
    mean, variance = predict(model, TEST, observation_noise=True)
    freedom, noise = model.likelihood.deg_free.item(), model.likelihood.noise.item()
    close(variance, latent.variance + noise * freedom / (freedom - 2), 1e-4)
    samples = predict(model, TEST, observation_noise=True, output="samples", number=4000, seed=0)
    agree_with_moments(samples, mean, variance)


def test_a_gpytorch_list_gives_a_list():
    members = [
        exact(),
        exact(likelihoods.GaussianLikelihood(noise_constraint=gpytorch.constraints.GreaterThan(2))),
    ]
    model = gpytorch.models.IndependentModelList(*members)
    for inputs in [(zoo.TEST,), (zoo.TEST, zoo.TEST + 1)]:
        for options in [{}, {"observation_noise": True}, {"output": "interval"}, {"output": "covariance"}]:
            results = predict(model, *inputs, batch_size=3, **options)
            close(np.array(results[1]), predict(members[1], inputs[-1], **options), 1e-4)
    targets = zoo.data(4, 2)
    each = [evaluate(member, zoo.TEST, targets=targets[:, number]) for number, member in enumerate(members)]
    close(evaluate(model, zoo.TEST, targets=targets), np.mean(each))


def test_a_deep_gp_is_evaluated_as_a_mixture():
    model = gpytorch.models.deep_gps.dspp.DSPP(3)
    model.likelihood = likelihoods.GaussianLikelihood()
    means = torch.arange(3.0)[:, None].expand(3, 4)
    model.forward = lambda x: gpytorch.distributions.MultivariateNormal(means, torch.eye(4).expand(3, 4, 4))
    targets = zoo.Y[:4]
    by_member = model.eval().likelihood.log_marginal(targets, model(zoo.TEST))
    expected = -(by_member + model.quad_weights[:, None]).logsumexp(0).mean()
    close(evaluate(model, zoo.TEST, targets=targets), expected, 1e-4)


def test_a_given_loss_gets_targets_in_the_shape_of_the_mean():
    def squared_error(output, targets):
        return (output.mean - targets).square().mean()

    for model, points in [(build("single"), TEST), (exact(), zoo.TEST)]:
        targets = np.arange(len(points), dtype=float)
        expected = np.square(predict(model, points).mean - targets).mean()
        for shaped in (targets, targets[:, None]):
            close(evaluate(model, points, targets=shaped, loss=squared_error, batch_size=3), expected, 1e-4)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda gp: predict(gp, zoo.TEST, output="interval", level=95), "between 0 and 1"),
        (lambda gp: predict(gp, zoo.TEST, level=0.9), 'Pass output="interval"'),
        (lambda gp: predict(gp, zoo.TEST, number=5), 'Pass output="samples"'),
        (lambda gp: predict(gp, zoo.TEST, output="samples", number=0), "number must be"),
        (lambda gp: predict(gp, zoo.TEST, seed="a"), "seed must be"),
        (lambda gp: predict(gp, zoo.TEST, observation_noise=0.1), "True or False"),
        (lambda gp: predict(gp, zoo.TEST[:0], output="samples"), "at least one row"),
        (lambda gp: predict(torch.nn.Linear(2, 1), zoo.TEST, output="interval"), "Only a GP"),
        (lambda gp: predict(torch.nn.Linear(2, 1), zoo.TEST, observation_noise=True), "Only a GP"),
        (lambda gp: predict(zoo.Variational(zoo.X), zoo.TEST, observation_noise=True), "model.likelihood ="),
        (lambda gp: evaluate(gp, zoo.TEST, targets=zoo.TEST), "one column for each output"),
        (lambda gp: evaluate(gp, zoo.TEST, targets=[0, 1, np.nan, 0]), "row 2 is NaN"),
    ],
)
def test_errors(call, message):
    with pytest.raises(GraphserError, match=message):
        call(exact())
