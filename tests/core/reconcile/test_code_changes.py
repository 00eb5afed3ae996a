"""Files outlive the code that saved them."""

import ast
import copy
import importlib
import io
import re
import sys
import textwrap
import threading
import warnings

import gpytorch
import pytest
import torch
import zoo
from helpers import assert_same, python, roundtrip
from torch import nn

import graphser

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = zoo.data(2, 3)


def load(data, **options):
    return graphser.loads(data, trust=["user_code"], **options)


def load_with_additions(data, *names, **options):
    """Load, and expect one warning, which names just these members as new."""
    with pytest.warns(UserWarning) as caught:
        model = load(data, **options)
    assert len(caught) == 1
    listed = re.search(r"from the constructor: (.*)\. Check", str(caught[0].message))[1]
    assert set(listed.split(", ")) == set(names)
    return model


def test_a_new_argument_attribute_buffer_and_child(install):
    old = install().Net(2000).double().eval()
    data = graphser.dumps(old)
    install(
        "self.gain, self.drop, self.watched = gain, nn.Dropout(), [self.fc.weight]\n"
        "self.register_buffer('noise', torch.randn(10_000), persistent=False)",
        ", gain=2",
        "self.drop(self.fc(x)) * self.gain",
    )
    state = torch.get_rng_state()
    new = load_with_additions(data, "gain", "drop", "watched", "noise")
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(new(X.double()), 2 * old(X.double()))
    assert new.watched[0] is new.fc.weight
    assert new.noise.dtype == torch.float64 and 0.9 < new.noise.std() < 1.1
    assert list(new.state_dict()) == list(old.state_dict())


@pytest.mark.parametrize(
    ("body", "name"),
    [("self.scale = nn.Parameter(torch.ones(1))", "scale"), ("self.head = nn.Linear(2, 2)", "head.weight")],
)
def test_a_new_parameter_is_an_error(install, body, name):
    data = graphser.dumps(install().Net(2))
    install(body)
    with pytest.raises(graphser.RestoreError, match=f"no values: {name}"):
        load(data)


def test_what_the_user_deleted_or_replaced_stays_so(install):
    body = (
        "self.aux, self.note, self.body = nn.Linear(2, 2), 1, nn.Sequential(nn.ReLU(), nn.Linear(2, 2))\n"
        "self.tail = nn.Sequential(nn.ReLU(), nn.Linear(2, 2))\n"
        "self.handle = self.fc.register_forward_hook(lambda m, a, out: out + 1)"
    )
    old = install(body).Net(2)
    del old.aux, old.note, old.tail[1]
    old.handle.remove()
    old.body = nn.Sequential(nn.Tanh())
    data = graphser.dumps(old)
    install(body + "\nself.extra = 5")
    first = load_with_additions(data, "extra")
    for new in (first, load(graphser.dumps(first))):
        assert vars(new).pop("extra") == 5
        assert_same(new, old)


def test_a_new_hook_stays_and_an_old_one_runs_once(install):
    body = "self.fc.register_forward_hook(lambda m, a, out: out + 1)"
    old = install(body).Net(2)
    data = graphser.dumps(old)
    install(body + "\nself.register_forward_hook(lambda m, a, k, out: out * 2, with_kwargs=True)")
    assert torch.equal(load_with_additions(data, "_forward_hooks.<lambda>.1")(X), 2 * old(X))


@pytest.mark.parametrize("record", [True, False])
def test_swapped_and_reformatted_lambdas_keep_their_places(install, record):
    data = graphser.dumps(
        install("self.f, self.g = lambda x: x + width, lambda x: x * width", record=record).Net(3)
    )
    install("self.g = lambda x: (x  *  width)  # moved\nself.f = lambda x: x+width", record=record)
    new = load(data)
    assert (new.f(2), new.g(2)) == (5, 6)


def test_a_changed_lambda_gives_way_to_the_constructors_or_fails(install):
    body = "self.fs = {{'a': [lambda: self.fc.weight * {0}]}}\n"
    body += "self.register_forward_hook(lambda m, a, out: out * {0})"
    old = install(body.format(2)).Net(2)
    old.fs["mine"] = 1
    recorded = graphser.dumps(old)
    assembled = graphser.dumps(install(body.format(2), record=False).Net(2))
    install(body.format(3))
    with pytest.warns(UserWarning, match="has what the constructor now puts there"):
        new = load(recorded)
    assert torch.equal(new.fs["a"][0](), 3 * old.fc.weight) and new.fs["mine"] == 1
    assert torch.equal(new(X), 3 * old.fc(X))
    with pytest.raises(graphser.RestoreError, match="has changed since it was saved"):
        load(assembled)


