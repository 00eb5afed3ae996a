import subprocess
import sys

import pytest
import torch
import zoo

import graphser
from graphser.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        assert main(["repo", *words]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def test_add_list_show_export_remove(run):
    first, second = (zoo.nudge(zoo.KERNELS["composite"]()) for _ in range(2))
    graphser.save(first, "first.gser", metadata={"rmse": 0.5})
    graphser.save(second, "second.gser")
    key = run("add", "r.db", "first.gser", "--tag", "old").strip()
    assert key == graphser.Repository.key_for(first)
    run("add", "r.db", "second.gser", "--metadata", "rmse=0.25", "--metadata", "data=co2")

    rows = run("list", "r.db", "--sort-by", "rmse", "--contains", "RBF").splitlines()[1:]
    assert [row.split()[:2] for row in rows] == [[key, "2"], [key, "1"]]
    assert "rmse=0.5" in run("list", "r.db", "--tag", "old")
    assert "rmse=0.5" not in run("list", "r.db", "--metadata", "data=co2")
    assert "PolynomialKernel" in run("show", "r.db", key)

    for words, kernel in [((), second), (("--version", "1"), first)]:
        run("export", "r.db", key, "out.gser", *words)
        assert torch.equal(graphser.load("out.gser")(zoo.X).to_dense(), kernel(zoo.X).to_dense())
    assert "repository itself" in run("export", "r.db", key, "r.db", status=2)

    run("remove", "r.db", key, "--version", "2")
    assert "no version 2" in run("show", "r.db", key, "--version", "2", status=2)
    assert f"Did you mean {key!r}" in run("remove", "r.db", key[:-3], status=2)
    run("remove", "r.db", key)
    assert key not in run("list", "r.db")


def test_an_automatic_key_needs_trust_and_a_given_key_does_not(run, tmp_path):
    graphser.save(zoo.trained_resnet(), "net.gser")
    assert "zoo.ResNet" in run("add", "r.db", "net.gser", status=2)
    assert not (tmp_path / "r.db").exists()
    assert run("add", "r.db", "net.gser", "--trust", "zoo").startswith("ResNet@")
    run("add", "r.db", "net.gser", "--key", "red\x1b[31m", "--tag", "two\nlines")
    listed = run("list", "r.db")
    assert "\x1b" not in listed and len(listed.splitlines()) == 3
    assert "needs trust: zoo.Block, zoo.ResNet" in run("show", "r.db", "red\x1b[31m")


@pytest.mark.parametrize("words", [["list"], ["show", "k"], ["export", "k", "out.gser"], ["remove", "k"]])
def test_a_missing_repository_is_an_error_and_is_not_created(run, tmp_path, words):
    assert "no repository" in run(words[0], "r.db", *words[1:], status=2)
    assert list(tmp_path.iterdir()) == []


def test_reading_does_not_import_torch(tmp_path):
    with graphser.Repository(tmp_path / "r.db") as repo:
        repo["net"] = zoo.mlp()
    script = """
import sys
from graphser.cli import main
for words in ["list r.db", "show r.db net", "export r.db net out.gser"]:
    assert main(["repo", *words.split()]) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
