"""A child that is forked while another thread is at work inherits none of that thread's switches or locks."""

import gc
import os
import signal
import threading

import pytest
import torch
from interrupts import process_state
from torch import nn

import graphser
from graphser._core import Undo, cached_property, save_in_order, undo
from graphser._core.storage import save_order

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning"),
]
X = torch.ones(2)
PAUSE = None  # the function in which the other thread waits for the fork


class Pauses(nn.Module):
    def __getstate__(self):
        PAUSE()
        return vars(self)

    def forward(self, x):
        PAUSE()
        return -x


class PausesIfAsked(nn.Module):
    def __init__(self, pauses=False):
        super().__init__()
        self.pauses = pauses
        if pauses:
            PAUSE()


class Lazy:
    def __init__(self, compute):
        self.compute = compute

    @cached_property
    def value(self):
        return self.compute()


def records(path):
    with graphser.GraphManager():
        PAUSE()


def loads(path):
    """Under an override, a load records the constructors that it runs."""
    with graphser.GraphManager():
        model = PausesIfAsked()
    graphser.loads(graphser.dumps(model), trust=PausesIfAsked, override={"": {"pauses": True}})


def holds_every_lock(path):
    with Undo() as block:
        for lock in undo._locks:
            block.hold(lock)
        PAUSE()


WORK = {
    "saves": lambda path: graphser.dumps(Pauses()),
    "writes": lambda path: save_in_order(path, PAUSE).result(),
    "traces": lambda path: graphser.trace(Pauses(), (X,)),
    "computes_a_property": lambda path: Lazy(PAUSE).value,
    "records": records,
    "loads": loads,
    "holds_every_lock": holds_every_lock,
}


def use_graphser(path):
    with graphser.GraphManager():
        model = nn.Sequential(nn.Linear(2, 2))
    graphser.save_async(graphser.trace(model, (X,)), path, durable=False).result()
    return torch.equal(graphser.load(path)(X), model(X)) and Lazy(list).value == []


def switches():
    return {key: value for key, value in process_state().items() if key != "random"}


@pytest.mark.parametrize("work", WORK)
def test_the_child_is_healthy(work, tmp_path, monkeypatch):
    path = tmp_path / "model.gser"
    paused, forked = threading.Event(), threading.Event()
    monkeypatch.setitem(globals(), "PAUSE", lambda: (paused.set(), forked.wait()))
    assert use_graphser(path)
    before = switches()
    thread = threading.Thread(target=WORK[work], args=(path,))
    thread.start()
    assert paused.wait(60)
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)  # ends a child that hangs
            has_no_writes = not save_order._last_write
            os._exit(0 if has_no_writes and switches() == before and use_graphser(path) else 1)
        finally:
            os._exit(2)
    forked.set()
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def test_a_collector_that_the_user_paused_stays_paused():
    gc.disable()
    try:
        if (child := os.fork()) == 0:
            os._exit(gc.isenabled())
    finally:
        gc.enable()
    assert os.waitpid(child, 0)[1] == 0
