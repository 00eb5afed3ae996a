"""A wired Network against the same computation written out by hand."""

import copy
import functools
import operator
import re
import runpy
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT
from torch import nn

import graphser
from graphser import GraphserError, Network
from graphser.network import ops
from graphser.network.steps import Step, Value

X = torch.rand(2, 3, 6, 6, generator=torch.Generator().manual_seed(1)) - 0.5


def halves():
    net = Network()
    h = net.add("conv", nn.Conv2d(3, 8, 3), net.input("x"))
    a, b = net.split("halves", h, 2, dim=1)
    net.output(net.add("sum", torch.add, a, b))
    return net


def halves_by_hand(x, weight, bias):
    h = F.conv2d(x, weight, bias)
    return h[:, :4] + h[:, 4:]


def towers():
    net = Network()
    left = net.add("left", nn.Linear(3, 4), net.input("a"))
    right = net.add("right", nn.Linear(2, 4), net.input("b"))
    active = net.add("active", nn.ReLU(inplace=True), left)
    both = net.add("both", torch.cat, [active, right], dim=1)
    net.output(both, net.add("total", torch.sum, right))
    return net, torch.randn(5, 3), torch.randn(5, 2)


def test_outputs_and_gradients():
    net = halves()
    expected = halves_by_hand(X, net.conv.weight, net.conv.bias)
    assert torch.equal(net(X), expected)
    found, wanted = (torch.autograd.grad(y.square().sum(), net.conv.weight)[0] for y in (net(X), expected))
    assert torch.equal(found, wanted)


def test_several_inputs_and_outputs():
    net, a, b = towers()
    both, total = net(a, b=b)
    assert torch.equal(both, torch.cat([net.left(a).relu(), net.right(b)], 1))
    assert torch.equal(total, net.right(b).sum())
    assert (net.sources, net.sinks) == (["a", "b"], ["both", "total"])
    net.output({"sum": "total"})
    assert net(a, b) == {"sum": total}


def test_split_by_sizes():
    net = Network()
    net.output(*reversed(net.split("parts", net.input("x"), [1, 2], dim=1)))
    assert all(map(torch.equal, net(X), [X[:, 1:], X[:, :1]]))


def test_a_value_is_what_the_node_gave_before_it_was_overwritten():
    net, a, b = towers()
    for left, active in (net.value(["left", "active"], a), net.cut("left", "active")(a)):
        assert torch.equal(left, net.left(a)) and left.min() < 0
        assert torch.equal(active, left.relu())


def test_cut_shares_the_layers_it_needs_and_has_no_others():
    net, a, b = towers()
    part = net.cut("right")
    assert part.sources == ["b"] and part.right is net.right
    assert list(part.state_dict()) == ["right.weight", "right.bias"]
    assert torch.equal(part(b), net.right(b)) and len(net(a, b)) == 2


def test_cut_keeps_a_step_that_writes_through_a_view():
    net = Network()
    h = net.add("h", torch.neg, net.input("x"))
    net.add("doubled", torch.Tensor.mul_, net.add("view", torch.flatten, h), 2)
    net.output(net.add("y", torch.exp, h))
    assert torch.equal(net.cut("y")(X), (-2 * X).exp())


def test_tensor_arguments_train_and_move():
    net, gain = Network(), nn.Parameter(torch.rand(6))
    net.output(net.add("y", torch.addcmul, torch.ones(6), net.input("x"), gain))
    assert [p is gain for p in net.parameters()] == [True]
    assert [t.dtype for t in net.double().state_dict().values()] == [torch.float64] * 2
    assert torch.allclose(net(X.double()), 1 + X * gain)


def test_values_are_released_after_their_last_use():
    seen, net = [], Network()
    h = net.add("first", torch.neg, net.input("x"))
    h = net.add("second", lambda t: seen.append(weakref.ref(t)) or t + 1, h)
    net.output(net.add("third", lambda t: seen[0]() is None, h))
    assert net(X) is True


def test_it_compiles_as_one_graph():
    net = halves()
    assert torch.equal(torch.compile(net, backend="eager", fullgraph=True)(X), net(X))


