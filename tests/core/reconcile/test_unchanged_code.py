"""Unchanged code gives the saved model and nothing else, whatever a constructor does this time."""

import contextlib
import functools
import threading

import gpytorch
import pytest
import torch
import zoo
from helpers import CountingFile, assert_same, roundtrip, run_code
from torch import nn

import graphser

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RUNS = []


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("self.seq.append(nn.Sigmoid())", "seq.1"),
        ("self.head = nn.Linear(2, 2)", "head"),
        ("self.fc.scale = 2", "fc.scale"),
        ("self.register_forward_hook(lambda m, a, out: -out)", "_forward_hooks.<lambda>.1"),
    ],
)
@pytest.mark.parametrize("torch_version", [torch.__version__, "99.0"])
def test_what_a_flag_adds_is_discarded_and_named(install, monkeypatch, line, name, torch_version):
    body = f"self.seq = nn.Sequential(nn.ReLU())\nif self.FLAG: {line}"
    old = install(body, members="FLAG = False").Net(2)
    data = graphser.dumps(old)
    install("# Edits that leave the constructor as it is.\n" + body, result="x", members="FLAG = True")
    monkeypatch.setattr(torch, "__version__", torch_version)
    with pytest.warns(UserWarning, match=f"without these: {name}. If"):
        assert_same(graphser.loads(data, trust="user_code"), old)


CACHES = {
    "own generator": "torch.randn(9000, generator=torch.Generator().manual_seed(0))",
    "seeded globally": "(torch.manual_seed(0), torch.rand(1), torch.randn(9000))[2]",
    "seeded layer": "(torch.manual_seed(0), nn.Linear(90, 100))[1].weight",
    "constant parameter": "nn.init.constant_(nn.Parameter(torch.empty(9000)), 3.0)",
    "computed from a parameter": "nn.init.constant_(nn.Parameter(torch.empty(9000)), 3.0).detach().sum()",
    "seen through NumPy": "torch.tensor(nn.init.ones_(torch.empty(9000)).numpy())",
}


@pytest.mark.parametrize("kind", CACHES)
def test_a_cache_outside_the_model_gets_its_true_values(install, kind):
    members = f"@staticmethod\n@__import__('functools').cache\ndef table(): return {CACHES[kind]}"
    module = install("self.table()", members=members)
    data = graphser.dumps(module.Net(2))
    expected = module.Net.table()
    fresh = install("self.table()", members=members)
    torch.manual_seed(0)
    graphser.loads(data, trust="user_code")
    assert fresh.Net.table.cache_info().misses == 1 and torch.equal(fresh.Net.table(), expected)


@functools.cache
def random_features():
    return torch.randn(9000), nn.Linear(100, 100)


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        random_features()


def recorded(build):
    with graphser.GraphManager():
        return build()


def test_an_unseeded_cache_is_initialised():
    data = graphser.dumps(recorded(Cached))
    random_features.cache_clear()
    graphser.loads(data, trust=[Cached])
    noise, layer = random_features()
    assert 0.9 < noise.std() < 1.1 and 0.05 < layer.weight.std() < 0.065 and layer.weight.abs().max() <= 0.1


def test_discarded_weights_are_never_filled(monkeypatch):
    data = graphser.dumps(recorded(lambda: Counted(200)))
    sizes, uniform = [], torch.Tensor.uniform_
    monkeypatch.setattr(
        torch.Tensor, "uniform_", lambda t, *a, **k: sizes.append(t.numel()) or uniform(t, *a, **k)
    )
    graphser.loads(data, trust=[Counted])
    assert sizes == [200]  # the bias


SHARED = nn.Linear(100, 100)


class InitialisesShared(nn.Module):
    def __init__(self, width=2):
        super().__init__()
        self.stem, self.head = SHARED, nn.Linear(100, width)
        nn.init.normal_(self.stem.weight)
        self.stem.bias.data.zero_()
        nn.init.eye_(self.stem.weight)
        self.stem.bias.requires_grad = False


@pytest.mark.parametrize("override", [None, {"": {"width": 3}}])
@pytest.mark.parametrize("copy", [graphser.rebuild, functools.partial(roundtrip, trust=[InitialisesShared])])
def test_a_shared_layer_keeps_its_trained_values(copy, override):
    model = recorded(InitialisesShared)
    trained = graphser.rebuild(zoo.nudge(model.requires_grad_()).stem)
    with pytest.warns(match="head.weight") if override else contextlib.nullcontext():
        loaded = copy(model, override=override)
    assert loaded.stem is not SHARED
    assert_same(loaded.stem, trained)
    assert_same(SHARED, trained)


class Counted(nn.Module):
    def __init__(self, width, inner=None, data=None):
        super().__init__()
        RUNS.append(width)
        self.fc, self.inner, self.data = nn.Linear(width, width), inner, data


class Locked(Counted):
    def __init__(self, width):
        super().__init__(width)
        self.lock, self.listed = threading.Lock(), [Counted(5)]


