"""Saves models for another Python to load, and loads those that another has saved."""

import json
import typing
import warnings
from pathlib import Path

import format_one
import format_one_functions
import numpy as np
import torch
import zoo
from torch import nn

import graphser

TRUST = ["exchanged", "format_one", "format_one_functions", "zoo"]
# Those that need a package which the environment of the lowest versions lacks, or that a save refuses.
_LEFT_OUT = ("botorch", "transformers", "pyro", "statically_quantized", *zoo.MAY_REFUSE)

AT_TOP_LEVEL = {power: lambda x, power=power: x**power for power in (2, 3)}


class Heads(nn.Module):
    """What its constructor does in comprehensions, only Python 3.12 and later compile into it."""

    def __init__(self, count=2):
        super().__init__()
        [self.register_buffer("gain", torch.rand(1)) for _ in range(1)]
        self.heads = nn.ModuleList([nn.Linear(4, 1) for _ in range(count)])
        self.functions = [[lambda x, i=i, j=j: x * i + j for i in (1, 2)] for j in (3, 4)][1]
        self.functions += {lambda x: x + count for _ in range(1)}
        self.functions += (lambda x, i=i: x - i for i in range(2))
        self.functions += AT_TOP_LEVEL.values()

    def forward(self, x):
        return sum(function(head(x)) for head in self.heads for function in self.functions) * self.gain


def annotations():
    return [
        *(typing.Optional[int], typing.Union[int, str], int | None, list[int | str]),  # noqa: UP007, UP045
        *(typing.Literal["a", 1] | None, typing.Callable[[int], float], typing.Annotated[int, "unit"]),
    ]


def arrays():
    return [np.exp, np.sum, np.bool_, np.float32, np.arange(3.0), np.array(["a", "bc"]), np.dtype("i4,f8")]


MODELS = {name: build for name, build in zoo.CASES.items() if not name.startswith(_LEFT_OUT)}
for _build in (Heads, *format_one_functions.BUILDERS):
    MODELS[_build.__name__] = lambda build=_build: (build(), zoo.forward(zoo.data(2, 4)))
VALUES = {"annotations": annotations, "arrays": arrays, "plain_values": format_one.plain_values}
NAMES = [*MODELS, *VALUES]


def outputs(model, probe):
    torch.manual_seed(0)
    return [tensor.detach().clone() for tensor in probe(model)]


def save(folder, name):
    path = folder / f"{name}.gser"
    if name in VALUES:
        graphser.save(VALUES[name](), path)
        return
    with graphser.GraphManager():
        model, probe = MODELS[name]()
    graphser.save(model, path, metadata={"key": graphser.Repository.key_for(model)})
    torch.save(outputs(model, probe), path.with_suffix(".pt"))


def load(folder, name):
    path = folder / f"{name}.gser"
    with warnings.catch_warnings(action="error", category=UserWarning):
        warnings.filterwarnings("ignore", "The file was saved with")
        loaded = graphser.load(path, trust=TRUST)
    if name in VALUES:
        expected = VALUES[name]()
        assert repr(loaded) == repr(expected) or loaded == expected, loaded  # a union has two spellings
        return
    assert graphser.Repository.key_for(loaded) == graphser.inspect(path).metadata["key"], "the key differs"
    _, probe = MODELS[name]()
    # Two releases of torch need not round alike.
    torch.testing.assert_close(outputs(loaded, probe), torch.load(path.with_suffix(".pt")))


def main(verb, folder):
    """Save or load everything, and print a line of JSON with the problem of each file, or null."""
    problems = dict.fromkeys(NAMES)
    for name in NAMES:
        try:
            {"save": save, "load": load}[verb](Path(folder), name)
        except Exception as error:
            problems[name] = repr(error)
    print(json.dumps(problems))
