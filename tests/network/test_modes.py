"""Models that branch on their mode or switch gradients, against the Networks traced from them."""

import itertools
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zoo
from attention_models import GPT, AssertsAbsence, ViT
from helpers import roundtrip, run_code
from torch import nn

import graphser
from graphser import GraphserError, trace

X = zoo.data(4, 6) - 0.5
IDS = torch.arange(10).view(2, 5)
IMAGES = zoo.data(4, 3, 8, 8)


class Model(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner
        self.a, self.b, self.bn = nn.Linear(6, 6), nn.Linear(6, 6), nn.BatchNorm1d(6)
        self.x = nn.Parameter(torch.rand(6))  # named like the input
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


def outcome(module, *inputs):
    """Return the outputs, the gradients and the state after one call."""
    torch.manual_seed(1)
    module.zero_grad()
    output = module(*inputs)
    tensors = [each for each in (output if isinstance(output, tuple) else [output]) if each is not None]
    if trainable := [each for each in tensors if each.requires_grad]:
        with torch.enable_grad():
            sum(each.square().sum() for each in trainable).backward()
    gradients = {name: parameter.grad for name, parameter in module.named_parameters()}
    return output, len(trainable), gradients, module.state_dict(), torch.is_grad_enabled()


def assert_alike(model, net, modes, *inputs):
    for module in (model, net):
        for path, training in modes.items():
            module.get_submodule(path).train(training)
    torch.testing.assert_close(outcome(net, *inputs), outcome(model, *inputs), rtol=0, atol=0)


def mixes(*paths):
    return [dict(zip(paths, modes)) for modes in itertools.product([True, False], repeat=len(paths))]


def counts(m, x):
    if m.training:
        m.count += 1
    return m.a(x) * m.count


def gradient_in_training(m, x):
    with torch.set_grad_enabled(m.training):
        x = m.a(x)
    return m.b(x)


def gradient_in_evaluation(m, x):
    with torch.set_grad_enabled(not m.training and torch.is_grad_enabled()):
        x = m.a(x)
    return m.b(x)


def gradient_always(m, x):
    with torch.no_grad():
        frozen = m.a(x)
        with torch.enable_grad():
            return m.b(frozen)


FORWARDS = {
    "argument": lambda m, x: F.dropout(m.a(x), p=0.5 if m.training else 0.0),
    "extra_steps": lambda m, x: m.b(m.a(x) + torch.randn_like(x) if m.training else m.a(x)),
    "other_layer": lambda m, x: m.a(x) if m.training else m.b(x),
    "other_order": lambda m, x: m.a(m.b(x)) if m.training else m.b(m.a(x)),
    "other_result": lambda m, x: (m.a(x), m.b(x)) if m.training else m.a(x).softmax(1),
    "identity_test": lambda m, x: m.a(x) * (2 if m.training is True else 3),
    "as_a_number": lambda m, x: m.a(x) * float(m.training),
    "equal_numbers": lambda m, x: torch.full((6,), 1 if m.training else 1.0),
    "tensor_or_input": lambda m, x: m.x if m.training else x,
    "constants": lambda m, x: x + torch.from_numpy(np.full(6, 1 + m.training, np.float32)),
    "mode_of_a_layer": lambda m, x: m.bn(x) if m.bn.training else -x,
    **{f.__name__: f for f in (counts, gradient_in_training, gradient_in_evaluation, gradient_always)},
}


@pytest.mark.parametrize("name", FORWARDS)
def test_it_follows_the_mode_with_and_without_gradients(name):
    model = Model(FORWARDS[name])
    with warnings.catch_warnings(action="error"):
        net = roundtrip(trace(model, (X,)))
    for modes, grad_enabled in itertools.product(mixes("", "bn"), [True, False]):
        with torch.set_grad_enabled(grad_enabled):
            assert_alike(model, net, modes, X)


def test_blocks_that_branch_may_be_in_different_modes():
    inner = Model(lambda m, x: (m.a(x) if m.training else x, x))
    outer = Model(lambda m, x: F.dropout(sum(m.inner(x)), 0.5 if m.training else 0.0), inner)
    model = nn.Sequential(outer, Model(FORWARDS["other_order"]))
    net = trace(model, (X,))
    for modes in mixes("0", "0.inner", "1"):
        assert_alike(model, net, modes, X)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.inner(x) if m.training else x,
        lambda m, x: -x if m.training and m.inner.training else x,
        lambda m, x: x * (m.training + 2 * m.inner.training),
    ],
)
def test_branches_that_depend_on_each_other_need_one_mode(function):
    model = Model(function, Model(FORWARDS["argument"]))
    net = roundtrip(trace(model, (X,)))
    for training in (True, False):
        assert_alike(model, net, {"": training}, X)
    net.train().inner.eval()
    for mixed in (net, net.cut(net._result)):
        with pytest.raises(GraphserError, match="in training mode and 'inner' is not"):
            mixed(X)


