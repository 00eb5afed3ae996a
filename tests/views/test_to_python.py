"""The source is run, the weights are loaded into the result, and that is compared with the original."""

import contextlib
import io
import random
import subprocess
import sys

import catalogue_gpytorch
import catalogue_torch
import gpytorch
import numpy as np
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


def test_a_checkpoints_refusal_names_the_keys_to_choose_from():
    model = nn.Linear(2, 2)
    checkpoint = {"net": model, "ema": nn.ReLU(), "optimizer": torch.optim.SGD(model.parameters()), "step": 3}
    with pytest.raises(graphser.GraphserError, match=r"These keys hold a module: net, ema\.$"):
        graphser.to_python(stored(checkpoint))


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_script_from_a_process_with_another_default_dtype():
    with default_dtype(torch.float64):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).float())
        model.table = torch.rand(2).float()
        source = graphser.to_python(model)
        rebuilt(model, source)
    rebuilt(model, source)
    assert torch.get_default_dtype() is torch.float32


COINS = {
    "python": lambda: random.random() < 0.5,
    "numpy": lambda: int(np.random.randint(2)),
    "torch": lambda: bool(torch.rand(()) < 0.5),
    "in place": lambda: torch.empty(1).uniform_().round().item(),
    "tensor": lambda: (torch.rand(1) < 0.5).float(),
}


class TossesACoin(nn.Module):
    def __init__(self, coin, with_lambda=False):
        super().__init__()
        self.side = COINS[coin]()
        self.function = (lambda x: x) if with_lambda else None


@pytest.mark.parametrize("coin", COINS)
def test_a_constructor_that_makes_random_choices(coin):
    with graphser.GraphManager():
        model = nn.ModuleList([TossesACoin(coin) for _ in range(50)])
    rebuilt(model)


def test_a_warning_if_a_random_constructor_cannot_be_avoided():
    with graphser.GraphManager():
        model = TossesACoin("python", with_lambda=True)
    with pytest.warns(UserWarning, match="TossesACoin makes random choices"):
        assert run(graphser.to_python(model)).function(3) == 3


class Initialises(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(2, 2)
        self.token = nn.Parameter(torch.randn(4))
        for parameter in self.parameters():
            nn.init.trunc_normal_(parameter)


def test_random_weights_are_no_choice():
    with graphser.GraphManager():
        model = Initialises()
    assert graphser.to_python(model).endswith("model = Initialises()\n")


class Logs(nn.Module):
    def __init__(self):
        super().__init__()
        self.log = self.same_log = []
        self.total = torch.zeros(2)
        self.settings = Settings()


@pytest.mark.parametrize("key", ["log", "total", "settings"])
def test_equal_values_are_shared_as_they_were(key):
    with graphser.GraphManager():
        model = nn.Sequential(Logs(), Logs())
    assert graphser.to_python(model).endswith("model = nn.Sequential(Logs(), Logs())\n")
    setattr(model[1], key, getattr(model[0], key))
    rebuilt(model)
    model.append(Wraps(getattr(model[0], key)))  # which is written member by member
    rebuilt(model)


class NotesItsMode(nn.Module):
    def train(self, mode=True):
        self.was_switched = True
        return super().train(mode)


def test_what_setting_the_mode_adds_is_removed():
    with graphser.GraphManager():
        model = nn.Sequential(NotesItsMode()).eval()
    del model[0].was_switched
    rebuilt(model)


def test_an_argument_that_became_a_parameter_is_not_written_out():
    with graphser.GraphManager():
        model = nn.Embedding.from_pretrained(zoo.data(200, 200))
    rebuilt(model, graphser.to_python(stored(model)))


def test_views_of_a_buffer_get_a_comment():
    model = nn.BatchNorm1d(4)
    model.first_means = model.running_mean[:2]
    assert "# running_mean and first_means shared their memory" in graphser.to_python(model)


def test_a_negative_zero_breaks_a_rule():
    model = nn.Identity()
    model.zeros = torch.zeros(50)
    model.zeros[3] = -0.0
    rebuilt(model)


WITHOUT_LIGHTNING = """
import sys, graphser
print(graphser.to_python("model.gser"))
assert "lightning_fabric" not in sys.modules
"""


def test_a_file_does_not_get_a_library_of_the_default_table_imported(tmp_path):
    from lightning_fabric.utilities.data import AttributeDict

    model = nn.Identity()
    model.hparams = AttributeDict(width=3)
    graphser.save(model, tmp_path / "model.gser")
    source = subprocess.check_output([sys.executable, "-c", WITHOUT_LIGHTNING], cwd=tmp_path, text=True)
    rebuilt(model, source)


def test_entries_of_a_checkpoint_that_hold_a_models_weights():
    model = nn.Linear(8, 8)
    built = run(graphser.to_python({"model": model, "weight": model.weight}))
    assert built["weight"] is built["model"].weight
    built = run(graphser.to_python({"model": model, "state": dict(model.state_dict())}))
    assert torch.equal(built["state"]["weight"], model.weight)