def test_a_deep_copy_is_independent():
    net = halves()
    twin, expected = copy.deepcopy(net), net(X)
    nn.init.zeros_(net.conv.weight)
    assert torch.equal(twin(X), expected)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda net: net.input("x"), "already has"),
        (lambda net: net.add("train", nn.ReLU(), Value("x")), "already has"),
        (lambda net: net.add("a.b", nn.ReLU(), Value("x")), "no dot"),
        (lambda net: net.add("relu", nn.ReLU, Value("x")), "module instance"),
        (lambda net: net.add("relu", nn.ReLU(), net.conv), "module as an argument"),
        (lambda net: net.add("relu", nn.ReLU(), Network().input("y")), "no node 'y'"),
        (lambda net: net.split("none", Value("x"), 0), "at least one part"),
        (lambda net: net.cut("cnov"), "Did you mean 'conv'"),
        (lambda net: net.output(), "at least one node"),
        (lambda net: net(), "input 'x' is missing"),
        (lambda net: net(X, X), r"inputs are \['x'\]"),
        (lambda net: net(X, x=X), r"inputs are \['x'\]"),
        (lambda net: Network()(), "no output"),
    ],
)
def test_mistakes_are_named_and_change_nothing(mistake, message):
    net = halves()
    with pytest.raises(GraphserError, match=message):
        mistake(net)
    assert net.nodes == ["x", "conv", "halves", "sum"] and net(X).shape == (2, 4, 4, 4)


def test_a_failing_node_is_named():
    with pytest.raises(RuntimeError, match="node 'conv'"):
        halves()(X[:, :2])


@pytest.mark.parametrize(
    "step",
    [
        Step("module", "conv.forward", (Value("x"),)),
        Step("tensor", "conv.__class__"),
        Step("function", ops.get_attribute, (Value("x"), "__class__")),
        Step("function", ops.get_item, (nn.ParameterDict(), "__class__")),
        Step("function", ops.set_item, ({}, "key", 1)),
        Step("unheard of", torch.neg, (Value("x"),)),
    ],
)
def test_a_stored_string_reaches_no_attribute(step):
    net = halves()
    net._steps["sum"] = step
    with pytest.raises(GraphserError):
        net(X)


def test_it_loads_with_no_trust():
    net = halves()
    loaded = graphser.loads(graphser.dumps(net))
    assert torch.equal(loaded(X), halves_by_hand(X, net.conv.weight, net.conv.bias))
    assert graphser.dumps(loaded) == graphser.dumps(net)


def test_a_split_is_stored_as_a_split_descriptor(tmp_path):
    graphser.save(halves(), tmp_path / "net.gser")
    nodes = graphser.inspect(tmp_path / "net.gser").nodes
    assert [name for name, node in nodes.items() if isinstance(node, graphser.SplitDescriptor)] == ["halves"]


def test_register_split():
    manager, conv = graphser.GraphManager(), nn.Conv2d(3, 8, 3)
    manager.register_node(conv, "conv", (3, 8, 3))
    assert manager.register_split("conv", torch.chunk, "halves", (2,), {"dim": 1}) == "halves"
    graph = manager.serialise()
    assert isinstance(graph.nodes["halves"], graphser.SplitDescriptor)
    assert torch.equal(sum(graphser.load(graph)(X)), halves_by_hand(X, conv.weight, conv.bias))


def test_the_unet_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "unet.py"), run_name="__main__")
    output = capsys.readouterr().out
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 2 and "no trust: True" in output and "(8, 16, 8, 8)" in output


def test_a_layer_with_several_results():
    net, layer = Network(), nn.LSTM(6, 2)
    results = net.add("lstm", layer, net.input("x"))
    with pytest.raises(GraphserError, match="operator.getitem"):
        _, _ = results
    with pytest.raises(GraphserError, match="a whole number"):
        net.split("halves", results, 2.0)
    net.output(net.add("out", operator.getitem, results, 0))
    assert torch.equal(graphser.loads(graphser.dumps(net))(X[0]), layer(X[0])[0])


def overwriting_network():
    inner = Network()
    inner.output(inner.add("active", torch.relu_, inner.input("x")))
    return inner


@pytest.mark.parametrize(
    "call",
    [
        (F.relu, True),
        (F.leaky_relu, 0.0, True),
        (F.threshold, 0.0, 0.0, True),
        (functools.partial(F.relu, inplace=True),),
        (functools.partial(torch.clamp_, min=0),),
        (torch.ops.aten.relu_.default,),
        (overwriting_network(),),
        (nn.Sequential(overwriting_network()),),
    ],
)
def test_a_write_in_place_is_seen_however_it_is_spelled(call):
    operation, *args = call
    net = Network()
    h = net.add("h", torch.neg, net.input("x"))
    net.add("write", operation, h, *args)
    net.output(net.add("y", torch.exp, h))
    expected = [-X, (-X).relu().exp()]
    assert torch.equal(net(X), expected[1])
    torch.testing.assert_close(net.value(["h", "y"], X), expected)
    torch.testing.assert_close(net.cut(["h", "y"])(X), expected)


def test_a_step_that_is_told_not_to_write_in_place_is_cut_away():
    net = Network()
    h = net.add("h", torch.neg, net.input("x"))
    net.add("unused", F.relu, h, False)
    assert net.cut(net.add("y", torch.exp, h)).nodes == ["x", "h", "y"]