def test_a_layer_that_both_modes_call_is_one_node():
    model = Model(FORWARDS["extra_steps"])
    net = trace(model, (X,))
    assert [node for node in net.nodes if node[0] in "ab" and "." not in node] == ["a", "add", "b"]
    assert net.eval().value("add", X) is None
    for training in (True, False):
        torch.manual_seed(0)
        expected = model.train(training)(X)
        torch.manual_seed(0)
        assert torch.equal(net.cut("b").train(training)(X), expected)


def test_it_is_written_as_code_and_compiled():
    model = Model(lambda m, x: gradient_in_training(m, -x if m.training else x))
    net = trace(model, (X,))
    exec(graphser.to_python(net), names := {})
    names["model"].load_state_dict(net.state_dict())
    compiled = torch.compile(net, backend="eager", fullgraph=True)
    for training in (True, False):
        assert_alike(model, names["model"], {"": training}, X)
        assert torch.equal(compiled.train(training)(X), model(X))


def test_a_grad_mode_that_depends_on_an_input_is_refused():
    def function(m, x):
        with torch.set_grad_enabled(x.requires_grad):
            return m.a(x)

    with pytest.raises(GraphserError, match="grad mode from a traced value"):
        trace(Model(function), (X,))
    assert torch.is_grad_enabled()


def test_a_branch_on_the_grad_mode_is_a_warning():
    with pytest.warns(UserWarning, match="another path under `torch.no_grad"):
        trace(Model(lambda m, x: m.a(x) if torch.is_grad_enabled() else m.a(x).detach()), (X,))


def test_without_examples_it_warns_that_nothing_was_checked():
    with pytest.warns(UserWarning, match="unchecked.*example_inputs") as caught:
        trace(Model(counts))
    assert [warning.filename for warning in caught] == [__file__]


def test_an_assert_is_checked_in_every_call():
    net = trace(GPT(), (IDS,))
    with pytest.raises(AssertionError, match="GPT.forward"):
        net(torch.zeros(1, 7, dtype=torch.long))
    with pytest.raises(GraphserError, match="branches on a tensor"):
        trace(AssertsAbsence(), (X,))


def test_transformers_load_in_a_process_that_lacks_their_source(tmp_path):
    cases = {"gpt": (GPT(), (IDS,), "body.blocks.0"), "vit": (ViT().eval(), (IMAGES,), "blocks.1")}
    cases["gpt_with_loss"] = GPT(), (IDS, IDS), "body.blocks.1"
    saved = {
        name: (trace(model, inputs), [each[1:] for each in inputs], block)  # another size of batch
        for name, (model, inputs, block) in cases.items()
    }
    graphser.save(saved, tmp_path / "in.gser")
    script = """
        import sys, graphser, torch
        outputs = {}
        for name, (net, inputs, block) in graphser.load("in.gser").items():
            for whole in (True, False):
                for part in (True, False):
                    net.train(whole).get_submodule(block).train(part)
                    torch.manual_seed(1)
                    outputs[name, whole, part] = net(*inputs)
        assert "attention_models" not in sys.modules
        torch.save(outputs, "out.pt")
    """
    run_code(script, cwd=tmp_path)
    outputs = torch.load(tmp_path / "out.pt")
    assert len(outputs) == 12
    for (name, whole, part), output in outputs.items():
        model, _, block = cases[name]
        model.train(whole).get_submodule(block).train(part)
        torch.manual_seed(1)
        torch.testing.assert_close(output, model(*saved[name][1]), rtol=0, atol=0)
