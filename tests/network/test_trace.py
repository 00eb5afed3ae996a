"""Traced Networks against the eager models that they came from."""

import copy
import math
import random
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn

import graphser
from graphser import GraphserError, trace

pytestmark = pytest.mark.filterwarnings("ignore:The traced .* is unchecked")

X = zoo.data(4, 6) - 0.5


class Model(nn.Module):
    """Its forward is the function that it is given."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.fc, self.output, self.bn = nn.Linear(6, 6), nn.Linear(6, 2), nn.BatchNorm1d(6)
        self.gain = nn.Parameter(torch.rand(6))
        self.register_buffer("count", torch.zeros(()))
        self.loose, self.calls, self.history = torch.rand(6), 0, []

    def forward(self, x):
        return self.function(self, x)


def writes_in_place(m, x):
    h = m.fc(x)
    view = h[:, :3]
    h += 1
    h[:, 0] = 0
    total = torch.zeros(3)
    total += view.sum(0)
    return total


def writes_to_a_numpy_constant(m, x):
    return torch.from_numpy(np.ones(6, np.float32)).add_(x[0]) * np.sqrt(2)


def counts_in_a_buffer(m, x):
    m.count += 1
    return m.fc(x) * m.count


def stops_a_gradient(m, x):
    with torch.no_grad():
        target = m.fc(x)
    return m.fc(x) * target


def keeps_its_activation(m, x):
    m.last = m.fc(x)
    return m.last


def attends(m, x):
    rows, width = x.shape
    q, k = m.fc(x).view(rows, 2, width // 2).unbind(1)
    scores = (q @ k.T / math.sqrt(q.size(-1))).masked_fill(~torch.ones(len(x), rows).tril().bool(), -math.inf)
    return torch.einsum("ij,jk->ik", scores.softmax(-1), x).max(1).values


FAITHFUL = {
    "dropout": lambda m, x: m.output(F.dropout(m.bn(m.fc(x)), 0.5, m.training)),
    "noise": lambda m, x: m.fc(x) + torch.randn(6) + torch.rand_like(m.loose) * m.training,
    "own_tensors": lambda m, x: (1 - m.gain.exp())[: x.size(1)] * x + m.loose * 2 + m.fc.weight.T[0],
    "shapes_of_weights": lambda m, x: sum(x[:, i] * m.gain[i] for i in range(m.gain.shape[0])),
    "factories": lambda m, x: torch.zeros(x.size(0), 6, device=m.gain.device, dtype=x.dtype) + m.fc(x),
    "token": lambda m, x: m.gain.expand(x.shape[0], -1) * x,
    "type_test": lambda m, x: m.fc(x) if isinstance(x, torch.Tensor) and torch.is_tensor(x) else -x,
    "layer_made_in_forward": lambda m, x: nn.Softmax(dim=1)(m.fc(m.fc(x))),
    "mode_of_a_layer": lambda m, x: F.dropout(m.fc(x), 0.5, m.bn.training),
    "numpy_on_a_size": lambda m, x: np.float32(2) * m.fc(x) / np.sqrt(x.size(-1)) * (np.float64(0) < x),
    **{f.__name__: f for f in (writes_in_place, writes_to_a_numpy_constant, counts_in_a_buffer)},
    **{f.__name__: f for f in (stops_a_gradient, keeps_its_activation, attends)},
}


def assert_same(model, net, *inputs):
    """Outputs, gradients and statistics agree, over several calls in both modes."""
    for seed, training in enumerate([True, False, True]):
        results = []
        for module in (model, net):
            torch.manual_seed(seed)
            module.zero_grad()
            output = module.train(training)(*inputs)
            if output.requires_grad:
                output.square().sum().backward()
            gradients = {name: p.grad for name, p in module.named_parameters()}
            results.append([output, gradients, module.state_dict()])
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("name", FAITHFUL)
def test_it_does_what_the_model_does(name):
    model = Model(FAITHFUL[name])
    assert_same(model, trace(model), X)


@pytest.mark.parametrize("name", FAITHFUL)
def test_it_loads_with_no_trust(name):
    model = Model(FAITHFUL[name])
    assert_same(model, graphser.loads(graphser.dumps(trace(model))), X)


@pytest.mark.parametrize("name", FAITHFUL)
def test_the_model_is_left_as_it_was(name):
    model = Model(FAITHFUL[name])
    model.bn.eval()
    attributes, state, seed = dict(vars(model)), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    net = trace(model, (X,))
    assert torch.equal(torch.get_rng_state(), seed)
    assert (net.training, net.bn.training) == (True, False)
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    net.train()(X)
    assert vars(model).keys() == attributes.keys() and "isinstance" not in globals()
    assert (model.training, model.bn.training) == (True, False)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    "case",
    [
        "resnet",
        "resnet_edited_after_construction",
        "mixed_train_and_eval",
        "tied_weights_and_shared_module",
        "parametrized",
        "pruned_and_hook_weight_norm",
        "dataclass_enum_partial_and_loose_tensors",
        "lambda_and_hook_made_by_constructor",
    ],
)
def test_models_of_the_zoo(case):
    model, probe = zoo.CASES[case]()
    net = graphser.loads(graphser.dumps(trace(model)))
    assert list(net.state_dict()) == list(model.state_dict())
    outputs = [(torch.manual_seed(1), probe(module))[1] for module in (model, net)]
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


def test_hooks_become_steps():
    model = Model(FAITHFUL["dropout"])
    model.register_forward_pre_hook(lambda module, args: args[0] * 2)
    model.register_forward_hook(lambda module, args, output: output + 1)
    model.fc.register_forward_hook(lambda module, args, output: output * module.bias)
    net = trace(model)
    assert not net.fc._forward_hooks and len(model.fc._forward_hooks) == 1
    assert_same(model, net, X)


def test_each_block_follows_its_own_mode():
    net = trace(nn.Sequential(Model(lambda m, x: F.dropout(x, 0.5, m.training))))
    assert not torch.equal(net(X), X)
    net.get_submodule("0").eval()
    assert torch.equal(net(X), X)


def test_a_layer_may_have_the_name_of_a_method():
    assert isinstance(trace(Model(FAITHFUL["dropout"])).get_submodule("output"), nn.Linear)


def test_a_cut_at_a_block():
    model, x = zoo.trained_resnet(), zoo.data(2, 3, 8, 8)
    net = trace(model)
    features = net.cut("body.0")
    assert torch.equal(features(x), model.body[0](x)) and net.sinks == ["fc"]
    assert list(features.state_dict()) == [f"body.0.{key}" for key in model.body[0].state_dict()]
    assert torch.equal(net.body[-1].conv1.weight, model.body[-1].conv1.weight)


class Masked(nn.Module):
    def forward(self, x, mask=None, *, gain=2):
        return gain * (x if mask is None else x * mask)


def test_arguments_that_are_not_tensors_are_fixed():
    assert torch.equal(trace(Masked())(X, None, gain=2), 2 * X)
    assert torch.equal(trace(Masked(), (X, X > 0))(X, mask=X < 0), 2 * X * (X < 0))
    for wrong in ({"mask": X > 0}, {"gain": 3}):
        with pytest.raises(GraphserError, match="was traced with"):
            trace(Masked())(X, **wrong)


def test_inputs_and_outputs_in_containers():
    model = Model(lambda m, batch: {"y": [m.fc(batch["x"]), batch["x"]], "name": "x"})
    output = trace(model, ({"x": X},))({"x": -X})
    assert torch.equal(output["y"][0], model.fc(-X)) and output["name"] == "x"


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


def counts_in_python(m, x):
    m.calls += 1
    return x if m.calls < 100 else -x


def averages(m, x):
    m.count = 0.9 * m.count + x.mean()
    return x


def assigns_data(m, x):
    m.gain.data = m.gain.data.clamp(0, 1)
    return x


def switches_a_mode(m, x):
    return m.bn.eval()(x)


def borrows_a_setting(m, x):
    eps, m.bn.eps = m.bn.eps, 1.0
    x, m.bn.eps = m.bn(x), eps
    return x


def uses_autocast(m, x):
    with torch.autocast("cpu"):
        return m.fc(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda m, x: x if x.sum() > 0 else -x,
            r"(?s)branches on a tensor.*test_trace.py:\d+.*x.sum\(\) > 0",
        ),
        (lambda m, x: x if m.count > 0 else -x, "branches on a tensor"),
        (lambda m, x: sum(row for row in x), "loops over"),
        (lambda m, x: x if random.random() < 2 else -x, "draws from `random`"),
        (lambda m, x: x * np.random.rand(), "draws from `random`"),
        (lambda m, x: Reverse.apply(x), "autograd.Function"),
        (lambda m, x: m.history.append(x) or x, "attribute 'history'"),
        (lambda m, x: zoo.Config(x), "type Config"),
        (lambda m, x: None, "returns no tensor"),
        (counts_in_python, "attribute 'calls'"),
        (averages, "attribute 'count'"),
        (assigns_data, "assigns to a tensor's `data`"),
        (uses_autocast, "autocast"),
        (switches_a_mode, "the mode of 'bn'"),
        (borrows_a_setting, "attribute 'bn.eps'"),
        (lambda m, x: x if x.dtype in {torch.float32} else -x, "`dtype` up in a set"),
        (lambda m, x: x * np.cbrt(x.size(0)), "NumPy's `cbrt`"),
    ],
)
def test_what_cannot_be_traced_is_refused(function, message):
    model = Model(function)
    with pytest.raises(GraphserError, match=message):
        trace(model)
    assert model.training is True and (model.calls, model.history, model.count) == (0, [], 0)


def test_state_in_a_deque_is_refused_like_that_in_a_list():
    model = Model(lambda m, x: m.recent.append(0) or (x if len(m.recent) < 100 else -x))
    model.recent = deque(maxlen=100)
    with pytest.raises(GraphserError, match="attribute 'recent'"):
        trace(model, (X,))
    assert not model.recent


def test_a_hook_that_replaces_a_weight_is_refused():
    model = Model(FAITHFUL["dropout"])
    model.fc.full = model.fc._parameters.pop("weight")
    model.fc.weight = model.fc.full.detach()
    model.fc.register_forward_pre_hook(lambda layer, args: setattr(layer, "weight", layer.full.tril()))
    with pytest.raises(GraphserError, match="attribute 'fc.weight'"):
        trace(model)


class KeepsStatistics(Model):
    def train(self, mode=True):
        super().train(mode)
        self.bn.train(mode and not self.frozen)
        return self


def test_a_train_of_its_own_must_do_what_a_networks_does():
    model = KeepsStatistics(FAITHFUL["dropout"])
    model.frozen = True
    with pytest.raises(GraphserError, match="overrides `train`, which treats 'bn'"):
        trace(model)
    model.frozen = False
    assert_same(model, trace(model), X)


def test_a_recurrent_layer_may_be_flattened():
    model = Model(lambda m, x: m.rnn.flatten_parameters() or m.rnn(x)[0])
    model.rnn = nn.LSTM(6, 2)
    assert_same(model, trace(model), X)
    assert "flatten_parameters" not in vars(model.rnn)


def test_other_threads_go_on_and_every_patch_is_undone():
    patched = [vars(torch), vars(torch.Tensor), vars(nn.Module), vars(math), globals()]
    before = [dict(names) for names in patched]
    bystander, answers, both_started = nn.Linear(6, 2), [], threading.Barrier(2)
    bystander.register_full_backward_hook(lambda *gradients: None)

    def waits_for_another_thread(m, x):
        answers.append(others.submit(bystander, X).result())
        return m.fc(x)

    def traced(model):
        both_started.wait()
        return trace(model)

    models = [Model(waits_for_another_thread) for _ in range(2)]
    with ThreadPoolExecutor(1) as others, ThreadPoolExecutor(2) as tracers:
        nets = list(tracers.map(traced, models))
    assert answers and all(torch.equal(answer, bystander(X)) for answer in answers)
    assert all(torch.equal(net(X), model.fc(X)) for net, model in zip(nets, models))
    assert all(now[name] is value for now, old in zip(patched, before) for name, value in old.items())
    assert "len" not in globals() and "expand" not in vars(torch.Tensor)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_refused():
    with pytest.raises(GraphserError, match="TorchScript") as caught:
        trace(torch.jit.trace(nn.Linear(6, 2), X), (X,))
    assert isinstance(caught.value, ValueError)


def test_the_refusal_names_the_module():
    with pytest.raises(GraphserError, match="In the module '1'"):
        trace(nn.Sequential(nn.ReLU(), Model(lambda m, x: x if x.ndim == 2 else x[None])))


def test_state_kept_between_calls_is_refused():
    with pytest.raises(GraphserError, match="kept from the call before"):
        trace(zoo.Remembers(3))


def test_the_comparison_finds_what_tracing_cannot_see():
    with pytest.raises(GraphserError, match="outputs differ"):
        trace(Model(lambda m, x: x if type(x) is torch.Tensor else -x), (X,))


def test_it_trains_in_a_process_that_lacks_the_source(tmp_path):
    model, x = zoo.trained_resnet(), zoo.data(4, 3, 8, 8)
    graphser.save({"net": trace(model, (x,)), "x": x}, tmp_path / "in.gser")
    script = """
