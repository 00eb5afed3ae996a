"""`verify=` decides which tensors a load hashes, whether it reads them, maps them or borrows them."""

import pytest
import torch
from helpers import assert_same
from torch import nn

import graphser
from graphser.graph import CHUNK


def damage(path, tensor):
    """Flip a bit in the last element of a tensor, wherever the file has it."""
    data = bytearray(path.read_bytes())
    data[data.index(tensor[-4:].numpy().tobytes()) + 12] ^= 1
    path.write_bytes(data)


def finds_damage(path, tensor, **options):
    """Tell whether a load of a damaged tensor fails. If it does not, it must give the damaged values."""
    try:
        loaded = graphser.load(path, **options)
    except graphser.FormatError as error:
        assert "does not match its checksum" in str(error)
        return True
    assert (loaded["large"] != tensor).sum() == 1
    return False


@pytest.fixture
def saved():
    return {"large": torch.rand(CHUNK // 2 + 5), "layer": nn.Linear(2, 3)}


@pytest.mark.parametrize(
    ("mmap", "verify", "found"),
    [(False, None, True), (False, True, True), (False, False, False)]
    + [(True, None, False), (True, True, True), (True, False, False)],
)
def test_what_is_verified(tmp_path, saved, mmap, verify, found):
    path = tmp_path / "model.gser"
    graphser.save(saved, path, durable=False)
    assert_same(graphser.load(path, mmap=mmap, verify=verify), saved)
    damage(path, saved["large"])
    assert finds_damage(path, saved["large"], mmap=mmap, verify=verify) == found
    assert_same(graphser.load(path, only="layer", mmap=mmap, verify=verify), saved["layer"])


def test_verified_tensors_still_lie_in_the_mapping(tmp_path, saved):
    graphser.save(saved, tmp_path / "model.gser", durable=False)
    loaded = graphser.load(tmp_path / "model.gser", mmap=True, verify=True)
    damage(tmp_path / "model.gser", saved["large"])  # in place
    assert (loaded["large"] != saved["large"]).sum() == 1


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("verify", [None, True, False])
def test_borrowed_tensors_are_verified_unless_that_is_declined(tmp_path, saved, mmap, verify):
    first, second, third = (tmp_path / f"{name}.gser" for name in ("first", "second", "third"))
    graphser.save(saved["large"], first, durable=False)
    graphser.save(saved, second, base=first, durable=False)
    graphser.save(saved, third, base=second, durable=False)
    assert_same(graphser.load(third, mmap=mmap, verify=verify), saved)
    damage(first, saved["large"])
    assert finds_damage(third, saved["large"], mmap=mmap, verify=verify) == (verify is not False)


def test_a_file_with_a_base_verifies_its_own_mapped_tensors(tmp_path, saved):
    graphser.save(saved["layer"], tmp_path / "base.gser")
    graphser.save(saved, tmp_path / "tuned.gser", base=tmp_path / "base.gser", durable=False)
    damage(tmp_path / "tuned.gser", saved["large"])
    assert finds_damage(tmp_path / "tuned.gser", saved["large"], mmap=True, verify=True)


def test_the_option_holds_for_one_load_of_a_graph(tmp_path, saved):
    graphser.save(saved, tmp_path / "model.gser", durable=False)
    damage(tmp_path / "model.gser", saved["large"])
    graph = graphser.inspect(tmp_path / "model.gser")
    assert not finds_damage(graph, saved["large"], verify=False)
    assert finds_damage(graph, saved["large"])


def test_a_replaced_file_is_noticed_without_hashing(tmp_path):
    graphser.save(torch.zeros(3), tmp_path / "model.gser")
    graph = graphser.inspect(tmp_path / "model.gser")
    graphser.save(torch.ones(3), tmp_path / "model.gser")
    with pytest.raises(graphser.FormatError, match="has been replaced"):
        graphser.load(graph, verify=False)


def test_anything_but_a_bool_is_refused():
    with pytest.raises(graphser.RestoreError, match="verify takes True, False or None, not 'no'"):
        graphser.loads(graphser.dumps(1), verify="no")
