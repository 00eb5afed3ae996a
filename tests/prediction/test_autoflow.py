import copy
import dataclasses
import gc
import pickle
import types
import weakref

import gpytorch
import numpy as np
import pytest
import torch
import zoo
from torch import nn

import graphser
from graphser import GraphserError, autoflow

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly", "ignore:The input matches")
X = np.random.default_rng(0).random((12, 2))
CALLS = []


@pytest.fixture(autouse=True)
def no_calls_yet():
    CALLS.clear()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.gain, self.shift = nn.Linear(2, 3).double(), 2.0, np.zeros(3)

    @autoflow
    def forward(self, x, power=1):
        return (self.fc(x) * self.gain + torch.tensor(self.shift)) ** power

    @autoflow((torch.float64, [None, 2]), (torch.int32, []))
    def build_scaled(self, x, factor):
        return {"scaled": self(x) * factor}

    @autoflow(compile=True)
    def fast(self, x, power=1):
        CALLS.append(x.shape)
        return self(x, power)


class GP(zoo.Exact):
    def __init__(self):
        super().__init__(zoo.X.double(), zoo.Y.double(), gpytorch.likelihoods.GaussianLikelihood())
        self.double().eval()

    @autoflow((torch.float64, [None, 2]), compile=True)
    def build_posterior(self, x):
        CALLS.append(x.shape)
        return self(x)

    @autoflow
    def eager_mean(self, x):
        return self(x).mean


def compiled(function):
    return type("Model", (nn.Module,), {"run": autoflow(compile=True)(function)})()


def assert_true_posterior(model, x):
    found = model.compute_posterior(x)
    reference = copy.deepcopy(model).train().eval()(torch.tensor(x))
    np.testing.assert_allclose(found.mean, reference.mean.detach(), atol=1e-10)
    np.testing.assert_allclose(found.variance, reference.variance.detach(), atol=1e-10)


def test_numpy_in_and_out_but_tensors_pass_through():
    net = Net()
    tensor = net(torch.tensor(X))
    assert tensor.requires_grad
    np.testing.assert_array_equal(net(X), tensor.detach())
    np.testing.assert_array_equal(net(x=X[::-1].tolist(), power=2), tensor.detach().flip(0) ** 2)


def test_build_provides_compute():
    class Own(Net):
        def compute_other(self):
            return "own"

        @autoflow
        def build_other(self):
            return self.fc.bias

        def build_scaled(self, x, factor):
            return -super().build_scaled(x, factor)["scaled"]

    class Heir(Own):
        @autoflow
        def build_other(self):
            return self.fc.weight

    net, own = Net(), Own()
    np.testing.assert_array_equal(net.compute_scaled(X, 3)["scaled"], net(X) * 3)
    np.testing.assert_array_equal(own.compute_scaled(X, 3), own(X) * -3)
    assert own.compute_other() == Heir().compute_other() == "own"
    own.build_other()[:] = 7
    assert (own.fc.bias != 7).all()


@pytest.mark.parametrize(
    "args, message",
    [
        ((X[0], 1), r"'x' of Net.build_scaled must have the shape \[None, 2\], not \[2\]"),
        ((X.T, 1), r"not \[2, 12\]"),
        ((X, 1.5), "'factor'.* must be torch.int32"),
        ((X, 2**40), "cannot hold"),
        ((X.astype(complex), 1), "must be torch.float64"),
        ((X.astype(str), 1), "not numbers"),
    ],
)
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_declarations_are_checked(args, message):
    with pytest.raises(GraphserError, match=message):
        Net().compute_scaled(*args)


def test_wrong_declarations():
    with pytest.raises(GraphserError, match="cannot read"):
        autoflow(("float64", [2]))
    with pytest.raises(GraphserError, match="2 specs for the 1"):
        autoflow(torch.float32, torch.float32)(lambda self, x: x)


def test_it_compiles_once_for_each_instance_and_signature():
    first, second = Net(), Net()
    uses = [(first, X, 1), (first, X, 2), (first, X[:3], 1), (second, X, 1)]
    for net, x, power in uses:
        net.fast(x, power)
    CALLS.clear()
    first.fc.weight.data.add_(1)
    for net, x, power in uses:
        np.testing.assert_array_equal(net.fast(x + 1, power), net(x + 1, power))
    assert not CALLS


@pytest.mark.parametrize(
    "change",
    [
        lambda net: setattr(net, "gain", 3.0),
        lambda net: net.shift.fill(1),
        lambda net: setattr(net, "fc", nn.Linear(2, 3).double()),
        lambda net: setattr(net.fc.weight, "data", torch.ones(3, 2).double()),
        lambda net: net.fc.register_forward_hook(lambda module, args, out: -out),
        lambda net: net.float(),
    ],
)
def test_a_changed_net_is_never_stale(change):
    net = Net()
    before = net.fast(X)
    change(net)
    assert not np.array_equal(net.fast(X), before)
    np.testing.assert_array_equal(net.fast(X), net(X))


@pytest.mark.parametrize(
    "change",
    [
        lambda gp: setattr(gp.covar_module.base_kernel, "lengthscale", 0.2),
        lambda gp: setattr(gp.likelihood, "noise", 0.01),
        lambda gp: gp.set_train_data(targets=-gp.train_targets),
        lambda gp: gp.set_train_data(gp.train_inputs[0][:5], gp.train_targets[:5], strict=False),
        lambda gp: gp.train_targets.data.mul_(2),
    ],
)
def test_a_changed_gp_is_never_stale(change):
    gp = GP()
    before = gp.compute_posterior(X).mean
    change(gp)
    assert not np.allclose(gp.compute_posterior(X).mean, before)
    CALLS.clear()
    assert_true_posterior(gp, X + 0.1)
    assert not CALLS

    eager = GP()
    eager.eager_mean(X)
    change(eager)
    np.testing.assert_allclose(eager.eager_mean(X), gp.compute_posterior(X).mean)