def test_a_recorded_constructor_runs_once_in_a_load_and_never_in_a_rebuild():
    model = recorded(lambda: nn.Sequential(Counted(1, Counted(2)), Counted(3), Locked(4)))
    data = graphser.dumps(model, skip="2.lock")
    RUNS.clear()
    graphser.loads(data, trust=[__name__])
    assert sorted(RUNS) == [1, 2, 3, 4, 5]
    RUNS.clear()
    graphser.rebuild(model[:2], freeze=True)
    assert RUNS == []


def test_no_stock_constructor_runs_until_an_upgrade_and_then_once_for_equal_calls(monkeypatch):
    data = graphser.dumps(nn.Sequential(*[nn.Linear(2, width) for width in (3, 3, 3, 4)]))
    built, init = [], nn.Linear.__init__
    monkeypatch.setattr(nn.Linear, "__init__", lambda self, *args: built.append(args) or init(self, *args))
    graphser.loads(data)
    assert built == []
    monkeypatch.setattr(torch, "__version__", "99.0")
    graphser.loads(data)
    assert built == [(2, 3), (2, 4)]


def test_a_class_that_registers_itself_does_so_in_a_new_process(tmp_path):
    graphser.save(recorded(lambda: Counted(7)), tmp_path / "model.gser")
    code = f"import sys, graphser, {__name__} as m; graphser.load(sys.argv[1], trust=m); print(m.RUNS)"
    assert run_code(code, tmp_path / "model.gser") == "[7]\n"


@pytest.mark.parametrize("override", [None, {"": {"width": 3}}])
def test_tensors_are_read_once(install, override):
    body = "self.backbone, self.data = backbone, data"
    backbone = zoo.Remembers(50)
    data = graphser.dumps(install(body, ", backbone, data").Net(2, backbone, zoo.data(500)))
    install(body + "\nself.total = data.sum()", ", backbone, data")
    file = CountingFile(data)
    with pytest.warns(match="constructor: total|initialised: fc.weight, fc.bias"):
        loaded = graphser.load(file, trust=["user_code", "zoo"], override=override)
    assert file.bytes_read == len(data)
    assert loaded.total == zoo.data(500).sum()


@pytest.mark.parametrize("edit", ["data += 1", "data.numpy()[:] += 1"])
def test_a_constructor_that_writes_into_its_argument_does_not_write_into_the_model(install, edit):
    old = install(f"{edit}\nself.data = data", ", data").Net(2, torch.zeros(3))
    assert roundtrip(old, trust="user_code").data.tolist() == [1, 1, 1]


def test_a_recorded_gp_is_silent():
    model = recorded(lambda: zoo.Exact(zoo.X, zoo.Y, gpytorch.likelihoods.GaussianLikelihood()))
    assert_same(roundtrip(model, trust="zoo"), model)


REGISTRY = {}


class Registers(nn.Module):
    def __init__(self, width=2, p=0.5):
        super().__init__()
        self.fc, self.drop = nn.Linear(2, width), nn.Dropout(p)
        self.weights = list(self.parameters())
        REGISTRY["latest"] = self


@pytest.mark.parametrize(
    ("skip", "override"), [((), None), ("weights", None), ((), {"": {"width": 2, "p": 0.1}})]
)
def test_the_instance_that_a_constructor_registers_is_the_model(skip, override):
    model = recorded(Registers)
    loaded = graphser.loads(graphser.dumps(model, skip=skip), trust=[Registers], override=override)
    assert REGISTRY["latest"] is loaded and loaded.weights[0] is loaded.fc.weight
    assert torch.equal(loaded.fc.weight, model.fc.weight)


def test_what_a_flag_adds_to_an_argument_is_discarded_after_an_upgrade_too(install, monkeypatch):
    body = "self.seq = seq\nif self.FLAG: seq.append(nn.Softmax(-1))"
    module = install(body, ", seq", members="FLAG = False")
    old = recorded(lambda: module.Net(2, nn.Sequential(nn.ReLU())))
    data = graphser.dumps(old)
    module.Net.FLAG = True
    monkeypatch.setattr(torch, "__version__", "99.0")
    with pytest.warns(UserWarning, match="without these: seq.1. If"):
        assert_same(graphser.loads(data, trust="user_code"), old)


def test_a_skipped_reference_to_a_layer_without_its_weights_is_refused(install):
    old = install("self.layers = [nn.Linear(3, 2)]\nself.run = self.layers[0].forward").Net(2)
    loaded = graphser.loads(graphser.dumps(old, skip="run"), trust="user_code")
    assert torch.equal(loaded.run(zoo.data(3)), old.run(zoo.data(3)))
    old.layers = [nn.ReLU()]
    with pytest.raises(graphser.RestoreError, match="run has to come from its constructor.*replaced later"):
        graphser.loads(graphser.dumps(old, skip="run"), trust="user_code")
