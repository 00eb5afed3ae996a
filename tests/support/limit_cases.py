"""Files beyond the limits, and models below them. test_limits.py runs this as a script, under caps."""

import collections
import contextlib
import fractions
import functools
import io
import sys
import warnings

import gpytorch
import msgpack
import numpy as np
import torch
from crafting import Craft, cap_memory, named, packed_graph, report, with_graph
from helpers import assert_same, roundtrip
from torch import nn

import graphser
from graphser import cli
from graphser._core.trust import table as trusted
from graphser.cli.commands.inspect import show
from graphser.graph import NodePointer, ParamPointer, TensorRef, ValueRef
from graphser.graph.blocks import META, PARAMETER, PINNED, STAND_IN

BILLION, VAST = 10**9, 10**10
BYTES, OBJECTS, UNFOLDS = "allocates far more", "far more objects", "unfolds to"
K = gpytorch.kernels


def nested_encoders(c):
    node = c.node(nn.ReLU)
    for _ in range(8):
        node = c.node(nn.TransformerDecoder, node, 30)
    c.graph.nodes = dict(reversed(c.graph.nodes.items()))  # the outermost is constructed first
    return node


def chain(c, kind, length):
    """Each link is decoded before the next, so that the decoder itself never goes deep."""
    links = [1]
    for _ in range(length):
        links.append(c.value(kind, links[-1]))
    return links


def widely_shared(c):
    return functools.reduce(lambda term, _: c.value("list", *[term] * 1000), range(4), 1)


def deep_key(c):
    links = chain(c, "tuple", 5000)
    return c.value("list", *links, c.value("set", links[-1]))


def sparse(c, indices, values=None, shape=(2,)):
    parts = "sparse_coo", indices, c.tensor((1,)) if values is None else values, False
    return c.value("tensor", "float32", shape, False, None, parts, (), None, None)


def expanded_array(c):
    return c.value("array", c.tensor((VAST,), flags=PINNED), True)


def assembled(c, cls, **attributes):
    return c.node(cls, origin="assembled", fields={"attributes": attributes})


