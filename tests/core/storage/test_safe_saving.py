"""Whatever happens during a save, the target is the old file or the new one, whole."""

import errno
import os
import signal
import stat
import sys
import threading
from pathlib import Path

import pytest
import torch
from helpers import assert_same, run_code
from torch import nn

import graphser
from graphser._core.storage import atomic, writer

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, modes and links")


@pytest.fixture
def target(tmp_path):
    path = tmp_path / "model.gser"
    graphser.save(nn.Linear(2, 2), path)
    return path


def interrupted(action, step, error):
    """Raise an error at the given line of those that the writing code runs. Tell whether it got that far."""
    left = step

    def trace(frame, event, argument):
        nonlocal left
        if frame.f_code.co_filename not in (atomic.__file__, writer.__file__):
            return None
        left -= event == "line"
        if left < 0:
            raise error
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except (type(error), graphser.SaveError):
        pass
    finally:
        sys.settrace(before)
    return left < 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning")
@pytest.mark.parametrize("error", [KeyboardInterrupt(), RuntimeError(), OSError(errno.ENOSPC, "full")])
def test_an_error_at_any_line_leaves_one_whole_file(target, error):
    model, old = nn.Linear(3, 3), target.read_bytes()
    seen, step = set(), 0
    while interrupted(lambda: graphser.save(model, target), step, error):
        assert os.listdir(target.parent) == [target.name], step
        seen.add(target.read_bytes())
        target.write_bytes(old)
        step += 1
    assert seen == {old, graphser.dumps(model)}


