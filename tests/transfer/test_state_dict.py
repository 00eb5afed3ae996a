"""`state_dict` gives what the saved model's gave, from graphser's files and from other tools'."""

import argparse
import io
import json
import os
import pickle
import re

import pytest
import safetensors.torch
import torch
import transfer_models as models
import zoo
from helpers import graph_of, run_code
from torch import nn
from transfer_models import assert_same_state

import graphser
from graphser import FormatError, RestoreError
from graphser.graph import NodeDescriptor, NodePointer
from graphser.graph.state_dicts import StateDict

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def written(save, obj):
    file = io.BytesIO()
    save(obj, file)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("name", [name for name in zoo.CASES if name not in zoo.MAY_REFUSE])
def test_each_model_of_the_zoo(name):
    model, _probe = zoo.CASES[name]()
    assert_same_state(graphser.state_dict(graph_of(model)), model.state_dict())


@pytest.mark.parametrize("build", [models.tied, models.hooked, models.head_only, models.packed, nn.ReLU])
def test_ties_hooks_extra_state_and_overrides(build):
    model = build()
    graph = graph_of(model)
    assert_same_state(graphser.state_dict(graph), model.state_dict())
    for name, child in model.named_children():
        assert_same_state(graphser.state_dict(graph, only=name), child.state_dict())


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_model_stores_its_weights_once_and_takes_its_state_dict():
    saved, model = models.quantized(), models.quantized()
    graph = graph_of(saved)
    assert sum(block.nbytes for block in graph.blocks) < 2 * 64 * 64
    model.load_state_dict(graphser.state_dict(graph))
    assert_same_state(model.state_dict(), saved.state_dict())


def test_it_imports_nothing_that_the_file_names(tmp_path):
    model = models.hooked()
    graphser.save(model, tmp_path / "model.gser")
    code = """
        import sys, graphser
        state = graphser.state_dict("model.gser")
        print(list(state), state["0._extra_state"]["count"], "transfer_models" in sys.modules)
    """
    assert run_code(code, cwd=tmp_path).strip() == f"{list(model.state_dict())} {model[0].count} False"


def test_tied_weights_share_their_memory():
    state = graphser.state_dict(graph_of(models.tied()))
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()


def test_an_ordinary_model_is_not_asked_for_its_state_dict(monkeypatch):
    calls = []
    monkeypatch.setattr(nn.Module, "state_dict", lambda self, **options: calls.append(self))
    assert graph_of(models.classifier()).state_dicts == {} and not calls


def test_only_the_node_that_differs_has_its_state_dict_stored():
    assert set(graph_of(models.hooked()).state_dicts) == {"0", "1"}
    assert graph_of(nn.utils.spectral_norm(nn.Linear(2, 2))).state_dicts == {}


def copy_all(module, state, prefix, metadata):
    state.update({f"{key}_copy": value.clone() for key, value in state.items()})


def test_a_copy_that_a_hook_makes_takes_no_bytes():
    model = nn.Linear(100, 100, bias=False)
    model.register_state_dict_post_hook(copy_all)
    graph = graph_of(model)
    assert sum(block.nbytes for block in graph.blocks) == model.weight.nbytes
    assert_same_state(graphser.state_dict(graph), model.state_dict())
    assert torch.equal(graphser.load(graph, trust=[copy_all], dtype="float16").weight, model.weight.half())


def test_a_hook_that_reaches_beyond_its_module():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].register_state_dict_post_hook(copy_all)
    assert_same_state(graphser.state_dict(graph_of(model)), model.state_dict())


def test_what_is_skipped_does_not_come_back_through_the_state_dict():
    model = models.Counting()
    model.register_buffer("cache", torch.randn(50))
    graph = graphser.inspect(io.BytesIO(graphser.dumps(model, skip="cache")))
    assert list(graphser.state_dict(graph)) == ["weight", "bias", "_extra_state"]
    assert sum(block.nbytes for block in graph.blocks) < 100


@pytest.mark.parametrize("kind", ["held", "fresh", "lock"])
def test_extra_state_that_needs_trust_or_cannot_be_stored_is_named(kind):
    graph = graph_of(models.Noted("text", kind))
    assert ("transfer_models.Note" in graph.untrusted) == (kind == "held")
    with pytest.warns(UserWarning, match="'_extra_state' is left out"):
        assert list(graphser.state_dict(graph)) == ["weight", "bias"]


def test_a_saved_state_dict_keeps_its_names():
    state = models.classifier().state_dict()
    assert_same_state(graphser.state_dict(graph_of(state)), state)
    assert graphser.state_dict(graph_of(state))._metadata == state._metadata
    assert sorted(safetensors.torch.load(graphser.dumps(state))) == sorted(state)
    assert sorted(safetensors.torch.load(graphser.dumps({"ema": state}))) == sorted(
        f"ema.{key}" for key in state
    )


