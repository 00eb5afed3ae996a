"""The source is run, the weights are loaded into the result, and that is compared with the original."""

import contextlib
import io
import sys

import catalogue_gpytorch
import catalogue_torch
import gpytorch
import pytest
import torch
import zoo
from helpers import assert_same
from torch import nn

import graphser
from graphser.cli import main

MODES = pytest.mark.parametrize(
    "recording", [contextlib.nullcontext, graphser.GraphManager], ids=["plain", "recorded"]
)
pytestmark = pytest.mark.filterwarnings("ignore")


def stored(model):
    return graphser.inspect(io.BytesIO(graphser.dumps(model)))


def run(source):
    namespace = {}
    exec(source, namespace)
    return namespace["model"]


def rebuilt(model, source=None):
    built = run(source or graphser.to_python(model))
    if not any(map(nn.parameter.is_lazy, model.parameters())):
        built.load_state_dict(model.state_dict())
    assert_same(built, model, strides=False)  # a state_dict does not carry them
    return built


def assert_same_results(probe, *models):
    results = []
    for model in models:
        torch.manual_seed(1)
        results.append(probe(model))
    torch.testing.assert_close(*results)


STOCK = catalogue_torch.CASES + catalogue_gpytorch.CASES


@pytest.mark.parametrize(
    ("case", "recording"),
    [(case, contextlib.nullcontext) for case in STOCK]
    + [(case, graphser.GraphManager) for case in STOCK[::5]],
    ids=lambda item: getattr(item, "cls", item).__name__,
)
def test_every_stock_module(case, recording):
    with recording():
        model = case.build()
    if case.cls.__name__ == "NNVariationalStrategy" and recording is contextlib.nullcontext:
        with pytest.raises(graphser.GraphserError, match="only its constructor"):
            graphser.to_python(model)
        return
    source = graphser.to_python(model if ".keops." in case.cls.__module__ else stored(model))
    assert_same_results(case.outputs, rebuilt(model, source), model)


OTHER_LIBRARIES = "botorch", "transformers", "pyro"


@MODES
@pytest.mark.parametrize(
    "name", [n for n in zoo.CASES if not n.startswith((*OTHER_LIBRARIES, *zoo.MAY_REFUSE))]
)
def test_the_zoo(name, recording):
    for way in (lambda model: model, stored):
        with recording():
            model, probe = zoo.CASES[name]()
        has_constructor = recording is graphser.GraphManager and way is not stored
        is_never_written = "views_of_one_buffer" in name or name == "statically_quantized"
        if is_never_written or (name.startswith("lambda") and not has_constructor):
            with pytest.raises(
                graphser.GraphserError, match="Cannot write (flat|act|.*_packed_params) as code"
            ):
                graphser.to_python(way(model))
        else:
            assert_same_results(probe, rebuilt(model, graphser.to_python(way(model))), model)


def test_a_recorded_model_is_its_call_and_its_edits():
    with graphser.GraphManager() as manager:
        model = zoo.ResNet([4, 8], classes=5)
    model.body[1].bn1.eps = 0.1
    model.fc = nn.Linear(8, 2)
    assert manager.function_code().splitlines()[-3:] == [
        "model = ResNet([4, 8], classes=5)",
        "model.fc = nn.Linear(8, 2)",
        "model.body[1].bn1.eps = 0.1",
    ]


def test_a_kernel_becomes_code_to_edit():
    kernels = gpytorch.kernels
    source = graphser.to_python(stored(kernels.ScaleKernel(kernels.MaternKernel(nu=1.5))))
    assert run(source.replace("nu=1.5", "nu=0.5")).base_kernel.nu == 0.5
    assert source.endswith("model = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(nu=1.5))\n")


def test_constraints_that_are_not_the_default_are_kept():
    constraints, shared = gpytorch.constraints, gpytorch.constraints.Positive()
    kernel = gpytorch.kernels.PeriodicKernel(
        lengthscale_constraint=constraints.Positive(torch.exp, torch.log),
        period_length_constraint=constraints.Positive(nn.Softplus(beta=2), torch.log),
    ) + gpytorch.kernels.RQKernel(lengthscale_constraint=shared, alpha_constraint=shared)
    built = rebuilt(kernel, graphser.to_python(stored(kernel)))
    assert_same_results(lambda each: each(zoo.data(4, 1)).to_dense(), built, kernel)
    assert built.kernels[1].raw_alpha_constraint is built.kernels[1].raw_lengthscale_constraint


def doubles_on_load(module, state, prefix, *rest):
    state[f"{prefix}bias"] = 2 * state[f"{prefix}bias"]


