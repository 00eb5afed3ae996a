"""Files of format 1 that hold graphser's own names open in this release, and behave as they did."""

import pickle

import format_one_names as saved
import pytest
import torch
from format_one import FOLDER, filled, ramp
from helpers import assert_same
from torch import nn
from torch.testing import assert_close

import graphser
import graphser.distributed
from graphser._core.trust.table import TRUSTED_NAMES

pytestmark = pytest.mark.filterwarnings("ignore:The file was saved with")

NAMES_IN_PICKLES = {
    "graphser.pickling.modules.blank",
    "graphser.pickling.modules.same",
    "graphser.pickling.stand_ins.cell",
    "graphser.pickling.stand_ins.function",
    "graphser.pickling.stand_ins.method",
    "graphser.pickling.stand_ins.reference",
}


def load(name, trust=()):
    return graphser.load(FOLDER / f"{name}.gser", trust=trust)


def test_every_trusted_name_of_graphser_is_stored_by_a_fixture():
    """A new name needs a new fixture beside these."""
    paths = FOLDER.parent.glob("format-*/*.gser")
    stored = {str(name) for path in paths for name in graphser.inspect(path).names}
    own = {name for name in TRUSTED_NAMES if name.startswith("graphser.")}
    assert own
    assert own - stored == set()


def test_a_traced_network_computes_what_its_model_does():
    loaded = load("traced")
    assert type(loaded) is graphser.Network
    assert_close(loaded(ramp(3, 4)), filled(saved.Syntax())(ramp(3, 4)))
    assert list(loaded.state_dict()) == ["block.fc.weight", "block.fc.bias"]


def test_a_cut_network_returns_a_value_as_it_was_before_it_was_overwritten():
    hidden, total = load("cut")(ramp(3, 4))
    assert_close(hidden, filled(nn.Linear(4, 4))(ramp(3, 4)))
    assert_close(total, torch.full((3, 2), 0.2))


def test_a_dense_model_classifies_every_window():
    signal = ramp(1, 1, 9)
    classifier = saved.patch_classifier()
    windows = [classifier(signal[..., start : start + 5]) for start in range(5)]
    assert_close(load("dense")(signal), torch.cat(windows, dim=-1))


@pytest.mark.parametrize("mode", ["predict", "const"])
def test_a_batch_norm_keeps_its_mode(mode):
    norm = load("batch_norms")[mode].train()
    assert_close(norm(ramp(3, 2)), filled(nn.BatchNorm1d(2))(ramp(3, 2)))
    assert norm.weight.requires_grad == (mode == "predict")
    norm.running_mean.fill_(5)
    norm.reset_running_stats()
    assert norm.running_mean.tolist() == [5, 5]


def test_a_dynamic_optimizer_trains_on():
    loaded = saved.step(load("dynamic_optimizer"))
    expected = saved.step(saved.dynamic_optimizer())
    assert type(loaded["optimizer"]) is graphser.DynamicOptimizer
    assert loaded["optimizer"].state["weight"]["step"] == 2
    assert_close(loaded["optimizer"].state, expected["optimizer"].state)
    assert_close(loaded["model"].state_dict(), expected["model"].state_dict())


def test_a_pyro_module_gets_its_class_back():
    pytest.importorskip("pyro")
    loaded = load("pyro_module", trust=["pyro"])
    expected = saved.pyro_module()
    assert type(loaded) is type(expected)
    assert "_graphser_mixin" not in vars(loaded)
    assert_close(loaded(ramp(3, 2)), expected(ramp(3, 2)))


def test_a_tokenizer_encodes():
    pytest.importorskip("tokenizers")
    loaded = load("tokenizer")
    assert loaded.encode("good dog cat").ids == [1, 2, 0]
    assert loaded.encode_special_tokens


def test_an_unrecorded_gpt2_gives_the_same_outputs():
    pytest.importorskip("transformers")
    loaded = load("gpt2", trust=["transformers", "kernels"])
    expected = saved.gpt2()
    assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert_close(loaded(saved.TOKEN_IDS).last_hidden_state, expected(saved.TOKEN_IDS).last_hidden_state)


def test_the_pickle_holds_every_name_that_portable_uses():
    names = set()

    class NamingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    with open(saved.PICKLE, "rb") as file:
        NamingUnpickler(file).load()
    assert {name for name in names if name.startswith("graphser.")} == NAMES_IN_PICKLES


def test_the_pickle_gives_a_model_that_is_portable_again():
    loaded = pickle.loads(saved.PICKLE.read_bytes())
    expected = 3 * filled(nn.Linear(2, 2))(ramp(3, 2)) + 2
    for model in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert_close(model(ramp(3, 2)), expected)
        assert model.peer() is model.fc
        assert model.shift.__self__ is model


def test_a_folder_written_by_two_ranks_opens_in_one_process():
    assert len(list(saved.SHARDED.glob("shards-*/*"))) == 2
    assert_same(graphser.distributed.load(saved.SHARDED), saved.before_sharding())
