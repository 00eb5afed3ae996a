"""BoTorch's models, acquisition functions and samplers, in each state that a loop leaves them in.

Run this file to compare all of them with pickle, in a process that never built them. The tests take a few.
The fully Bayesian models are missing, since they need JAX.
"""

import collections
import contextlib
import copy
import pathlib
import pickle
import sys
import tempfile
import warnings

import torch
from botorch import acquisition as acq
from botorch import models, sampling
from botorch.acquisition import (
    analytic,
    joint_entropy_search,
    logei,
    max_value_entropy_search,
    predictive_entropy_search,
    preference,
    thompson_sampling,
)
from botorch.acquisition import multi_objective as multi
from botorch.acquisition.multi_objective import hypervolume_knowledge_gradient, parego
from botorch.acquisition.multi_objective import logei as multi_logei
from botorch.models import (
    additive_gp,
    contextual,
    contextual_multioutput,
    latent_kronecker_gp,
    map_saas,
    pairwise_gp,
    robust_relevance_pursuit_model,
)
from botorch.models.transforms import ChainedOutcomeTransform, Log, Normalize, Standardize, Warp
from botorch.posteriors import GPyTorchPosterior, PosteriorList
from botorch.posteriors.ensemble import EnsemblePosterior
from botorch.sampling import index_sampler, pathwise, stochastic_samplers
from botorch.utils.multi_objective.box_decompositions import FastNondominatedPartitioning
from gpytorch import kernels, mlls
from gpytorch.distributions import MultivariateNormal
from helpers import python

import graphser

_generator = torch.Generator().manual_seed(0)


def _uniform(*shape):
    return torch.rand(*shape, dtype=torch.double, generator=_generator)


X, NEW_X, PROBE = _uniform(10, 2), _uniform(2, 2), _uniform(3, 2)
Y = (5 * X[:, :1]).sin() + X[:, 1:] + 3
TWO_Y = torch.cat([Y, 9 - Y.square() / 4 + X[:, :1]], dim=-1)
TASKS = torch.arange(10.0).double().remainder(2).unsqueeze(-1)
PAIRS = torch.tensor([[0, 1], [2, 3], [4, 5], [1, 6]])
BOUNDS = torch.tensor([[0.0, 0.0], [1.0, 1.0]]).double()


def _with_tasks(inputs):
    return torch.cat([inputs, TASKS[: len(inputs)]], dim=-1)


def _single(**options):
    return models.SingleTaskGP(X, Y, **options)


MODELS = {
    "single task": lambda: _single(input_transform=Normalize(2)),
    "fixed noise": lambda: _single(train_Yvar=torch.full_like(Y, 0.01)),
    "two outputs": lambda: models.SingleTaskGP(X, TWO_Y, input_transform=Normalize(2)),
    "warped": lambda: _single(input_transform=Warp(2, [0, 1], bounds=BOUNDS)),
    "log outcomes": lambda: _single(outcome_transform=ChainedOutcomeTransform(a=Log(), b=Standardize(1))),
    "linear kernel": lambda: _single(covar_module=kernels.LinearKernel()),
    "random features": lambda: _single(covar_module=kernels.RFFKernel(4, num_dims=2)),
    "grid": lambda: _single(
        covar_module=kernels.GridInterpolationKernel(kernels.RBFKernel(), 6, grid_bounds=[(-1, 2)] * 2)
    ),
    "mixed": lambda: models.MixedSingleTaskGP(_with_tasks(X), Y, cat_dims=[2]),
    "multi-fidelity": lambda: models.SingleTaskMultiFidelityGP(X, Y, data_fidelities=[1]),
    "multi-task": lambda: models.MultiTaskGP(_with_tasks(X), Y, task_feature=2, output_tasks=[0]),
    "Kronecker": lambda: models.KroneckerMultiTaskGP(X, TWO_Y),
    "latent Kronecker": lambda: latent_kronecker_gp.LatentKroneckerGP(X, BOUNDS[:, :1], TWO_Y),
    "higher order": lambda: models.HigherOrderGP(X, TWO_Y.unsqueeze(-1) * (1 + BOUNDS[:, 0])),
    "list": lambda: models.ModelListGP(_single(input_transform=Normalize(2)), _single()),
    "variational": lambda: models.SingleTaskVariationalGP(X, Y, inducing_points=4),
    "pairwise": lambda: models.PairwiseGP(X, PAIRS, input_transform=Normalize(2)),
    "additive MAP SAAS": lambda: map_saas.AdditiveMapSaasSingleTaskGP(X, Y),
    "ensemble MAP SAAS": lambda: map_saas.EnsembleMapSaasSingleTaskGP(X, Y),
    "orthogonal additive": lambda: additive_gp.OrthogonalAdditiveGP(X, Y),
    "robust": lambda: robust_relevance_pursuit_model.RobustRelevancePursuitSingleTaskGP(X, Y),
    "SAC": lambda: contextual.SACGP(X, Y, None, {"a": [0], "b": [1]}),
    "LCE-A": lambda: contextual.LCEAGP(X, Y, None, {"a": [0], "b": [1]}),
    "LCE-M": lambda: contextual_multioutput.LCEMGP(_with_tasks(X), Y, task_feature=2, output_tasks=[0]),
}


