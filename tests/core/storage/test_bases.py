"""A file that is saved against a base is small, and loads exactly or not at all."""

import copy
import io
import os
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch
from helpers import assert_same, graph_of, run_code
from torch import nn

import graphser
from graphser import FormatError, SaveError
from graphser._core.storage import header, writer
from graphser.cli import main
from graphser.graph import CHUNK, Block


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    """A model whose body lies in base.gser under other names, and which is saved as tuned.gser."""
    monkeypatch.chdir(tmp_path)
    body = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.LayerNorm(64))
    graphser.save(body, "base.gser")
    model = nn.ModuleDict({"wrapped": nn.Sequential(body), "head": nn.Linear(2, 1)})
    graphser.save(model, "tuned.gser", base="base.gser", metadata={"stage": 2})
    return model


def test_it_stores_only_what_the_base_lacks(tuned, tmp_path):
    assert sorted(safetensors.torch.load_file("tuned.gser")) == ["head.bias", "head.weight"]
    graphser.save(tuned, "whole.gser", metadata={"stage": 2})
    code = (
        "import sys, graphser; graphser.save(graphser.load(sys.argv[1]), sys.argv[2], metadata={'stage': 2})"
    )
    run_code(code, tmp_path / "tuned.gser", tmp_path / "again.gser", cwd="/")
    assert Path("again.gser").read_bytes() == Path("whole.gser").read_bytes()
    graphser.save_async(tuned, "later.gser", base="base.gser", metadata={"stage": 2}).result()
    assert Path("later.gser").read_bytes() == Path("tuned.gser").read_bytes()


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"dtype": torch.float16}])
def test_equal_tensors_come_back_separate(tuned, options):
    loaded = graphser.load("tuned.gser", **options)
    assert_same(loaded, tuned.to(options.get("dtype")))
    before = Path("base.gser").read_bytes()
    loaded.wrapped[0][1].weight.data += 1
    assert loaded.wrapped[0][2].weight.eq(1).all() and Path("base.gser").read_bytes() == before


