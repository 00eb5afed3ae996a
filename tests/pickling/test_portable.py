"""Other tools pickle and copy a portable model."""

import copy
import gc
import pickle
import shelve
import threading
import types
import weakref

import gpytorch
import pytest
import torch
import zoo
from helpers import assert_same, python
from torch import nn

import graphser


def repickled(obj):
    return pickle.loads(pickle.dumps(obj))


def periodic_gp():
    model = zoo.Exact(zoo.X, zoo.Y, gpytorch.likelihoods.GaussianLikelihood())
    model.covar_module = gpytorch.kernels.PeriodicKernel(
        period_length_prior=gpytorch.priors.GammaPrior(2.0, 3.0)
    )
    return zoo.nudge(model).eval()


def assert_same_posterior(got, want):
    torch.testing.assert_close(zoo.posterior(zoo.TEST)(got), zoo.posterior(zoo.TEST)(want), rtol=0, atol=0)


# pickle drops a tensor's hooks, class and overlap with others, and refuses the rest whatever the model says.
BEYOND_PICKLE = {"rows_frozen_by_gradient_hook", "parameter_subclass", "parameters_are_views_of_one_buffer"}
BEYOND_PICKLE |= zoo.MAY_REFUSE.keys()
BEYOND_PICKLE.add("statically_quantized")  # whose own `__setstate__` leaves it without a module's tables
SLOW_TO_IMPORT = {"transformers_gpt2", "botorch_single_task"}


@pytest.mark.parametrize("duplicate", [repickled, copy.deepcopy])
@pytest.mark.parametrize("case", sorted(zoo.CASES.keys() - BEYOND_PICKLE - SLOW_TO_IMPORT))
def test_the_zoo(case, duplicate):
    model, probe = zoo.CASES[case]()
    stored = graphser.dumps(model)
    assert graphser.portable(model) is model
    assert graphser.dumps(model) == stored
    twin = duplicate(duplicate(model))
    assert_same(twin, model)
    assert {*map(id, twin.parameters())}.isdisjoint(map(id, model.parameters()))
    results = []
    for each in (twin, model):
        torch.manual_seed(1)
        results.append(probe(each))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_gp_that_has_predicted(tmp_path):
    model = periodic_gp()
    with pytest.raises((AttributeError, pickle.PicklingError), match="local"):
        pickle.dumps(model)
    graphser.portable(model)(zoo.TEST)
    with shelve.open(str(tmp_path / "shelf")) as shelf:
        shelf["gp"] = model
        assert_same_posterior(shelf["gp"], model)
    assert_same_posterior(copy.deepcopy(model), model)
    assert model.prediction_strategy is not None
    fantasy = model.get_fantasy_model(zoo.TEST, zoo.Y[:4])
    assert len(repickled(fantasy).train_targets) == 16


@pytest.mark.parametrize("duplicate", [repickled, copy.deepcopy])
def test_what_is_shared_with_an_enclosing_module_stays_shared(duplicate):
    gp, outer = graphser.portable(periodic_gp()), nn.Module()
    outer.kernel, outer.noise, outer.gp = gp.covar_module, gp.likelihood.noise_covar.raw_noise, gp
    outer.mll = gpytorch.mlls.ExactMarginalLogLikelihood(gp.likelihood, gp)
    outer.settings = gp.settings = {"jitter": [1e-6]}
    twin, optimizer = duplicate([outer, torch.optim.SGD(outer.parameters())])
    assert_same(twin, outer)
    assert twin.noise is twin.gp.likelihood.noise_covar.raw_noise is optimizer.param_groups[0]["params"][0]
    assert twin.settings is twin.gp.settings is not outer.settings


class Closes(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(2.0))

        def power(x, n=2):
            return x if n == 0 else self.gain * power(x, n - 1)

        self.steps = types.SimpleNamespace(power=power)


class Forgets(nn.Linear):
    def __getstate__(self):
        return {key: value for key, value in super().__getstate__().items() if key != "lock"}

    def __setstate__(self, state):
        super().__setstate__(state | {"lock": threading.Lock()})