def _inputs_for(model, inputs):
    has_task_column = isinstance(model, models.MixedSingleTaskGP | models.MultiTaskGP)
    return _with_tasks(inputs) if has_task_column else inputs


def fitted(model):
    """Take a few steps, which leave a model as a whole fit would: in eval mode, and with gradients."""
    if isinstance(model, models.ModelListGP):
        return models.ModelListGP(*map(fitted, model.models)).eval()
    model.train()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        (-_likelihood_of_data(model).sum()).backward()
        optimizer.step()
    return model.eval()


def _likelihood_of_data(model):
    if isinstance(model, models.SingleTaskVariationalGP):
        return mlls.VariationalELBO(model.likelihood, model.model, len(X))(model(X), Y.squeeze(-1))
    is_pairwise = isinstance(model, models.PairwiseGP)
    objective = (
        pairwise_gp.PairwiseLaplaceMarginalLogLikelihood if is_pairwise else mlls.ExactMarginalLogLikelihood
    )
    inputs = () if is_pairwise else model.train_inputs
    return objective(model.likelihood, model)(model(*model.train_inputs), model.train_targets, *inputs)


def predicted(model):
    model = fitted(model)
    with torch.no_grad():
        model.posterior(_inputs_for(model, PROBE))
    return model


def condition(model, noise=None):
    inputs = _inputs_for(model, NEW_X)
    if isinstance(model, models.PairwiseGP):
        return model.condition_on_observations(inputs, PAIRS[:1])
    outcomes = 3 + NEW_X[:, : model.num_outputs]
    if noise is None and getattr(model.likelihood, "second_noise_covar", False) is None:
        noise = 0.01  # a likelihood with fixed noise needs it
    options = {} if noise is None else {"noise": torch.full_like(outcomes, noise)}
    inputs = [inputs, inputs] if isinstance(model, models.ModelListGP) else inputs
    return model.condition_on_observations(inputs, outcomes, **options)


def _copied(model):
    copy.deepcopy(model)  # which may leave something on the original too
    return copy.deepcopy(model)


MODEL_STATES = {
    "new": lambda model: model,
    "fitted": fitted,
    "predicted": predicted,
    "conditioned": lambda model: condition(predicted(model)),
    "conditioned with noise": lambda model: condition(predicted(model), 1e-5),
    "conditioned twice": lambda model: condition(condition(predicted(model), 1e-5), 0.5),
    "fantasized": lambda model: predicted(model).fantasize(_inputs_for(model, NEW_X), _sobol(2)),
    "copied": lambda model: _copied(predicted(model)),
}


def _sobol(count=4):
    return sampling.SobolQMCNormalSampler(torch.Size([count]), seed=0)


def _gp(name="single task"):
    return predicted(MODELS[name]())


REFERENCE = torch.zeros(2).double()


def _partitioning():
    return FastNondominatedPartitioning(REFERENCE, TWO_Y)


