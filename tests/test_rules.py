"""The public interface for rules."""

import threading
import warnings

import pytest
import torch
from helpers import graph_of, python, roundtrip
from torch import nn

import graphser
from graphser import cli
from graphser.rules import Rule, add_rule


class Counter(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fc = nn.Linear(2, width)
        self.lock = threading.Lock()
        self.cache = "stale"


class SameConstructor(Counter):
    pass


class OtherConstructor(Counter):
    def __init__(self):
        super().__init__(3)


class Helper:
    def __init__(self, size=1):
        self.size = size
        self.lock = threading.Lock()


class SlottedHelper:
    __slots__ = ("lock", "size")
    __init__ = Helper.__init__


class ShyHelper(Helper):
    def __getstate__(self):
        raise TypeError("not for pickle")

    __setstate__ = __getstate__


class LockRule(Rule):
    def before_save(self, obj, state):
        del state["lock"]

    def after_load(self, obj):
        obj.lock = threading.Lock()


class CounterRule(LockRule):
    def arguments(self, obj):
        return (), {"width": obj.fc.out_features}

    def clear_caches(self, obj):
        obj.cache = None


@pytest.mark.parametrize("make", [lambda: Counter(3), Helper, SlottedHelper, ShyHelper])
def test_a_rule_takes_effect_at_once_and_until_it_is_removed(make):
    obj = make()
    lock = obj.lock
    with pytest.raises(graphser.SaveError):
        graphser.dumps([obj])
    handle = add_rule(type(obj), LockRule())
    (loaded,) = roundtrip([obj], trust=[type(obj)])
    assert obj.lock is lock and loaded.lock is not lock and loaded.lock.acquire()
    handle.remove()
    handle.remove()
    with pytest.raises(graphser.SaveError):
        graphser.dumps([obj])


def test_a_rule_grants_no_trust():
    with add_rule(Counter, LockRule()), pytest.raises(graphser.UntrustedError, match="Counter"):
        roundtrip(Counter(3))


@pytest.mark.filterwarnings("ignore:override")
def test_arguments_give_a_module_a_call():
    with add_rule(Counter, CounterRule()):
        nodes = graph_of([Counter(3), SameConstructor(4), OtherConstructor()]).nodes
        loaded = roundtrip(Counter(3), trust=[Counter], override={"": {"width": 5}})
    assert [(nodes[name].origin, nodes[name].kwargs) for name in "012"] == [
        ("inferred", {"width": 3}),
        ("inferred", {"width": 4}),
        ("assembled", {}),
    ]
    assert loaded.fc.out_features == 5 and loaded.cache is None


def test_arguments_rebuild_any_other_object():
    class HelperRule(Rule):
        def arguments(self, obj):
            return (), {"size": obj.size}

        def before_save(self, obj, state):
            del state["lock"]

    helper = Helper(4)
    helper.note = "set later"
    with add_rule(Helper, HelperRule()):
        (loaded,) = roundtrip([helper], trust=[Helper])
    assert (loaded.size, loaded.note) == (4, "set later") and loaded.lock.acquire()


def test_caches_are_cleared_only_by_a_change():
    with add_rule(Counter, CounterRule()):
        assert roundtrip(Counter(3), trust=[Counter]).cache == "stale"
        assert roundtrip(Counter(3), trust=[Counter], freeze=True).cache is None


def test_a_rule_for_a_class_of_the_default_table():
    class Halve(Rule):
        def after_load(self, obj):
            obj.p /= 2

    with add_rule(nn.Dropout, Halve()):
        assert roundtrip(nn.Dropout(0.5)).p == 0.25
    assert roundtrip(nn.Dropout(0.5)).p == 0.5


class Unit(torch.Tensor):
    pass


def test_a_rule_for_a_tensor():
    tensor = torch.ones(2).as_subclass(Unit)
    tensor.lock = threading.Lock()
    with add_rule(Unit, LockRule()):
        assert roundtrip([tensor], trust=[Unit])[0].lock.acquire()


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("arguments", lambda obj: (1, 2), "must return"),
        ("arguments", lambda obj: obj.typo, "AttributeError"),
        ("arguments", lambda obj: ((), {"depth": 1}), "does not take"),
        ("before_save", lambda obj, state: state["typo"], "KeyError"),
        ("before_save", lambda obj, state: dict(state), "returned a dict"),
        ("after_load", lambda obj: obj.typo, "AttributeError"),
    ],
)
def test_a_mistake_in_a_rule_is_reported_under_its_name(name, method, message):
    rule = LockRule()
    setattr(rule, name, method)
    with add_rule(Counter, rule), pytest.raises(graphser.GraphserError, match=f"LockRule.{name}.*{message}"):
        roundtrip(Counter(3), trust=[Counter])


