"""The judge passes equal models, and catches each kind of difference that is planted in one."""

import collections
import dataclasses
import datetime
import functools
import random
import re
import threading
import types
import weakref

import gpytorch
import numpy as np
import pytest
import torch
from helpers import roundtrip
from judge import assert_same, assert_same_tensor
from torch import nn
from torch.distributions import ExpTransform, TanhTransform


@dataclasses.dataclass(slots=True)
class Slotted:
    width: int


class Tagged(nn.Parameter):
    pass


def first_hook(*args):
    pass


def second_hook(*args):
    pass


def scaler(gain, default=1):
    return lambda x=default: gain * x


def shifter(gain, default=1):
    return lambda x=default: gain + x


def constant_function(index):
    """Return one of two functions that differ in nothing but their code."""
    functions = [
        lambda: 1,
        lambda: 2,
    ]
    return functions[index]


def with_hooks(*hooks, with_kwargs=None):
    """Return a module with these forward hooks. `with_kwargs` is the one hook that gets that flag."""
    module = nn.Identity()
    for hook in hooks:
        module.register_forward_hook(hook, with_kwargs=hook is with_kwargs)
    return module


def with_handle(index):
    module = nn.Identity()
    handles = [module.register_forward_hook(first_hook), module.register_forward_hook(first_hook)]
    module.handle = handles[index]
    return module


def with_gradient_hook(hook):
    tensor = torch.ones(2, requires_grad=True)
    tensor.register_hook(hook)
    return tensor


def with_attributes(obj, **attributes):
    vars(obj).update(attributes)
    return obj


def optimizer(rate=0.1, steps=1, hook=first_hook):
    parameter = nn.Parameter(torch.ones(2))
    parameter.grad = torch.ones(2)
    adam = torch.optim.Adam([parameter], rate)
    adam.register_step_post_hook(hook)
    for _ in range(steps):
        adam.step()
    return adam


def weakly_linked(index):
    layers = nn.Sequential(nn.ReLU(), nn.ReLU())
    layers.peer = weakref.ref(layers[index])
    return layers


def with_method_of(index, name="forward"):
    layers = nn.Sequential(nn.ReLU(), nn.ReLU())
    layers.method = getattr(layers[index], name)
    return layers


def views(start):
    base = torch.zeros(4)
    return [base, base[start : start + 2]]


def twice(value):
    return [value, value]


def grid():
    return torch.arange(12.0).reshape(3, 4)


