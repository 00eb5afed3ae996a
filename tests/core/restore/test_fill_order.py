"""A helper object is never handed a module that is still empty."""

import functools
import pickle

import pytest
import torch
from helpers import assert_same, roundtrip
from torch import nn


def look_at(module):
    return [(name, each.note, list(each.state_dict())) for name, each in module.named_modules()]


class ByReduce:
    def __init__(self, module):
        self.module, self.seen = module, look_at(module)

    def __reduce__(self):
        return ByReduce, (self.module,)


class ByState:
    def __init__(self, module):
        self.__setstate__({"modules": [module]})

    def __getstate__(self):
        return {"modules": self.modules}

    def __setstate__(self, state):
        self.modules, self.seen = state["modules"], look_at(state["modules"][0])


def tree():
    model = nn.Sequential(*[nn.Sequential(nn.Linear(1, 1)) for _ in range(3)])
    for name, module in model.named_modules():
        module.note = [name, {"size": (1, 2)}]
    return model


@pytest.mark.parametrize("helper", [ByReduce, ByState])
@pytest.mark.parametrize(("holder", "target"), [("1", "0"), ("0", "2"), ("", "1"), ("1.0", ""), ("1", "1")])
def test_a_helper_sees_the_whole_module(helper, holder, target):
    model = tree()
    model.get_submodule(holder).helper = helper(model.get_submodule(target))
    assert_same(roundtrip(model, trust=[helper]), model)


class Follower:
    def __init__(self, leader):
        self.leader, self.rank = leader, leader.follower.rank + 1 if hasattr(leader, "follower") else 0

    def __reduce__(self):
        return Follower, (self.leader,)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (2, 0, 3, 1)])
def test_a_helper_sees_the_helpers_of_its_module_as_with_pickle(order):
    model = nn.Sequential(*[nn.ReLU() for _ in order])
    for leader, follower in zip(order, order[1:]):
        model[follower].follower = Follower(model[leader])
    assert_same(roundtrip(model, trust=[Follower]), pickle.loads(pickle.dumps(model)))


def test_a_long_chain_of_helpers_needs_no_recursion():
    def link(previous, module):
        module.follower = Follower(previous)
        return module

    model = nn.ModuleList(nn.ReLU() for _ in range(3000))
    functools.reduce(link, reversed(model))
    assert roundtrip(model, trust=[Follower])[0].follower.rank == 2998


class Slotted(nn.GRU):
    __slots__ = ("gain",)


class Runs:
    def __init__(self, parent):
        self.parent, self.result = (
            parent,
            parent.stages[0](torch.ones(1, 2))[0].detach() * parent.stages[0].gain,
        )

    def __reduce__(self):
        return Runs, (self.parent,)


def test_a_helper_can_use_the_slots_the_lists_and_the_forward_of_a_module():
    model = nn.Sequential(Slotted(2, 2), nn.ReLU())
    model[0].gain, model.stages = 4, list(model)
    model[1].helper = Runs(model)
    assert torch.equal(roundtrip(model, trust=[__name__])[1].helper.result, model[1].helper.result)
