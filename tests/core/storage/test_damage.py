"""A damaged file is detected, and a wrong one is told for what it is."""

import bz2
import gzip
import io
import lzma
import pickle

import pytest
import safetensors.torch
import torch
from helpers import assert_same, run_code
from torch import nn

import graphser
from graphser import FormatError, cli
from graphser._core.storage import header
from graphser.graph import CHUNK

MODEL = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
DATA = graphser.dumps(MODEL, metadata={"epoch": 3})


def flipped(data, at, bit=0):
    changed = bytearray(data)
    changed[at] ^= 1 << bit
    return bytes(changed)


def owners():
    """The name of the tensor at each offset."""
    start = 8 + int.from_bytes(DATA[:8], "little")
    parsed = header.parse(DATA[8:start], "")
    spans = zip(parsed.offsets, parsed.blocks)
    return {start + offset + at: block.key for offset, block in spans for at in range(block.nbytes)}


def test_a_flipped_bit_in_any_byte_is_detected_and_its_tensor_named():
    tensors = owners()
    assert set(tensors.values()) == set(MODEL.state_dict())
    for at in range(len(DATA)):
        for bit in range(8) if at < 64 else (at % 8,):
            with pytest.raises(FormatError, match=f"'{tensors[at]}'" if at in tensors else "is damaged"):
                graphser.loads(flipped(DATA, at, bit))


def test_every_truncation_is_detected_and_its_tensor_named(tmp_path):
    tensors, path = owners(), tmp_path / "cut.gser"
    for length in range(len(DATA)):
        path.write_bytes(DATA[:length])
        for mmap in (False, True):
            with pytest.raises(
                FormatError, match=f"cut short.*'{tensors[length]}'" if length in tensors else None
            ):
                graphser.load(path, mmap=mmap)


def test_stray_bytes_at_the_end_are_detected():
    with pytest.raises(FormatError, match="2 stray bytes"):
        graphser.loads(DATA + b"\r\n")


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float16}, {"only": "large"}])
def test_damage_in_any_chunk_of_a_large_tensor(tmp_path, options):
    data, path = graphser.dumps({"large": torch.zeros(CHUNK + 1)}), tmp_path / "large.gser"
    for back in (1, 5, CHUNK + 5, 4 * CHUNK + 4):
        path.write_bytes(flipped(data, len(data) - back))
        with pytest.raises(FormatError, match="does not match its checksum"):
            graphser.load(path, **options)


def test_values_read_on_demand_and_copies_are_checked_too():
    graph = graphser.inspect(io.BytesIO(flipped(DATA, -1)))
    with pytest.raises(FormatError, match="checksum"):
        dict(graph.param_values())
    with pytest.raises(FormatError, match="checksum"):
        graphser.dumps(graph)


def test_mmap_checks_the_graph_but_not_the_tensors(tmp_path):
    path = tmp_path / "model.gser"
    path.write_bytes(flipped(DATA, 100))
    with pytest.raises(FormatError, match="header does not match"):
        graphser.load(path, mmap=True)
    path.write_bytes(flipped(DATA, next(at for at, key in owners().items() if key == "0.weight")))
    assert not torch.equal(graphser.load(path, mmap=True)[0].weight, MODEL[0].weight)


def test_verify_tells_each_file_and_needs_no_torch(tmp_path):
    for name, data in {"good": DATA, "bad": flipped(DATA, -1)}.items():
        (tmp_path / name).write_bytes(data)
    code = """
        import sys
        from graphser.cli import main
        sys.stderr = sys.stdout
        print(main(["verify", "bad", "absent", "good"]), main(["verify", "good"]), "torch" in sys.modules)
    """
    bad, absent, *rest = run_code(code, cwd=tmp_path).splitlines()
    assert f"'bad' is damaged: the tensor '{owners()[len(DATA) - 1]}'" in bad and "'absent'" in absent
    assert rest == ["good: ok", "good: ok", "1 0 False"]


def torch_saved(**options):
    file = io.BytesIO()
    torch.save(MODEL.state_dict(), file, **options)
    return file.getvalue()


def from_the_future():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(header, "FORMAT", header.FORMAT + 1)
        return graphser.dumps(MODEL)


WRONG = {
    "empty": (bytes, "is empty.*again"),
    "torch.save": (torch_saved, "torch.save writes.*torch.load"),
    "old torch.save": (lambda: torch_saved(_use_new_zipfile_serialization=False), "pickle.*torch.load"),
    "pickle": (lambda: pickle.dumps({"a": 1}), "is a pickle.*graphser.save"),
    "safetensors": (lambda: safetensors.torch.save(MODEL.state_dict()), "plain safetensors.*load_file"),
    "safetensors with metadata": (
        lambda: safetensors.torch.save(MODEL.state_dict(), {"format": "pt"}),
        "plain safetensors.*load_file",
    ),
    "lfs": (lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
    "html": (lambda: b"<!DOCTYPE html><html>404</html>", "HTML.*direct link"),
    "html after blank lines": (lambda: b"\xef\xbb\xbf" + b"\r\n" * 40 + b"<html>", "HTML.*direct link"),
    "gzip": (lambda: gzip.compress(DATA), "gzip. Unpack"),
    "bzip2": (lambda: bz2.compress(DATA), "bzip2. Unpack"),
    "xz": (lambda: lzma.compress(DATA), "xz. Unpack"),
    "zstd": (lambda: bytes.fromhex("28b52ffd2000010000"), "zstd. Unpack"),  # an empty frame
    "newer": (from_the_future, "format version 3.*upgrade graphser"),
    "text": (lambda: b"weight,bias\n1,2\n", "not a graphser file"),
}


@pytest.mark.parametrize("kind", WRONG)
def test_a_wrong_file_is_told_for_what_it_is(tmp_path, capsys, kind):
    make, message = WRONG[kind]
    path = tmp_path / "model.gser"
    path.write_bytes(make())
    for read in (graphser.load, graphser.inspect):
        with pytest.raises(FormatError, match=f"model.gser.*{message}") as caught:
            read(path)
    assert cli.main(["verify", str(path)]) == 1 and str(caught.value) in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"), [("", "is a folder"), ("absent", "No such file.*Check the path")]
)
def test_no_file(tmp_path, name, message):
    with pytest.raises(FormatError, match=message):
        graphser.load(tmp_path / name)


def test_the_remedy_for_gzip_works():
    assert_same(graphser.load(gzip.open(io.BytesIO(gzip.compress(DATA)))), MODEL)  # noqa: SIM115