# For each kind of difference: two functions that make differing values, and a part of the message.
DIFFERENCES = {
    "number": (lambda: 1, lambda: 2, "the value is"),
    "number's class": (lambda: 1, lambda: True, "the class is"),
    "sign of zero": (lambda: 0.0, lambda: -0.0, "the value is"),
    "class of a container": (lambda: [1], lambda: (1,), "the class is"),
    "length": (lambda: [1], lambda: [1, 2], "[1]: it is"),
    "order of a dict": (lambda: {"a": 1, "b": 1}, lambda: {"b": 1, "a": 1}, "<key 0>"),
    "member of a set": (lambda: {1, 2}, lambda: {1, 3}, "the member"),
    "object in a set": (lambda: {nn.Dropout(0.1)}, lambda: {nn.Dropout(0.2)}, "the member"),
    "default factory": (
        lambda: collections.defaultdict(list),
        lambda: collections.defaultdict(set),
        ".default_factory",
    ),
    "limit of a deque": (lambda: collections.deque([], 1), lambda: collections.deque([], 2), ".maxlen"),
    "attribute": (lambda: types.SimpleNamespace(a=[1]), lambda: types.SimpleNamespace(a=[2]), ".a[0]"),
    "extra attribute": (nn.ReLU, lambda: with_attributes(nn.ReLU(), note=None), ".note: it is"),
    "slot": (lambda: Slotted(1), lambda: Slotted(2), ".width"),
    "empty slot": (lambda: Slotted(1), lambda: object.__new__(Slotted), ".width: it is"),
    "date": (lambda: datetime.date(2020, 1, 1), lambda: datetime.date(2020, 1, 2), "<reduced>"),
    "training flag": (nn.ReLU, lambda: nn.ReLU().eval(), ".training"),
    "cache's name on another class": (
        lambda: with_attributes(nn.ReLU(), prediction_strategy=1),
        lambda: with_attributes(nn.ReLU(), prediction_strategy=2),
        ".prediction_strategy",
    ),
    "name that resembles a cache's": (
        lambda: with_attributes(gpytorch.means.ZeroMean(), _cached_note=1),
        lambda: with_attributes(gpytorch.means.ZeroMean(), _cached_note=2),
        "._cached_note",
    ),
    "inverse transform": (lambda: ExpTransform().inv, lambda: TanhTransform().inv, ".inv"),
    "function": (lambda: scaler(2), lambda: shifter(2), ".__qualname__"),
    "code": (lambda: constant_function(0), lambda: constant_function(1), ".__code__"),
    "closure": (lambda: scaler(2), lambda: scaler(3), "<closure gain>"),
    "default": (lambda: scaler(2, 1), lambda: scaler(2, 5), ".__defaults__[0]"),
    "builtin function": (lambda: torch.relu, lambda: torch.tanh, ".__qualname__"),
    "owner of a method": (lambda: with_method_of(0), lambda: with_method_of(1), "shared"),
    "method": (lambda: with_method_of(0), lambda: with_method_of(0, "extra_repr"), ".__func__"),
    "partial": (lambda: functools.partial(scaler, gain=1), lambda: functools.partial(scaler, gain=2), "gain"),
    "weak reference": (lambda: weakly_linked(0), lambda: weakly_linked(1), "shared"),
    "hook": (lambda: with_hooks(first_hook), lambda: with_hooks(second_hook), "._forward_hooks[0]"),
    "number of hooks": (lambda: with_hooks(first_hook), with_hooks, "._forward_hooks"),
    "order of hooks": (
        lambda: with_hooks(first_hook, second_hook),
        lambda: with_hooks(second_hook, first_hook),
        "._forward_hooks[0]",
    ),
    "flag of a hook": (
        lambda: with_hooks(first_hook, second_hook, with_kwargs=first_hook),
        lambda: with_hooks(first_hook, second_hook, with_kwargs=second_hook),
        "._forward_hooks_with_kwargs",
    ),
    "handle": (lambda: with_handle(0), lambda: with_handle(1), ".handle"),
    "optimizer's rate": (optimizer, lambda: optimizer(rate=0.2), "['lr']"),
    "optimizer's state": (optimizer, lambda: optimizer(steps=0), ".state"),
    "optimizer's hook": (optimizer, lambda: optimizer(hook=second_hook), "_step_post_hooks[0]"),
    "bits": (lambda: torch.tensor(0.0), lambda: torch.tensor(-0.0), "the bits"),
    "dtype": (lambda: torch.zeros(2), lambda: torch.zeros(2, dtype=torch.int32), "the dtype"),
    "shape": (lambda: torch.zeros(2), lambda: torch.zeros(1, 2), "the shape"),
    "device": (lambda: torch.zeros(2), lambda: torch.zeros(2, device="meta"), "the device"),
    "layout": (grid, lambda: grid().to_sparse(), "the layout"),
    "tensor's class": (lambda: nn.Parameter(grid()), lambda: Tagged(grid()), "the class"),
    "requires_grad": (grid, lambda: grid().requires_grad_(), "requires_grad"),
    "tensor's attribute": (grid, lambda: with_attributes(grid(), tag=1), ".tag"),
    "tensor's hook": (
        lambda: with_gradient_hook(first_hook),
        lambda: with_gradient_hook(second_hook),
        "._backward_hooks[0]",
    ),
    "strides": (lambda: grid().t(), lambda: grid().t().contiguous(), "the strides"),
    "order of a slice": (lambda: grid().t()[::2], lambda: grid().t()[::2].contiguous(), "the strides"),
    "expansion": (lambda: torch.zeros(1).expand(3), lambda: torch.zeros(3), "the strides"),
    "shared memory": (lambda: views(0), lambda: [torch.zeros(4), torch.zeros(2)], "memory with"),
    "place in shared memory": (lambda: views(0), lambda: views(1), "the overlap"),
    "array": (lambda: np.arange(2), lambda: np.arange(2) + 1, "<values>"),
    "array's dtype": (lambda: np.zeros(2, "i4"), lambda: np.zeros(2, "f4"), ".dtype"),
    "array of objects": (lambda: np.array([None, 1]), lambda: np.array([None, 2]), "<values>[1]"),
    "NumPy scalar": (lambda: np.float32(1), lambda: np.float32(2), "the value is"),
    "torch's generator": (
        lambda: torch.Generator().manual_seed(1),
        lambda: torch.Generator().manual_seed(2),
        "<state>",
    ),
    "NumPy's generator": (lambda: np.random.default_rng(1), lambda: np.random.default_rng(2), "<reduced>"),
    "NumPy's old generator": (
        lambda: np.random.RandomState(1),
        lambda: np.random.RandomState(2),
        "<reduced>",
    ),
    "Python's generator": (lambda: random.Random(1), lambda: random.Random(2), "<reduced>"),
    "shared list": (lambda: twice([]), lambda: [[], []], "shared with model.value[0]"),
    "shared module": (lambda: twice(nn.ReLU()), lambda: [nn.ReLU(), nn.ReLU()], "shared with"),
    "shared tensor": (lambda: twice(grid()), lambda: [grid(), grid()], "shared with"),
    "shared through a tuple": (lambda: twice(([],)), lambda: [([],), ([],)], "shared with"),
}