def test_a_checkpoint_with_one_model_or_several():
    model, other = models.classifier(), models.classifier()
    run = {"net": model, "optimizer": torch.optim.Adam(model.parameters()), "loss": nn.MSELoss(), "step": 3}
    assert_same_state(graphser.state_dict(graph_of(run)), model.state_dict())
    assert_same_state(graphser.state_dict(graph_of(run), only="net.encoder"), model.encoder.state_dict())
    lightning = {"model": model, "state_dict": model.state_dict()}
    assert_same_state(graphser.state_dict(graph_of(lightning)), model.state_dict())
    with pytest.raises(RestoreError, match="'net', 'ema'.*only="):
        graphser.state_dict(graph_of(run | {"ema": other}))
    with pytest.raises(RestoreError, match="no module and no dict of tensors under 'optimizer'"):
        graphser.state_dict(graph_of(run), only="optimizer")
    with pytest.raises(RestoreError, match="no entry or node 'net.encodr'.*'net.encoder'"):
        graphser.state_dict(graph_of(run), only="net.encodr")


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def optimizer_state():
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.Adam([weight])
    weight.sum().backward()
    optimizer.step()
    return optimizer.state_dict()


LAYOUTS = {
    "bare": lambda state: state,
    "DataParallel": lambda state: prefixed(state, "module."),
    "compiled under DDP": lambda state: prefixed(state, "module._orig_mod."),
    "Lightning": lambda state: {"epoch": 1, "state_dict": state, "optimizer_states": [optimizer_state()]},
    "model": lambda state: {"model": prefixed(state, "_orig_mod."), "rng": torch.get_rng_state()},
    "tutorial": lambda state: {
        "model_state_dict": state,
        "optimizer": optimizer_state(),
        "loss": torch.ones(()),
    },
    "own name": lambda state: {"net": state, "acc": 0.9},
    "beside class weights": lambda state: {"criterion": {"pos_weight": torch.ones(3)}, "model": state},
    "nested": lambda state: {"run": {"model": state}},
    "tuple": lambda state: (state, optimizer_state(), 3),
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_checkpoints_as_people_write_them(tmp_path, layout, zipped):
    model, path = models.classifier(), tmp_path / "old.pt"
    torch.save(LAYOUTS[layout](model.state_dict()), path, _use_new_zipfile_serialization=zipped)
    state = graphser.state_dict(path)
    assert_same_state(graphser.state_dict(path, only="encoder"), model.encoder.state_dict())
    path.write_bytes(bytes(path.stat().st_size))  # the tensors do not depend on the file any more
    assert_same_state(state, model.state_dict())


@pytest.mark.parametrize("names", [("model", "ema"), ("model", "state_dict"), ("generator", "critic")])
def test_several_entries_that_could_be_meant_are_listed(names):
    checkpoint = {name: models.classifier().state_dict() for name in names}
    with pytest.raises(RestoreError, match=f"'{names[0]}', '{names[1]}'.*only="):
        graphser.state_dict(written(torch.save, checkpoint))
    for name in names:
        assert_same_state(graphser.state_dict(written(torch.save, checkpoint), only=name), checkpoint[name])


def test_a_prefix_that_only_some_keys_have_stays():
    state = {"module.weight": torch.ones(1), "n_averaged": torch.tensor(2)}
    assert_same_state(graphser.state_dict(written(torch.save, state)), state)


class Leaves:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("save", [torch.save, pickle.dump])
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_pickle_of_more_than_weights_is_refused_and_not_run(tmp_path, save):
    for obj in (nn.Linear(2, 2), {"args": argparse.Namespace()}, Leaves(str(tmp_path / "trace"))):
        with pytest.raises(FormatError, match=r"weights_only=True.*graphser\.save\(torch\.load"):
            graphser.state_dict(written(save, obj))
    assert not os.listdir(tmp_path)
    with pytest.raises(FormatError, match="whole model: it names torch.nn.modules.linear.Linear"):
        graphser.state_dict(written(torch.save, nn.Linear(2, 2)))


def test_safetensors_of_all_kinds():
    state = {
        "half": torch.randn(3).bfloat16(),
        "empty": torch.ones(0, 2),
        "flags": torch.tensor([True]),
        "step": torch.tensor(3),
    }
    read = graphser.state_dict(io.BytesIO(safetensors.torch.save(state, {"format": "pt"})))
    assert_same_state({key: read[key] for key in state}, state)


def test_every_cut_of_another_tools_file_is_an_error(tmp_path):
    state, path = nn.Linear(2, 2).state_dict(), tmp_path / "weights"
    for data, step in ((safetensors.torch.save(state), 1), (written(torch.save, state).read(), 37)):
        for length in range(0, len(data), step):
            path.write_bytes(data[:length])
            with pytest.raises(FormatError):
                graphser.state_dict(path)


def write_shards(folder, state, extension="safetensors"):
    save = safetensors.torch.save_file if extension == "safetensors" else torch.save
    stem = "model" if extension == "safetensors" else "pytorch_model"
    names = {key: f"{stem}-0000{1 + number % 2}-of-00002.{extension}" for number, key in enumerate(state)}
    for name in set(names.values()):
        save({key: value for key, value in state.items() if names[key] == name}, folder / name)
    index = folder / f"{stem}.{extension}.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": names}, indent=2), encoding="utf-8-sig")
    return index


