"""Threads read a large local file in parts, each in order, so that the system can read ahead for them."""

import collections
import os
import sys

import pytest
import torch

import graphser
from graphser._core import open_graph
from graphser._core.storage import threads
from graphser.graph import CHUNK

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the threads share a descriptor")


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 3)
    tensor = torch.rand(7 * CHUNK // 4)
    graphser.save(tensor, tmp_path / "large.gser")
    return tensor, tmp_path / "large.gser"


def test_each_thread_reads_in_order_through_its_own_descriptor(saved, monkeypatch):
    tensor, path = saved
    positions = collections.defaultdict(list)
    preadv = os.preadv

    def noting(descriptor, buffers, position):
        positions[descriptor].append(position)
        return preadv(descriptor, buffers, position)

    monkeypatch.setattr(os, "preadv", noting)
    assert torch.equal(graphser.load(path), tensor)
    assert sorted(map(len, positions.values())) == [2, 2, 3]
    assert all(each == list(range(each[0], each[-1] + 1, CHUNK)) for each in positions.values())
    assert str(path) not in [os.path.realpath(f"/proc/self/fd/{descriptor}") for descriptor in positions]


def test_they_read_the_file_that_was_opened_although_it_is_replaced(saved):
    tensor, path = saved
    with open_graph(path) as graph:
        graphser.save(tensor + 1, path)
        assert torch.equal(graphser.load(graph), tensor)