def test_source_edited_while_the_program_runs(install, tmp_path):
    model = install("self.f = lambda x: x - 77\nself.g = lambda x: x - 78").Net(2)
    path = tmp_path / "user_code.py"
    path.write_text("\n\n" + path.read_text().replace("x - 78", "x + 78"))
    with pytest.raises(graphser.SaveError, match="g: the source .* has changed since"):
        graphser.dumps(model)
    del model.g
    assert load(graphser.dumps(model)).f(77) == 0


def test_an_attribute_that_became_a_property(install):
    data = graphser.dumps(install("self.rate = 2").Net(2))
    getter = "@property\ndef rate(self): return self._rate\n"
    install("self._rate = 1", members=getter + "@rate.setter\ndef rate(self, value): self._rate = value")
    assert load_with_additions(data, "_rate").rate == 2
    install("self._rate = 2", members=getter)
    assert "rate" not in vars(load_with_additions(data, "_rate"))
    install("self._rate = 1", members=getter)
    with pytest.raises(graphser.RestoreError, match="rate was saved as 2.*read-only"):
        load(data)


def test_a_moved_class_and_module(install, tmp_path):
    body = "self.f = lambda x: x + 1"
    old = install(body).Net(2)
    data = graphser.dumps(old)
    (tmp_path / "user_code.py").unlink()
    del sys.modules["user_code"]
    moved = install(body, name="moved_code")
    with pytest.raises(graphser.RestoreError, match=r"user_code\.Net.*rename="):
        load(data)
    for rename in (
        {"user_code": "moved_code"},
        {"user_code.Net": "moved_code.Net"},
        {"user_code.Net": moved.Net},
    ):
        new = graphser.loads(data, trust=["moved_code"], rename=rename)
        assert type(new) is moved.Net and new.f(1) == 2 and torch.equal(new(X), old(X))
    with pytest.raises(graphser.UntrustedError, match="moved_code.Net"):
        load(data, rename={"user_code": "moved_code"})
    with pytest.raises(graphser.RestoreError, match="Did you mean 'user_code.Net'"):
        load(data, rename={"user_code.Nett": "moved_code.Net"})


def test_a_class_saved_from_a_script(install, tmp_path):
    module = install("self.f = lambda x: x + 1")
    script = tmp_path / "train.py"
    script.write_text((tmp_path / "user_code.py").read_text() + "\ngraphser.save(Net(2), 'net.gser')")
    python(script, cwd=tmp_path)
    with pytest.raises(graphser.RestoreError, match=r"__main__\.Net.*rename="):
        graphser.load(tmp_path / "net.gser", trust=["__main__"])
    new = graphser.load(tmp_path / "net.gser", trust=[module.Net], rename={"__main__": "user_code"})
    assert type(new) is module.Net and new.f(1) == 2


def test_a_constructor_whose_file_is_gone(install, tmp_path):
    words = tmp_path / "words.txt"
    words.write_text("a b")
    old = install("self.words = path.read_text().split()", ", path").Net(2, words)
    data = graphser.dumps(old)
    words.unlink()
    with pytest.warns(UserWarning, match="FileNotFoundError.*assembled"):
        new = load(data)
    assert_same(new, old)
    assert graphser.dumps(new) == data


def test_a_skipped_attribute_comes_from_the_constructor(install):
    old = install("import threading; self.lock = threading.Lock()").Net(2)
    assert type(load(graphser.dumps(old, skip="lock")).lock) is type(threading.Lock())


def test_replaced_training_data_is_not_in_the_file():
    secret = zoo.data(12, 2, seed=99)
    with graphser.GraphManager():
        model = zoo.Exact(secret, zoo.Y, gpytorch.likelihoods.GaussianLikelihood())
    assert secret.numpy().tobytes() in graphser.dumps(model)
    model.set_train_data(zoo.X, zoo.Y)
    assert secret.numpy().tobytes() not in graphser.dumps(model)
    assert torch.equal(roundtrip(model, trust="zoo").train_inputs[0], zoo.X)


