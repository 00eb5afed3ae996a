"""`Checkpoints` keeps the newest and the best, and resumes after anything."""

import os
import random
import shutil
import sys
import warnings

import numpy as np
import pytest
import torch
from helpers import assert_same, run_code
from torch import nn

import graphser
from graphser import Checkpoints, GraphserError, SaveError
from graphser.cli import main


def steps_in(folder):
    return sorted(graphser.inspect(path).metadata["step"] for path in folder.glob("step-*.gser"))


def test_an_empty_folder(tmp_path):
    checkpoints = Checkpoints(tmp_path / "a" / "run", monitor="loss")
    assert (checkpoints.latest, checkpoints.best, checkpoints.resume()) == (None, None, None)
    assert (tmp_path / "a" / "run").is_dir()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("mode", "best"), [("min", 9), ("max", 100)])
def test_it_keeps_the_newest_and_the_best(tmp_path, mode, best, background):
    checkpoints = Checkpoints(tmp_path, keep=2, monitor="loss", mode=mode)
    losses = {
        1: float("nan"),
        9: torch.tensor([0.0]),
        10: 0,
        100: np.float32(5),
        10**8: float("nan"),
        10**9: 1,
    }
    counter = torch.zeros(())
    for step, loss in losses.items():
        checkpoints.save({"counter": counter.fill_(step)}, step, {"loss": loss}, background=background)
    counter.fill_(-1)
    other = Checkpoints(tmp_path, keep=2, monitor="loss", mode=mode)
    assert graphser.load(other.best) == {"counter": best} and other.resume() == {"counter": 10**9}
    assert steps_in(tmp_path) == [best, 10**8, 10**9] and len(os.listdir(tmp_path)) == 3


def test_a_checkpoint_is_an_ordinary_file(tmp_path, capsys):
    model = nn.Linear(2, 2)
    path = Checkpoints(tmp_path).save(model, np.int64(3), {"loss": torch.tensor(0.5)})
    assert path == Checkpoints(tmp_path).latest
    assert_same(graphser.load(path), model)
    assert not Checkpoints(tmp_path).resume(freeze=True).weight.requires_grad
    assert main(["inspect", str(path)]) == 0
    output = capsys.readouterr().out
    assert "'step': 3, 'metrics': {'loss': 0.5}" in output and len(output) < 500


def test_another_process_draws_the_same_numbers(tmp_path):
    np.random.normal(), random.gauss()  # each now holds a second value back
    Checkpoints(tmp_path, background=True).save({}, 0).result()
    draw = "[torch.randn(()).item(), np.random.normal(), random.gauss()]"
    code = f"import random, torch, numpy as np, graphser; graphser.Checkpoints('.').resume(); print({draw})"
    assert run_code(code, cwd=tmp_path).strip() == str(
        [torch.randn(()).item(), np.random.normal(), random.gauss()]
    )


def test_it_deletes_only_its_own_files(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep=1)
    first = checkpoints.save([1], 1)
    shutil.copy(first, tmp_path / "keep-me.gser")
    shutil.copy(first, tmp_path / "step-00000000.gser")
    graphser.save([7], tmp_path / "step-00000007.gser")
    (tmp_path / ".notes.0123456789abcdef.tmp").touch()
    others = set(os.listdir(tmp_path)) - {first.name}
    (tmp_path / ".step-00000002.gser.0123456789abcdef.tmp").touch()
    second = checkpoints.save([2], 2)
    with pytest.raises(SaveError, match="no checkpoint of this run"):
        checkpoints.save([0], 7)
    assert set(os.listdir(tmp_path)) == others | {second.name} and checkpoints.resume() == [2]


