import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import io
import pathlib
import random
import re
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import roundtrip, run_code
from torch import nn

import graphser

Point = collections.namedtuple("Point", "x y")


class Permission(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    width: int
    tags: tuple = ()


class Vocabulary(dict):
    @classmethod
    def empty(cls):
        return cls()


def double(x):
    return 2 * x


VALUES = [
    *(None, True, -(2**80), 2**64, float("inf"), -0.0, 1 + 2j, "dög \udc80", b"\x00", b"long" * 1000),
    *((1, (2, [3])), {1: "a", (2, 3): None}, {"b", "a", 3}, frozenset({(1, 2)}), bytearray(b"ab")),
    *(collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1]), collections.deque([1], 5)),
    *(
        collections.Counter("aab"),
        range(1, 9, 2),
        re.compile("a+", re.I),
        slice(None, 3),
        ...,
        pathlib.Path("a/b"),
    ),
    *(pathlib.PureWindowsPath("C:/a"), datetime.date(2020, 1, 2), decimal.Decimal("1.10")),
    *(torch.bfloat16, torch.device("cpu"), torch.Size([2, 3]), torch.channels_last, torch.sparse_coo),
    *(np.float32(1.5), np.float64(2), np.bool_(True), np.str_("a"), np.str_(""), np.datetime64("2020-01-02")),
    *(
        np.dtype(">i2"),
        np.dtype([("a", "f4"), ("b", "U3")]),
        types.SimpleNamespace(a=1),
        types.MappingProxyType({"a": 1}),
    ),
    *(F.softplus, F.max_pool2d, torch.sigmoid, torch.Tensor.relu, nn.ReLU, np.float32, np.exp, np.mean),
]
OWN = [Point(1, [2]), Permission.READ, Permission.READ | Permission.WRITE, Slotted(3), Vocabulary(a=1)]


@pytest.mark.parametrize("value", [*VALUES, *OWN, double, Vocabulary.empty], ids=lambda v: type(v).__name__)
def test_value_comes_back_equal(value):
    trust = [] if any(value is other for other in VALUES) else [__name__]
    loaded = roundtrip([value], trust=trust)[0]
    assert type(loaded) is type(value) and loaded == value
    assert isinstance(value, set) or repr(loaded) == repr(value)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6.0).reshape(2, 3).T,
        np.arange(6)[::-2],
        np.broadcast_to(np.float16(1), (2, 2)),
        np.array(3),
        np.empty((0, 2)),
        np.array(["cat", "dög"]),
        np.array([["cat", None], [1, 2.5]], dtype=object),
        np.arange(3, dtype=">u4"),
        np.zeros(2, dtype=[("a", "f4"), ("b", "i1", (2,))]),
    ],
    ids=repr,
)
def test_arrays(array):
    loaded = roundtrip(array)
    assert (loaded.dtype, loaded.flags.writeable) == (array.dtype, array.flags.writeable)
    assert np.array_equal(loaded, array)


def test_identity_and_cycles():
    shared, loop = [1], {}
    loop["self"] = (loop, shared)
    first, second, again = roundtrip([shared, shared, loop])
    assert first is second and again["self"][0] is again and again["self"][1] is first


def test_random_generators_go_on_where_they_stopped():
    saved = [
        torch.Generator().manual_seed(3),
        np.random.default_rng(3),
        np.random.RandomState(3),
        random.Random(3),
    ]

    def draw(generators):
        return [torch.rand(1, generator=generators[0]).item(), *(g.random() for g in generators[1:])]

    draw(saved)
    assert draw(roundtrip(saved)) == draw(saved)


class Functional(nn.Module):
    def __init__(self, gain, default=lambda x: x - 1):
        super().__init__()
        self.fc = nn.Linear(2, 2)
        calls = 0

        def count(step=1):
            nonlocal calls
            calls += step

        def factorial(n):
            return n * factorial(n - 1) if n else 1

        @functools.wraps(double)
        def wrapped(x):
            return double(x) + gain

        self.count, self.factorial, self.wrapped, self.default = count, factorial, wrapped, default
        self.calls, self.own = lambda: calls, lambda: self.fc
        self.adders = [lambda x, i=i: x + i for i in range(2)]
        self.bound, self.fill = self.fc.forward, self.fc.bias.add
        self.partial = functools.partial(self.__hidden, scale=gain)
        self.weak = weakref.ref(self.fc)

    def __hidden(self, x, scale):
        return x * scale