def test_nothing_computed_from_a_stand_in_survives(install):
    old = install("self.mean = data.mean()", ", data").Net(2, X)
    data = graphser.dumps(old)
    install("self.mean, self.count = data.mean(), len(data)", ", data")
    new = load_with_additions(data, "count")
    assert (new.mean, new.count) == (X.mean(), 2)
    install("self.mean, self.std = data.mean(), data.std().item()", ", data")
    with pytest.raises(graphser.RestoreError, match="std has to come from its constructor"):
        load(data)
    assert load_with_additions(data, "std", override={"": {"data": X}}).std == X.std().item()


def test_an_upgraded_library(monkeypatch):
    data = graphser.dumps(nn.Sequential(nn.Linear(3, 2)))
    gp = graphser.dumps(zoo.Exact(zoo.X, zoo.Y, gpytorch.likelihoods.GaussianLikelihood()))
    init = nn.Linear.__init__

    def newer(self, *args, **kwargs):
        init(self, *args, **kwargs)
        self.novelty = 7

    monkeypatch.setattr(nn.Linear, "__init__", newer)
    assert not hasattr(graphser.loads(data)[0], "novelty")  # the same release made it, so the user deleted it
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert graphser.loads(data)[0].novelty == 7
    monkeypatch.setattr(gpytorch, "__version__", "99.0")
    with pytest.warns(UserWarning, match="gpytorch .* 99.0. Exact came back without a constructor"):
        graphser.loads(gp, trust="zoo")


@pytest.mark.parametrize("name", [name for name in zoo.CASES if name not in zoo.MAY_REFUSE][:-3])
def test_a_mere_change_of_version_changes_nothing(name, monkeypatch):
    with warnings.catch_warnings(action="ignore"):  # torch's, about quantizing
        model, _ = zoo.CASES[name]()
    data = graphser.dumps(model)
    monkeypatch.setattr(torch, "__version__", "99.0")
    monkeypatch.setattr(gpytorch, "__version__", "99.0")
    with warnings.catch_warnings(action="ignore"):
        assert_same(graphser.loads(data, trust="zoo"), model)


def test_globals_that_a_constructor_passes_on_are_left_alone(install):
    body = "self.act = ACT\nself.register_buffer('table', TABLE)"
    members = "global ACT, TABLE\nACT, TABLE = nn.LeakyReLU(0.5), torch.ones(2)"
    old = install(body, members=members).Net(2)
    old.act.negative_slope = 0.25
    old.table.zero_()
    data = graphser.dumps(old)
    for change in ("", "\nself.extra = 1"):
        module = install(body + change, members=members)
        new = load_with_additions(data, "extra") if change else load(data)
        assert new.act.negative_slope == 0.25 and not new.table.any()
        assert module.ACT.negative_slope == 0.5 and module.TABLE.all()


def test_skipped_data_stays_out_of_the_file_and_of_the_model(install):
    data = graphser.dumps(install("self.data = data", ", data").Net(2, X), skip="data")
    loss = graphser.dumps(nn.BCELoss(X), skip="weight")
    assert X.numpy().tobytes() not in data + loss
    assert not hasattr(load(data), "data") and not hasattr(load(loss), "weight")


def test_new_layers_and_hooks_run_in_the_constructors_order(install):
    body = "self.seq = nn.Sequential()\n{}\nself.seq.add_module('b', nn.ReLU())\n"
    body += "self.register_forward_hook(self.double_it)"
    hooks = "def double_it(self, m, x, y): return 2 * y\ndef add_one(self, m, x, y): return y + 1"
    old = install(body.format(""), result="self.seq(self.fc(x))", members=hooks).Net(20)
    data = graphser.dumps(old)
    added = "self.seq.add_module('a', nn.Sigmoid()); self.register_forward_hook(self.add_one)"
    install(body.format(added), result="self.seq(self.fc(x))", members=hooks)
    new = load_with_additions(data, "seq.a", "_forward_hooks.add_one.1")
    assert torch.equal(new(X), 2 * (old.fc(X).sigmoid() + 1))


