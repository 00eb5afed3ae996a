"""GraphModules are stored as nodes, and no code is generated from a name or argument that could be code."""

import dataclasses
import io
import math
import operator

import pytest
import torch
from helpers import graph_of, roundtrip, run_code, trusting_roundtrip
from torch import fx, nn

import graphser
from graphser.libraries.torch import fx_graphs

X = torch.arange(12.0).reshape(2, 6)


@fx.wrap
def wrapped(x):
    return x if x.sum() > 0 else -x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))
        self.gain = nn.Parameter(torch.randn(3))

    def forward(self, x: torch.Tensor, scale: float = 2.0) -> dict[str, torch.Tensor]:
        hidden = self.layers(x).view(x.shape[0], -1, 3)[..., 1:, :] * self.gain
        largest = hidden.max(dim=1).values.to(torch.float64).clamp(max=math.inf)
        return {"out": torch.ops.aten.add.Tensor(wrapped(largest), scale)}


def test_a_traced_model_comes_back_with_the_same_code_and_holds_no_source(tmp_path):
    traced = fx.symbolic_trace(Net())
    graphser.save(traced, tmp_path / "traced.gser")
    assert "def forward" not in repr((graph_of(traced).values, graph_of(traced).nodes[""].attributes))
    code = """
        import sys, graphser, test_fx
        loaded = graphser.load(sys.argv[1], trust=["torch", test_fx.wrapped])
        print(type(loaded).__name__, loaded(test_fx.X)["out"].tolist(), loaded.code)
    """
    assert run_code(code, tmp_path / "traced.gser") == f"Net {traced(X)['out'].tolist()} {traced.code}\n"


def test_a_loaded_one_can_be_edited_and_saved_again_and_shares_no_code_with_another():
    first, second = trusting_roundtrip([fx.symbolic_trace(nn.Sequential(nn.ReLU())) for _ in range(2)])
    layer = next(node for node in first.graph.nodes if node.op == "call_module")
    layer.op = "call_function"
    layer.target = torch.neg
    with pytest.raises(graphser.SaveError, match="recompile"):
        graphser.dumps(first)
    first.recompile()
    assert torch.equal(trusting_roundtrip(first)(X), -X) and torch.equal(second(X), X)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.arange(12.0).square()
        self.add_module("my layer", nn.ReLU())

    def forward(self, x):
        return getattr(self, "my layer")(self.table[x.long()] - self.table[:6] ** x)


def test_constant_tensors_and_names_with_spaces():
    traced = fx.symbolic_trace(Lookup())
    assert torch.equal(roundtrip(traced, trust="torch")(X), traced(X))


class Tracing(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = fx.symbolic_trace(nn.Sequential(nn.Linear(6, 2)))


@pytest.mark.filterwarnings("error")
def test_a_recorded_constructor_may_trace():
    with graphser.GraphManager():
        model = Tracing()
    assert torch.equal(trusting_roundtrip(model).body(X), model.body(X))


def test_the_class_and_each_target_need_trust():
    def function(x, batch):
        return wrapped(x).is_pinned() + batch.num_graphs

    assert graph_of(fx.symbolic_trace(function)).untrusted == [
        "builtins.getattr",
        "test_fx.wrapped",
        "torch._C.TensorBase.is_pinned",
        "torch.fx._symbolic_trace.Tracer",
        "torch.fx.graph_module.GraphModule",
    ]


def saved_with(monkeypatch, node, **attributes):
    """Return a file whose graph has this node after its input, written past the checks of `save`."""
    traced = fx.symbolic_trace(nn.Sequential(nn.Linear(6, 2)))
    vars(traced).update(attributes)
    first, *rest = fx_graphs.to_stored(traced.graph).nodes
    with monkeypatch.context() as patch:
        patch.setattr(fx_graphs, "check", lambda stored, module: None)
        patch.setattr(fx_graphs, "to_stored", lambda graph: fx_graphs.StoredGraph([first, node, *rest]))
        return graphser.dumps(traced)


def relabelled():
    def function():
        pass

    function.__module__ = "torch"
    function.__name__ = "relu; print"
    return function


INPUT = fx_graphs.Result("input_1")
HARMLESS = fx_graphs.StoredNode("node", "call_function", None, torch.relu, (INPUT,), {}, None, False)
CHANGES = {
    "name": {"name": "a = 1; b"},
    "parameter": {"op": "placeholder", "name_in_code": "y=print(1)", "args": ()},
    "keyword": {"kwargs": {"a=1, b": 2}},
    "quote in a path": {"op": "call_module", "name_in_code": '0"), ("'},
    "dunder in a path": {"op": "get_attr", "name_in_code": "0.__doc__"},
    "dunder once normalised": {"op": "attribute", "name_in_code": "_\uff3fdoc__", "function": getattr},
    "path to a method": {"op": "call_module", "name_in_code": "0.forward"},
    "module as a value": {"op": "get_attr", "name_in_code": "0"},
    "dunder method": {"op": "call_method", "name_in_code": "__dir__", "function": getattr},
    "method under another name": {"op": "call_method", "name_in_code": "format", "function": torch.relu},
    "attribute without trust": {"op": "attribute", "name_in_code": "grad_fn", "function": None},
    "getattr of a dunder": {"function": getattr, "args": (INPUT, "__doc__", None)},
    "relabelled function": {"function": relabelled()},
    "argument with a repr": {"args": (graphser.NodePointer("print(1)"),)},
    "argument in a dict": {"args": ({"key": [operator.add]},)},
    "value from later": {"args": (fx_graphs.Result("output"),)},
    "annotation": {"annotation": "print(1)"},
    "kind": {"op": "root"},
}


def load(data):
    return graphser.loads(data, trust=graphser.inspect(io.BytesIO(data)).untrusted)


def test_the_node_that_the_next_test_changes_is_accepted(monkeypatch):
    assert "torch.relu(input_1)" in load(saved_with(monkeypatch, HARMLESS)).code


@pytest.mark.parametrize("name", CHANGES)
def test_no_code_is_generated_from_it(name, monkeypatch):
    data = saved_with(monkeypatch, dataclasses.replace(HARMLESS, **CHANGES[name]))
    monkeypatch.setattr(fx.GraphModule, "recompile", lambda self: pytest.fail("code was generated"))
    with pytest.raises(graphser.FormatError, match="No code is generated"):
        load(data)


@pytest.mark.parametrize("path", ['quote"', "backslash\\", "line\nbreak", "_\uff3fdoc__"])
def test_nor_from_a_path_that_cannot_stand_in_code_although_the_module_has_it(path, monkeypatch):
    node = dataclasses.replace(HARMLESS, op="get_attr", name_in_code=path, args=())
    data = saved_with(monkeypatch, node, **{path: torch.ones(1)})
    monkeypatch.setattr(fx.GraphModule, "recompile", lambda self: pytest.fail("code was generated"))
    with pytest.raises(graphser.FormatError, match="cannot stand in code"):
        load(data)


def test_a_save_refuses_what_a_load_would():
    traced = fx.symbolic_trace(lambda x: x.__array_priority__)
    with pytest.raises(graphser.SaveError, match="cannot stand in code"):
        graphser.dumps(traced)
    with pytest.raises(graphser.SaveError, match="outside its GraphModule"):
        roundtrip([traced.graph])
