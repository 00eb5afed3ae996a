"""What an fx graph names is what its generated code would reach, and only a checked graph becomes code."""

import argparse

import pytest
import torch
from crafting import Craft
from torch import nn

import graphser
from graphser import FormatError
from graphser.libraries.torch import fx_graphs


def check(module, op, name_in_code=None, function=None):
    node = fx_graphs.StoredNode("node", op, name_in_code, function, (), {}, None, False)
    fx_graphs.check(fx_graphs.StoredGraph([node]), module)


def test_a_path_leads_only_through_modules():
    layer = nn.Linear(1, 1)
    layer.lookalike = argparse.Namespace(**vars(layer))
    check(layer, "get_attr", "weight")
    with pytest.raises(fx_graphs.Unsafe, match="through something that is no module"):
        check(layer, "get_attr", "lookalike.weight")


def test_a_path_does_not_end_in_a_method():
    with pytest.raises(fx_graphs.Unsafe, match="does not have"):
        check(nn.ReLU(), "get_attr", "extra_repr")


def relabelled():
    pass


def test_a_function_cannot_pass_for_one_of_torchs(monkeypatch):
    """The audit sees it under its qualified name, but torch would write `torch.nn.functional.relu`."""
    monkeypatch.setattr(torch.nn.functional, "relabelled", relabelled, raising=False)
    monkeypatch.setattr(relabelled, "__module__", "torch.nn.functional")
    check(nn.ReLU(), "call_function", function=relabelled)
    monkeypatch.setattr(relabelled, "__name__", "relu")
    with pytest.raises(fx_graphs.Unsafe, match="claims to be"):
        check(nn.ReLU(), "call_function", function=relabelled)


def test_no_constructor_is_given_a_graph_from_which_it_might_generate_code():
    c = Craft()
    root = c.node(nn.Identity, c.object(torch.fx.Graph, None), origin="recorded")
    c.graph.versions["torch"] = "1.0"  # so that constructors run
    with pytest.raises(FormatError, match="fx.Graph to a constructor"):
        graphser.loads(c.file(root), trust=torch.fx.Graph)
