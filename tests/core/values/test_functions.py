"""Lambdas and inner functions are found again exactly, and so are definitions that have been run again."""

import functools
import inspect
import textwrap
import threading  # noqa: F401  (for the classes that a test defines from text)

import pytest
import torch
from helpers import graph_of, python, roundtrip, run_code, trusting_roundtrip
from torch import nn

import graphser


def indented(first):
    if first:

        def function(x):
            if x > 5:
                x -= 1
            x *= 2
            return x
    else:

        def function(x):
            if x > 5:
                x -= 1
                x *= 2
            return x

    return function


def guarded(first):
    if first:

        def function(x):
            try:
                x = 6 // (x - 1)
                x += 1
            except ZeroDivisionError:
                x = -1
            return x
    else:

        def function(x):
            x = 6 // (x - 2)
            try:
                x += 1
            except ZeroDivisionError:
                x = -1
            return x

    return function


def inner_default(first):
    return (lambda x: (lambda gain=2: x * gain)()) if first else (lambda x: (lambda gain=3: x * gain)())


def starred(first):
    return (lambda x: x) if first else (lambda *x: x)


@pytest.mark.parametrize("make", [indented, guarded, inner_default, starred])
def test_two_functions_that_differ_a_little_are_not_swapped(make):
    functions = [make(True), make(False)]
    assert len({entry[2] for entry in graph_of(functions).values if entry[0] == "inner"}) == 2
    assert [function(1) for function in trusting_roundtrip(functions)] == [each(1) for each in functions]


@pytest.mark.parametrize("make", [lambda: functools.partial(torch.add, 1), lambda: starred(True)])
def test_a_changed_name_is_kept(make):
    function = make()
    function.__name__ = "accuracy"
    function.__doc__ = "Counts hits."
    (loaded,) = trusting_roundtrip([function])
    assert (loaded.__name__, loaded.__doc__) == ("accuracy", "Counts hits.")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled_functions_come_back_eager():
    layer = nn.Linear(2, 2)
    layer.forward = torch.compile(layer.forward, backend="eager")
    layer.activation = torch.compile(starred(True), backend="eager")
    loaded = roundtrip(layer, trust=[starred])
    assert "forward" not in vars(loaded) and inspect.unwrap(loaded.activation) is loaded.activation
    assert torch.equal(loaded.activation(loaded(torch.ones(2))), layer(torch.ones(2)))


SCRIPT = """
import sys, torch, graphser
WARM_UP = 4
if sys.argv[1] == "save":
    other = lambda step: 0.5**step
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step, gain=3: gain * step / WARM_UP)
    graphser.save([scheduler, [lambda n=n: n for n in range(3)]], "run.gser")
else:
    scheduler, functions = graphser.load("run.gser", trust=["__main__"])
    print(scheduler.lr_lambdas[0](2), [function() for function in functions])
"""


def test_a_lambda_at_the_top_level_of_a_script(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    python(script, "save", cwd=tmp_path)
    assert python(script, "load", cwd=tmp_path).stdout == "1.5 [0, 1, 2]\n"
    script.write_text(SCRIPT.replace("WARM_UP = 4", ""))
    assert "does not have: WARM_UP" in python(script, "load", cwd=tmp_path, check=False).stderr
    script.write_text(SCRIPT.replace("gain * step", "gain + step"))
    failed = python(script, "load", cwd=tmp_path, check=False)
    assert "__main__.<lambda> has changed since it was saved" in failed.stderr


NOTEBOOK = '''
import linecache, warnings, torch, graphser

def cell(source):
    """Run code as a notebook does: in `__main__`, with its source only in the line cache."""
    name = f"<cell {len(linecache.cache)}>"
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    exec(compile(source, name, "exec"), globals())

def report(label, model):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaded = graphser.loads(graphser.dumps(model), trust=["__main__"])
    print(label, type(loaded) is Net, loaded(torch.ones(1)).item(), [str(w.message)[:40] for w in caught])
'''
CELL = """
def gain(x):
    return 2 * x

decay = lambda x: x / 4

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = [gain, lambda x: x + 1, decay]

    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return x
"""


def test_a_model_whose_cell_was_run_again():
    code = f"""
        cell({CELL!r})
        model = Net()
        cell({CELL!r})
        report("same", model)
        cell({CELL.replace("        return x", "        return -x")!r})
        report("changed", model)
    """
    assert run_code(NOTEBOOK + textwrap.dedent(code)).splitlines() == [
        "same True 0.75 []",
        "changed True -0.75 ['__main__.Net has been defined again, wit']",
    ]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("torch.tensor(2.0)", "torch.tensor(3.0)"),
        ("torch.nn.LeakyReLU(0.1)", "torch.nn.LeakyReLU(0.5)"),
        ("{1, 2}", "{1, 3}"),
        ("lambda self, gain=1: gain", "lambda self, gain=2: gain"),
        ("torch.autocast('cpu', enabled=True)(print)", "torch.autocast('cpu', enabled=False)(print)"),
    ],
)
def test_a_value_in_the_body_of_a_class_counts_as_its_code(before, after, monkeypatch, recwarn):
    def define(value):
        monkeypatch.setitem(globals(), "Again", None)
        exec(f"class Again(nn.Module):\n    lock = threading.Lock()\n    value = {value}", globals())
        return globals()["Again"]

    model = define(before)()
    define(before)
    graphser.dumps(model)
    assert not recwarn
    define(after)
    with pytest.warns(UserWarning, match="defined again"):
        graphser.dumps(model)


class Replaced(nn.Identity):
    pass


def test_a_class_whose_name_a_subclass_has_taken_is_refused(monkeypatch):
    model = Replaced()
    monkeypatch.setitem(globals(), "Replaced", type("Replaced", (Replaced,), {"__module__": __name__}))
    with pytest.raises(graphser.SaveError, match="cannot be imported by its name"):
        graphser.dumps(model)


SIBLINGS = []
for factor in (1, 2):

    def scale(x, factor=factor):
        return x * factor

    SIBLINGS.append(scale)


def test_a_function_from_a_loop_is_not_taken_for_the_last_one():
    with pytest.raises(graphser.SaveError, match="0: scale cannot be imported"):
        graphser.dumps(SIBLINGS)
