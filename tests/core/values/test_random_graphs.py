"""Random graphs of modules, with sharing, cycles and later edits."""

import contextlib

import torch
from helpers import assert_same
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import graphser


class Holder(nn.Module):
    def __init__(self, child):
        super().__init__()
        self.child, self.own = child, nn.Sequential(nn.Linear(2, 2), nn.ReLU())
        self.scale = lambda x: x * len(self.own)


def hook(module, args):
    pass


MAKERS = [
    lambda a, b: nn.Linear(2, 3),
    lambda a, b: nn.BatchNorm1d(2),
    lambda a, b: nn.GRU(2, 2),
    lambda a, b: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
    lambda a, b: nn.Sequential(a, b, a),
    lambda a, b: nn.ModuleDict({"x": a, "y": b}),
    lambda a, b: Holder(a),
]
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(st.integers(), inner, max_size=2)
    ),
    max_leaves=5,
)


def some_parameter(module):
    return next(module.parameters(), nn.Parameter(torch.ones(2)))


def drop_or_replace_first_child(module, other):
    if (key := next(iter(module._modules), "parametrizations")) != "parametrizations":
        delattr(module, key) if other is None else setattr(module, key, other)


EDITS = [
    lambda a, b, value: setattr(a, "link", b),  # may close a cycle
    lambda a, b, value: setattr(a, "outside", {"modules": [b], "value": value}),
    lambda a, b, value: setattr(a, "note", value),
    lambda a, b, value: setattr(a, "tied", some_parameter(b)),
    lambda a, b, value: setattr(a, "view", some_parameter(b).detach().t()[:1]),
    lambda a, b, value: a.register_buffer("extra", torch.randn(3, 2).t(), persistent=bool(value)),
    lambda a, b, value: some_parameter(a).requires_grad_(False),
    lambda a, b, value: setattr(a, "training", False),
    lambda a, b, value: a.register_forward_pre_hook(hook, prepend=True),
    lambda a, b, value: drop_or_replace_first_child(a, None),
    lambda a, b, value: drop_or_replace_first_child(a, b),
]


def random_model(draw):
    modules = [nn.Identity()]

    def pick():
        return modules[draw(st.integers(0, len(modules) - 1))]

    for _ in range(draw(st.integers(1, 6))):
        with graphser.GraphManager() if draw(st.booleans()) else contextlib.nullcontext():
            modules.append(draw(st.sampled_from(MAKERS))(pick(), pick()))
    root = nn.ModuleList([pick(), modules[-1]])
    modules += [module.own for module in modules if isinstance(module, Holder)]
    for edit in draw(st.lists(st.sampled_from(EDITS), max_size=8)):
        edit(pick(), pick(), draw(PLAIN))
    return root


@settings(
    max_examples=200, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(st.data())
def test_round_trip_and_same_bytes(data):
    model = random_model(data.draw)
    saved = graphser.dumps(model)
    loaded = graphser.loads(saved, trust=[__name__])
    assert_same(loaded, model)
    assert graphser.dumps(loaded) == saved