# For each: a part of the message, and what makes the root.
REFUSED = {
    "a vast batch norm": (BYTES, lambda c: c.node(nn.BatchNorm1d, VAST)),
    "a vast recorded batch norm": (BYTES, lambda c: c.node(nn.BatchNorm1d, VAST, origin="recorded")),
    "a vast embedding": (BYTES, lambda c: c.node(nn.Embedding, 10**6, 10**6)),
    "a billion recurrent layers": ("far more", lambda c: c.node(nn.LSTM, 1, 1, BILLION)),
    "a billion transformer layers": ("far more", lambda c: c.node(nn.Transformer, 2, 1, BILLION, 1, 2)),
    "a billion empty layers": (OBJECTS, lambda c: c.node(nn.TransformerDecoder, c.node(nn.ReLU), BILLION)),
    "copies of copies": (OBJECTS, nested_encoders),
    "copies of a large layer": (
        BYTES,
        lambda c: c.node(nn.TransformerDecoder, c.node(nn.Linear, 5000, 5000), 500),
    ),
    "a billion means": (
        "far more",
        lambda c: c.node(gpytorch.means.MultitaskMean, c.node(gpytorch.means.ZeroMean), BILLION),
    ),
    "a vast grid": (
        "far more",
        lambda c: c.node(K.GridInterpolationKernel, c.node(K.RBFKernel), 10, BILLION),
    ),
    "a vast quadrature": (BYTES, lambda c: c.node(gpytorch.utils.quadrature.GaussHermiteQuadrature1D, 10**5)),
    "a range as a shape": (UNFOLDS, lambda c: c.node(nn.LayerNorm, c.range(VAST))),
    "a range of parameters": (UNFOLDS, lambda c: c.node(nn.ParameterList, c.range(VAST))),
    "an expanded tensor as a shape": (UNFOLDS, lambda c: c.node(nn.LayerNorm, c.tensor((VAST,)))),
    "a meta tensor as a shape": (UNFOLDS, lambda c: c.node(nn.LayerNorm, c.tensor((VAST,), block=META))),
    "an expanded array as a shape": (UNFOLDS, lambda c: c.node(nn.LayerNorm, expanded_array(c))),
    "a vast stand-in": (BYTES, lambda c: c.node(nn.NLLLoss, c.tensor((10**5, 10**5), block=STAND_IN))),
    "an expanded tensor to copy": (
        BYTES,
        lambda c: c.node(gpytorch.priors.GammaPrior, c.tensor((10**5, 10**5)), 1.0),
    ),
    "tensors that broadcast": (
        BYTES,
        lambda c: c.node(gpytorch.constraints.Interval, c.tensor((10**5, 1)), c.tensor((10**5,))),
    ),
    "doubling lists in a message": (
        UNFOLDS,
        lambda c: c.node(nn.Conv1d, 1, 1, 1, padding_mode=c.doubling("list")),
    ),
    "doubling tuples as a key": (UNFOLDS, lambda c: c.value("dict", c.doubling("tuple"), 1)),
    "doubling tuples in a set": (UNFOLDS, lambda c: c.value("frozenset", c.doubling("tuple"))),
    "widely shared arguments": (UNFOLDS, lambda c: c.node(nn.Identity, widely_shared(c))),
    "a deep key": (UNFOLDS, deep_key),
    "a range to count": (UNFOLDS, lambda c: c.call(collections.Counter, c.range(VAST))),
    "a range as the arguments": (
        "not a tuple",
        lambda c: c.value("call", named(collections.Counter), c.range(VAST), None, (), ()),
    ),
    "a range as a partial's arguments": (
        "not a tuple",
        lambda c: c.value("partial", named(abs), c.range(VAST), (), None, ()),
    ),
    "a vast fraction": ("no saved value", lambda c: c.call(fractions.Fraction, "1e9999999999")),
    "a range as state": (UNFOLDS, lambda c: c.object(torch.optim.SGD, c.dict(param_groups=c.range(VAST)))),
    "a range of weights": (
        "not in lists",
        lambda c: assembled(c, nn.LSTM, _flat_weights_names=c.range(VAST)),
    ),
    "weights listed over and over": (
        UNFOLDS,
        lambda c: assembled(
            c, nn.LSTM, _flat_weights_names=(), _all_weights=(c.value("list", *["w"] * 10**5),) * 10**5
        ),
    ),
    "an expanded tensor for a setter": (
        UNFOLDS,
        lambda c: assembled(c, K.RBFKernel, lengthscale=c.tensor((10**5, 10**5))),
    ),
    "a doubling dtype": (UNFOLDS, lambda c: c.value("dtype", c.doubling("list"))),
    "text as a size": ("TypeError", lambda c: c.value("objects", ("ab", VAST))),
    "text as a tensor's size": ("bad shape", lambda c: sparse(c, None, shape=("ab", VAST))),
    "strides outside the storage": ("outside its storage", lambda c: c.tensor((2,), (4,))),
    "an offset outside the storage": ("outside its storage", lambda c: c.tensor((1,), offset=4)),
    "a wider dtype than the storage": ("outside its storage", lambda c: c.tensor((4,), (1,), dtype="int64")),
    "a negative stride": ("bad shape", lambda c: c.tensor((2,), (-1,))),
    "sparse indices out of range": ("malformed sparse", lambda c: sparse(c, c.tensor((1, 1), dtype="int64"))),
    "expanded sparse indices": (
        UNFOLDS,
        lambda c: sparse(c, c.tensor((1, VAST), dtype="int64"), c.tensor((VAST,))),
    ),
    "an expanded quantized tensor": (
        UNFOLDS,
        lambda c: c.value(
            *("tensor", "qint8", (VAST,), False, None),
            *(("quantized", c.tensor((VAST,), dtype="int8"), 1.0, 0), (), None, None),
        ),
    ),
    "a dangling node": ("dangles", lambda c: NodePointer("gone")),
    "a dangling parameter": ("dangles", lambda c: ParamPointer(c.node(nn.ReLU).target_id, "weight")),
    "a dangling tensor": ("dangles", lambda c: TensorRef(9)),
    "a dangling value": ("dangles", lambda c: ValueRef(9)),
    "a dangling block": ("has no block", lambda c: c.tensor((1,), block=9)),
    "a tuple that holds itself": ("in a circle", lambda c: c.value("tuple", ValueRef(0))),
    "values nested too deep": ("deep", lambda c: chain(c, "list", 5000)[-1]),
}
WORKS = {}