def test_a_large_tensor_that_differs_in_its_last_chunk_is_stored(tmp_path):
    large = torch.zeros(CHUNK // 2)
    graphser.save([large, torch.ones(3)], tmp_path / "base.gser")
    changed = large.clone()
    changed[-1] = 1
    graphser.save([changed, large], tmp_path / "tuned.gser", base=tmp_path / "base.gser")
    assert_same(graphser.load(tmp_path / "tuned.gser"), [changed, large])
    assert (tmp_path / "tuned.gser").stat().st_size < large.nbytes + 1000


def test_the_other_readers(tuned, capsys):
    assert not graphser.diff("tuned.gser", tuned)
    assert_same(dict(graphser.state_dict("tuned.gser")), dict(tuned.state_dict()))
    assert_same(graphser.load("tuned.gser", only="wrapped.0"), tuned.wrapped[0])
    assert main(["verify", "tuned.gser"]) == 0 and main(["convert", "tuned.gser", "whole.gser"]) == 0
    os.remove("base.gser")
    assert Path("whole.gser").read_bytes() == graphser.dumps(tuned, metadata={"stage": 2})
    assert main(["inspect", "tuned.gser"]) == 0 and "Base: base.gser" in capsys.readouterr().out
    assert main(["verify", "tuned.gser"]) == 1 and "its base 'base.gser'" in capsys.readouterr().err


def test_a_base_that_lies_elsewhere(tuned):
    os.mkdir("shipped")
    graphser.save(tuned, "shipped/base.gser", base="base.gser")  # it even has the name of its base
    with pytest.raises(FormatError, match="cannot be its own base.*base="):
        graphser.load("shipped/base.gser")
    os.rename("base.gser", "moved.gser")
    data = Path("tuned.gser").read_bytes()
    for attempt in (lambda: graphser.load("tuned.gser"), lambda: graphser.loads(data)):
        with pytest.raises(FormatError, match="its base 'base.gser'.*pass base="):
            attempt()
    assert_same(graphser.load("shipped/base.gser", base="moved.gser"), tuned)
    assert_same(graphser.loads(data, base="moved.gser"), tuned)
    assert main(["verify", "tuned.gser", "--base", "moved.gser"]) == 0
    assert main(["convert", "tuned.gser", "whole.gser", "--base", "moved.gser", "--freeze"]) == 0


@pytest.mark.parametrize("mmap", [False, True])
def test_a_changed_base_is_an_error(tuned, mmap):
    inspected = graphser.inspect("tuned.gser")
    graphser.load(inspected, mmap=mmap)
    body = copy.deepcopy(tuned.wrapped[0])
    body[0].weight.data[-1, -1] += 1
    graphser.save(body, "base.gser")
    with pytest.raises(FormatError, match="base.gser' has changed.*wrapped.0.0.weight"):
        graphser.load("tuned.gser", mmap=mmap)
    with pytest.raises(FormatError, match="replaced|checksum"):
        graphser.load(inspected, mmap=mmap)


def test_bases_may_have_bases_and_none_is_overwritten(tuned):
    tuned["extra"] = nn.Linear(1, 1)
    graphser.save(tuned, "third.gser", base="tuned.gser")
    assert sorted(safetensors.torch.load_file("third.gser")) == ["extra.bias", "extra.weight"]
    os.symlink("tuned.gser", "link.gser")
    for target in ("tuned.gser", "./link.gser", "base.gser", Path("base.gser").absolute().as_uri()):
        with pytest.raises(SaveError, match="it is the base"):
            graphser.save(tuned, target, base="tuned.gser")
    assert main(["convert", "tuned.gser", "base.gser"]) == 2
    for mmap in (False, True):
        assert_same(graphser.load("third.gser", mmap=mmap), tuned)


def test_a_chain_ends_where_a_load_would(tmp_path, monkeypatch):
    weights = torch.randn(4)
    graphser.save(weights, tmp_path / "0.gser")
    for number in range(1, 17):
        graphser.save(weights, tmp_path / f"{number}.gser", base=tmp_path / f"{number - 1}.gser")
    assert torch.equal(graphser.load(tmp_path / "16.gser"), weights)
    with pytest.raises(SaveError, match="16 bases already"):
        graphser.save(weights, tmp_path / "17.gser", base=tmp_path / "16.gser")
    monkeypatch.setattr("graphser._core.storage.locations.MAX_BASES", 15)
    with pytest.raises(FormatError, match="more than 15 bases"):
        graphser.load(tmp_path / "16.gser")


def test_a_base_that_will_not_do(tuned):
    safetensors.torch.save_file(tuned.state_dict(), "plain.safetensors")
    Path("damaged.gser").write_bytes(Path("base.gser").read_bytes()[:-1] + b"\x01")
    causes = {
        "absent.gser": "No such file",
        "plain.safetensors": "plain safetensors",
        "damaged.gser": "checksum",
    }
    for base, cause in causes.items():
        with pytest.raises(SaveError, match=cause):
            graphser.save(tuned, "new.gser", base=base)
    with pytest.warns(UserWarning, match="none of these tensors"):
        graphser.save(nn.Linear(3, 3), "new.gser", base="base.gser")
    with pytest.warns(UserWarning, match="needs no base") as caught:
        graphser.load("new.gser", base="base.gser")
    assert caught[0].filename == __file__


def test_urls(tuned):
    memory = fsspec.filesystem("memory")
    memory.pipe("/bases/base.gser", Path("base.gser").read_bytes())
    try:
        graphser.save(tuned, "memory://bases/tuned.gser", base="memory://bases/base.gser")
        assert memory.size("/bases/tuned.gser") < 4000
        assert_same(graphser.load("memory://bases/tuned.gser"), tuned)
        with pytest.raises(SaveError, match="it is the base"):
            graphser.save(tuned, "memory:///bases/base.gser", base="memory://bases/base.gser")
    finally:
        memory.rm("/bases", recursive=True)


def test_every_flip_and_cut_of_either_file_is_detected(tmp_path):
    base, small = tmp_path / "base.gser", tmp_path / "tuned.gser"
    body = torch.randn(4)
    graphser.save(body, base)
    graphser.save([body, torch.randn(2)], small, base=base)
    for path in (small, base):
        data = path.read_bytes()
        for at in range(len(data)):
            flipped = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
            for damaged in (flipped, data[:at]):
                path.write_bytes(damaged)
                with pytest.raises(FormatError):
                    graphser.load(small)
        path.write_bytes(data)


def forge(path, obj, base_name, loans=None):
    """Write a file that claims to borrow all its blocks."""
    graph = graph_of(obj)
    loans = loans or [
        header.Loan(i, block, graph.source.checksums_of(i)) for i, block in enumerate(graph.blocks)
    ]
    file = io.BytesIO()
    writer.write(graph, file, rewritable=True, loans=header.Loans(base_name, loans))
    Path(path).write_bytes(file.getvalue())


@pytest.mark.parametrize(
    "name", ["../base.gser", "/base.gser", "..", "a\\b", "C:b", "s3://a/b", "a::b", "", "\n"]
)
def test_a_file_names_only_a_base_beside_it(tuned, name):
    forge("forged.gser", tuned.wrapped, name)
    with pytest.raises(FormatError, match="not a plain file name"):
        graphser.inspect("forged.gser")


def test_a_file_cannot_claim_more_than_its_base_holds(tuned):
    weight = tuned.wrapped[0][0].weight.detach()
    copies = [weight.clone() for _ in range(20)]
    forge("forged.gser", copies, "base.gser")
    with pytest.raises(FormatError, match="far more from its base"):
        graphser.load("forged.gser")
    graphser.save(copies, "honest.gser", base="base.gser")
    assert_same(graphser.load("honest.gser"), copies)

    forge("forged.gser", weight, "base.gser", [header.Loan(0, Block("w", "F32", (1 << 40,), 4 << 40), b"")])
    with pytest.raises(FormatError, match="lacks the values of 'w'"):
        graphser.load("forged.gser")

    forge("first.gser", weight, "second.gser")
    forge("second.gser", weight, "first.gser")
    with pytest.raises(FormatError, match="its own base"):
        graphser.load("first.gser")


def test_the_bytes_of_the_base_count_towards_the_limits(tuned, monkeypatch):
    """The constructor has to allocate far more than the small file alone would allow."""
    monkeypatch.setattr("graphser.graph.limits.BYTES_ALLOWED", 1000)
    with pytest.warns(UserWarning, match="head"):
        loaded = graphser.load(
            "tuned.gser", override={"wrapped.0.0": {"bias": False}, "head": {"out_features": 2}}
        )
    assert loaded.wrapped[0][0].bias is None


def test_a_base_is_verified_when_mapped_and_not_overwritten_through_an_open_file(tmp_path):
    base = tmp_path / "base.gser"
    weights = {"weight": torch.arange(64.0)}
    graphser.save(weights, base)
    graphser.save(weights, tmp_path / "small.gser", base=base)
    with open(base, "r+b") as file, pytest.raises(graphser.SaveError, match="it is the base"):
        graphser.save(weights, file, base=base)
    (tmp_path / "elsewhere").mkdir()
    with pytest.warns(UserWarning, match="always need base="):
        graphser.save(weights, tmp_path / "elsewhere" / "base.gser", base=base)
    base.write_bytes(base.read_bytes()[:-1] + b"?")
    with pytest.raises(graphser.FormatError, match="damaged"):
        graphser.load(tmp_path / "small.gser", mmap=True)
