"""`describe`, and the same values in a plot, a diff and a repository's listing."""

import functools
import io
import re
import shutil
from pathlib import Path

import botorch_models
import catalogue_gpytorch
import gpytorch
import pytest
import torch
import zoo
from botorch.models.kernels.orthogonal_additive_kernel import OrthogonalAdditiveKernel
from botorch.utils.constraints import LogTransformedInterval, NonTransformedInterval
from gpytorch import constraints, kernels, likelihoods, priors
from helpers import graph_of, run_code
from matplotlib.text import Text
from torch import nn

import graphser
from graphser.cli import main
from graphser.description.formulas import kernel_formula
from graphser.description.hyperparameters import hyperparameters
from graphser.description.nodes import Node


def example():
    gp = zoo.Exact(zoo.X, zoo.Y, likelihoods.GaussianLikelihood())
    matern, periodic = kernels.MaternKernel(1.5), kernels.PeriodicKernel()
    gp.covar_module = kernels.ScaleKernel(matern * periodic)
    gp.mean_module = gpytorch.means.ConstantMean().initialize(constant=0.35)
    gp.covar_module.outputscale, gp.likelihood.noise = 2.14, 0.0103
    matern.lengthscale, periodic.lengthscale, periodic.period_length = 0.412, 1.21, 2.38
    return gp


FORMULA = "2.14 × Matern(nu=1.5, lengthscale=0.412) × Periodic(period=2.38, lengthscale=1.21)"
TEXT = f"kernel  {FORMULA}\nmean    0.35\nnoise   0.0103\ndata    12 points in 2 dimensions"


def described(model):
    """Return the text for a model, which must be the same for its file."""
    text = str(graphser.describe(graph_of(model)))
    assert text == str(graphser.describe(model))
    assert "raw_" not in text
    return text


def check_against_live_values(model):
    graph, modules = graph_of(model), dict(model.named_modules())
    for name, module in modules.items():
        for each in hyperparameters(Node(graph, name)):
            assert torch.equal(each.value, getattr(module, each.name)), (name, each.key)


def test_the_text():
    assert described(example()) == TEXT
    assert kernel_formula(example().covar_module) == FORMULA


def test_the_command_imports_no_class_of_the_file(tmp_path):
    graphser.save({"model": example(), "epoch": 3}, tmp_path / "gp.gser")
    code = """
        import sys
        from graphser.cli import main
        assert main(["describe", sys.argv[1]]) == 0
        assert not {"zoo", "gpytorch"} & sys.modules.keys()
    """
    assert run_code(code, tmp_path / "gp.gser") == TEXT + "\n"


def test_every_class_of_gpytorch_has_its_live_values():
    wanted = (kernels.Kernel, gpytorch.means.Mean, likelihoods.likelihood._Likelihood)
    cases = [case for case in catalogue_gpytorch.CASES if issubclass(case.cls, wanted)]
    assert len(cases) > 60
    for case in cases:
        model = zoo.nudge(case.build())
        check_against_live_values(model)
        if not isinstance(model, gpytorch.means.Mean):
            assert "?" not in described(model)


@pytest.mark.parametrize("name", [*botorch_models.GAUSSIAN, *botorch_models.OTHER])
def test_botorch_models_have_their_live_values(name):
    model = botorch_models.build(name).eval()
    check_against_live_values(model)
    text = described(model)
    assert "kernel" in text and "?" not in text


def test_an_ordinary_botorch_model():
    model = botorch_models.build("single")
    x, y = botorch_models.X, botorch_models.Y1

    def listed(values):
        return f"[{', '.join(f'{value:.3g}' for value in values.flatten())}]"

    assert described(model).splitlines() == [
        f"kernel      RBF(lengthscale={listed(model.covar_module.lengthscale)})",
        "mean        0",
        f"noise       {model.likelihood.noise.item():.3g}",
        "priors      lengthscale ~ LogNormal(loc=1.76, scale=1.73); noise ~ LogNormal(loc=-4, scale=1)",
        f"transforms  inputs: Normalize(lower={listed(x.amin(0))}, upper={listed(x.amax(0))})",
        f"            outputs: Standardize(mean={y.mean():.3g}, std={y.std():.3g})",
        "units       the hyperparameters refer to the transformed data",
        "data        12 points in 2 dimensions",
    ]