def test_hooks_of_load_state_dict():
    model = nn.Linear(2, 2)
    model.register_load_state_dict_pre_hook(doubles_on_load)
    built = run(graphser.to_python(model))
    built.load_state_dict(model.state_dict())
    assert torch.equal(built.bias, 2 * model.bias)
    normed = nn.utils.spectral_norm(nn.Linear(2, 2))
    normed(zoo.data(3, 2))
    built = run(graphser.to_python(stored(normed.eval())))
    built.load_state_dict(normed.state_dict())
    assert_same_results(lambda each: each(zoo.data(3, 2)), built, normed)


def test_dtypes_modes_and_order():
    model = graphser.rebuild(zoo.trained_resnet().double(), batchnorm="const")
    model.fc.half()
    model._modules["body"] = model._modules.pop("body")
    model.register_buffer("mask", torch.tensor([True, False]), persistent=False)
    assert rebuilt(model).mask.tolist() == [True, False]


def test_networks():
    net = graphser.Network()
    a, b = net.split("two halves", net.add("conv", nn.Conv2d(3, 8, 3), net.input("torch")), 2, dim=1)
    net.output({"sum": net.add("sum", torch.add, a, b, alpha=2), "a": a})
    assert '.split("two halves", conv, 2, dim=1)' in graphser.to_python(net)
    for model in (net, graphser.trace(zoo.trained_resnet())):
        built = rebuilt(model, graphser.to_python(stored(model)))
        assert_same_results(lambda each: each(zoo.data(2, 3, 8, 8)), built, model)


@pytest.mark.parametrize("text", ['"); raise SystemExit #', "'\n1/0\n\\", "class", "\ufb01", "\x00\r"])
def test_strings_stay_strings(text):
    with graphser.GraphManager():
        model = nn.ModuleDict({text: nn.Identity(**{text: text}), "user": zoo.Remembers(2)})
    setattr(model, f"_{text}", {text: text})
    setattr(model["user"], text, text)
    built = rebuilt(model, graphser.to_python(stored(model)))
    assert vars(built)[f"_{text}"] == {text: text}


def test_refusals():
    model = nn.Linear(2, 2)
    with pytest.raises(graphser.GraphserError, match="SGD is not a module"):
        graphser.to_python({"model": model, "optimizer": torch.optim.SGD(model.parameters())})
    model.table = torch.rand(200, 200)
    with pytest.raises(graphser.GraphserError, match="table as code: it holds 40,000 numbers"):
        graphser.to_python(model)
    with pytest.raises(graphser.GraphserError, match="Local cannot be imported"):
        graphser.to_python(type("Local", (nn.Module,), {})())


