"""Only trusted names are imported or called, wherever a file puts them."""

import argparse
import collections
import functools
import importlib
import io
import sys
import warnings

import gpytorch
import pytest
import torch
from crafting import Craft, named
from helpers import run_code
from torch import nn
from torch.nn.utils import prune

import graphser
from graphser import FormatError, GraphserError, UntrustedError, cli
from graphser._core.restore.audit import audit
from graphser._core.trust.resolver import Resolver
from graphser.graph import Name

SOURCE = """
import enum, os, pathlib, torch
from pickle import dumps
from shutil import which
from subprocess import Popen

LOG = pathlib.Path(__file__).with_name("log")

def note(what):
    with LOG.open("a") as file:
        print(what, file=file)

note("imported")

def function(*args):
    note("called")

def outer():
    return lambda *args: note("called")

class Net(torch.nn.Module):
    borrowed = staticmethod(which)

    def __init__(self):
        super().__init__()
        note("constructed")
        self.inner = lambda x: x + 1

    def method(self):
        note("called")

class Plain:
    def method(self):
        note("called")

    def __setstate__(self, state):
        note("filled")

class Reduced:
    def __reduce__(self):
        return function, ()

class Colour(enum.Enum):
    RED = 1

class Tagged(torch.nn.Parameter):
    pass
"""


class Stranger:
    """A package that logs its import and every call."""

    def __init__(self, folder):
        self.log = folder / "log"
        self.module = importlib.import_module("stranger")

    def forget(self):
        sys.modules.pop("stranger", None)
        self.log.write_text("")

    def events(self):
        return self.log.read_text().split()