@pytest.mark.parametrize(
    "constraint",
    [
        constraints.Interval(0.1, 4.0),
        constraints.Interval(torch.tensor([0.1, 1.0]), torch.tensor([4.0, 9.0]), torch.tanh, torch.atanh),
        constraints.Interval(0.1, 4.0, transform=nn.Sigmoid(), inv_transform=torch.logit),
        constraints.GreaterThan(0.2, transform=torch.exp, inv_transform=torch.log),
        constraints.GreaterThan(0.2, transform=None),
        constraints.GreaterThan(0.2, transform=nn.Softplus(beta=3), inv_transform=torch.log),
        constraints.LessThan(7.0),
        constraints.Positive(transform=torch.square, inv_transform=torch.sqrt),
        constraints.Positive(transform=nn.functional.softplus),
        constraints.Positive(transform=torch.Tensor.exp, inv_transform=torch.log),
        LogTransformedInterval(0.1, 9.0),
        NonTransformedInterval(0.1, 9.0),
    ],
)
def test_constraints(constraint):
    kernel = kernels.RBFKernel(ard_num_dims=2, lengthscale_constraint=constraint)
    kernel.raw_lengthscale.data = torch.tensor([[0.7, 1.9]])
    first, second = kernel.lengthscale[0].tolist()
    assert described(kernel) == f"kernel  RBF(lengthscale=[{first:.3g}, {second:.3g}])"


class Doubling(constraints.Positive):
    def transform(self, tensor):
        return 2 * super().transform(tensor)


def cubed(tensor):
    return tensor**3


@pytest.mark.parametrize(
    "constraint",
    [
        Doubling(),
        constraints.Positive(cubed, cubed),
        constraints.Positive(functools.partial(nn.functional.softplus, beta=3), cubed),
    ],
)
def test_a_value_that_needs_the_users_code_is_not_guessed(constraint):
    kernel = zoo.nudge(kernels.RBFKernel(lengthscale_constraint=constraint))
    assert str(graphser.describe(kernel)) == f"kernel  RBF(lengthscale={kernel.lengthscale.item():.3g})"
    text = str(graphser.describe(graph_of(kernel)))
    assert "RBF(lengthscale=?)" in text and "Describe the loaded model" in text


class WaveKernel(kernels.Kernel):
    def __init__(self):
        super().__init__(active_dims=[1])
        self.order = 2
        self.features = nn.Linear(1, 1)
        self.register_parameter("raw_speed", nn.Parameter(torch.zeros(1)))
        self.register_constraint("raw_speed", constraints.Interval(1, 2))
        self.register_prior("speed_prior", priors.NormalPrior(0, 1), "raw_speed")


def test_formulas():
    rbf, linear = kernels.RBFKernel, kernels.LinearKernel
    for kernel, expected in [
        (
            kernels.ScaleKernel(rbf() + linear()) * rbf(),
            "# × (RBF(lengthscale=#) + Linear(variance=#)) × RBF(lengthscale=#)",
        ),
        (
            rbf() + kernels.ScaleKernel(rbf(active_dims=[1])),
            "RBF(lengthscale=#) + # × RBF(lengthscale=#, active_dims=[1])",
        ),
        (
            kernels.ScaleKernel(rbf(), active_dims=[0]),
            "Scale(RBF(lengthscale=#), outputscale=#, active_dims=[0])",
        ),
        (rbf(ard_num_dims=40), "RBF(lengthscale=[40 values, #])"),
        (WaveKernel(), "Wave(order=2, speed=1.5, features=Linear, active_dims=[1])"),
    ]:
        assert described(kernel).splitlines()[0] == "kernel  " + expected.replace("#", "0.693")
    assert "unconstrained speed ~ Normal(loc=0, scale=1)" in described(WaveKernel())
    assert "batch   2, along" in described(rbf(batch_shape=torch.Size([2])))
    assert "offset=0.693" in described(OrthogonalAdditiveKernel(2))


def test_priors_of_one_name_are_told_apart():
    def kernel(cls, rate):
        return cls(lengthscale_prior=priors.GammaPrior(2.0, rate))

    text = described(
        kernel(kernels.RBFKernel, 1) + kernel(kernels.RBFKernel, 2) + kernel(kernels.RQKernel, 3)
    )
    assert re.findall(r"(\S+) ~ Gamma\(concentration=2, rate=(\d)\)", text) == [
        ("kernels.0.lengthscale", "1"),
        ("kernels.1.lengthscale", "2"),
        ("RQ.lengthscale", "3"),
    ]


def test_what_the_formula_leaves_out_is_named():
    gp = example()
    gp.task_kernel, gp.features = kernels.LinearKernel(), nn.Sequential(nn.Linear(2, 2))
    text = described(gp)
    assert f"kernel  covar_module: {FORMULA}\n        task_kernel: Linear(variance=0.693)\n" in text
    assert "other   features: Sequential" in text


