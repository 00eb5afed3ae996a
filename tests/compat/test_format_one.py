"""Files and repositories of format 1 open, whole, in this release."""

import shutil

import format_one
import pytest
import torch
from format_one import FOLDER, ramp
from helpers import assert_same_tensor

import graphser
from graphser._core.values.codecs import DECODERS, decoder_for, import_all_codecs

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:The file was saved with")


def load(name):
    assert graphser.inspect(FOLDER / f"{name}.gser").metadata == {"written by": name}
    return graphser.load(FOLDER / f"{name}.gser", trust=["format_one"])


def test_the_fixtures_hold_every_kind_of_value():
    """A new kind needs a new fixture beside these."""
    import_all_codecs()
    graphs = [graphser.inspect(path) for path in FOLDER.parent.glob("format-*/*.gser")]
    assert {entry[0] for graph in graphs for entry in graph.values} == set(DECODERS)
    assert {kind: decoder_for(kind) for kind in DECODERS} == DECODERS


def test_plain_values():
    loaded = load("plain_values")
    assert repr(loaded) == repr(format_one.plain_values())
    assert loaded["containers"][-1].note == 2


def test_tensors():
    loaded, expected = load("tensors"), format_one.tensors()
    for key, value in expected.items():
        for got, want in (
            zip(loaded[key], value, strict=True) if type(value) is list else [(loaded[key], value)]
        ):
            assert_same_tensor(got, want)
            assert want.layout is not torch.strided or got.stride() == want.stride()
    for key in ("views", "neighbours"):
        assert len({tensor.untyped_storage().data_ptr() for tensor in loaded[key]}) == 1
    assert loaded["odd"][-1].tag == "t"


def test_generators():
    (got, *others), (want, *expected) = load("generators"), format_one.generators()
    assert torch.equal(torch.rand(3, generator=got), torch.rand(3, generator=want))
    assert [each.random() for each in others] == [each.random() for each in expected]


def test_a_recorded_model():
    loaded, expected = load("net"), format_one.net()
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(loaded(ramp(3, 2)), expected(ramp(3, 2)))
    assert (
        not hasattr(loaded, "spare") and loaded.peer() is loaded.fc and not loaded.norm.weight.requires_grad
    )
    loaded.handle.remove()
    torch.testing.assert_close(2 * (loaded(ramp(3, 2)) - 1), expected(ramp(3, 2)) - 1)


def test_a_checkpoint_trains_on():
    loaded, expected = format_one.step(load("checkpoint")), format_one.step(format_one.checkpoint())
    torch.testing.assert_close(loaded["model"].state_dict(), expected["model"].state_dict())


def test_a_repository(tmp_path):
    expected = format_one.kernel()
    with graphser.Repository(shutil.copy(FOLDER / "kernels.sqlite", tmp_path)) as repository:
        key = graphser.Repository.key_for(expected)
        assert set(repository) == {key, "network"}
        assert [entry.metadata for entry in repository.find(tags=["periodic"])] == [{"score": 1.5}]
        torch.testing.assert_close(repository[key](ramp(3, 1)).to_dense(), expected(ramp(3, 1)).to_dense())
        torch.testing.assert_close(repository["network"](ramp(3, 2)), format_one.network()(ramp(3, 2)))
        assert type(repository.load("network", version=1)) is torch.nn.Identity
