import json

import pytest
import torch
import zoo
from helpers import python

import graphser
from graphser.cli import main


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graphser.save(zoo.trained_resnet(), "net.gser", metadata={"loss": float("nan"), "note": "[bold]ok"})


def run(capsys, command):
    status = main(command.split())
    return status, *capsys.readouterr()


def test_convert_then_inspect(saved, capsys):
    flags = "--trust zoo --freeze --unlock fc body.1.skip.bias --batchnorm body.1=const --dtype float16"
    assert run(capsys, f"convert net.gser out.gser {flags}") == (0, "", "")
    assert graphser.load("out.gser", trust="zoo").fc.weight.dtype == torch.float16
    _, out, _ = run(capsys, "inspect out.gser")
    assert "bn1: BatchNorm2d(4)  8 parameters  [frozen]  [batchnorm predict]\n" in out
    assert "bn1: BatchNorm2d(8)  16 parameters  [frozen]  [batchnorm const]\n" in out
    assert "40 parameters  [partly frozen]\n" in out and "└── fc: Linear(8, 5)  45 parameters\n" in out
    assert "'note': '[bold]ok'" in out and out.endswith("Needs trust: zoo.Block zoo.ResNet\n")


def test_override_and_freeze_first(saved, capsys):
    flags = "--trust zoo --freeze-first 1 --override fc.out_features=3 --batchnorm remove"
    status, _, err = run(capsys, f"convert net.gser net.gser {flags}")
    assert status == 0 and err.startswith("graphser: warning: override:")
    model = graphser.load("net.gser", trust="zoo")
    assert model.fc.out_features == 3 and type(model.body[0].bn1) is torch.nn.Identity
    assert [name for name, p in model.named_parameters() if not p.requires_grad] == ["body.0.conv1.weight"]


def test_json(saved, capsys):
    report = json.loads(run(capsys, "inspect net.gser --json")[1], parse_constant=pytest.fail)
    assert report["parameters"] == sum(p.numel() for p in zoo.trained_resnet().parameters())
    assert report["nodes"]["body"]["args"] == [{"node": "body.0"}, {"node": "body.1"}]
    assert report["untrusted"] == ["zoo.Block", "zoo.ResNet"]


def test_inspect_imports_no_torch(saved):
    result = python("-X", "importtime", "-m", "graphser", "inspect", "net.gser")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "msgpack" in imported and not imported & {"torch", "numpy", "zoo"}
    assert result.stdout.startswith("ResNet")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect absent.gser", "Cannot read 'absent.gser'"),
        ("convert net.gser out.gser", "--trust zoo.Block zoo.ResNet"),
        ("convert net.gser out.gser --trust zoo --freeze bdoy", "Did you mean 'body'"),
        ("convert net.gser out.gser --trust zoo --batchnorm eval", "must be one of"),
        ("convert net.gser out.gser --trust zoo --rename zoo", "takes NAME=VALUE"),
        ("convert net.gser absent/out.gser --trust zoo", "does not exist"),
    ],
)
def test_a_mistake_gets_one_message(saved, capsys, command, message):
    status, out, err = run(capsys, command)
    assert (status, out) == (2, "") and err.startswith("graphser: error: ") and message in err