ACQUISITIONS = {
    "LogEI": lambda: acq.LogExpectedImprovement(_gp(), 4.0),
    "LogPI": lambda: analytic.LogProbabilityOfImprovement(_gp(), 4.0),
    "UCB": lambda: acq.UpperConfidenceBound(_gp(), 2.0),
    "posterior mean": lambda: acq.PosteriorMean(_gp()),
    "LogNEI": lambda: analytic.LogNoisyExpectedImprovement(_gp("fixed noise"), X, num_fantasies=2),
    "constrained LogEI": lambda: analytic.LogConstrainedExpectedImprovement(
        _gp("two outputs"), 4.0, 0, {1: (None, 7.0)}
    ),
    "qLogEI": lambda: logei.qLogExpectedImprovement(_gp(), 4.0, _sobol(), X_pending=NEW_X),
    "qLogNEI": lambda: logei.qLogNoisyExpectedImprovement(_gp(), X, _sobol()),
    "qNEI": lambda: acq.qNoisyExpectedImprovement(_gp(), X, _sobol()),
    "qUCB": lambda: acq.qUpperConfidenceBound(_gp(), 2.0, _sobol()),
    "qPI": lambda: acq.qProbabilityOfImprovement(_gp(), 4.0, _sobol()),
    "qSimpleRegret": lambda: acq.qSimpleRegret(_gp(), _sobol()),
    "qKG": lambda: acq.qKnowledgeGradient(_gp(), 2, _sobol(2)),
    "qMultiStep": lambda: acq.qMultiStepLookahead(_gp(), [1], samplers=[_sobol(2)]),
    "qNIPV": lambda: acq.qNegIntegratedPosteriorVariance(_gp(), NEW_X),
    "qMES": lambda: max_value_entropy_search.qMaxValueEntropy(_gp(), X, 2, 2, 4, X_pending=NEW_X),
    "GIBBON": lambda: max_value_entropy_search.qLowerBoundMaxValueEntropy(_gp(), X, 2, X_pending=NEW_X),
    "qJES": lambda: joint_entropy_search.qJointEntropySearch(_gp(), NEW_X, 4.5 + NEW_X[:, :1]),
    "qPES": lambda: predictive_entropy_search.qPredictiveEntropySearch(_gp(), NEW_X, max_ep_iterations=3),
    "Thompson": lambda: thompson_sampling.PathwiseThompsonSampling(_gp()),
    "EUBO": lambda: preference.AnalyticExpectedUtilityOfBestOption(_gp("pairwise"), previous_winner=X[:1]),
    "fixed feature": lambda: acq.FixedFeatureAcquisitionFunction(
        acq.PosteriorMean(_gp("mixed")), 3, [2], [1]
    ),
    "proximal": lambda: acq.ProximalAcquisitionFunction(acq.UpperConfidenceBound(_gp(), 2.0), BOUNDS[1]),
    "EHVI": lambda: multi.ExpectedHypervolumeImprovement(_gp("two outputs"), [0, 0], _partitioning()),
    "qLogEHVI": lambda: multi_logei.qLogExpectedHypervolumeImprovement(
        _gp("two outputs"), REFERENCE, _partitioning(), _sobol()
    ),
    "qLogNEHVI": lambda: multi_logei.qLogNoisyExpectedHypervolumeImprovement(
        _gp("list"), REFERENCE, X, _sobol()
    ),
    "qLogNParEGO": lambda: parego.qLogNParEGO(_gp("list"), X, sampler=_sobol()),
    "qHVKG": lambda: hypervolume_knowledge_gradient.qHypervolumeKnowledgeGradient(
        _gp("list"), REFERENCE, num_fantasies=2, num_pareto=1
    ),
}

SAMPLERS = {
    "Sobol": _sobol,
    "IID": lambda: sampling.IIDNormalSampler(torch.Size([4])),
    "list of samplers": lambda: sampling.ListSampler(_sobol(), _sobol()),
    "index": lambda: index_sampler.IndexSampler(torch.Size([4])),
    "stochastic": lambda: stochastic_samplers.StochasticSampler(torch.Size([4])),
    "forked": lambda: stochastic_samplers.ForkedRNGSampler(torch.Size([4])),
    "pairwise Sobol": lambda: sampling.PairwiseSobolQMCNormalSampler(torch.Size([4]), seed=1),
    "pairwise IID": lambda: sampling.PairwiseIIDNormalSampler(torch.Size([4]), seed=1),
    "Matheron paths": lambda: pathwise.draw_matheron_paths(_gp(), torch.Size([2])),
}


def _used(obj):
    behaviour(obj)
    return obj


OTHER_STATES = {"new": lambda obj: obj, "used": _used, "copied": lambda obj: copy.deepcopy(_used(obj))}


def behaviour(obj):
    """Return the tensors that a loop would get from an object next."""
    torch.manual_seed(1)
    with torch.no_grad():
        if isinstance(obj, models.model.Model):
            return _moments(obj)
        if isinstance(obj, acq.AcquisitionFunction):
            is_one_shot = isinstance(obj, acq.OneShotAcquisitionFunction)
            return [obj(torch.stack([PROBE, X[:3]]) if is_one_shot else PROBE.unsqueeze(1))]
        return [obj(_input_of_sampler(obj))]


