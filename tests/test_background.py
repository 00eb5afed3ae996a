"""save_async. Writes are held at a gate, so that no test depends on timing."""

import threading

import numpy as np
import pytest
import torch
import zoo
from helpers import assert_same, python
from torch import nn

import graphser
from graphser._core.storage import writer

PATIENCE = 120


@pytest.fixture
def gate(monkeypatch):
    """The writing of a graph whose metadata says "held" waits until this is set."""
    event, write = threading.Event(), writer.write

    def held(graph, file, **options):
        assert not graph.metadata.get("held") or event.wait(PATIENCE)
        write(graph, file, **options)

    monkeypatch.setattr(writer, "write", held)
    yield event
    event.set()


@pytest.mark.parametrize(
    "case",
    ["resnet_bfloat16_channels_last", "parameters_are_views_of_one_buffer", "exact_gp_after_predicting"],
)
def test_the_file_is_what_save_writes(tmp_path, case):
    saved = {"model": zoo.CASES[case]()[0], "large": torch.rand(1500, 1000).t(), "empty": torch.empty(0)}
    assert graphser.save_async(saved, tmp_path / "a.gser").result(PATIENCE) is None
    assert (tmp_path / "a.gser").read_bytes() == graphser.dumps(saved)


def test_later_changes_do_not_reach_the_file(tmp_path, gate, monkeypatch):
    model, metadata = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), {"held": True, "losses": [1.0]}
    model.notes = {"seen": [1], "array": np.zeros(3), "raw": bytearray(b"abc")}
    optimizer = torch.optim.Adam(model.parameters())

    def train():
        model(torch.rand(4, 3)).exp().sum().backward()
        optimizer.step()

    train()
    graphser.save([model, optimizer], tmp_path / "expected.gser", metadata=metadata | {"held": False})
    monkeypatch.chdir(tmp_path)
    saving = graphser.save_async([model, optimizer], "a.gser", metadata=metadata)
    monkeypatch.chdir(tmp_path.parent)
    train()
    model.notes["seen"].append(2)
    model.notes["array"] += 1
    model.notes["raw"][0] = 0
    metadata["losses"].append(0.5)
    del model.eval()[0]
    assert not saving.done()
    gate.set()
    saving.result(PATIENCE)
    assert graphser.dumps(graphser.inspect(tmp_path / "a.gser")) == graphser.dumps(
        graphser.inspect(tmp_path / "expected.gser"), metadata={"held": True, "losses": [1.0]}
    )


def test_saves_to_one_path_finish_in_order_and_hold_up_no_other(tmp_path, gate):
    (tmp_path / "link").symlink_to(tmp_path)
    first = graphser.save_async([1], tmp_path / "a.gser", metadata={"held": True})
    cancelled = graphser.save_async([2], tmp_path / "a.gser")
    last = graphser.save_async([3], str(tmp_path / "link" / "a.gser"))
    assert cancelled.cancel()
    graphser.save_async([4], tmp_path / "b.gser").result(PATIENCE)
    assert not first.done() and not last.done()
    gate.set()
    last.result(PATIENCE)
    assert first.done()
    assert graphser.load(tmp_path / "a.gser") == [3]


def test_a_plain_save_is_not_overtaken_by_an_earlier_one(tmp_path, gate):
    earlier = graphser.save_async([1], tmp_path / "a.gser", metadata={"held": True})
    threading.Timer(0.2, gate.set).start()
    graphser.save([2], tmp_path / "a.gser")
    earlier.result(PATIENCE)
    assert graphser.load(tmp_path / "a.gser") == [2]


def test_large_snapshots_never_share_memory_while_in_use(tmp_path, gate):
    values = torch.zeros(5_000_000)
    graphser.save_async([values], tmp_path / "spare.gser").result(PATIENCE)
    held = [
        graphser.save_async([values.fill_(n)], tmp_path / f"{n}.gser", metadata={"held": True})
        for n in (1, 2)
    ]
    gate.set()
    for n, saving in enumerate(held, 1):
        saving.result(PATIENCE)
        assert graphser.load(tmp_path / f"{n}.gser")[0].eq(n).all()


def test_errors_surface(tmp_path, caplog):
    model, path = nn.Linear(2, 2), tmp_path / "absent" / "a.gser"
    with pytest.raises(graphser.SaveError, match="does not exist"):
        graphser.save_async(model, path).result(PATIENCE)
    assert "does not exist" in caplog.text
    path.parent.mkdir()
    model.lock = threading.Lock()
    with pytest.raises(graphser.SaveError, match="lock"):
        graphser.save_async(model, path)
    graphser.save_async(model, path, skip="lock").result(PATIENCE)
    del model.lock
    assert_same(graphser.load(path), model)


def test_the_interpreter_waits_at_exit(tmp_path):
    graphser.save([torch.ones(5_000_000)], tmp_path / "source.gser")
    code = """if True:
        import atexit, time, graphser
        from graphser._core.storage import writer
        write = writer.write
        writer.write = lambda *args, **options: time.sleep(0.3) or write(*args, **options)
        graph = graphser.inspect("source.gser")
        graphser.save_async(graph, "a.gser")
        graphser.save_async(graph, "absent/b.gser")
        atexit.register(graphser.save_async, graph, "c.gser")
    """
    result = python("-c", code, cwd=tmp_path, timeout=300)
    assert "in the background failed: Cannot write" in result.stderr
    for name in ("a.gser", "c.gser"):
        assert (tmp_path / name).read_bytes() == (tmp_path / "source.gser").read_bytes()