def test_no_command_imports_the_users_module(tmp_path, monkeypatch, capsys):
    (tmp_path / "my_net.py").write_text("from torch import nn\nclass Net(nn.Linear): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    with graphser.GraphManager():
        graphser.save(__import__("my_net").Net(2, 3), "a.gser")
    del sys.modules["my_net"]
    for command in (["plot", "a.gser"], ["diff", "a.gser", "a.gser"], ["to-python", "a.gser"]):
        assert main(command) == 0
    assert "my_net" not in sys.modules
    assert "# Recorded as Net(2, 3)" in capsys.readouterr().out
    assert main(["code", "a.gser", "--trust", "my_net"]) == 0
    assert capsys.readouterr().out.endswith("model = Net(2, 3)\n")
    del sys.modules["my_net"]


@MODES
def test_a_prior_that_was_registered_later(recording):
    with recording():
        kernel = gpytorch.kernels.RBFKernel()
    kernel.register_prior("lengthscale_prior", gpytorch.priors.GammaPrior(2.0, 3.0), "lengthscale")
    assert_same_results(zoo.log_priors, rebuilt(kernel, graphser.to_python(stored(kernel))), kernel)


def test_nothing_computed_from_a_lost_argument_survives():
    with graphser.GraphManager():
        model, probe = zoo.botorch_single_task()
    assert_same_results(probe, rebuilt(model), model)


def test_a_model_that_has_been_compiled():
    model = nn.Sequential(nn.Linear(2, 2))
    torch.compile(model, backend="eager")(zoo.data(3, 2))
    source = graphser.to_python(model)
    assert "Parameter" not in source and run(source).state_dict().keys() == model.state_dict().keys()


class InBothModes(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.fc = nn.Linear(2, 2)
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def with_gradients(model, x):
    with torch.enable_grad():
        return model.fc(x)


def twice_in_training(model, x):
    return model.fc(model.fc(x)) if model.training else model.fc(x)


@pytest.mark.parametrize("function", [with_gradients, twice_in_training])
def test_the_conditions_of_a_traced_step(function):
    x = zoo.data(3, 2)
    model = InBothModes(function)
    net = graphser.trace(model, (x,))
    built = rebuilt(net, graphser.to_python(stored(net)))
    for training in (True, False):
        with torch.no_grad():
            got, want = built.train(training)(x), model.train(training)(x)
        assert torch.equal(got, want) and got.requires_grad == want.requires_grad


def test_a_shared_module_keeps_its_mode_and_stays_frozen():
    shared = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    model = nn.Sequential(shared, nn.Sequential(*[nn.Linear(2, 2) for _ in range(3)], shared))
    model.eval()[1].train().requires_grad_(False)
    shared.eval().requires_grad_(True)
    rebuilt(model)


def test_a_mostly_frozen_model_is_frozen_in_one_statement():
    model = nn.Sequential(*[nn.Linear(2, 2) for _ in range(9)]).requires_grad_(False)
    model[8].requires_grad_(True)
    assert graphser.to_python(model).endswith("model.requires_grad_(False)\nmodel[8].requires_grad_(True)\n")


def test_tensors_with_attributes():
    model = nn.Linear(2, 2)
    model.weight.decays = False
    model.scale = nn.Buffer(zoo.data(2), persistent=False)
    vars(model)["unregistered"] = nn.Buffer(zoo.data(3))
    rebuilt(model, graphser.to_python(stored(model)))


def test_large_tensors_that_follow_a_rule():
    model = nn.Identity()
    model.positions = torch.arange(20_000).expand(1, -1)
    model.constant = torch.full((200, 200), -1e4).half()
    model.register_buffer("mask", torch.ones(1, 200, 200, dtype=torch.bool).tril(), persistent=False)
    assert len(graphser.to_python(model).splitlines()) < 15
    rebuilt(model, graphser.to_python(stored(model)))
    model.positions[0, -1] = 0
    with pytest.raises(graphser.GraphserError, match="positions as code: it holds 20,000 numbers"):
        graphser.to_python(model)


class Settings:
    def __init__(self):
        self.built = 0
        self.widths = [2]


class CountsInItsSettings(nn.Module):
    def __init__(self, settings):
        super().__init__()
        settings.built += 1
        settings.widths.append(3)
        self.settings = settings


class Appends(nn.Module):
    def __init__(self, body):
        super().__init__()
        body.add_module(f"extra{len(body._modules)}", nn.ReLU())
        self.body = body


def test_constructors_that_change_their_arguments():
    body = InBothModes(with_gradients)
    with graphser.GraphManager():
        model = nn.Sequential(CountsInItsSettings(Settings()), Appends(body))
    rebuilt(model)


class KeepsAList(nn.Module):
    def __init__(self):
        super().__init__()
        self.unregistered = {"steps": [nn.Dropout(0.1)]}


def test_a_module_in_a_plain_container_is_edited_in_place():
    with graphser.GraphManager():
        model = KeepsAList()
    model.unregistered["steps"][0].p = 0.2
    assert "Dropout" not in graphser.to_python(model)
    rebuilt(model)


def test_one_entry_of_a_checkpoint(tmp_path, capsys):
    model = zoo.trained_resnet()
    path = str(tmp_path / "checkpoint.gser")
    graphser.save({"model": model, "optimizer": torch.optim.SGD(model.parameters()), "epoch": 3}, path)
    assert main(["code", path]) != 0
    assert "--only" in capsys.readouterr().err
    for key, part in (("model", model), ("model.fc", model.fc)):
        assert main(["code", path, "--only", key]) == 0
        rebuilt(part, capsys.readouterr().out)


def test_a_node_has_the_values_of_a_tensor_that_only_the_rest_registers(tmp_path, capsys):
    model = nn.Sequential(nn.Identity(), nn.Embedding(20, 4))
    model[0].tables = [model[1].weight]
    graphser.save(model, tmp_path / "model.gser")
    assert main(["code", str(tmp_path / "model.gser"), "--only", "0"]) == 0
    rebuilt(model[0], capsys.readouterr().out)


class Wraps(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner


def test_an_argument_that_holds_a_module_which_is_not_finished_yet():
    shared = InBothModes(with_gradients).requires_grad_(False)
    argument = Wraps(shared)
    with graphser.GraphManager():
        wrapper = Wraps(argument)
    model = Wraps(shared)
    model.second = wrapper
    rebuilt(model.eval())