def holding(value):
    return with_attributes(nn.Module(), value=value)


@pytest.mark.parametrize("kind", DIFFERENCES)
def test_a_difference_is_caught_in_both_directions_and_named_by_its_path(kind):
    one, other, message = DIFFERENCES[kind]
    for got, want in ((one, other), (other, one)):
        with pytest.raises(AssertionError, match=r"^model\.value") as caught:
            assert_same(holding(got()), holding(want()))
        assert message in str(caught.value)


@pytest.mark.parametrize("kind", DIFFERENCES)
def test_equal_values_pass(kind):
    for build in DIFFERENCES[kind][:2]:
        assert_same(holding(build()), holding(build()))


@pytest.mark.parametrize("kind", DIFFERENCES)
def test_loaded_values_pass(kind, request):
    if kind == "NumPy's old generator" and not np.__version__.startswith("1."):  # 1.26 pickles no sequence
        reason = "A loaded RandomState has a seed sequence that the saved one lacks."
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    model = holding(DIFFERENCES[kind][0]())
    assert_same(roundtrip(model, trust=[__name__, "types", "torch"]), model)


def test_nan_equals_itself():
    assert_same([float("nan"), torch.tensor(torch.nan)], [float("nan"), torch.tensor(torch.nan)])


def test_slices_may_lose_their_gaps():
    matrix = grid()
    assert_same([matrix[:, 0].clone(), matrix[:, 1].clone()], [matrix[:, 0], matrix[:, 1]])


def test_gradients_and_caches_need_not_come_back():
    used = gpytorch.kernels.RBFKernel()
    used(grid()).to_dense().sum().backward()
    used._memoize_cache = {"key": grid()}
    assert_same(gpytorch.kernels.RBFKernel(), used)


def test_an_object_that_cannot_be_read_does_not_pass():
    with pytest.raises(AssertionError, match="model.value: the judge cannot look into"):
        assert_same(holding(threading.Lock()), holding(threading.Lock()))


def test_a_model_may_be_deeper_than_the_recursion_limit():
    def nested(rate):
        model = nn.Dropout(rate)
        for _ in range(1200):
            model = nn.Sequential(model)
        return model

    assert_same(nested(0.1), nested(0.1))
    with pytest.raises(AssertionError, match=re.escape("._modules['0'].p: the value is 0.2, not 0.1")):
        assert_same(nested(0.2), nested(0.1))


def test_two_tensors_can_be_compared_on_their_own():
    assert_same_tensor(grid(), grid())
    with pytest.raises(AssertionError, match="the bits differ"):
        assert_same_tensor(grid(), grid() + 1)