def test_functions_keep_their_closures():
    model = Functional(3)
    model.count(5)
    loaded = roundtrip(model, trust=[Functional, double, nn.Linear.forward])
    loaded.count()
    assert (loaded.calls(), model.calls()) == (6, 5)
    assert loaded.own() is loaded.weak() is loaded.bound.__self__ is loaded.fc
    assert loaded.fill.__self__ is loaded.fc.bias
    assert [loaded.factorial(4), loaded.wrapped(1), loaded.default(1), loaded.partial(2)] == [24, 5, 0, 6]
    assert [add(1) for add in loaded.adders] == [1, 2] and loaded.wrapped.__name__ == "double"


def add_one(module, args, kwargs, output):
    return output + 1


def test_hooks_and_their_handles():
    model = nn.Identity()
    model.handle = model.register_forward_hook(add_one, with_kwargs=True)
    loaded = roundtrip(model, trust=[add_one])
    loaded.register_forward_hook(lambda module, args, output: output * 10)
    assert loaded(1) == 20
    loaded.handle.remove()
    assert (loaded(1), model(1)) == (10, 2)


class Helper:
    def __init__(self):
        self.lock, self.size = threading.Lock(), 3


def test_every_refusal_is_listed_and_can_be_skipped():
    outside = nn.ReLU()
    with open(__file__) as file:
        model = nn.Sequential(nn.Linear(2, 2))
        model.log, model[0].helper, model[0].parent = file, Helper(), weakref.ref(outside)
        model.steps = [1, (x for x in "ab")]
        with pytest.raises(graphser.SaveError) as caught:
            graphser.dumps(model)
        assert all(
            f"  {path}: " in str(caught.value) for path in ("log", "0.helper.lock", "0.parent", "steps.1")
        )
        remedy = eval(str(caught.value).rpartition("skip=")[2].rstrip("."))
        loaded = graphser.loads(graphser.dumps(model, skip=remedy), trust=[Helper])
    assert vars(loaded[0].helper) == {"size": 3} and not hasattr(loaded, "log")


@pytest.mark.parametrize(
    ("skip", "message"), [("0.weight", "never left out"), ("0.epz", "Did you mean '0.eps'")]
)
def test_skip_refuses_parameters_and_misspellings(skip, message):
    with pytest.raises(graphser.SaveError, match=message):
        graphser.dumps(nn.Sequential(nn.LayerNorm(2)), skip=skip)


def test_a_lambda_without_source_is_refused():
    code = "import graphser\ntry: graphser.dumps({'f': lambda: 1})\nexcept graphser.SaveError as e: print(e)"
    assert "f: the source of __main__.<lambda> cannot be read" in run_code(code)


def test_metadata_is_plain_data():
    given = {"loss": torch.tensor(0.5), "n": np.int64(2), "v": torch.__version__, "tags": ["a", (1, None)]}
    data = graphser.dumps(nn.ReLU(), metadata=given)
    metadata = graphser.inspect(io.BytesIO(data)).metadata
    assert repr(metadata) == repr(
        {"loss": 0.5, "n": 2, "v": str(torch.__version__), "tags": ["a", (1, None)]}
    )
    with pytest.raises(graphser.SaveError, match=r"metadata\['when'\] is a date"):
        graphser.dumps(nn.ReLU(), metadata={"when": datetime.date(2020, 1, 1)})


class ItemsAsAttributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Forwarding:
    def __init__(self, **items):
        self.items = items

    def __getattr__(self, name):
        return self.items[name]


class Finalised(nn.Module):
    calls = 0

    def __del__(self):
        Finalised.calls += 1


def test_settings_objects_that_answer_for_their_items():
    both, forwarding = roundtrip([ItemsAsAttributes(rate=1), Forwarding(rate=2)], trust=[__name__])
    both.rate += 10
    assert (both["rate"], forwarding.rate) == (11, 2)


def test_saving_runs_no_finaliser():
    model, before = Finalised(), Finalised.calls
    graphser.dumps(model)
    assert Finalised.calls == before


def test_an_inverse_transform_keeps_its_link():
    forward = torch.distributions.AffineTransform(1.0, 2.0)
    loaded, inverse = roundtrip([forward, forward.inv])
    assert inverse.inv is loaded and inverse(torch.tensor(5.0)) == loaded.inv(torch.tensor(5.0)) == 2