def test_a_disk_that_fills_at_the_flush_is_a_clear_error(target, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    old = target.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(graphser.SaveError, match="model.gser.*No space left"):
        graphser.save(nn.Linear(3, 3), target)
    assert target.read_bytes() == old and os.listdir(target.parent) == [target.name]


@pytest.mark.parametrize(
    ("durable", "expected"), [(True, ["fsync", "replace", "fsync"]), (False, ["replace"])]
)
def test_the_file_is_flushed_before_the_rename_and_the_folder_after(target, monkeypatch, durable, expected):
    calls = []
    for name in ("fsync", "replace"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args, name=name, real=real: (calls.append(name), real(*args)))
    graphser.save(nn.ReLU(), target, durable=durable)
    assert calls == expected


def test_the_caller_does_not_wait_while_a_large_old_file_is_freed(target, monkeypatch):
    graphser.save(nn.Linear(3000, 3000), target)
    old = target.stat().st_ino
    may_close, closed = threading.Event(), threading.Event()
    close = os.close

    def close_slowly(descriptor):
        status = os.fstat(descriptor)
        is_last_hold = status.st_ino == old and status.st_nlink == 0
        if is_last_hold:
            may_close.wait(60)
        close(descriptor)
        if is_last_hold:
            closed.set()

    monkeypatch.setattr(os, "close", close_slowly)
    graphser.save(nn.ReLU(), target)
    assert not closed.is_set()
    assert type(graphser.load(target)) is nn.ReLU and os.listdir(target.parent) == [target.name]
    may_close.set()
    assert closed.wait(60)


# These copy graphs from file to file, which needs no torch, so that forks are quick and safe.
PROCESSES = """
    import os, resource, signal, sys, graphser
    from graphser._core.storage import atomic, writer
    target, *sources = sys.argv[1:]
    graphs = [graphser.inspect(source) for source in sources]

    def read(path):
        with open(path, "rb") as file:
            return file.read()

    def fork(work):
        if not (pid := os.fork()):
            try:
                work()
                os._exit(0)
            finally:
                os._exit(1)
        return pid

    def status(pid):
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    whole = [read(path) for path in (target, *sources)]
"""


@pytest.fixture
def paths(target, tmp_path_factory):
    sources = [tmp_path_factory.mktemp("source") / "new.gser" for _ in range(2)]
    for source, size in zip(sources, (300, 400)):
        graphser.save(nn.Linear(size, size), source)
    return target, *sources


def test_sigkill_at_any_line_leaves_a_whole_file(paths):
    code = """
    def die_at(step):
        def trace(frame, event, argument):
            nonlocal step
            if frame.f_code.co_filename in (atomic.__file__, writer.__file__):
                step -= 1
                if step < 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                return trace
        sys.settrace(trace)
        graphser.save(graphs[0], target)

    step = 0
    while code := status(fork(lambda: die_at(step))):
        print(code, whole.index(read(target)))
        step += 1
    """
    lines = run_code(PROCESSES + code, *paths).splitlines()
    assert set(lines) == {f"{-signal.SIGKILL} 0", f"{-signal.SIGKILL} 1"}
    assert all(name.endswith(".tmp") for name in {*os.listdir(paths[0].parent)} - {paths[0].name})


def test_a_write_that_the_system_refuses_midway_leaves_the_old_file(paths):
    code = """
    for room in (0, 100, 300_000, len(whole[1]) - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
        try:
            graphser.save(graphs[0], target)
        except graphser.SaveError:
            print(whole.index(read(target)), *os.listdir(os.path.dirname(target)))
    """
    assert run_code(PROCESSES + code, *paths).splitlines() == ["0 model.gser"] * 4


def test_two_processes_leave_one_whole_file_at_every_moment(paths):
    code = """
    def keep_saving(graph):
        for _ in range(40):
            graphser.save(graph, target, durable=False)
            assert read(target) in whole[1:]

    print(*map(status, [fork(lambda: keep_saving(graph)) for graph in graphs]), read(target) in whole[1:])
    """
    assert run_code(PROCESSES + code, *paths) == "0 0 True\n"
    assert os.listdir(paths[0].parent) == [paths[0].name]


@pytest.mark.parametrize(
    ("umask", "old", "new"), [(0o027, None, 0o640), (0o077, 0o664, 0o664), (0, 0o400, 0o400)]
)
def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(target, umask, old, new):
    target.unlink() if old is None else target.chmod(old)
    before = os.umask(umask)
    try:
        graphser.save(nn.ReLU(), target)
    finally:
        os.umask(before)
    assert stat.S_IMODE(target.stat().st_mode) == new


def test_the_group_is_kept(target):
    others = [4321] if os.geteuid() == 0 else [g for g in os.getgroups() if g != target.stat().st_gid]
    if not others:
        pytest.skip("this user has one group")
    os.chown(target, -1, others[0])
    graphser.save(nn.ReLU(), target)
    assert target.stat().st_gid == others[0]


@pytest.mark.parametrize("dangling", [False, True])
def test_a_link_is_followed(target, dangling):
    link = target.parent / "links" / "latest"
    link.parent.mkdir()
    link.symlink_to(Path("..") / target.name)
    if dangling:
        target.unlink()
    graphser.save(nn.Tanh(), link)
    assert link.is_symlink() and type(graphser.load(target)) is nn.Tanh


def test_a_mapped_model_outlives_its_file(target):
    model = nn.Linear(100, 100)
    graphser.save(model, target)
    mapped = graphser.load(target, mmap=True)
    graphser.save(mapped, target)
    graphser.save(nn.Linear(1, 1), target)
    assert_same(mapped, model)


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize("name", ["my model.gser", "модель 模型 🙂.gser", "🙂" * 60 + ".gser", "[a]*%s.gser"])
def test_names_under_the_home_folder(tmp_path, monkeypatch, kind, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    graphser.save(torch.ones(1), kind(f"~/{name}"))
    assert os.listdir(tmp_path) == [name] and graphser.load(kind(f"~/{name}")).item() == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent/model.gser", "absent' does not exist"),
        ("", "is a folder"),
        ("model.gser/x", "does not exist"),
    ],
)
def test_a_place_that_cannot_take_a_file(target, name, message):
    with pytest.raises(graphser.SaveError, match=message):
        graphser.save(nn.ReLU(), target.parent / name)
    assert os.listdir(target.parent) == [target.name]