def works(function):
    WORKS[function.__name__] = function
    return function


def everything(data, **options):
    """Do all that a user may do with a file."""
    graph = graphser.inspect(io.BytesIO(data))
    with contextlib.redirect_stdout(io.StringIO()):
        show(graph)
        show(graph, as_json=True)
    assert graphser.dumps(graph) == data
    return graphser.loads(data, **options)


@works
def many_nodes():
    model = nn.Sequential(*[nn.Sequential(*[nn.ReLU() for _ in range(999)]) for _ in range(100)])
    loaded = graphser.loads(graphser.dumps(model))
    assert sum(1 for _ in loaded.modules()) == 100_001


def _deep_modules():
    model = nn.Linear(1, 1)
    for _ in range(500):
        model = nn.Sequential(model)
    return model


def _check_deep_modules(model):
    model = everything(graphser.dumps(model), freeze=True, dtype=torch.float64)
    for _ in range(500):
        model = model[0]
    assert model.weight.dtype == torch.float64 and not model.weight.requires_grad


@works
def deep_modules():
    _check_deep_modules(_deep_modules())


@works
def deep_recorded_modules():
    with graphser.GraphManager():
        model = _deep_modules()
    _check_deep_modules(model)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner


@works
def deep_arguments():
    with graphser.GraphManager():
        model = functools.reduce(lambda inner, _: Wrapper(inner), range(500), nn.ReLU())
    loaded = everything(graphser.dumps(model), trust=[Wrapper])
    assert type(functools.reduce(lambda outer, _: outer.inner, range(500), loaded)) is nn.ReLU


@works
def deep_values():
    wraps = [lambda x: [x], lambda x: (x,), lambda x: {0: x}, lambda x: collections.UserList([x])]
    for wrap, levels in zip(wraps, [500, 500, 500, 250]):
        value = everything(graphser.dumps(functools.reduce(lambda x, _, f=wrap: f(x), range(levels), 7)))
        assert functools.reduce(lambda x, _: x[0], range(levels), value) == 7


@works
def doubling_values():
    for kind in (list, tuple):
        value = functools.reduce(lambda x, _, kind=kind: kind([x, x]), range(100), 7)
        with graphser.GraphManager():
            model = Wrapper(value)
        loaded = everything(graphser.dumps(model), trust=[Wrapper]).inner
        assert functools.reduce(lambda x, _: x[1], range(100), loaded) == 7


@works
def doubling_modules():
    model = functools.reduce(lambda x, _: nn.Sequential(x, x), range(100), nn.BatchNorm1d(1))
    loaded = everything(graphser.dumps(model), freeze=True)
    assert loaded[0] is loaded[1]


@works
def values_that_cost_nothing():
    model = nn.Sequential(nn.Embedding(10**6, 10**6, device="meta"), nn.Hardtanh(-VAST, VAST))
    model.steps, model.array = range(VAST), np.broadcast_to(np.ones(1), (10,))
    model.register_buffer("wide", torch.ones(1).expand(VAST))
    loaded = everything(graphser.dumps(model), dtype=torch.float64)
    assert (loaded.steps, loaded.wide.shape, loaded.wide[-1].item()) == (range(VAST), (VAST,), 1.0)
    assert loaded[0].weight.is_meta and loaded[0].weight.dtype == loaded.wide.dtype == torch.float64