def test_a_layer_that_was_only_renumbered_does_not_run_twice(install):
    data = graphser.dumps(install("self.seq = nn.Sequential(nn.Tanh())").Net(2))
    install("self.seq = nn.Sequential(nn.Dropout(), nn.Tanh())")
    with pytest.warns(UserWarning, match="more layers in 'seq'"):
        assert [type(layer) for layer in load(data).seq] == [nn.Tanh]


def test_a_skipped_layer_comes_back_in_its_place():
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 2))
    assert_same(graphser.loads(graphser.dumps(model, skip=iter(["1"]))), model)


def test_a_new_layer_in_a_plain_list_is_a_new_parameter(install):
    data = graphser.dumps(install().Net(2))
    install("self.extra = [nn.Linear(2, 2)]")
    with pytest.raises(graphser.RestoreError, match="no values: extra.weight"):
        load(data)


def test_override_supplies_an_argument_that_is_now_required(install):
    old = install().Net(2)
    data = graphser.dumps(old)
    install("self.twice = 2 * gain", ", gain", "self.fc(x) * self.twice")
    assert torch.equal(load_with_additions(data, "twice", override={"": {"gain": 3}})(X), old(X) * 6)


def without_fingerprints(data):
    """The same model, as release 1 wrote it."""
    graph = graphser.inspect(io.BytesIO(data))
    graph.fingerprints = {}
    for node in graph.nodes.values():
        node.defaults = {}
    return graphser.dumps(graph)


OPTIONAL_TAIL = "self.tail = nn.Sequential(*[nn.Softmax(-1)] * softmax)"


@pytest.mark.parametrize("signature", [", softmax={}", ", *, softmax={}"])
@pytest.mark.parametrize("also", ["", "\nself.extra = 1"])
def test_a_flipped_default_changes_nothing(install, signature, also):
    data = graphser.dumps(install(OPTIONAL_TAIL, signature.format(False)).Net(2))
    assert graphser.inspect(io.BytesIO(data)).nodes[""].kwargs == {}
    install(OPTIONAL_TAIL + also, signature.format(True))
    new = load_with_additions(data, "extra") if also else load(data)
    assert len(new.tail) == 0
    assert len(load(graphser.dumps(new)).tail) == 0


def test_nor_does_that_of_a_child_whose_parent_has_changed(install):
    child = "@graphser.register\nclass Tail(nn.Sequential):\n"
    child += "    def __init__(self, act={}): super().__init__(*[act()] if act else [])"
    data = graphser.dumps(install("self.tail = self.Tail()", members=child.format("None")).Net(2))
    install("self.tail = self.Tail()", members=child.format("nn.Tanh"))
    assert len(load(data).tail) == 0
    install("self.tail = self.Tail()\nself.run = self.tail.forward", members=child.format("nn.Tanh"))
    new = load_with_additions(data, "run")
    assert len(new.tail) == 0 and new.run.__self__ is new.tail


def test_nor_does_that_of_a_base_class(install, tmp_path):
    def define(default, line):
        install()
        source = f"""
            import graphser
            from torch import nn
            class Base(nn.Sequential):
                def __init__(self, softmax={default}): super().__init__(*[nn.Softmax(-1)] * softmax)
            @graphser.register
            class Net(Base):
                def __init__(self, **options): super().__init__(**options); {line}
        """
        (tmp_path / "user_code.py").write_text(textwrap.dedent(source))
        return importlib.reload(sys.modules["user_code"])

    data = graphser.dumps(define(False, "").Net())
    define(True, "self.extra = 1")
    assert len(load_with_additions(data, "extra")) == 0


def test_a_default_needs_no_trust_of_its_own(install):
    data = graphser.dumps(install("pass", ", init=__import__('shutil').which").Net(2))
    assert graphser.inspect(io.BytesIO(data)).untrusted == ["user_code.Net"]


@pytest.mark.parametrize(
    "line",
    [
        "self.b = nn.Linear(2, 2)",
        "if width: self.b = 1",
        "self.register_buffer('b', torch.ones(1))",
        "self.more()",
    ],
)
def test_an_unrecorded_class_that_sets_more_gets_one_warning(install, line):
    conditional, method = "if not width: self.old = 1\n", "def more(self): self.b = 1"
    old = install(conditional, members=method, record=False).Net(2)
    data = graphser.dumps([old, copy.deepcopy(old)])
    install(conditional + line, members=method, record=False)
    with pytest.warns(UserWarning, match=r"could supply them: 0\.b \(and 1 like it\)\. Unless") as caught:
        assert_same(load(data)[0], old)
    assert len(caught) == 1


