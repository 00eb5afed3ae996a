"""The `__setstate__` methods that would run source from a file are never called."""

import sys
import types

import pytest
import scipy.stats
from helpers import roundtrip
from torch import nn

import graphser


def runs_source(self, state):
    pytest.fail("__setstate__ was called")


def test_those_of_scipys_distributions(monkeypatch):
    monkeypatch.setattr(scipy.stats._distn_infrastructure.rv_generic, "__setstate__", runs_source)
    family, frozen = roundtrip([scipy.stats.gamma, scipy.stats.gamma(2, scale=3)], trust="scipy")
    assert family is scipy.stats.gamma and frozen.mean() == 6
    with pytest.raises(graphser.SaveError, match="not one of scipy.stats' own"):
        graphser.dumps([scipy.stats.rv_discrete(values=([0, 1], [0.5, 0.5]))])


@pytest.fixture
def geometric(monkeypatch):
    """A stand-in with the two classes for which there are rules. `make test-libraries` has the real ones."""
    package = types.ModuleType("torch_geometric.nn")
    members = {
        "__module__": package.__name__,
        "__init__": lambda self, aggr=None: nn.Module.__init__(self),
        "__setstate__": runs_source,
    }
    for name in ("MessagePassing", "Sequential"):
        setattr(package, name, type(name, (nn.Module,), members))
    monkeypatch.setitem(sys.modules, "torch_geometric", types.ModuleType("torch_geometric"))
    monkeypatch.setitem(sys.modules, package.__name__, package)
    monkeypatch.delitem(sys.modules, "graphser.libraries.torch_geometric", raising=False)
    yield package
    sys.modules.pop("graphser.libraries.torch_geometric", None)


@pytest.mark.parametrize("name", ["MessagePassing", "Sequential"])
def test_those_of_pytorch_geometric(geometric, name):
    layer = getattr(geometric, name)()
    layer.width = 3
    assert roundtrip(layer, trust="torch_geometric").width == 3
