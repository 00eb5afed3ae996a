"""Beyond the limits a file is refused in seconds, and below them everything works."""

import functools
import io
import json
import sys

import limit_cases
import msgpack
import pytest
import torch
from crafting import Craft, fields_of, with_graph
from helpers import ROOT, assert_same, python, roundtrip
from torch import nn

import graphser
from graphser import FormatError, SaveError
from graphser._core.capture import walker
from graphser._core.reconcile.budget import Budget, OverBudget
from graphser._core.reconcile.sandbox import Sandbox
from graphser._core.reconcile.writes import TensorWrites
from graphser._core.storage import header
from graphser.graph import limits


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("needs a cap on address space")
    scratch = tmp_path_factory.mktemp("limits") / "deep.gser"
    result = python(limit_cases.__file__, scratch, check=False, timeout=900)
    found = {name: outcome for name, outcome, _ in map(json.loads, result.stdout.splitlines())}
    return lambda name: found.get(name, f"not reached: status {result.returncode}, {result.stderr[-500:]}")


@pytest.mark.parametrize("name", limit_cases.REFUSED)
def test_refused_under_caps_on_memory_and_time(outcomes, name):
    assert outcomes(name).startswith("refused") and limit_cases.REFUSED[name][0] in outcomes(name)


@pytest.mark.parametrize("name", limit_cases.WORKS)
def test_works_under_the_same_caps(outcomes, name):
    assert outcomes(name) == "ok"


# Each would take a few megabytes, against a budget of one.
N = 1000
ALLOCATIONS = {
    "size by keyword": lambda: torch.zeros(size=(N, N)),
    "full": lambda: torch.full((N, N), 1.0),
    "eye": lambda: torch.eye(N),
    "arange in small steps": lambda: torch.arange(0, 1, 1 / N**2),
    "linspace": lambda: torch.linspace(0, 1, N * N),
    "window": lambda: torch.hann_window(N * N),
    "frequencies": lambda: torch.fft.fftfreq(N * N),
    "indices": lambda: torch.tril_indices(N, N),
    "normal": lambda: torch.normal(0.0, 1.0, (N, N)),
    "new_ones": lambda: torch.ones(1).new_ones(N, N),
    "repeat": lambda: torch.ones(N).repeat(N),
    "pad": lambda: nn.functional.pad(torch.ones(1), (0, N * N)),
    "like an expanded tensor": lambda: torch.ones_like(torch.ones(1).expand(N, N)),
    "broadcast": lambda: torch.ones(N, 1) + torch.ones(N),
    "product": lambda: torch.ones(N, 1) @ torch.ones(1, N),
    "cat": lambda: torch.cat([torch.ones(N)] * N),
    "items": lambda: torch.ones(100 * N).tolist(),
}


@pytest.mark.parametrize("way", ALLOCATIONS)
def test_the_budget_foresees_an_allocation(way):
    budget = Budget(0, 0)
    budget.bytes_left = 1 << 20
    with pytest.raises(OverBudget), Sandbox(budget, TensorWrites()):
        ALLOCATIONS[way]()


def test_the_budget_counts_calls_that_allocate_nothing():
    budget, tensor = Budget(0, 0), torch.ones(1)
    budget.calls_left = 10
    with pytest.raises(OverBudget, match="more tensors"), Sandbox(budget, TensorWrites()):
        for _ in range(20):
            tensor.add_(1)


def test_a_call_under_override_has_no_budget(monkeypatch):
    data = graphser.dumps(nn.Linear(1, 1))
    monkeypatch.setattr(limits, "BYTES_ALLOWED", 1000)
    with pytest.warns(UserWarning, match="weight"):
        assert graphser.loads(data, override={"": {"in_features": 10_000}}).weight.shape == (1, 10_000)