def test_the_size_of_the_data():
    for inputs, targets, expected in [
        (torch.zeros(9), torch.zeros(9), "9 points in 1 dimension"),
        (torch.zeros(3, 9, 2), torch.zeros(3, 9), "9 points in 2 dimensions"),
        ((torch.zeros(9, 2), torch.zeros(9, 1)), torch.zeros(9), "9 points in 3 dimensions"),
        (torch.zeros(9, 1, 8, 8), torch.zeros(9), "9 points of shape 1 × 8 × 8"),
        (None, None, "none"),
    ]:
        gp = zoo.Exact(inputs, targets, likelihoods.GaussianLikelihood())
        assert described(gp).endswith(f"data    {expected}")


def test_several_gps_and_a_separate_likelihood():
    text = described({"gp": zoo.Variational(zoo.X[:5]), "likelihood": likelihoods.StudentTLikelihood()})
    assert "5 inducing points\n\n" in text and "StudentT(deg_free=7, noise=0.693)" in text
    assert re.findall("module +(.*)", described(botorch_models.build("list"))) == [
        "models.0 (SingleTaskGP)",
        "models.1 (SingleTaskGP)",
    ]


def test_the_formula_of_a_kernel_that_holds_itself_ends():
    kernel = kernels.ScaleKernel(kernels.RBFKernel())
    kernel._modules["again"] = kernel._modules["base_kernel"] = kernel
    assert "…" in kernel_formula(kernel)


def test_names_stay_text():
    gp = example()
    gp.add_module("\x1b[2J\nnoise", nn.ReLU())
    assert r"other   \x1b[2J\nnoise: ReLU" in described(gp)


def test_errors():
    with pytest.raises(graphser.GraphserError, match="no GP, kernel or likelihood"):
        graphser.describe(nn.Linear(1, 1))
    data = bytearray(graphser.dumps(kernels.RBFKernel()))
    start = 8 + int.from_bytes(data[:8], "little")
    data[start:] = bytes(byte ^ 1 for byte in data[start:])
    with pytest.raises(graphser.FormatError):
        graphser.describe(io.BytesIO(data))


def test_a_plot_shows_the_values():
    gp = example()
    gp.second = kernels.RBFKernel(ard_num_dims=10).initialize(lengthscale=torch.arange(10) + 0.25)
    for source in (gp, graph_of(gp)):
        texts = [each.get_text() for each in graphser.plot(source).figure.artists if isinstance(each, Text)]
        assert {"outputscale=2.14", "lengthscale=0.412", "period=2.38", "noise=0.0103"} <= set(texts)
        assert f"lengthscale={[number + 0.25 for number in range(10)]}" in " ".join(texts)
        assert not any("raw_" in text for text in texts)


def test_a_diff_prints_the_values():
    before, after = example(), example()
    after.likelihood.noise, after.covar_module.outputscale = 0.5, 2.1412
    found = graphser.diff(graph_of(before), after)
    assert sorted(str(found).splitlines()[1:]) == [
        "~ covar_module.outputscale: 2.14 -> 2.141",
        "~ likelihood.noise_covar.noise: 0.0103 -> 0.5",
    ]
    assert set(found.tensors) == {"covar_module.raw_outputscale", "likelihood.noise_covar.raw_noise"}
    assert not graphser.diff(before, example())


def test_a_diff_shows_a_value_that_a_constraint_moved_and_guesses_none():
    def kernel(constraint):
        return kernels.RBFKernel(lengthscale_constraint=constraint)

    found = graphser.diff(kernel(constraints.GreaterThan(1.0)), kernel(constraints.GreaterThan(2.0)))
    assert "~ lengthscale: 1.69 -> 2.69" in str(found)
    assert "~ raw_lengthscale: " in str(graphser.diff(kernel(Doubling()), zoo.nudge(kernel(Doubling()))))


def test_a_repository_lists_formulas_without_torch(tmp_path):
    path = tmp_path / "old.db"
    shutil.copy(Path(__file__).parents[1] / "compat/fixtures/format-1/kernels.sqlite", path)
    with graphser.Repository(path) as repo:
        assert {entry.formula for entry in repo.find()} == {""}
        repo["gp"], repo["net"] = example(), nn.Linear(1, 1)
        repo.add(graph_of(example().covar_module), key="graph")
    code = """
        import sys
        from graphser.cli import main
        assert main(["repo", "list", sys.argv[1]]) == 0
        assert "torch" not in sys.modules
    """
    header, *_, gp, net, graph = run_code(code, path).splitlines()
    column = header.index("formula")
    assert [row[column:] for row in (header, gp, net, graph)] == ["formula", FORMULA, "", FORMULA]


def test_a_terminal_without_the_multiplication_sign(tmp_path, monkeypatch):
    graphser.save(example(), tmp_path / "gp.gser")
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr("sys.stdout", stream)
    assert main(["describe", str(tmp_path / "gp.gser")]) == 0
    stream.seek(0)
    assert r"2.14 \xd7 Matern" in stream.read()
