"""Models that are written in ways which only newer Pythons allow."""

import importlib
import sys
import textwrap

import numpy as np
import pytest
import torch
from helpers import roundtrip

import graphser

X = torch.ones(4, 2)


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Import a text as the module `newer`."""

    def import_text(text):
        (tmp_path / "newer.py").write_text(textwrap.dedent(text))
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("newer")

    yield import_text
    sys.modules.pop("newer", None)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_annotations_may_name_what_only_a_type_checker_imports(imported):
    newer = imported("""
        from typing import TYPE_CHECKING
        import torch, graphser
        if TYPE_CHECKING:
            from torch import Tensor

        class Net(torch.nn.Module):
            def __init__(self, width: torch.OnlyInStubs = 3, like: Tensor | None = None):
                super().__init__()
                self.layer = torch.nn.Linear(2, width)

                def twice(x: Tensor) -> Tensor:
                    return 2 * x

                self.twice = twice

            def forward(self, x: Tensor) -> Tensor:
                return self.twice(self.layer(x))

            @graphser.autoflow()
            def predict(self, x: Tensor) -> Tensor:
                return self(x)
    """)
    with graphser.GraphManager():
        net = newer.Net(5)
    assert torch.equal(roundtrip(net, trust=["newer"])(X), net(X))
    assert torch.equal(graphser.trace(net, X)(X), net(X))
    assert np.array_equal(net.predict(X.numpy()), net(X).detach())
    assert graphser.Repository.key_for(net).startswith("Net@")
    with pytest.warns(UserWarning, match="override"):
        assert roundtrip(net, trust=["newer"], override={"": {"width": 7}})(X).shape == (4, 7)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="there is no syntax for type parameters")
def test_type_parameters_and_aliases(imported):
    newer = imported("""
        import torch
        type Size = int | tuple[int, int]
        type Pair[T] = tuple[T, T]

        class Net[T](torch.nn.Module):
            def __init__[U](self, gain: U):
                super().__init__()
                self.function = lambda x: x * gain
                self.kinds = [Size, Size | None, Pair[int], list[Size]]
    """)
    net = newer.Net(3)
    loaded = roundtrip(net, trust=["newer"])
    assert loaded.function(2) == 6 and loaded.kinds == net.kinds