@pytest.fixture
def stranger(tmp_path, monkeypatch):
    (tmp_path / "stranger.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield Stranger(tmp_path)
    sys.modules.pop("stranger", None)


def holding(value):
    model = nn.Linear(1, 1)
    model.value = value
    return model


def after(change):
    model = nn.Linear(1, 1)
    change(model)
    return model


def recorded(make):
    with graphser.GraphManager():
        return make()


def closure_over(value):
    return lambda: value


PLACES = {
    "class": ("Net", lambda s: nn.Sequential(s.Net())),
    "attribute": ("function", lambda s: holding(s.function)),
    "key": ("function", lambda s: holding({(1, s.function): 2})),
    "partial": ("function", lambda s: holding(functools.partial(s.function, 1))),
    "partial's argument": ("function", lambda s: holding(functools.partial(max, key=s.function))),
    "bound method": ("Plain.method", lambda s: holding(s.Plain().method)),
    "forward hook": ("function", lambda s: after(lambda m: m.register_forward_hook(s.function))),
    "load hook": ("function", lambda s: after(lambda m: m.register_load_state_dict_pre_hook(s.function))),
    "gradient hook": ("function", lambda s: after(lambda m: m.weight.register_hook(s.function))),
    "inner function": ("outer.<locals>.<lambda>", lambda s: holding(s.outer())),
    "closure": ("function", lambda s: holding(closure_over(s.function))),
    "__reduce__": ("function", lambda s: holding(s.Reduced())),
    "object": ("Plain", lambda s: holding(argparse.Namespace(inner=s.Plain()))),
    "enum": ("Colour", lambda s: holding(s.Colour.RED)),
    "tensor class": ("Tagged", lambda s: holding(s.Tagged(torch.ones(1)))),
    "default factory": ("function", lambda s: holding(collections.defaultdict(s.function))),
    "argument only": ("function", lambda s: recorded(lambda: nn.Identity(s.function))),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_name_is_audited_wherever_it_lies(stranger, place):
    name, make = PLACES[place]
    data = graphser.dumps(make(stranger.module))
    stranger.forget()
    needed = graphser.inspect(io.BytesIO(data)).untrusted
    with pytest.raises(UntrustedError) as caught:
        graphser.loads(data)
    assert f"stranger.{name}" in needed and str(caught.value).endswith(f"trust={needed!r}")
    assert stranger.events() == [] and "stranger" not in sys.modules
    graphser.loads(data, trust=needed)
    assert "imported" in stranger.events()


def test_one_missing_name_keeps_the_trusted_ones_from_being_imported(stranger):
    data = graphser.dumps([stranger.module.Net(), stranger.module.function])
    stranger.forget()
    with pytest.raises(UntrustedError, match=r"trust=\['stranger.function'\]"):
        graphser.loads(data, trust="stranger.Net")
    assert stranger.events() == []


def test_a_class_brings_its_methods_and_inner_functions_for_one_call(stranger):
    net = stranger.module.Net()
    data = graphser.dumps([net, net.method])
    assert graphser.loads(data, trust=[stranger.module.Net])[0].inner(1) == 2
    for trust in ((), "stranger.Ne", "strange"):
        with pytest.raises(UntrustedError):
            graphser.loads(data, trust=trust)


@pytest.mark.parametrize("trust", [True, "*", "", ["torch.*"], ...])
def test_nothing_trusts_everything(trust):
    with pytest.raises(UntrustedError, match="Nothing trusts everything"):
        graphser.loads(graphser.dumps(nn.ReLU()), trust=trust)


@pytest.mark.parametrize("name", ["which", "Popen", "Popen.kill", "Net.borrowed", "LOG"])
def test_what_a_trusted_package_only_imports_is_refused_before_any_call(stranger, name):
    c = Craft()
    data = c.file((c.node(stranger.module.Net, origin="recorded"), Name("stranger", name)))
    stranger.forget()
    with pytest.raises(UntrustedError, match="only imports"):
        graphser.loads(data, trust="stranger")
    assert stranger.events() == ["imported"]


def test_the_audit_finds_that_out_without_the_later_steps_of_a_load(stranger):
    graph = graphser.inspect(io.BytesIO(Craft().file(Name("stranger", "which"))))
    with pytest.raises(UntrustedError, match="only imports"):
        audit(graph, {"trust": "stranger"})


@pytest.mark.parametrize(
    "name", ["stranger:os", "stranger:os.getcwd", "stranger.os:getcwd", "stranger:Net.train"]
)
def test_a_name_is_walked_only_through_the_dicts_of_classes(stranger, name):
    with pytest.raises(GraphserError, match="Cannot find"):
        graphser.loads(Craft().file(named(name)), trust="stranger")


@pytest.mark.parametrize("name", ["stranger:Net.__init__", "stranger:__builtins__", "stranger.__main__:run"])
def test_a_file_cannot_obtain_a_dunder(stranger, name):
    stranger.forget()
    with pytest.raises(UntrustedError, match="dunder"):
        graphser.loads(Craft().file(named(name)), trust="stranger")
    assert stranger.events() == []


def test_a_dunder_is_refused_before_another_name_is_imported(stranger):
    data = Craft().file((named("stranger:Net"), named("stranger:__doc__")))
    stranger.forget()
    with pytest.raises(UntrustedError, match="dunder"):
        graphser.loads(data, trust="stranger")
    assert stranger.events() == []


def test_a_lambda_cannot_have_a_dunder_module_imported(stranger):
    c = Craft()
    root = c.value("inner", named("stranger.__doc__:<lambda>"), "hash", (), None, None, None, ())
    stranger.forget()
    with pytest.raises(UntrustedError, match="dunder module"):
        graphser.loads(c.file(root), trust="stranger")
    assert stranger.events() == []


NEVER = "_pickle:loads pickle:Unpickler marshal:loads builtins:eval builtins:exec builtins:compile"


@pytest.mark.parametrize("name", [*NEVER.split(), "torch.serialization:load"])
def test_no_trust_lets_a_file_unpickle_or_run_text(name):
    with pytest.raises(UntrustedError, match="never unpickles"):
        graphser.loads(Craft().file(named(name)), trust=name.partition(":")[0])


def test_nor_under_the_name_by_which_a_trusted_package_imports_it(stranger):
    with pytest.raises(UntrustedError, match="_pickle.dumps"):
        graphser.loads(Craft().file(named("stranger:dumps")), trust=["stranger", "_pickle"])


def test_the_default_table_is_no_prefix_and_few_of_its_names_may_be_called():
    c = Craft()
    for root in (named("torch.nn.modules.linear:Linear.reset_parameters"), c.call(sum, (1, 2))):
        with pytest.raises(UntrustedError):
            graphser.loads(c.file(root))


def test_a_call_that_the_table_does_not_allow_is_refused_before_any_import(stranger):
    c = Craft()
    data = c.file((named(stranger.module.function), c.call(sum, (1, 2))))
    stranger.forget()
    with pytest.raises(UntrustedError, match="builtins.sum"):
        graphser.loads(data, trust="stranger")
    assert stranger.events() == []


def test_such_a_call_is_refused_even_if_the_audit_has_missed_it():
    assert Resolver().resolve(named(sum)) is sum
    with pytest.raises(UntrustedError, match="builtins.sum"):
        Resolver().resolve_callable(named(sum))


def test_what_the_default_table_calls_gets_no_function_to_call():
    c = Craft()
    with pytest.raises(FormatError, match="no saved value"):
        graphser.loads(c.file(c.call(collections.Counter, named(abs))))


def test_names_are_audited_after_rename(stranger):
    stranger.forget()
    with pytest.raises(UntrustedError, match="stranger.Net"):
        graphser.loads(graphser.dumps(nn.ReLU()), rename={str(named(nn.ReLU)): "stranger.Net"})
    assert stranger.events() == []


DUNDER = "__deepcopy__"
SETTERS = {
    "attribute": lambda c: c.holder(**{DUNDER: 1}),
    "parameter": lambda c: c.node(nn.Module, fields={"parameters": {DUNDER: c.tensor((1,))}}),
    "object": lambda c: c.object(argparse.Namespace, c.dict(**{DUNDER: 1})),
    "slot": lambda c: c.object(argparse.Namespace, (None, c.dict(__class__=named(collections.UserDict)))),
    "__setstate__": lambda c: c.object(torch.amp.GradScaler, c.dict(**{DUNDER: 1})),
    "__setstate__ with pairs": lambda c: c.object(torch.amp.GradScaler, ((DUNDER, 1),)),
    "partial": lambda c: c.value("partial", named(abs), (), (), None, (DUNDER, 1)),
    "state_dict": lambda c: c.value("attributed", c.dict(**{DUNDER: 1})),
    "tensor": lambda c: c.value(
        "tensor", "float32", (1,), False, None, ("strided", c.tensor((1,))), (DUNDER, 1), None, None
    ),
    "loose prune hook": lambda c: c.object(prune.Identity, c.dict(_tensor_name=DUNDER)),
}


@pytest.mark.parametrize("way", SETTERS)
def test_a_file_cannot_set_a_dunder(way):
    c = Craft()
    with pytest.raises(FormatError, match="dunder|never allowed|not a tensor"):
        graphser.loads(c.file(SETTERS[way](c)))


class TakesAnyState:
    def __setstate__(self, state):
        vars(self).update(state)


class ItemsAreAttributes(dict):
    pass


def test_nor_through_the_setstate_of_a_trusted_class():
    c = Craft()
    root = c.object(TakesAnyState, c.dict(__doc__="text"))
    with pytest.raises(FormatError, match="'__doc__', which is never allowed"):
        graphser.loads(c.file(root), trust=TakesAnyState)


def test_nor_as_an_item_of_a_dict_that_is_its_own_state():
    options = ItemsAreAttributes(note="text")
    options.__dict__ = options
    c = Craft(options)
    assert graphser.loads(c.file(), trust=ItemsAreAttributes).note == "text"
    replace_text(c.graph, "note", "__doc__")
    with pytest.raises(FormatError, match="'__doc__', which is never allowed"):
        graphser.loads(c.file(), trust=ItemsAreAttributes)


@pytest.mark.parametrize("label", [("doc", 1), ("dict", "text")])
def test_the_labels_of_a_function_are_few_and_only_text(label):
    c = Craft()
    with pytest.raises(FormatError, match="labels a function"):
        graphser.loads(c.file(c.value("partial", named(abs), (), (), None, (), label)))


def test_a_file_cannot_change_a_class_that_a_trusted_call_returns():
    c = Craft()
    with pytest.raises(FormatError, match="change a class"):
        graphser.loads(c.file(c.call(plain_class, state=c.dict(note=1))), trust=plain_class)


def plain_class():
    return Stranger


def replace_text(graph, old, new):
    def replaced(term):
        return tuple(map(replaced, term)) if type(term) is tuple else new if term == old else term

    graph.values[:] = map(replaced, graph.values)


def with_prior():
    kernel = gpytorch.kernels.RBFKernel()
    kernel.register_prior("prior", gpytorch.priors.NormalPrior(0.0, 1.0), "raw_lengthscale")
    return kernel


LOOKUPS = {
    "prune": (lambda: prune.identity(nn.Linear(1, 1), "weight"), "weight"),
    "spectral norm": (lambda: nn.utils.spectral_norm(nn.Linear(1, 1)), "weight"),
    "prior": (with_prior, "raw_lengthscale"),
}


@pytest.mark.parametrize("name", ["__class__", "forward", "_parameters"])
@pytest.mark.parametrize("user", LOOKUPS)
def test_a_string_that_is_looked_up_must_name_a_tensor(user, name):
    make, tensor = LOOKUPS[user]
    c = Craft(make())
    replace_text(c.graph, tensor, name)
    with pytest.raises(FormatError, match="not a tensor"):
        graphser.loads(c.file())


def test_the_functions_of_a_prior_reach_nothing_but_their_module():
    kernel = with_prior()
    getter = kernel._priors["prior"][1]
    with pytest.raises(UntrustedError, match="register_prior"):
        graphser.loads(graphser.dumps(holding(getter)))
    c = Craft(kernel)
    _, table = graphser.loads(c.file((c.graph.root, c.graph.nodes[""].attributes["_priors"])))
    assert not callable(table["prior"][1])


def test_a_node_cannot_escape_the_checks_by_passing_for_an_argument():
    c = Craft(nn.Sequential(prune.identity(nn.Linear(1, 1), "weight")))
    c.graph.nodes["0"].held = False
    with pytest.raises(FormatError, match="mere argument"):
        graphser.loads(c.file())


def test_inspect_imports_nothing(stranger, tmp_path):
    graphser.save([make(stranger.module) for _, make in PLACES.values()], tmp_path / "model.gser")
    stranger.forget()
    code = """
        import sys, graphser
        from graphser.cli import main
        graphser.inspect("model.gser").untrusted
        statuses = [main([*words.split(), "model.gser"]) for words in ("inspect", "inspect --json", "verify")]
        print(statuses, {"stranger", "torch"} & sys.modules.keys())
    """
    assert run_code(code, cwd=tmp_path).endswith("[0, 0, 0] set()\n")
    assert stranger.events() == []


NOISE = "\x1b[2J\x07\r\x9b\u202e"


def is_clean(text):
    return text.replace("\n", "").isprintable()


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize("words", ["inspect", "inspect --json", "verify"])
def test_control_characters_do_not_reach_the_terminal(tmp_path, capsys, monkeypatch, words, terminal):
    c = Craft({NOISE: nn.ModuleDict({NOISE: nn.Linear(1, 1)}), f"{NOISE}2": {NOISE: NOISE}})
    c.node(nn.Identity, NOISE, c.value("torch", NOISE), c.value(NOISE), **{NOISE: 1})
    c.graph.metadata[NOISE] = c.graph.versions[NOISE] = NOISE
    path = tmp_path / NOISE
    path.write_bytes(c.file())
    monkeypatch.setenv("TERM", "dumb")  # so that all escapes would be the file's
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    assert cli.main([*words.split(), str(path)]) == 0
    output = capsys.readouterr().out
    assert "[2J" in output and is_clean(output)


def test_nor_do_they_through_errors_and_warnings(stranger):
    c = Craft()
    for root in (Name(NOISE, "f"), c.value("torch", NOISE)):
        with pytest.raises(GraphserError) as caught:
            graphser.loads(c.file(root))
        assert is_clean(str(caught.value))
    c = Craft(nn.Module())
    c.graph.versions["gpytorch"] = NOISE
    with warnings.catch_warnings(record=True, action="always") as issued:
        graphser.loads(c.file(c.node(gpytorch.means.ZeroMean, origin="assembled")))
    assert "[2J" in str(issued[0].message) and is_clean(str(issued[0].message))


def test_nor_through_what_another_library_warns_of_during_a_command(monkeypatch, capsys):
    monkeypatch.setattr("graphser.cli.commands.verify.run", lambda args: warnings.warn(NOISE, stacklevel=1))
    with warnings.catch_warnings(action="always"):
        cli.main(["verify", "model.gser"])
    output = capsys.readouterr().err
    assert "[2J" in output and is_clean(output)