@pytest.mark.parametrize("record", [True, False])
def test_a_file_without_fingerprints_counts_as_changed(install, record):
    conditional = "if not width: self.old = 1\n"
    data = without_fingerprints(graphser.dumps(install(conditional, record=record).Net(2)))
    load(data)
    install(conditional + "self.gain = 2", record=record)
    with pytest.warns(UserWarning, match="the file lacks.*: gain\\."):
        assert hasattr(load(data), "gain") == record


@pytest.mark.parametrize("record", [True, False])
def test_an_attribute_that_the_code_has_dropped_is_named_and_stays(install, record):
    data = graphser.dumps(install("self.drop = nn.Dropout()", record=record).Net(2))
    install(record=record)
    with pytest.warns(UserWarning, match="no longer sets.*: drop\\."):
        assert type(load(data).drop) is nn.Dropout


def test_a_new_lambda_hook_is_told_from_an_old_one(install):
    hook = "self.handle{0} = self.register_forward_hook(lambda m, a, out: out {1})\n"
    old = install(hook.format(1, "+ 1")).Net(2)
    data = graphser.dumps(old)
    install(hook.format(2, "* 2") + hook.format(1, "+ 1"))
    new = load_with_additions(data, "handle2", "_forward_hooks.<lambda>.1")
    assert torch.equal(new(X), 2 * old.fc(X) + 1)
    new.handle2.remove()
    assert torch.equal(new(X), old(X))


def test_a_new_member_that_is_a_global_is_not_converted(install):
    members = "global TABLE, NORM\nTABLE, NORM = torch.ones(2), nn.BatchNorm1d(2, affine=False)"
    data = graphser.dumps(install(members=members).Net(2).eval())
    module = install("self.register_buffer('table', TABLE)\nself.norm = NORM", members=members)
    assert load_with_additions(data, "table", "norm", dtype=torch.float64).table.dtype == torch.float64
    assert module.TABLE.dtype == module.NORM.running_mean.dtype == torch.float32 and module.NORM.training


@pytest.mark.parametrize(
    ("first_try", "gone", "now"),
    [
        ({"user_code": "moved_code"}, "Net", "Tagger"),
        ({}, "Net", "Tagger"),
        ({"user_code": "moved_code"}, "act", "Net.f"),
    ],
)
def test_the_advice_to_rename_works(install, tmp_path, first_try, gone, now):
    data = graphser.dumps(
        install("self.g = self.act", members="def act(self): return 1", record=False).Net(2)
    )
    source = (tmp_path / "user_code.py").read_text()
    (tmp_path / "user_code.py").unlink()
    del sys.modules["user_code"]
    install(name="moved_code")
    (tmp_path / "moved_code.py").write_text(source.replace(gone, now.removeprefix("Net.")))
    del sys.modules["moved_code"]
    trust = ["user_code", "moved_code"]
    with pytest.raises(graphser.RestoreError) as caught:
        graphser.loads(data, trust=trust, rename=first_try)
    (key,) = ast.literal_eval(re.search(r"rename=(\{.*?\})", str(caught.value))[1])
    assert graphser.loads(data, trust=trust, rename=first_try | {key: f"moved_code.{now}"}).g() == 1


@pytest.mark.parametrize(
    "successor", ["self.double_it", "functools.partial(Net.double_it, self)", "lambda m, a, y: y + y"]
)
def test_a_hook_that_was_rewritten_runs_once(install, successor):
    members = "global functools; import functools\ndef double_it(self, m, a, y): return 2 * y"
    old = install("self.register_forward_hook(lambda m, a, y: 2 * y)", members=members).Net(2)
    data = graphser.dumps(old)
    install(f"self.register_forward_hook({successor})", members=members)
    with pytest.warns(UserWarning, match="^_forward_hooks has what the constructor now puts there"):
        assert torch.equal(load(data)(X), old(X))


