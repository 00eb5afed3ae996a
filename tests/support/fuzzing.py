"""What both fuzzers share: small files of every kind of value, their mutation, and the verdict."""

import argparse
import collections
import contextlib
import datetime
import fractions
import functools
import io
import pathlib
import random
import warnings
import weakref

import gpytorch
import msgpack
import numpy as np
import torch
from crafting import fields_of, with_graph
from msgpack import ExtType
from torch import nn
from torch.nn.utils import parametrizations, prune

import graphser
from graphser.cli.commands.inspect import show


def _models():
    tied = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    tied[2].weight = tied[0].weight
    prune.identity(tied[0], "bias")
    yield tied
    with graphser.GraphManager():
        recorded = [nn.TransformerDecoder(nn.Conv1d(1, 1, 1), 1), nn.NLLLoss(torch.ones(2)), nn.GRU(1, 1)]
    recorded[1].weight = None
    yield recorded
    layer = parametrizations.weight_norm(nn.Linear(1, 1))
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    yield {"layer": layer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)}
    yield gpytorch.kernels.LinearKernel(variance_prior=gpytorch.priors.GammaPrior(1.0, 1.0))
    base, holder = torch.arange(6.0), nn.Module()
    tensors = [base, base[1:3], base.view(2, 3).t(), torch.ones(2, 3).t(), torch.ones(1).expand(3)]
    tensors += [
        torch.eye(2).to_sparse(),
        torch.ones(1, device="meta"),
        torch.ones(1, dtype=torch.cfloat).conj(),
    ]
    for number, tensor in enumerate(tensors):
        holder.register_buffer(f"t{number}", tensor)
    yield holder
    yield [
        *({1, (2, 3)}, collections.deque([1j]), collections.defaultdict(list), collections.Counter("ab")),
        *(range(3), slice(1), pathlib.Path("a"), torch.Size([1]), torch.int8, torch.device("cpu"), 2**70),
        *(
            np.ones(2),
            np.array(["a"]),
            np.array([None]),
            np.float32(1),
            bytearray(b"a"),
            weakref.ref(torch.relu),
        ),
        *(functools.partial(max, 1), base.add, argparse.Namespace(a=1), np.random.default_rng(0)),
        *(datetime.date(2000, 1, 1), fractions.Fraction(1, 2)),
    ]


@functools.cache
def seeds():
    torch.manual_seed(0)
    return [graphser.dumps(model, metadata={"a": [1, (2.0,)]}) for model in _models()]


ODD = [
    *(None, True, 0, 1, 2, -1, -2, 63, 10**10, 2**63 - 1, 2**64 - 1, 0.5, float("nan"), float("inf")),
    *("", "a", "\x1b[2J", "__class__", "_modules", "_forward_pre_hooks", "training", "meta", "int64", b"a"),
    *("list", "tuple", "dict", "set", "tensor", "object", "call", "new", "inner", "torch", "enum", "range"),
    *([], [[]], [10**10], [0, 0], {}, {"a": 1}, {1: None}, msgpack.Timestamp(1)),
    *(ExtType(code, payload) for code in range(9) for payload in (b"", b"\x00\x00", b"\x00\x01")),
    ExtType(5, b"\x01" * 3000),  # an integer too long to print
]


def places(fields):
    """List every container in a decoded graph with each of its keys."""
    found, pending = [], [fields]
    while pending:
        holder = pending.pop()
        for key, item in holder.items() if type(holder) is dict else enumerate(holder):
            found.append((holder, key))
            if type(item) in (list, dict):
                pending.append(item)
    return found


def mutated(data, edits):
    """Apply edits, each three numbers, to the decoded graph. The checksums of the result are right."""
    fields = fields_of(data)
    for where, how, what in edits:
        spots = places(fields)
        if not spots:
            break
        (holder, key), (donor, other) = spots[where % len(spots)], spots[what % len(spots)]
        old = holder[key]
        alike = [h[k] for h, k in spots if type(h[k]) is type(old)]
        options = [ODD[what % len(ODD)], donor[other], alike[what % len(alike)]]
        new = msgpack.unpackb(msgpack.packb(options[how % 3]), strict_map_key=False)
        if how % 8 == 0:
            del holder[key]
        elif how % 8 == 1 and type(holder) is list:
            holder.insert(key, new)
        elif how % 8 == 1 and isinstance(new, str | int):
            holder[new] = holder.pop(key)
        else:
            holder[key] = new
    return with_graph(data, msgpack.packb(fields))


def exercise(data, variant=0):
    """Do what users do with a file. Any error but a GraphserError escapes."""
    options = [{}, {"dtype": torch.float64}, {"freeze": True}, {"only": 0}][variant % 4]
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(graphser.GraphserError):
        graph = graphser.inspect(io.BytesIO(data))
        with contextlib.redirect_stdout(io.StringIO()) as output:
            show(graph)
            show(graph, as_json=True)
        assert output.getvalue().replace("\n", "").isprintable()
        graph.to_networkx()
        with contextlib.suppress(graphser.GraphserError):
            dict(graph.param_values())
        graphser.loads(data, **options)
        return True
    return False


def random_edits(seed):
    numbers = random.Random(seed)
    return [[numbers.randrange(1 << 16) for _ in range(3)] for _ in range(numbers.choice([1, 1, 1, 2, 3]))]
