"""The public names keep their modules, share one set of options, and carry their facts and their docs."""

import ast
import importlib
import inspect
import pickle
import threading
import typing

import pytest
import torch
import zoo
from torch import nn

import graphser
from graphser import _core
from graphser.options import LoadOptions, OptionsWithoutTrust

HOMES = {
    "api": "dumps inspect load loads rebuild save",
    "background": "save_async",
    "cli": "main",
    "distributed.loading": "load",
    "distributed.saving": "save",
    "dynamic_optimizer": "DynamicOptimizer",
    "errors": "FormatError GraphserError RestoreError SaveError UntrustedError",
    "graph.descriptors": "NodeDescriptor SplitDescriptor",
    "graph.graph": "Graph",
    "graph.terms": "NodePointer ParamPointer",
    "libraries.rules": "Call Unstorable constants costs infers on_change on_fill on_load on_save rules_for",
    "manager": "GraphManager",
    "network.network": "Network",
    "network.tracing": "trace",
    "pickling.modules": "portable",
    "recording.watching": "register",
    "repository.repository": "Repository",
    "selection.search": "select_kernel",
    "views.comparing": "diff",
    "views.plotting": "plot",
    "views.source": "to_python",
    "prediction.batches": "predict",
    "prediction.methods": "autoflow",
}
FUNCTIONS = [thing for name in graphser.__all__ if inspect.isfunction(thing := getattr(graphser, name))]


@pytest.mark.parametrize("home", HOMES)
def test_each_name_is_where_release_1_defined_it(home):
    assert set(HOMES[home].split()) <= vars(importlib.import_module(f"graphser.{home}")).keys()


def test_all_that_load_take_the_same_options():
    assert set(inspect.signature(graphser.load).parameters) == {"source", *LoadOptions.__annotations__}
    for function in (
        graphser.loads,
        graphser.rebuild,
        graphser.GraphManager.restore,
        graphser.distributed.load,
    ):
        assert function.__annotations__["options"] == typing.Unpack[LoadOptions]
    assert graphser.Repository.load.__annotations__["options"] == typing.Unpack[OptionsWithoutTrust]


@pytest.mark.parametrize("function", [*FUNCTIONS, graphser.distributed.load, graphser.distributed.save])
def test_a_docstring_has_each_parameter_and_an_example(function):
    assert [
        name for name in inspect.signature(function).parameters if f"{name}:" not in function.__doc__
    ] == []
    assert ">>>" in function.__doc__


def test_errors_carry_their_facts():
    with pytest.raises(graphser.UntrustedError) as untrusted:
        graphser.loads(graphser.dumps(zoo.trained_resnet()))
    assert pickle.loads(pickle.dumps(untrusted.value)).names == ["zoo.Block", "zoo.ResNet"]
    model = nn.Sequential(nn.ReLU())
    model[0].lock, model.more = threading.Lock(), {"locks": [threading.Lock()]}
    with pytest.raises(graphser.SaveError) as refused:
        graphser.dumps(model)
    assert sorted(refused.value.paths) == ["0.lock", "more.locks"]
    graphser.dumps(model, skip=refused.value.paths)


def test_a_warning_points_at_the_caller():
    with pytest.warns(UserWarning) as caught:
        graphser.rebuild(nn.Linear(1, 1), override={"": {"out_features": 2}})
    assert caught[0].filename == __file__


def test_the_core_exports_what_it_tells_type_checkers():
    imports = [
        node for node in ast.walk(ast.parse(inspect.getsource(_core))) if isinstance(node, ast.ImportFrom)
    ]
    declared = {
        alias.name: node.module for node in imports if node.module != "typing" for alias in node.names
    }
    assert declared == {name: f"graphser._core.{home}" for name, home in _core._HOME_OF.items()}


def nested(depth):
    model = nn.ReLU()
    for _ in range(depth):
        model = nn.Sequential(model)
    return model


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda: graphser.save(nn.ReLU(), "\ud800"), ValueError),
        (lambda: graphser.load("\ud800"), ValueError),
        (lambda: graphser.state_dict("x" * 5000), graphser.FormatError),
        (lambda: graphser.Repository("x" * 5000), graphser.FormatError),
        (lambda: graphser.Checkpoints("a\0b"), ValueError),
        (lambda: graphser.plot(nn.ReLU(), "a\0.svg"), ValueError),
        (lambda: graphser.trace(nested(2000), (torch.ones(1),)), RecursionError),
        (lambda: graphser.Checkpoints(None), TypeError),
        (lambda: graphser.GraphManager()["fc"], KeyError),
        (lambda: graphser.GraphManager()[0], IndexError),
        (lambda: graphser.GraphManager()[None], TypeError),
    ],
)
def test_bad_input_gets_an_error_of_graphser_that_keeps_its_type(call, kind):
    with pytest.raises(graphser.GraphserError) as caught:
        call()
    assert isinstance(caught.value, kind) and not str(caught.value).startswith("'")
