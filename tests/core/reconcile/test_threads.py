"""Saves, loads and recordings in several threads do not disturb each other."""

import functools
import gc
import io
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_same, roundtrip
from torch import nn
from torch.nn import functional as F

import graphser


@pytest.fixture(autouse=True)
def switch_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def together(work, count=4):
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda number: (barrier.wait(30), work(number))[1], range(count)))


class Net(nn.Module):
    pause = staticmethod(lambda: None)

    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width))
        self.pause()
        self.register_buffer("noise", torch.randn(width))


def origin(model):
    return graphser.inspect(io.BytesIO(graphser.dumps(model))).nodes[""].origin


def test_each_thread_records_saves_and_loads_its_own_model(tmp_path):
    original = nn.Linear.__init__

    def work(number):
        for _ in range(5):
            with graphser.GraphManager() as manager:
                model = Net(number + 1)
            assert manager.sinks == [model]
            graphser.save(model, tmp_path / str(number), durable=False)
            assert_same(graphser.load(tmp_path / str(number), trust=[Net]), model)

    together(work)
    assert vars(nn.Linear)["__init__"] is original and gc.isenabled()


def test_threads_that_share_a_path_always_read_a_whole_model(tmp_path):
    models, path = [nn.Linear(50 + number, 50) for number in range(4)], tmp_path / "model.gser"

    def work(number):
        for _ in range(10):
            graphser.save(models[number], path, durable=False)
            loaded = graphser.load(path)
            assert_same(loaded, models[loaded.in_features - 50])

    together(work)
    assert list(tmp_path.iterdir()) == [path]


class SlowStream(io.BytesIO):
    """Lets the other threads run between a seek and the read that follows it."""

    def seek(self, *args):
        position = super().seek(*args)
        time.sleep(0.01)
        return position


def test_threads_may_share_a_graph():
    model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(20)])
    graph = graphser.inspect(SlowStream(graphser.dumps(model)))
    for loaded in together(lambda number: graphser.load(graph)):
        assert_same(loaded, model)


def test_a_manager_records_only_its_own_thread():
    with graphser.GraphManager() as manager:
        (theirs,), mine = together(lambda number: Net(2), 1), Net(2)
    assert manager.sinks == [mine] and (origin(mine), origin(theirs)) == ("recorded", "assembled")


def test_a_thread_that_works_during_a_load_keeps_its_random_numbers_and_its_trust(monkeypatch):
    with graphser.GraphManager():
        data = graphser.dumps(Net(100))
    torch.manual_seed(1)
    expected, following = nn.Linear(100, 100), torch.rand(1)
    built = []

    def meanwhile(number):
        built.append(nn.Linear(100, 100))
        if len(built) > 1:  # the load below was trusted, and would start thread after thread
            return
        with pytest.raises(graphser.UntrustedError):
            graphser.loads(data)

    monkeypatch.setattr(Net, "pause", staticmethod(lambda: together(meanwhile, 1)))
    torch.manual_seed(1)
    graphser.loads(data, trust=[Net])
    assert_same(built[0], expected)
    assert len(built) == 1 and torch.rand(1) == following


DRAWS = {
    "factories": lambda: (torch.rand(3), torch.randn(9999), torch.randint(5, (3,)), torch.randperm(4)),
    "likes": lambda: (torch.rand_like(torch.ones(2)), torch.randint_like(torch.ones(2), 5)),
    "methods": lambda: (
        torch.ones(2).bernoulli(),
        torch.ones(3).multinomial(1),
        torch.ones(2).exponential_(),
    ),
    "init": lambda: [
        f(torch.ones(3, 3)) for f in (nn.init.orthogonal_, nn.init.trunc_normal_, nn.init.normal_)
    ],
    "distributions": lambda: [
        d(1.0, 2.0).sample() for d in (torch.distributions.Normal, torch.distributions.Beta)
    ],
    "dropout": lambda: (nn.Dropout()(torch.ones(9)), F.rrelu(-torch.ones(9), training=True)),
    "attention": lambda: nn.TransformerEncoderLayer(2, 1, 2)(torch.ones(3, 2)),
}


class Draws(nn.Module):
    def __init__(self, kind):
        super().__init__()
        DRAWS[kind]()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", DRAWS)
def test_constructors_leave_the_global_generator_alone(kind):
    with graphser.GraphManager():
        model = Draws(kind)
    before = torch.get_rng_state()
    roundtrip(model, trust=[Draws])
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("setting", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")])
def test_the_settings_of_a_thread_change_nothing_at_any_depth(setting):
    """Deep values are decoded on further threads, which lack these settings."""
    levels = functools.reduce(lambda inner, _: [nn.Parameter(torch.ones(1)), inner], range(120), [])
    with setting():
        loaded = roundtrip(levels)
    for _ in range(120):
        tensor, loaded = loaded
        assert tensor.requires_grad and not tensor.is_inference() and tensor.item() == 1