def _moments(model):
    posterior = model.posterior(_inputs_for(model, PROBE))
    if isinstance(model, latent_kronecker_gp.LatentKroneckerGP):
        return [posterior.rsample()]
    return [posterior.mean, posterior.variance]


def _input_of_sampler(sampler):
    normal = GPyTorchPosterior(MultivariateNormal(PROBE[:, 0], torch.eye(3).double()))
    if isinstance(sampler, sampling.ListSampler):
        return PosteriorList(normal, normal)
    if isinstance(sampler, index_sampler.IndexSampler):
        return EnsemblePosterior(TWO_Y.view(5, 2, 2))
    return normal if isinstance(sampler, sampling.MCSampler) else PROBE


def all_cases():
    """List each object's name with each of its states."""
    others = [(name, state) for name in ACQUISITIONS | SAMPLERS for state in OTHER_STATES]
    return [(name, state) for name in MODELS for state in MODEL_STATES] + others


def build(name, state):
    torch.manual_seed(0)
    states = MODEL_STATES if name in MODELS else OTHER_STATES
    return states[state]((MODELS | ACQUISITIONS | SAMPLERS)[name]())


def compare_in_new_process(cases, folder):
    """Return, for each case, how graphser's copy and pickle's compare with the original."""
    verdicts = {}
    for number, case in enumerate(cases):
        try:
            original = build(*case)
        except Exception as error:
            verdicts[case] = (f"BoTorch cannot: {error!r}"[:200],) * 2
        else:
            verdicts[case] = _save_both(original, folder / str(number))
    python("-c", f"import catalogue_botorch; catalogue_botorch.load_all({str(folder)!r})")
    for number, case in enumerate(cases):
        if None in verdicts[case]:
            loaded = pickle.loads((folder / f"{number}.verdicts").read_bytes())
            verdicts[case] = tuple(saving or loading for saving, loading in zip(verdicts[case], loaded))
    return verdicts


def _save_both(original, stem):
    """Write both copies, and then the original's behaviour. Return the error of each, or None."""
    writers = {
        ".gser": lambda path: graphser.save(original, path),
        ".pickle": lambda path: torch.save(original, path, pickle_protocol=4),
    }
    errors = []
    for suffix, write in writers.items():
        try:
            write(stem.with_suffix(suffix))
            errors.append(None)
        except Exception as error:
            errors.append(f"not saved: {error}"[:400])
    has_predicted = getattr(original, "prediction_strategy", None) is not None
    try:
        torch.save((has_predicted, _outputs(original, has_predicted)), stem.with_suffix(".expected"))
    except Exception as error:
        return (f"BoTorch cannot: {error!r}"[:200],) * 2
    return tuple(errors)


def _outputs(obj, has_predicted):
    results = []
    if has_predicted:  # first, since such a model allows it at once
        torch.manual_seed(1)
        with contextlib.suppress(Exception), torch.no_grad():  # not every model can be conditioned
            results = _moments(condition(obj, 0.02))
    return behaviour(obj) + results


def load_all(folder):
    warnings.simplefilter("ignore")
    readers = {
        ".gser": lambda path: graphser.load(path, trust=graphser.inspect(path).untrusted),
        ".pickle": lambda path: torch.load(path, weights_only=False),
    }
    for path in pathlib.Path(folder).glob("*.expected"):
        verdicts = [_verdict(read, path.with_suffix(suffix)) for suffix, read in readers.items()]
        path.with_suffix(".verdicts").write_bytes(pickle.dumps(verdicts))


def _verdict(read, path):
    has_predicted, expected = torch.load(path.with_suffix(".expected"))
    try:
        found = _outputs(read(path), has_predicted)[: len(expected)]  # it may allow more than the original
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-11)
    except Exception as error:
        return f"differs: {error!r}"[:400]
    return "exact" if all(map(torch.equal, found, expected)) else "equal but for rounding"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    chosen = [case for case in all_cases() if case[0] in sys.argv[1:] or not sys.argv[1:]]
    with tempfile.TemporaryDirectory() as scratch:
        results = compare_in_new_process(chosen, pathlib.Path(scratch))
    inexact = collections.defaultdict(list)
    for (name, state), (ours, pickles) in results.items():
        if ours != "exact":
            inexact[name, ours, pickles.partition(":")[0]].append(state)
    for (name, ours, pickles), states in inexact.items():
        print(f"{name} ({', '.join(states)}): {ours} | pickle: {pickles}")
    for column, tool in enumerate(("graphser", "pickle")):
        print(tool, dict(collections.Counter(each[column].partition(":")[0] for each in results.values())))