import graphser, torch
torch.set_num_threads(1)
saved = graphser.load("in.gser")
saved["net"].train()(saved["x"]).square().sum().backward()
torch.optim.SGD(saved["net"].parameters(), 0.1).step()
graphser.save(saved["net"], "out.gser")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    model.train()(x).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    torch.testing.assert_close(graphser.load(tmp_path / "out.gser").state_dict(), model.state_dict())


class Filling(nn.Module):
    def forward(self, x, fill=math.nan, limits=(0.0, math.nan), options={"fill": [math.nan]}):  # noqa: B006
        return torch.masked_fill(x, x < limits[0], fill)


def test_a_fixed_argument_may_be_nan():
    nan = float("nan")
    traced = trace(Filling(), (X,))
    for net in (traced, graphser.loads(graphser.dumps(traced))):
        for arguments in [(), (nan,), (nan, (0.0, nan), {"fill": [nan]})]:
            torch.testing.assert_close(net(X, *arguments), Filling()(X), equal_nan=True)
        for other in [{"fill": 0.0}, {"limits": (nan, nan)}, {"limits": (0.0,)}, {"options": {"a": [nan]}}]:
            with pytest.raises(GraphserError, match="takes no other value"):
                net(X, **other)


def test_fixed_arguments_compile_as_one_graph():
    compiled = torch.compile(trace(Filling(), (X,)), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(X), Filling()(X), equal_nan=True)


def test_a_large_value_hides_no_difference_from_the_model():
    def unseen_branch(m, x):
        scores = m.fc(x) + (1 if type(x) is torch.Tensor else 0)
        return scores.masked_fill(x < 0, -1e9)

    with pytest.raises(GraphserError, match="differ by up to 1"):
        trace(Model(unseen_branch), (X,))


def test_a_model_may_have_an_attribute_named_like_a_networks_steps():
    model = Model(lambda m, x: m.fc(x) * m._steps)
    model._steps = 3
    assert torch.equal(trace(model, (X,))(X), model(X))
