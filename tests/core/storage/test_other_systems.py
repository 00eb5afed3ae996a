"""Saving and loading with stand-ins for what macOS and Windows do otherwise."""

import errno
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same
from torch import nn

import graphser
from graphser._core.storage import atomic
from graphser.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins are made of Linux's parts")

F_FULLFSYNC = 51


@pytest.fixture
def target(tmp_path):
    path = tmp_path / "model.gser"
    graphser.save(nn.Linear(2, 2), path)
    return path


@pytest.fixture
def macos(monkeypatch):
    """Note each flush and rename. A full flush raises `macos.error`, if that is set."""
    system = SimpleNamespace(calls=[], error=None)
    replace = os.replace

    def control(descriptor, command):
        system.calls.append({F_FULLFSYNC: "full flush"}[command])
        if system.error:
            raise OSError(system.error, os.strerror(system.error))

    monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "fcntl", SimpleNamespace(fcntl=control, F_FULLFSYNC=F_FULLFSYNC))
    monkeypatch.setattr(os, "fsync", lambda descriptor: system.calls.append("fsync"))
    monkeypatch.setattr(os, "replace", lambda *paths: (system.calls.append("replace"), replace(*paths)))
    return system


def test_macos_empties_the_cache_of_the_drive(target, macos):
    graphser.save(nn.ReLU(), target)
    assert macos.calls == ["full flush", "replace", "full flush"]


def test_macos_flushes_as_far_as_a_network_drive_can(target, macos):
    macos.error = errno.ENOTSUP
    graphser.save(nn.ReLU(), target)
    assert macos.calls == ["full flush", "fsync", "replace", "full flush", "fsync"]


def test_macos_reports_a_flush_that_failed(target, macos):
    macos.error = errno.EIO
    with pytest.raises(graphser.SaveError, match="Input/output error"):
        graphser.save(nn.ReLU(), target)
    assert type(graphser.load(target)) is nn.Linear


def is_in_use(path):
    is_open = any(os.path.realpath(link) == str(path) for link in Path("/proc/self/fd").iterdir())
    return is_open or f"{path}\n" in Path("/proc/self/maps").read_text()


@pytest.fixture
def windows(monkeypatch):
    """Take away the calls that Windows lacks, and refuse to replace a file that is open or mapped."""
    system = SimpleNamespace(sleep=lambda seconds: None)
    replace = os.replace

    def replace_unless_in_use(source, target):
        if is_in_use(source) or is_in_use(target):
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    for name in ("chown", "posix_fadvise", "posix_fallocate", "preadv", "pwrite", "sched_getaffinity"):
        monkeypatch.delattr(os, name)
    monkeypatch.setattr(os, "replace", replace_unless_in_use)
    monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(atomic, "time", system)
    return system


def test_windows_replaces_a_large_file_that_graphser_has_just_read(target, windows):
    model = nn.Linear(3000, 3000)
    graphser.save(model, target)
    graphser.save(graphser.load(target), target)
    graphser.save(graphser.inspect(target), target, metadata={"step": 1})
    graphser.save_async(graphser.inspect(target), target).result()
    assert not main(["convert", str(target), str(target)])
    assert_same(graphser.load(target), model)


def test_windows_waits_for_a_reader_that_soon_closes_the_file(target, windows):
    with open(target, "rb") as reader:
        windows.sleep = lambda seconds: reader.close()
        graphser.save(nn.ReLU(), target)
    assert type(graphser.load(target)) is nn.ReLU


def test_windows_names_a_mapped_model_as_the_cause(target, windows):
    mapped = graphser.load(target, mmap=True)
    with pytest.raises(graphser.SaveError, match="Windows cannot replace.*mmap=True.*another name"):
        graphser.save(nn.ReLU(), target)
    assert torch.equal(graphser.load(target).weight, mapped.weight)
    assert os.listdir(target.parent) == [target.name]

    del mapped
    graphser.save(nn.ReLU(), target)
    assert type(graphser.load(target)) is nn.ReLU
