"""Ctrl-C, at whichever line it comes, leaves the process and the caller's model as they were."""

import sys
import threading
import warnings

import pytest
import torch
from interrupts import assert_no_interrupt_leaves_a_mark, process_state, run_interrupted
from torch import nn

import graphser
from graphser._core import Budget, Undo, interruptible, save_in_order, undo, wait_for_saves

X = torch.linspace(-1, 1, 8).view(4, 2)
UNDO = ("_core/undo.py", "_core/torch_switches.py", "contextlib.py")
TORCH = ("torch/autograd/grad_mode.py", "torch/overrides.py", "torch/utils/_python_dispatch.py")


class Net(nn.Module):
    def __init__(self, width=2):
        super().__init__()
        self.fc, self.bn = nn.Linear(2, width), nn.BatchNorm1d(width)

    def forward(self, x):
        return self.bn(self.fc(x))


class EditsItself(nn.Linear):
    def __getstate__(self):
        del self.note
        return vars(self)


def test_the_mechanism_at_every_line():
    names = {"kept": 1}

    @interruptible
    def patch():
        with Undo() as outer, torch.no_grad():
            outer.patch(names, "kept", 2)
            with Undo(process_wide=True) as inner:
                inner.patch(names, "added", 3)
                inner.patch(nn.Linear, "forward", None)
                inner.patch(nn.Linear, "added", None)

    assert_no_interrupt_leaves_a_mark(patch, (*UNDO, *TORCH, "test_interrupts.py"), every=True)
    assert names == {"kept": 1}
    assert undo._thread.blocks == []


def test_the_filters_of_warnings_at_every_line():
    @interruptible
    def silence():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")

    assert_no_interrupt_leaves_a_mark(silence, ("warnings.py",), every=True)


def test_a_step_that_fails_does_not_stop_the_others():
    names = {}

    @interruptible
    def patch():
        with Undo() as block:
            block.patch(names, "added", 1)
            block.add(divmod, 1, 0)

    with pytest.raises(ZeroDivisionError):
        patch()
    assert names == {}


def test_trace():
    model = nn.Sequential(nn.BatchNorm1d(2))
    files = ("_core/undo.py", "_core/torch_switches.py", "torch/autograd/grad_mode.py")
    assert_no_interrupt_leaves_a_mark(lambda: graphser.trace(model, (X,)), files, model)


def test_save():
    model = EditsItself(2, 2)
    model.note = "kept"
    files = (*UNDO, "_core/collector.py", "values/edits.py", "values/reducing.py")
    assert_no_interrupt_leaves_a_mark(lambda: graphser.dumps(model), files, model)


def test_constructors_in_a_load_under_inference_mode():
    with graphser.GraphManager():
        model = Net()
    data = graphser.dumps(model)
    with torch.inference_mode():
        assert_no_interrupt_leaves_a_mark(
            lambda: graphser.loads(data, trust=[Net]), (*UNDO, *TORCH, "capture/watching.py")
        )


def test_fold():
    data = graphser.dumps(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    files = ("rewrite/fold.py", "utils/_python_dispatch.py", "network/example_runs.py")
    assert_no_interrupt_leaves_a_mark(
        lambda: graphser.loads(data, batchnorm="fold", example_inputs=(X,)), files
    )


def test_predict():
    model = Net()
    files = (*UNDO, *TORCH, "prediction/running.py", "prediction/batches.py", "prediction/classification.py")
    assert_no_interrupt_leaves_a_mark(
        lambda: graphser.predict(model, X.numpy(), output="labels", seed=1), files, model
    )
    assert all(module.training for module in model.modules())


def test_recording():
    def build():
        with graphser.GraphManager():
            nn.Linear(2, 2, device="meta")

    assert_no_interrupt_leaves_a_mark(build, (*UNDO, "capture/watching.py"))


@pytest.mark.skipif(sys.gettrace() is not None, reason="nothing is counted under a debugger or coverage")
def test_counting_steps():
    """It sets a tracer of its own, so the interrupt comes from a profiler, at each call and return."""

    @interruptible
    def count():
        with Budget(0, 0).counting_steps():
            pass

    def interrupt(frame, event, argument):
        events.append(event)
        if len(events) == moment:
            raise KeyboardInterrupt

    for moment in range(1, 1000):  # noqa: B007
        events = []
        try:
            sys.setprofile(interrupt)
            count()
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            assert sys.gettrace() is None
    assert 20 < moment < 999


def test_a_later_save_is_never_overtaken_by_an_interrupted_one(tmp_path):
    def saves(moment):
        written = []
        go_on = threading.Event()

        def slow():
            go_on.wait()
            written.append("first")

        lines, _ = run_interrupted(
            interruptible(lambda: save_in_order(tmp_path, slow)), ("save_order.py", "undo.py"), moment
        )
        second = save_in_order(tmp_path, lambda: written.append("second"))
        second.add_done_callback(lambda future: go_on.set())
        threading.Timer(0.02, go_on.set).start()
        wait_for_saves(tmp_path)
        for thread in threading.enumerate():
            if thread.name == "graphser-save":
                thread.join()
        assert written[-1] == "second", lines[-1]
        return len(lines)

    before = process_state()
    for moment in range(saves(None)):
        saves(moment)
    assert process_state() == before