@pytest.mark.parametrize("extension", ["safetensors", "bin"])
def test_a_hugging_face_folder(tmp_path, extension):
    model = models.classifier()
    index = write_shards(tmp_path, model.state_dict(), extension)
    (tmp_path / "training_args.bin").write_bytes(b"not weights")
    for source in (tmp_path, index):
        assert_same_state(graphser.state_dict(source), model.state_dict())
    assert_same_state(graphser.state_dict(tmp_path, only="head"), model.head.state_dict())


def test_faults_of_a_folder(tmp_path):
    with pytest.raises(FormatError, match="without model.safetensors"):
        graphser.state_dict(tmp_path)
    index = write_shards(tmp_path, models.classifier().state_dict())
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FormatError, match="model-00002-of-00002.safetensors.*No such file"):
        graphser.state_dict(tmp_path)
    faults = {"../other.safetensors": "not a file beside it", "model-00001-of-00002.safetensors": "lacks 'w'"}
    for name, message in faults.items():
        index.write_text(json.dumps({"weight_map": {"w": name}}))
        with pytest.raises(FormatError, match=re.escape(message)):
            graphser.state_dict(tmp_path)
    index.unlink()
    with pytest.raises(FormatError, match="no index"):
        graphser.state_dict(tmp_path)


def test_forged_graphs_end_in_an_error():
    graph = graph_of(nn.Linear(1, 1))
    graph.state_dicts[""] = StateDict((1, 2), (), {})
    with pytest.raises(FormatError, match="malformed state dict"):
        graphser.state_dict(io.BytesIO(graphser.dumps(graph)))
    graph.state_dicts.clear()
    for level in range(60):  # each holds the one before under two names
        below = NodePointer(str(level - 1) if level else "")
        graph.nodes[str(level)] = NodeDescriptor(
            graph.nodes[""].cls, children={"a" * 99: below, "b" * 99: below}
        )
    with pytest.raises(FormatError, match="keys of this state dict"):
        graphser.state_dict(graph, only="59")


def to_half(module, state, prefix, metadata):
    for tensor in state.values():
        tensor.data = tensor.data.half()


class Merging(nn.Linear):
    """Its `state_dict()` changes it, as that of some adapters does."""

    def state_dict(self, *args, **kwargs):
        self.eval()
        self.weight.data += self.bias.data
        return super().state_dict(*args, **kwargs)


def test_a_state_dict_with_side_effects_changes_neither_the_model_nor_the_file(tmp_path):
    hooked = nn.Linear(2, 2)
    hooked.register_state_dict_post_hook(to_half)
    models = nn.ModuleList([hooked, Merging(2, 2)])
    before = [each.clone() for each in models.parameters()]
    graphser.save(models, tmp_path / "models.gser")
    for each in (models, graphser.load(tmp_path / "models.gser", trust=[Merging, to_half])):
        torch.testing.assert_close(list(each.parameters()), before, rtol=0, atol=0)
        assert each[1].training
    assert graphser.state_dict(tmp_path / "models.gser", only="0")["weight"].dtype == torch.float16


OURS = {"fc.weight": torch.ones(1), "fc.bias": torch.ones(1)}
AVERAGED = {"fc.weight": torch.zeros(1), "fc.bias": torch.zeros(1)}


@pytest.mark.parametrize(
    ("checkpoint", "name"),
    [({"state_dict": OURS | {"epoch": 3}, "ema": AVERAGED}, "state_dict"), (OURS | {"ema": AVERAGED}, "")],
)
def test_weights_beside_a_counter_are_not_passed_over_for_others(checkpoint, name, tmp_path):
    torch.save(checkpoint, tmp_path / "old.pt")
    with pytest.raises(graphser.RestoreError, match="several sets of weights"):
        graphser.state_dict(tmp_path / "old.pt")
    assert graphser.state_dict(tmp_path / "old.pt", only=name)["fc.weight"] == 1


@pytest.mark.parametrize(
    "checkpoint",
    [
        {"model": OURS | {"version": 2}, "rng": {"torch": torch.ones(1)}},
        {"model": OURS | {"mask_values": [0, 1]}, "epoch": 1},
        OURS | {"extra": {"x": torch.ones(1)}},
    ],
)
def test_weights_are_found_beside_other_values(checkpoint, tmp_path):
    torch.save(checkpoint, tmp_path / "old.pt")
    assert graphser.state_dict(tmp_path / "old.pt")["fc.weight"] == 1


def test_a_folder_gives_its_standard_file_before_any_other(tmp_path):
    torch.save(OURS, tmp_path / "pytorch_model.bin")
    graphser.save(AVERAGED, tmp_path / "ema_model.safetensors")
    assert graphser.state_dict(tmp_path)["fc.weight"] == 1
