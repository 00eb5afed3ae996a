"""The commands under a redirected console that is not UTF-8, as Windows has it."""

import io
import json

import numpy as np
import pytest
from torch import nn

import graphser
from graphser.cli import main


@pytest.fixture(params=[("cp1252", "surrogateescape"), ("ascii", "strict")], ids=["windows", "ascii"])
def run(request, tmp_path, monkeypatch):
    """Run a command, and return the bytes that it printed."""
    monkeypatch.chdir(tmp_path)
    model = nn.Sequential(nn.ModuleDict({"é λ": nn.Identity()}), nn.Identity())
    graphser.save(model, "λ.gser", metadata={"note": "λ"}, durable=False)

    def run(command, status=0):
        stream = io.TextIOWrapper(io.BytesIO(), *request.param)
        with monkeypatch.context() as patch:
            patch.setattr("sys.stdout", stream)
            assert main(command.split()) == status
        stream.flush()
        return stream.buffer.getvalue()

    return run


def test_text_for_people_is_escaped(run):
    graphser.save(nn.Identity(), "other.gser", durable=False)
    assert run("verify λ.gser") == b"\\u03bb.gser: ok\n"
    assert run("repo add r.db λ.gser --key λ") == b"\\u03bb\n"
    assert b"\\u03bb" in run("repo list r.db")
    assert b"\\u03bb" in run("diff λ.gser other.gser", status=1)
    tree = run("inspect λ.gser").splitlines()
    assert [line[:8] for line in tree[1:4]] == [b"|-- 0: M", b"|   `-- ", b"`-- 1: I"]


def test_data_arrives_unaltered(run):
    assert json.loads(run("inspect --json λ.gser"))["metadata"] == {"note": "λ"}
    assert "é λ" in run("code λ.gser").decode()
    graphser.save({"model": nn.Identity(), "labels": ["é", "λ"]}, "labels.gser", durable=False)
    np.save("x.npy", np.eye(2))
    assert run("predict labels.gser x.npy").decode() == "label\né\nλ\n"