class Hungry(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.first = torch.empty(size)[:1].fill_(1).clone()


def test_a_trusted_constructor_beyond_the_budget_gives_way_to_assembly():
    with graphser.GraphManager():
        model = Hungry(10**8)
    with pytest.warns(UserWarning, match="allocates far more"):
        assert_same(roundtrip(model, trust=[Hungry]), model)


def test_a_recorded_stock_model_that_has_shed_its_layers_still_loads(monkeypatch):
    monkeypatch.setattr(limits, "BYTES_ALLOWED", 32 << 20)
    with graphser.GraphManager():
        model = nn.TransformerDecoder(nn.Linear(500, 500), 80)
    del model.layers[1:]
    assert_same(roundtrip(model), model)


def test_a_late_import_is_not_counted_and_the_tracer_is_taken_off(tmp_path, monkeypatch):
    if sys.gettrace():
        pytest.skip("steps are not counted under another tracer")
    (tmp_path / "slow_to_import.py").write_text("for _ in range(10_000): pass")
    monkeypatch.syspath_prepend(tmp_path)
    budget, done = Budget(0, 0), []
    budget.steps_left = 1000

    def constructor():
        done.append(__import__("slow_to_import"))
        return [0 for _ in range(10_000)]

    with pytest.raises(OverBudget), budget.counting_steps():
        constructor()
    assert done and sys.gettrace() is None


def test_the_header_has_a_limit_in_both_directions(monkeypatch):
    data = graphser.dumps(nn.ReLU())
    with pytest.raises(FormatError, match="length"):
        graphser.loads((limits.MAX_HEADER + 1).to_bytes(8, "little") + data[8:] + bytes(limits.MAX_HEADER))
    monkeypatch.setattr(header, "MAX_HEADER", 1000)
    with pytest.raises(SaveError, match="header holds 1,000"):
        graphser.dumps("x" * 1000)


def test_too_many_nodes_are_refused(monkeypatch):
    data = graphser.dumps([nn.ReLU() for _ in range(4)])
    monkeypatch.setattr(limits, "MAX_NODES", 3)
    with pytest.raises(FormatError, match="more than 3 nodes"):
        graphser.inspect(io.BytesIO(data))
    monkeypatch.setattr(walker, "MAX_NODES", 3)
    with pytest.raises(SaveError, match="more than 3 modules"):
        graphser.dumps([nn.ReLU() for _ in range(4)])


def test_nodes_cannot_multiply_the_attributes_that_they_share(monkeypatch):
    monkeypatch.setattr(limits, "MEMBERS_ALLOWED", 0)
    c, attributes = Craft(), dict.fromkeys(map(str, range(500)))
    for _ in range(500):
        c.holder(**attributes)
    with pytest.raises(FormatError, match="far more attributes"):
        graphser.loads(c.file())


def test_save_refuses_what_is_nested_too_deep():
    with pytest.raises(SaveError, match="nested more than 1,000 deep"):
        graphser.dumps(nested_lists(1100))


def test_save_refuses_a_tensor_that_load_would():
    assert roundtrip(torch.ones([1] * 64)).ndim == 64
    with pytest.raises(SaveError, match="64 dimensions"):
        graphser.dumps(torch.ones([1] * 65))


def test_load_refuses_a_view_or_a_block_of_too_many_dimensions(monkeypatch):
    c = Craft()
    with pytest.raises(FormatError, match="bad shape"):
        graphser.loads(c.file(c.tensor((1,) * 65)))
    data = graphser.dumps(torch.ones(1, 1, 1))
    monkeypatch.setattr(header, "MAX_DIMENSIONS", 2)
    with pytest.raises(FormatError):
        graphser.loads(data)


def nested_lists(levels):
    return functools.reduce(lambda inner, _: [inner], range(levels), 1)


def test_metadata_has_a_limit_on_its_depth_in_both_directions():
    deepest = {"key": nested_lists(23)}
    assert graphser.inspect(io.BytesIO(graphser.dumps(1, metadata=deepest))).metadata == deepest
    with pytest.raises(SaveError, match="nested more than 24 deep"):
        graphser.dumps(1, metadata={"key": nested_lists(24)})
    data = graphser.dumps(1)
    fields = fields_of(data) | {"metadata": {"key": nested_lists(40)}}
    with pytest.raises(FormatError, match="more than 24 deep"):
        graphser.loads(with_graph(data, msgpack.packb(fields)))


def test_the_docs_state_the_limits():
    text = (ROOT / "docs" / "reference" / "limits.md").read_text(encoding="utf-8")
    figures = {name: value for name, value in vars(limits).items() if name.isupper()}
    figures["BYTES_ALLOWED"] >>= 20
    assert [name for name, value in figures.items() if f" {value:,} " not in text] == []