def test_a_failed_save_deletes_nothing(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    checkpoints = Checkpoints(tmp_path, keep=1)
    path = checkpoints.save([1], 1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SaveError, match="No space"):
        checkpoints.save([2], 2)
    with pytest.raises(SaveError, match="No space"):
        checkpoints.save([2], 2, background=True).result()
    assert os.listdir(tmp_path) == [path.name]


DAMAGE = {
    "emptied": lambda data: b"",
    "cut": lambda data: data[:-1],
    "flipped in the header": lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:],
    "flipped in a tensor": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_latest_file_is_passed_over_and_displaces_no_good_one(tmp_path, how):
    checkpoints = Checkpoints(tmp_path, keep=2, monitor="loss")
    good = checkpoints.save(torch.tensor(10), 10, {"loss": 2})
    bad = checkpoints.save(torch.tensor(20), 20, {"loss": 1})
    bad.write_bytes(DAMAGE[how](bad.read_bytes()))
    with pytest.warns(UserWarning, match=f"passed over.*{bad.name}"):
        assert checkpoints.resume(mmap=True) == 10 and checkpoints.latest == checkpoints.best == good
    with warnings.catch_warnings(action="error"):
        checkpoints.save(torch.tensor(15), 15, {"loss": 3})
        assert good.exists()
        checkpoints.save(torch.tensor(20), 20, {"loss": 3})
        assert checkpoints.resume() == 20


def test_missing_trust_is_no_damage(tmp_path):
    Checkpoints(tmp_path).save(steps_in, 1)
    with pytest.raises(graphser.UntrustedError):
        Checkpoints(tmp_path).resume()


def test_mistakes_are_explained(tmp_path):
    for options in ({"keep": 0}, {"keep": 1.5}, {"mode": "least"}):
        with pytest.raises(GraphserError, match=f"{next(iter(options))} must be"):
            Checkpoints(tmp_path, **options)
    checkpoints = Checkpoints(tmp_path, keep=1, monitor="loss")
    for step, metrics in ((-1, None), (1.0, None), (1, 0.5), (1, {"loss": torch.ones(2)})):
        with pytest.raises(SaveError, match="step must|metrics"):
            checkpoints.save([], step, metrics)
    with pytest.warns(UserWarning, match="No value of 'loss' is among 'val_loss'"):
        checkpoints.save([], 5, {"val_loss": 1})
    with pytest.warns(UserWarning, match="higher step than 2"):
        checkpoints.save([], 2)
    assert steps_in(tmp_path) == [2, 5]


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_kill_at_any_line_leaves_a_run_that_resumes(tmp_path):
    """Each child is killed one line later in writing and deleting. Then the same for a file with a base."""
    code = """
        import itertools, os, shutil, signal, sys, torch, graphser
        from graphser import checkpoints
        from graphser._core.storage import atomic, writer

        def killed(action, lines):
            def trace(frame, event, argument):
                nonlocal lines
                is_writing = frame.f_code.co_filename in (atomic.__file__, writer.__file__)
                if not (is_writing or frame.f_code.co_name == "_write"):
                    return None
                lines -= event == "line"
                if lines < 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                return trace

            child = os.fork()
            if not child:
                sys.settrace(trace)
                action()
                os._exit(0)
            return os.waitpid(child, 0)[1] != 0

        seen = set()
        run = graphser.Checkpoints("run", keep=1)
        for lines in itertools.count(0, 2):
            run.save(torch.tensor(1), 1)
            was_killed = killed(lambda: run.save(torch.tensor(2), 2), lines)
            seen.add(int(graphser.Checkpoints("run").resume()))
            last = run.save(torch.tensor(3), 3)
            assert os.listdir("run") == [last.name]
            last.unlink()
            if not was_killed:
                break
        print(sorted(seen))

        seen = set()
        body = torch.arange(9)
        graphser.save(body, "base.gser")
        for lines in itertools.count(0, 4):
            graphser.save([body, 1], "tuned.gser", base="base.gser")
            was_killed = killed(lambda: graphser.save([body, 2], "tuned.gser", base="base.gser"), lines)
            loaded, version = graphser.load("tuned.gser")
            assert torch.equal(loaded, body)
            seen.add(version)
            if not was_killed:
                break
        print(sorted(seen))
    """
    assert run_code(code, cwd=tmp_path).splitlines() == ["[1, 2]", "[1, 2]"]


def test_a_damaged_file_does_not_take_the_place_of_a_good_one(tmp_path):
    checkpoints = graphser.Checkpoints(tmp_path, keep=1, monitor="loss")
    first = checkpoints.save(torch.ones(64), 1, {"loss": 0.1})
    second = checkpoints.save(torch.ones(64), 2, {"loss": 0.2})
    first.write_bytes(first.read_bytes()[:-1] + b"!")
    third = checkpoints.save(torch.ones(64), 3, {"loss": 0.9})
    assert sorted(tmp_path.iterdir()) == [second, third] and checkpoints.best == second


def test_another_tools_file_under_a_checkpoints_name_is_not_replaced(tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "step-00000002.gser")
    with pytest.raises(graphser.SaveError, match="no checkpoint of this run"):
        graphser.Checkpoints(tmp_path).save(torch.ones(1), 2)


def halve(epoch):
    return 0.5**epoch


def test_a_save_tells_once_of_trust_that_resume_would_lack(tmp_path):
    run = {"model": nn.Linear(2, 2), "schedule": halve}
    checkpoints = graphser.Checkpoints(tmp_path / "short")
    assert checkpoints.resume() is None
    with pytest.warns(UserWarning, match=r"resume\(\) will refuse .*\.halve'\]"):
        checkpoints.save(run, step=1)
    with warnings.catch_warnings(action="error"):
        checkpoints.save(run, step=2)
        graphser.Checkpoints(tmp_path / "never resumed").save(run, step=1)
        checkpoints = graphser.Checkpoints(tmp_path / "enough")
        checkpoints.resume(trust=[halve])
        checkpoints.save(run, step=1)