def test_a_rule_can_leave_a_child_out_of_the_file_and_not_of_the_model():
    class WithoutLayer(LockRule):
        def before_save(self, obj, state):
            del state["lock"], state["_modules"]["fc"]

    model = Counter(3)
    with add_rule(Counter, WithoutLayer()):
        assert list(graph_of(model).nodes) == [""] and hasattr(model, "fc")


@pytest.mark.parametrize(
    ("cls", "rule", "message"),
    [
        (Counter, LockRule, "an instance of a Rule"),
        ("Counter", LockRule(), "a class"),
        (Counter, Rule(), "nothing"),
    ],
)
def test_add_rule_checks_what_it_is_given(cls, rule, message):
    with pytest.raises(graphser.GraphserError, match=message):
        add_rule(cls, rule)


PACKAGE = {
    "shapes.py": "import threading\nclass Shape:\n    def __init__(self): self.lock = threading.Lock()\n",
    "shapes_rules.py": "import shapes, test_rules as t\nt.add_rule(shapes.Shape, t.LockRule())\n",
    "broken.py": "class Thing: pass\n",
    "shapes-1.dist-info/METADATA": "Name: shapes\nVersion: 1\n",
    "shapes-1.dist-info/entry_points.txt": "[graphser.rules]\nshapes = shapes_rules\nbroken = absent\n",
    "use.py": """
import sys, torch, graphser, shapes, broken
graphser.dumps(torch.nn.ReLU())
print("shapes_rules" in sys.modules)
print(graphser.loads(graphser.dumps([shapes.Shape()]), trust=["shapes"])[0].lock.acquire())
for _ in range(2):
    try:
        graphser.dumps([broken.Thing()])
    except graphser.GraphserError as error:
        print(str(error)[:47])
""",
}


def test_an_entry_point_is_loaded_when_one_of_its_classes_is_first_met(tmp_path):
    (tmp_path / "shapes-1.dist-info").mkdir()
    for name, text in PACKAGE.items():
        (tmp_path / name).write_text(text)
    failure = "The rules for broken failed to load from absent"
    assert python(tmp_path / "use.py").stdout.splitlines() == ["False", "True", failure, failure]


class Relocking(Rule):
    def before_save(self, obj, state):
        del state["lock"]

    def after_load(self, obj):
        obj.lock = threading.Lock()


@pytest.mark.parametrize("make", [lambda: Counter(2), lambda: SameConstructor(2), Helper])
def test_a_load_without_the_rule_of_the_save_warns(make):
    obj = make()
    with add_rule(Counter, Relocking()), add_rule(Helper, Relocking()):
        data = graphser.dumps({"obj": obj, "other": nn.ReLU(), "class": Helper})
        with warnings.catch_warnings(action="error"):
            assert graphser.loads(data, trust=[type(obj), Helper])["obj"].lock
    with pytest.warns(
        UserWarning, match=f"{type(obj).__name__} was saved under the rule Relocking"
    ) as caught:
        graphser.loads(data, trust=[type(obj), Helper])
    assert str(caught[0].message).count("saved under") == 1  # not of a class that is only held
    with warnings.catch_warnings(action="error"):
        graphser.loads(data, only="other")


class Connection:
    def __init__(self, address):
        self.address = address
        self.lock = threading.Lock()
        self.opened_for = address


class Reconnecting(Rule):
    def before_save(self, obj, state):
        del state["lock"], state["opened_for"]

    def after_load(self, obj):
        obj.lock = threading.Lock()
        obj.opened_for = obj.address


@graphser.register
class Client(nn.Module):
    def __init__(self, address):
        super().__init__()
        self.direct = Connection(address)
        self.pool = {"address": address, "moved": [Connection(address)], "fixed": Connection("home")}


@pytest.mark.parametrize("load", [roundtrip, graphser.rebuild])
def test_helpers_that_an_override_changes_are_finished_by_their_rule(load):
    model = Client("old")
    model.direct.note = "added later"
    with add_rule(Connection, Reconnecting()):
        loaded = load(model, trust=[Client, Connection], override={"": {"address": "new"}})
    helpers = [loaded.direct, loaded.pool["moved"][0], loaded.pool["fixed"]]
    assert [helper.opened_for for helper in helpers] == ["new", "new", "home"]
    assert all(helper.lock.acquire(blocking=False) for helper in helpers)
    assert loaded.direct.note == "added later"


@pytest.mark.filterwarnings("ignore:.*saved under the rule")
def test_convert_refuses_without_the_rule_of_the_save(tmp_path, capsys):
    source, target = tmp_path / "in.gser", tmp_path / "out.gser"
    command = ["convert", str(source), str(target), "--freeze", "--trust", __name__]
    with add_rule(Counter, Relocking()):
        graphser.save(Counter(2), source)
    assert cli.main(command) != 0 and not target.exists()
    assert "which this command has not found" in capsys.readouterr().err
    with add_rule(Counter, Relocking()):
        assert cli.main(command) == 0
    assert graphser.inspect(target).needed_rules == graphser.inspect(source).needed_rules != {}
