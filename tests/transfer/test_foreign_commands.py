"""The commands on other tools' files."""

import json

import pytest
import safetensors.torch
import torch
import transfer_models as models
from helpers import python, run_code
from transfer_models import assert_same_state

import graphser
from graphser.cli import main


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = models.classifier()
    graphser.save(model, "model.gser")
    torch.save({"model": torch.nn.DataParallel(model).state_dict(), "epoch": 3}, "old.pt")
    safetensors.torch.save_file(model.state_dict(), "model.safetensors")
    return model


def test_inspect_lists_tensors_and_the_function_refuses(model, capsys):
    assert main(["inspect", "old.pt"]) == 0
    output = capsys.readouterr().out
    assert "model.module.head.weight: <float32[3, 6]>" in output and "epoch: 3" in output
    assert main(["inspect", ".", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tensors"]["head.bias"] == {"dtype": "float32", "shape": [3]}
    for name in ("old.pt", "model.safetensors"):
        with pytest.raises(graphser.FormatError, match="graphser.load_into"):
            graphser.inspect(name)


def test_safetensors_are_listed_without_torch(model):
    code = (
        "import sys, graphser.cli; graphser.cli.main(['inspect', 'model.safetensors']); print(*sys.modules)"
    )
    words = run_code(code).split()
    assert "head.bias:" in words and "torch" not in words


def test_a_key_stays_text(model, capsys):
    safetensors.torch.save_file({"\x1b[2Jweight": torch.ones(1)}, "odd.safetensors")
    assert main(["inspect", "odd.safetensors"]) == 0 and main(["diff", "odd.safetensors", "old.pt"]) == 1
    report = graphser.load_into(
        model, graphser.inspect("model.gser"), prefixes={"head": "\x1b"}, strict=False
    )
    assert "\x1b" not in capsys.readouterr().out + str(report)


def test_diff_compares_weights_across_formats(model, capsys):
    for other in ("old.pt", "model.safetensors"):
        assert main(["diff", "model.gser", other]) == main(["diff", other, "old.pt"]) == 0
    model.head.bias.data[0] += 1
    model.register_buffer("scale", torch.ones(2))
    torch.save({"model": torch.nn.DataParallel(model).state_dict(), "epoch": 4}, "new.pt")
    assert main(["diff", "model.gser", "new.pt"]) == 1
    summary, changed, added = capsys.readouterr().out.splitlines()
    assert summary.startswith("Tensors: 2 changed")
    assert (
        changed.startswith("~ head.bias: <float32[3]>, 1 differ")
        and added == "~ scale: (absent) -> <float32[2]>"
    )
    assert main(["diff", "old.pt", "new.pt"]) == 1 and "~ epoch: 3 -> 4" in capsys.readouterr().out


def test_convert_builds_fills_and_saves(model, tmp_path):
    (tmp_path / "project.py").write_text("from transfer_models import classifier as build")
    python(
        "-m", "graphser", "convert", "old.pt", "new.gser", "--model", "project:build", "--freeze", "encoder"
    )
    converted = graphser.load("new.gser")
    assert_same_state(converted.state_dict(), model.state_dict())
    assert [name for name, each in converted.named_parameters() if each.requires_grad] == [
        "head.weight",
        "head.bias",
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--model package.module:factory"),
        (["--model", "absent:build"], "cannot import 'absent:build'"),
        (["--model", "torch.nn:Linear"], "takes no arguments"),
        (["--model", "builtins:dict"], "returned a dict"),
        (["--model", "transfer_models:tied"], "no key that the model has"),
    ],
)
def test_mistakes_in_convert(model, tmp_path, capsys, flags, message):
    assert main(["convert", "old.pt", "new.gser", *flags]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "new.gser").exists()