@works
def an_expanded_tensor_that_is_converted_alone():
    c = Craft()
    _, wide = graphser.loads(
        c.file((c.tensor((1,), flags=PINNED), c.tensor((VAST,), flags=PARAMETER))), dtype=torch.float64
    )
    assert (wide.shape, wide.dtype, wide[-1].item()) == ((VAST,), torch.float64, 1.0)


class Variational(gpytorch.models.ApproximateGP):
    def __init__(self, points):
        distribution = gpytorch.variational.MeanFieldVariationalDistribution(len(points))
        super().__init__(gpytorch.variational.VariationalStrategy(self, points, distribution))


@works
def large_gaussian_processes():
    with graphser.GraphManager():
        models = [
            K.GridInterpolationKernel(K.RBFKernel(), 100, 3),
            K.MultitaskKernel(K.RBFKernel(), 1000, rank=10),
            gpytorch.means.MultitaskMean(gpytorch.means.ConstantMean(), 1000),
            gpytorch.variational.CholeskyVariationalDistribution(3000),
            Variational(torch.rand(5000, 100)),
        ]
    for model in models:
        with warnings.catch_warnings(action="error", category=UserWarning):
            assert_same(roundtrip(model, trust=[Variational]), model)


@works
def a_large_sparse_state():
    table = nn.Embedding(2_000_000, 1, sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), 0.1, momentum=0.9)
    table(torch.tensor([1])).sum().backward()
    optimizer.step()
    table, optimizer = graphser.loads(graphser.dumps([table, optimizer]))
    assert optimizer.state[table.weight]["momentum_buffer"].is_sparse


@works
def many_layers_from_one_constructor():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 2, batch_first=True), 200)
    assert len(graphser.loads(graphser.dumps(model)).layers) == 200


@works
def deep_msgpack_is_refused_everywhere():
    data = graphser.dumps(nn.ReLU(), metadata={"key": "marker"})
    for depth, opening in [(40, b"\x91"), (1000, b"\x91"), (1000, b"\x81\x00"), (100_000, b"\x91")]:
        deep = packed_graph(data).replace(msgpack.packb("marker"), opening * depth + b"\x00")
        with open(sys.argv[1], "wb") as file:
            file.write(with_graph(data, deep))
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            statuses = [cli.main([*words, sys.argv[1]]) for words in (["inspect"], ["inspect", "--json"])]
        assert statuses == [2, 2] and "malformed" in errors.getvalue()


@works
def odd_state_for_every_plain_class_of_the_default_table():
    imported = [name.rpartition(".") for name in sorted(trusted.TRUSTED_NAMES)]
    found = [(f"{module}:{key}", getattr(sys.modules.get(module), key, None)) for module, _, key in imported]
    names = [
        name
        for name, cls in found
        if isinstance(cls, type) and hasattr(cls, "__setstate__") and not issubclass(cls, nn.Module)
    ]
    assert len(names) > 15
    for name in names:
        c = Craft()
        vast = c.range(VAST), c.tensor((VAST,)), expanded_array(c), c.doubling("tuple")
        for state in (0, "a", (), (VAST, VAST), c.dict(), c.dict(state=1, param_groups=1, int=1), *vast):
            with contextlib.suppress(graphser.GraphserError):
                graphser.loads(c.file(c.object(name, state)))


def load_crafted(name):
    craft = Craft()
    craft.graph.versions["torch"] = "0"  # under the same release, no stock constructor runs at all
    graphser.loads(craft.file(REFUSED[name][1](craft)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    cap_memory(2 << 30)
    report([(name, functools.partial(load_crafted, name)) for name in REFUSED], seconds=20)
    report(WORKS.items(), seconds=120)
