"""What the files in fixtures/format-1 hold. They name these classes and lambdas, so do not edit them.

The files were written once, by running this module, and are never written again: every later release
must open them as they are.
"""

import collections
import dataclasses
import datetime
import enum
import functools
import pathlib
import re
import types
import weakref

import gpytorch
import numpy as np
import torch
from torch import nn

import graphser

FOLDER = pathlib.Path(__file__).parent / "fixtures" / "format-1"
Pair = collections.namedtuple("Pair", "left right")


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Settings:
    width: int


def ramp(*shape):
    return (torch.arange(float(np.prod(shape))).reshape(shape) % 7 + 1) / 8


def filled(model):
    """Values that do not depend on any random generator."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(ramp(*parameter.shape) if parameter.ndim else 0.5)
    return model.eval()


def plain_values():
    ordered = collections.OrderedDict(a=1)
    ordered.note = 2
    deep = (1,)
    for _ in range(30):
        deep = (deep, 0)
    return {
        "atoms": (None, True, -3, 2**70, 1.5, "dög", b"ab", 1 + 2j, ..., deep),
        "containers": [{1: [2]}, {3}, frozenset({4}), collections.OrderedDict(b=1), ordered],
        "more": [
            collections.defaultdict(list, a=[]),
            collections.deque([1], 3),
            types.MappingProxyType({1: 2}),
        ],
        "bytes": [b"x" * 1100, bytearray(b"y")],
        "small": [range(1, 5), slice(2, None), pathlib.PurePosixPath("a/b"), Colour.RED, re.compile("a+")],
        "torch": [torch.float16, torch.device("cpu"), torch.Size([2]), torch.relu, nn.ReLU],
        "objects": [Settings(3), Pair(1, 2), datetime.date(2020, 1, 2)],
        "numpy": [np.float32(2), np.dtype(">i2"), np.arange(3), np.array(["a"]), np.array([None, 1])],
    }


def tensors():
    base = ramp(4, 4)
    tagged = nn.Parameter(ramp(2))
    tagged.tag = "t"
    return {
        "views": [base, base[1:].t()],
        "neighbours": list(ramp(6).split(3)),
        "reordered": ramp(1, 2, 2, 2).to(memory_format=torch.channels_last),
        "expanded": ramp(2, 1).expand(2, 5),
        "dtypes": [ramp(2).bfloat16(), ramp(2) > 0.2, (ramp(2) * 1j).to(torch.complex128).conj()],
        "odd": [torch.empty(0, 2), torch.tensor(3), torch.empty(9, 9, device="meta"), tagged],
        "sparse": [torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()],
    }


def generators():
    return [torch.Generator().manual_seed(1), np.random.default_rng(1), np.random.RandomState(1)]


class Net(nn.Module):
    def __init__(self, data, layer, gain=2.0):
        super().__init__()
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        self.register_load_state_dict_pre_hook(self.shifted)
        self.norm, self.spare = nn.BatchNorm1d(len(data)), nn.ReLU()
        self.fc = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
        self.handle = self.fc.register_forward_hook(lambda module, args, out: out * gain)
        self.shift, self.peer = functools.partial(self.shifted, by=1.0), weakref.ref(self.fc)

    def shifted(self, x, by):
        return x + by

    def forward(self, x):
        return self.shift(self.fc(self.norm(self.encoder(x))))


def net():
    with graphser.GraphManager():
        model = Net(ramp(2), nn.TransformerEncoderLayer(2, 1, 2))
    del model.spare
    return graphser.rebuild(filled(model), batchnorm="const")


def kernel():
    kernels, prior = gpytorch.kernels, gpytorch.priors.GammaPrior(2.0, 3.0)
    return filled(
        kernels.PeriodicKernel(period_length_prior=prior) + kernels.ScaleKernel(kernels.RBFKernel())
    )


def network():
    wired = graphser.Network()
    halves = wired.split("halves", wired.add("fc", nn.Linear(2, 4), wired.input("x")), 2, dim=1)
    wired.output(wired.add("sum", torch.add, *halves))
    return filled(wired)


def step(state):
    state["optimizer"].zero_grad()
    state["model"](ramp(3, 2)).square().sum().backward()
    state["optimizer"].step()
    state["scheduler"].step()
    return state


def checkpoint():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])
    return step({"model": model, "optimizer": optimizer, "scheduler": scheduler})


if __name__ == "__main__":
    import format_one as saved  # so that the files do not name __main__

    for build in (saved.plain_values, saved.tensors, saved.generators, saved.net, saved.checkpoint):
        with open(FOLDER / f"{build.__name__}.gser", "xb") as file:
            graphser.save(build(), file, metadata={"written by": build.__name__})
    with graphser.Repository(FOLDER / "kernels.sqlite") as repository:
        repository.add(saved.kernel(), tags=["periodic"], metadata={"score": 1.5})
        repository["network"] = nn.Identity()
        repository["network"] = saved.network()
