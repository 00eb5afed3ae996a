"""Models whose state dict is more than their members, and a way to compare state dicts."""

import dataclasses
import threading
from collections import OrderedDict

import torch
from helpers import assert_same_tensor
from torch import nn


def classifier(classes=3, body="encoder"):
    encoder = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6))
    model = nn.Sequential(OrderedDict({body: encoder, "head": nn.Linear(6, classes)}))
    model(torch.randn(8, 4))
    return model


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    model.register_buffer("scratch", torch.randn(2), persistent=False)
    model.register_buffer("absent", None)
    model.again = model[0]
    return model


class Counting(nn.Linear):
    """It has extra state."""

    def __init__(self):
        super().__init__(2, 2)
        self.count = int(torch.randint(1000, ()))
        self.history = torch.randn(3)

    def get_extra_state(self):
        return {"count": self.count, "history": self.history}

    def set_extra_state(self, state):
        self.count = state["count"]
        self.history = state["history"]


def transpose_out(module, state, prefix, metadata):
    state[f"{prefix}kernel"] = state.pop(f"{prefix}weight").t().clone()


def transpose_in(module, state, prefix, *rest):
    if f"{prefix}kernel" in state:
        state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").t()


def hooked():
    layer = nn.Linear(2, 3)
    layer.register_state_dict_post_hook(transpose_out)
    layer.register_load_state_dict_pre_hook(transpose_in)
    return nn.Sequential(Counting(), layer, nn.Linear(3, 1))


class HeadOnly(nn.Sequential):
    """Its methods take none of torch's keywords."""

    def state_dict(self):
        return self[-1].state_dict()

    def load_state_dict(self, state):
        self[-1].load_state_dict(state)


def head_only():
    return HeadOnly(nn.Linear(2, 2), nn.Linear(2, 1))


class Packed(nn.Sequential):
    """It pickles itself as a list, so the file does not show its members."""

    def __getstate__(self):
        return list(self)

    def __setstate__(self, layers):
        self.__init__(*layers)


def packed():
    return nn.Sequential(Packed(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.Linear(2, 1))


def quantized():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(64, 64)))


@dataclasses.dataclass
class Note:
    text: str


class Noted(nn.Linear):
    """Its extra state is of a class that needs trust, or is made anew, or cannot be stored at all."""

    def __init__(self, text, kind="held"):
        super().__init__(2, 2)
        self.kind = kind
        self.note = Note(text) if kind == "held" else None

    def get_extra_state(self):
        return {"held": self.note, "fresh": Note("fresh"), "lock": threading.Lock()}[self.kind]

    def set_extra_state(self, state):
        self.note = state


def assert_same_state(actual, expected):
    assert list(actual) == list(expected)
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_same_state(actual[key], value)
        elif isinstance(value, tuple):
            assert_same_state(dict(enumerate(actual[key])), dict(enumerate(value)))
        elif not isinstance(value, torch.Tensor):
            assert actual[key] == value
        elif not nn.parameter.is_lazy(value):
            assert_same_tensor(actual[key].detach(), torch.Tensor.detach(value).as_subclass(torch.Tensor))