def test_a_gp_that_holds_nan_is_compiled_once():
    gp = GP()
    gp.register_buffer("missing", torch.tensor(float("nan")))
    gp.compute_posterior(X)
    CALLS.clear()
    gp.compute_posterior(X)
    assert not CALLS


def test_a_change_is_noticed_at_any_depth():
    def innermost(self, x):
        link = self.chain
        while link.next:
            link = link.next
        return x * link.gain

    model = compiled(innermost)
    model.chain = last = types.SimpleNamespace(next=None, gain=2.0)
    for _ in range(2000):
        model.chain = types.SimpleNamespace(next=model.chain)
    np.testing.assert_array_equal(model.run(X), X * 2)
    last.gain = 3.0
    np.testing.assert_array_equal(model.run(X), X * 3)


def test_an_item_that_moves_to_the_outer_dict_is_a_change():
    model = compiled(lambda self, x: x * len(self.table))
    model.table = {"inner": {"a": 1, "b": 2}}
    model.run(X)
    model.table["b"] = model.table["inner"].pop("b")
    np.testing.assert_array_equal(model.run(X), X * 2)


def test_compiling_at_the_training_inputs():
    gp = GP()
    for x in zoo.X.double().numpy(), X:
        assert_true_posterior(gp, x)
    CALLS.clear()
    for x in X + 1, zoo.X.double().numpy():
        assert_true_posterior(gp, x)
    assert not CALLS


def test_a_gp_method_that_writes_into_fixed_values_or_reads_outside_ones():
    outside = torch.ones(2)

    class Writes(GP):
        @autoflow(compile=True)
        def run(self, x):
            total = self.train_inputs[0] * 2
            total += x
            return total

        @autoflow(compile=True)
        def read(self, x):
            return outside.exp() + x

    gp = Writes()
    for shift in range(3):
        outside.add_(1)
        np.testing.assert_array_equal(gp.run(X + shift), zoo.X.double().numpy() * 2 + (X + shift))
        np.testing.assert_array_equal(gp.read(X), outside.exp().numpy() + X)


def test_gpytorch_settings_are_part_of_the_signature():
    gp = GP()
    gp.compute_posterior(X)
    with gpytorch.settings.prior_mode():
        assert not gp.compute_posterior(X).mean.any()


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x * 2 if x.sum() > 0 else x - 1,
        lambda self, x: x / x.max().item(),
        lambda self, x: x * len(x[x > 0]),
        lambda self, x: torch.tensor([1.0, 2.0]).add_(x[0]),
        lambda self, x: x.data.mul_(2) if x.sum() > 0 else x.neg_(),
    ],
)
def test_python_that_depends_on_values(function):
    model = compiled(function)
    for shift in np.linspace(2, -2, 9):
        np.testing.assert_array_equal(model.run(X + shift), function(None, torch.tensor(X + shift)))


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: torch.from_numpy(np.sin(x.numpy())),
        lambda self, x: x * x.tolist()[0][0],
        lambda self, x: torch.tensor([x.sum(), x.max()]),
    ],
)
def test_values_that_leave_torch_make_it_run_eagerly(function):
    model = compiled(function)
    with pytest.warns(UserWarning, match="out of torch"):
        model.run(X)
    np.testing.assert_array_equal(model.run(X + 1), function(None, torch.tensor(X + 1)))


def test_the_first_result_is_checked_against_eager():
    model = compiled(lambda self, x: x + np.random.default_rng().random())
    with pytest.warns(UserWarning, match="differs from the eager"):
        first = model.run(X)
    assert (model.run(X) != first).all()


def test_a_side_effect_happens_once():
    model = compiled(lambda self, x: self.norm(x))
    model.norm = nn.BatchNorm1d(2)
    with pytest.warns(UserWarning, match="changes a tensor") as caught:
        model.run(X)
    assert caught[0].filename == __file__
    model.run(X)
    assert model.norm.num_batches_tracked == 2


def test_the_cache_is_neither_saved_nor_keeps_the_model_alive():
    net = Net()
    net.cycle = [net]
    before = graphser.dumps(net), len(pickle.dumps(net))
    net.fast(X)
    assert (graphser.dumps(net), len(pickle.dumps(net))) == before
    np.testing.assert_array_equal(graphser.loads(before[0], trust=[Net]).fast(X), net.fast(X))
    alive = weakref.ref(net)
    del net
    gc.collect()
    assert alive() is None


@dataclasses.dataclass
class Total:
    value: torch.Tensor


class Totals(nn.Module):
    @autoflow(compile=True)
    def total(self, x, kind):
        return kind(value=x.sum())


def test_a_result_in_an_object_never_goes_stale():
    model = Totals()
    found = [model.total(np.full(2, n), Total).value for n in (1.0, 2.0, 3.0)]
    assert found == [2, 4, 6] and isinstance(found[2], np.ndarray)
    with pytest.warns(UserWarning, match="returns a SimpleNamespace"):
        assert [model.total(np.full(2, n), types.SimpleNamespace).value for n in (1.0, 2.0)] == [2, 4]
