"""Checkpoints written on 2 ranks with gloo, and loaded on 1, on 3 and with no process group."""

import json
import shutil

import pytest
import safetensors
import sharded_ranks
import torch
from helpers import assert_same, python
from sharded_ranks import CHECKS, network, outputs, step
from torch import nn

import graphser
from graphser.distributed import load, save


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    python(sharded_ranks.__file__, cwd=folder, timeout=900)
    shutil.rmtree(folder / "large", ignore_errors=True)
    return folder


@pytest.mark.parametrize(("count", "name"), [(n, check.__name__) for n in (2, 1, 3) for check in CHECKS[n]])
def test_on_ranks(folder, count, name):
    lines = map(json.loads, (folder / "outcomes.jsonl").read_text().splitlines())
    outcomes = [outcome for *key, outcome in lines if key == [count, name]]
    assert set(outcomes) == {"passed"}, "\n".join(outcomes) or "An earlier check has failed."
    assert len(outcomes) == count - ("dying" in name)


def test_one_process_gets_the_model_as_it_was_before_sharding(folder):
    expected = graphser.load(folder / "expected.gser")
    original = network().eval()
    original.load_state_dict(expected["state"])  # with rank 0's statistics
    assert_same(load(folder / "model"), original)
    model = load(folder / "model", freeze=True, batchnorm="predict").train()
    assert torch.equal(outputs(model), expected["outputs"])
    assert not any(parameter.requires_grad for parameter in model.parameters())


def test_one_process_resumes_training(folder):
    loaded = load(folder / "training")
    step(loaded["model"], loaded["optimizer"])
    torch.testing.assert_close(loaded["model"][2].weight, graphser.load(folder / "next.gser")["2.weight"])


def test_tensor_parallelism_is_taken_off_and_partial_sums_are_added_up(folder):
    loaded = load(folder / "parallel")
    torch.testing.assert_close(outputs(loaded["model"]), graphser.load(folder / "parallel_outputs.gser")[0])
    assert loaded["sum"].tolist() == [3, 3]


def test_every_file_is_safetensors_and_the_graph_has_the_original_classes(folder):
    files = [path for path in (folder / "training").rglob("*") if path.is_file()]
    assert len(files) == 3
    for path in files:
        assert safetensors.safe_open(path, "pt").keys()
    graph = graphser.inspect(folder / "model" / "graph.gser")
    assert graph.nodes["0"].cls == "torch.nn.modules.container.Sequential"
    assert (graph.nodes["0"].origin, graph.untrusted, graph.metadata["epoch"]) == ("recorded", [], 1)


def test_the_checkpoint_from_before_a_rank_died_is_whole(folder):
    assert_same(load(folder / "survivor"), network())
    assert len(list((folder / "survivor").iterdir())) == 2


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda shard: shard.unlink(), "is missing"),
        (lambda shard: shutil.rmtree(shard.parent), "is missing"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-4]), "checksum"),
        (lambda shard: shutil.copy(shard, shard.with_name("copy.safetensors")), "not one of its shards"),
        (lambda shard: (shard.parent.parent / "graph.gser").unlink(), "no save to it has finished"),
    ],
)
def test_damage_is_detected(folder, tmp_path, harm, message):
    checkpoint = shutil.copytree(folder / "model", tmp_path / "copy")
    harm(next(checkpoint.glob("*/*")))
    with pytest.raises(graphser.FormatError, match=message):
        load(checkpoint)


def test_verify_false_leaves_the_shards_unhashed(folder, tmp_path):
    checkpoint = shutil.copytree(folder / "model", tmp_path / "copy")
    shard = next(checkpoint.glob("*/*"))
    data = shard.read_bytes()
    shard.write_bytes(data[:-4] + bytes([data[-4] ^ 1]) + data[-3:])
    with pytest.raises(graphser.FormatError, match="checksum"):
        load(checkpoint)
    assert list(load(checkpoint, verify=False).state_dict()) == list(network().state_dict())


def test_mistaken_calls_name_the_remedy(folder):
    with pytest.raises(graphser.FormatError, match="graphser.distributed.load"):
        graphser.load(folder / "model")
    with pytest.raises(graphser.RestoreError, match="init_process_group"):
        load(folder / "model", shard=print)
    with pytest.raises(TypeError, match="frieze"):
        load(folder / "model", frieze=True)


def test_a_script_also_runs_without_a_process_group(tmp_path):
    model = nn.Linear(2, 3)
    save(model, tmp_path / "model.gser")
    assert_same(load(tmp_path / "model.gser"), model)
