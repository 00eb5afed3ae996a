"""Every model of the zoo, built with and without recording, comes back exactly in a new process."""

import contextlib
import json

import pytest
import torch
import zoo
from helpers import assert_same, run_code

import graphser

TRUST = ["zoo", "botorch", "transformers", "pyro"]
STORABLE = [name for name in zoo.CASES if name not in zoo.MAY_REFUSE]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def build(name, record):
    torch.manual_seed(1)
    with graphser.GraphManager() if record else contextlib.nullcontext():
        return zoo.CASES[name]()


def outputs(model, probe):
    torch.manual_seed(0)
    return [tensor.detach().clone() for tensor in probe(model)]


@pytest.mark.parametrize("record", [False, True])
@pytest.mark.parametrize("name", STORABLE)
def test_state_and_bytes_survive(name, record, recwarn):
    model, _ = build(name, record)
    recwarn.clear()
    state = torch.get_rng_state()
    data = graphser.dumps(model)
    loaded = graphser.loads(data, trust=TRUST)
    assert torch.equal(torch.get_rng_state(), state)
    assert not [str(w.message) for w in recwarn if w.category is UserWarning]
    assert_same(loaded, model)
    assert_same(graphser.rebuild(model), model)
    assert graphser.dumps(model) == data
    assert graphser.dumps(loaded) == data


@pytest.mark.parametrize("name", zoo.MAY_REFUSE)
def test_refused_by_name(name, tmp_path):
    model, _ = build(name, False)
    with pytest.raises(graphser.SaveError, match=zoo.MAY_REFUSE[name]):
        graphser.save(model, tmp_path / "model.gser")
    assert not list(tmp_path.iterdir())


def test_outputs_are_equal_in_a_new_process(tmp_path):
    for name in STORABLE:
        for record in (False, True):
            model, probe = build(name, record)
            graphser.save(model, tmp_path / f"{name}-{record}.gser")
            torch.save(outputs(model, probe), tmp_path / f"{name}-{record}.pt")
    report = run_code(
        """
        import json, pathlib, sys, torch, graphser, test_zoo
        equal = {}
        for path in pathlib.Path(sys.argv[1]).glob("*.gser"):
            model = graphser.load(path, trust=test_zoo.TRUST)
            got = test_zoo.outputs(model, test_zoo.build(path.stem.split("-")[0], False)[1])
            want = torch.load(path.with_suffix(".pt"))
            equal[path.stem] = all(torch.equal(a, b) for a, b in zip(got, want, strict=True))
        print(json.dumps(equal))
        """,
        tmp_path,
    )
    equal = json.loads(report.splitlines()[-1])
    assert len(equal) == 2 * len(STORABLE)
    assert [name for name, holds in equal.items() if not holds] == []