@pytest.mark.parametrize("duplicate", [repickled, copy.deepcopy])
def test_a_closure_follows_the_copy(duplicate):
    model = graphser.portable(Closes())
    twin = duplicate(model)
    twin.gain.data.fill_(3)
    assert (twin.steps.power(1), model.steps.power(1)) == (9, 4)


def test_a_class_keeps_its_own_way_of_pickling():
    model = graphser.portable(Forgets(2, 2))
    model.lock = threading.Lock()
    assert repickled(model).lock is not model.lock


def test_modules_added_later_are_covered():
    model = graphser.portable(nn.Sequential())
    model.append(periodic_gp())
    assert_same_posterior(repickled(model)[0], model[0])


class Swish(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


@pytest.mark.parametrize("shared", [gpytorch.constraints.Positive()._transform, Swish(), nn.Linear(2, 2)])
def test_a_layer_that_other_models_share_stays_as_it_is(shared):
    attributes = set(vars(shared))
    model = graphser.portable(nn.Sequential(periodic_gp(), shared))
    assert_same(repickled(model), model)
    assert set(vars(shared)) == attributes
    assert b"graphser." not in pickle.dumps([nn.Sequential(shared), gpytorch.kernels.MaternKernel()])


@pytest.mark.parametrize("duplicate", [repickled, copy.deepcopy])
def test_a_plain_layer_that_is_changed_later_is_covered(duplicate):
    model = graphser.portable(nn.Sequential(nn.Linear(2, 2)))
    model[0].register_forward_hook(lambda layer, args, output: output * 0)
    model[0].last = model[0].weight * 2
    assert duplicate(model)(torch.ones(2)).tolist() == [0, 0]


def test_a_shallow_copy_is_shallow_and_pickles_as_itself():
    model = graphser.portable(periodic_gp())
    twin = copy.copy(model)
    twin.name = "twin"
    assert twin.covar_module is model.covar_module
    assert repickled(twin).name == "twin"


def test_a_dropped_model_is_freed_at_once():
    gc.disable()
    try:
        reference = weakref.ref(copy.deepcopy(graphser.portable(nn.Linear(2, 2))))
        assert reference() is None
    finally:
        gc.enable()


def test_only_modules_are_taken():
    with pytest.raises(graphser.GraphserError, match="not a dict"):
        graphser.portable({"model": nn.Linear(1, 1)})


SCRIPT = """
import gpytorch, joblib, torch, graphser

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = gpytorch.kernels.PeriodicKernel(period_length_prior=gpytorch.priors.GammaPrior(2., 3.))
        self.score = lambda: sum(p.log_prob(get(m)).sum() for _, m, p, get, _ in self.named_priors())

    def named_priors(self):
        return self.kernel.named_priors()

def train(rank, model):
    model.kernel.raw_period_length.data += 1

def scored(model):
    return model, model.score().item()

if __name__ == "__main__":
    model = graphser.portable(Net()).share_memory()
    torch.multiprocessing.spawn(train, (model,))
    assert model.kernel.raw_period_length.item() == 1
    [(twin, score)] = joblib.Parallel(2)([joblib.delayed(scored)(model)])
    joblib.dump(twin, "net.joblib")
    assert score == model.score().item() == joblib.load("net.joblib").score().item()
"""


def test_multiprocessing_and_joblib_with_a_script_s_own_class(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    python("script.py", cwd=tmp_path, timeout=600)


class Forwarding(nn.Module):
    """As the wrappers of torch.compile and PEFT, it hands on the attributes that it lacks."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("inner"), name)


def test_a_wrapper_around_a_portable_model_is_copied_whole():
    twin = copy.deepcopy(Forwarding(graphser.portable(nn.Linear(2, 2))))
    assert (type(twin), type(twin.inner)) == (Forwarding, nn.Linear)


def test_the_copy_of_a_module_that_was_parametrized_later_pickles_itself():
    model = nn.utils.parametrizations.weight_norm(graphser.portable(nn.Linear(2, 2)))
    twin = copy.deepcopy(model)
    twin.bias.data.fill_(7)
    assert repickled(twin).bias.tolist() == [7, 7] != model.bias.tolist()
