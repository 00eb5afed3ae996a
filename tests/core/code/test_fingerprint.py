"""A fingerprint follows the code that a constructor reaches, and nothing else."""

import sys
import types

import pytest
from helpers import run_code

from graphser._core.code.assignments import assignments_of
from graphser._core.code.fingerprint import fingerprint_of

SOURCE = '''
import functools, torch
from torch import nn

WIDTH = 4

def logged(function):
    def wrapper(*args):
        return function(*args)
    return wrapper

@functools.cache
def make_table():
    return "table"

def decorate(module):
    module.decorated = "by a helper"

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.kind = "block"

class Base(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
        self.base = "base"

class Net(Base):
    """A docstring."""

    def __init__(self, deep=False, **options):
        """Another."""
        super().__init__(WIDTH)
        self.blocks = [Block() for _ in range(2)]
        self.register_buffer("table", make_table(), persistent=False)
        self.add_module(f"layer{WIDTH}", None)
        setattr(self, "by_name", {1, 2} if deep in {"a", "b"} else 0)
        self.scratch = 0
        del self.scratch
        if deep:
            self.deep = True
        self.width = 1
        self.finish(**options)
        decorate(self)
        self.register_forward_hook(self.hook)

    @logged
    def finish(self):
        self.finished = "finished"

    def hook(self, *args):
        self.last = args

    width = property(lambda self: 1, lambda self, value: None)

    def forward(self, x):
        return "forward"
'''


@pytest.fixture
def net(monkeypatch):
    def define(old="", new="", name="package.model"):
        assert old in SOURCE
        module = types.ModuleType(name)
        monkeypatch.setitem(sys.modules, name, module)
        exec(SOURCE.replace(old, new) if old else SOURCE, vars(module))
        return module.Net

    return define


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"block"', '"other"'),
        ('= "base"', '= "other"'),
        ('return "table"', "return 0"),
        ('"by a helper"', "0"),
        ('= "finished"', "= 0"),
        ("range(2)", "range(3)"),
        ("        self.width = 1", "            self.width = 1"),
        ("deep=False,", "deep=False, wide=False,"),
    ],
)
def test_a_change_that_the_constructor_reaches_counts(net, old, new):
    assert fingerprint_of(net(old, new)).digest != fingerprint_of(net()).digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"forward"', "x"),
        ("WIDTH = 4", "WIDTH = 5"),
        ("deep=False", "deep=True"),
        ('        """Another."""\n', ""),
        ("self.scratch = 0", "# A comment.\n\n        self.scratch = (\n0)"),
    ],
)
def test_any_other_does_not(net, old, new):
    assert fingerprint_of(net(old, new)) == fingerprint_of(net())


def test_it_is_the_same_in_another_module_and_another_process(net):
    code = "import sys; from graphser._core.code.fingerprint import fingerprint_of as of; exec(sys.argv[1])"
    assert run_code(code + "; print(of(Net).digest)", SOURCE).strip() == fingerprint_of(net()).digest


def test_the_names_that_a_constructor_sets(net):
    found = assignments_of(net())
    assert found.certain == {"base", "blocks", "table", "by_name", "finished", "decorated"}
    assert found.possible - found.certain == {"deep", "scratch"}
    assert {"weight", "in_features"} <= found.by_stock_code