@pytest.mark.parametrize("make", [lambda: nn.Linear(2, 2), lambda: zoo.Remembers(2)])
def test_what_the_code_now_adds_to_an_argument(install, make):
    data = graphser.dumps(install("self.inner = inner", ", inner").Net(2, make()))
    install("self.inner = inner\ninner.register_buffer('scale', torch.ones(1))", ", inner")
    with pytest.warns(UserWarning, match="from the constructor: inner.scale. "):
        assert graphser.loads(data, trust=["user_code", "zoo"]).inner.scale == 1


def test_a_change_in_a_module_beside_the_class_counts(install, tmp_path):
    def define(line):
        (tmp_path / "user_utils.py").write_text(f"def prepare(module): {line}")
        sys.modules.pop("user_utils", None)
        importlib.invalidate_caches()
        return install("prepare(self)", members="global prepare; from user_utils import prepare")

    data = graphser.dumps(define("pass").Net(2))
    define("module.gain = 2")
    assert load_with_additions(data, "gain").gain == 2
    del sys.modules["user_utils"]


def test_a_model_that_lacks_something_still_does_after_another_save(install):
    data = graphser.dumps(install(record=False).Net(2))
    install("self.gain = 2", record=False)
    for _ in range(2):
        with pytest.warns(UserWarning, match="could supply them: gain"):
            model = load(data)
        data = graphser.dumps(model)
    model.gain = 2
    assert load(graphser.dumps(model)).gain == 2


def test_what_an_unrecorded_model_had_lost_before_is_no_news(install):
    old = install("self.head = nn.ReLU()", record=False).Net(2)
    del old.head
    data = graphser.dumps(old)
    install("assert width\nself.head = nn.ReLU()", record=False)
    assert_same(load(data), old)


def test_a_new_prior_counts(monkeypatch):
    def init(self):
        gpytorch.kernels.RBFKernel.__init__(self)
        self.register_prior("wide", gpytorch.priors.NormalPrior(0.0, 9.0), "raw_lengthscale")

    with graphser.GraphManager():
        old = OwnKernel()
    data = graphser.dumps(old)
    monkeypatch.setattr(OwnKernel, "__init__", init)
    with pytest.warns(UserWarning, match="from the constructor: wide. "):
        kernel = graphser.loads(data, trust=[OwnKernel])
    assert [(name, prior) for name, _, prior, *_ in kernel.named_priors()] == [("wide", kernel.wide)]


class OwnKernel(gpytorch.kernels.RBFKernel):
    def __init__(self):
        super().__init__()


@pytest.mark.parametrize("holder", ["[{}]", "{{'a': ({},)}}", "__import__('types').SimpleNamespace(a={})"])
@pytest.mark.parametrize("weight", ["nn.Parameter(torch.randn(2))", "nn.Linear(2, 2)"])
def test_a_new_parameter_is_an_error_in_any_holder(install, holder, weight):
    data = graphser.dumps(install().Net(2))
    install(f"self.extra = {holder.format(weight)}")
    with pytest.raises(graphser.RestoreError, match="no values: extra"):
        load(data)


def test_a_new_tensor_in_a_list_follows_the_dtype(install):
    data = graphser.dumps(install().Net(2))
    install("self.extra = [{'a': torch.ones(1)}]")
    assert load_with_additions(data, "extra", dtype=torch.float64).extra[0]["a"].dtype == torch.float64


def test_a_holder_of_a_changed_lambda_stays_shared(install):
    data = graphser.dumps(install("self.f = self.g = {'a': lambda: 1}").Net(2))
    install("self.f = self.g = __import__('collections').defaultdict(list, a=lambda: 2)")
    with pytest.warns(UserWarning, match="has what the constructor now puts there"):
        new = load(data)
    assert new.f is new.g and type(new.f) is dict and new.f["a"]() == 2


def test_a_plain_object_whose_class_sets_more_is_named(install):
    helper = "class Helper:\n    def __init__(self): self.a = 1; {}"
    data = graphser.dumps(install("self.helper = self.Helper()", members=helper.format("")).Net(2))
    install("self.helper = self.Helper()", members=helper.format("self.b = 2"))
    with pytest.warns(UserWarning, match="holds without them: Net.Helper.b. Set"):
        assert vars(load(data).helper) == {"a": 1}
