import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import zoo
from gpytorch import constraints as C
from gpytorch import kernels as K
from gpytorch import likelihoods as L
from gpytorch import priors as P
from torch import nn

import graphser

key_for = graphser.Repository.key_for


class Powered(K.Kernel):
    has_lengthscale = True

    def __init__(self, power=1.0, signed=False, **kwargs):
        super().__init__(**kwargs)
        self.exponent, self._signed = power, signed
        self.calls = 0

    def forward(self, x1, x2, **params):
        self.calls += 1
        self.last = x1
        return (
            -(self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, **params) ** self.exponent)
        ).exp()


def with_prior(prior):
    return K.RBFKernel(lengthscale_prior=prior)


def tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return model


def test_a_key_is_readable():
    assert re.fullmatch(
        r"\(Polynomial\*RBF\)\+Scale\(Linear\)@[0-9a-f]{8}", key_for(zoo.KERNELS["composite"]())
    )
    assert key_for(zoo.Exact(zoo.X, zoo.Y, L.GaussianLikelihood())).startswith("Exact(Scale(RBF))@")
    assert key_for({"net": zoo.mlp(), "epoch": 3}).startswith("[Sequential]@")
    assert len(key_for(K.AdditiveKernel(*(K.RBFKernel() for _ in range(99))))) < 120


def test_every_difference_in_structure_gives_another_key():
    models = [
        K.RBFKernel(),
        K.RBFKernel(ard_num_dims=2),
        K.RBFKernel(active_dims=[0]),
        K.RBFKernel(active_dims=[1]),
        K.RBFKernel(batch_shape=torch.Size([2])),
        *(K.MaternKernel(nu) for nu in (0.5, 1.5, 2.5)),
        *(K.PolynomialKernel(power) for power in (2, 3)),
        *(K.PiecewisePolynomialKernel(q) for q in (1, 2)),
        *(K.RFFKernel(samples) for samples in (4, 8)),
        K.RBFKernel() + K.LinearKernel(),
        K.RBFKernel() * K.LinearKernel(),
        K.RBFKernel() + K.LinearKernel() + K.LinearKernel(),
        *(with_prior(P.GammaPrior(2.0, rate)) for rate in (3.0, 4.0)),
        *(with_prior(P.LogNormalPrior(0.0, scale)) for scale in (1.0, 2.0)),
        *(with_prior(P.UniformPrior(0.0, high)) for high in (1.0, 2.0)),
        *(with_prior(P.HalfCauchyPrior(scale)) for scale in (1.0, 2.0)),
        *(with_prior(P.HorseshoePrior(scale)) for scale in (1.0, 2.0)),
        *(with_prior(P.SmoothedBoxPrior(0.1, high)) for high in (1.0, 2.0)),
        *(with_prior(P.MultivariateNormalPrior(torch.zeros(1), v * torch.eye(1))) for v in (1.0, 2.0)),
        *(with_prior(P.NormalPrior(0.0, 1.0, transform=f)) for f in (None, torch.log, torch.sqrt)),
        K.PeriodicKernel(lengthscale_prior=P.GammaPrior(2.0, 3.0)),
        K.PeriodicKernel(period_length_prior=P.GammaPrior(2.0, 3.0)),
        *(K.RBFKernel(lengthscale_constraint=C.Interval(0.1, high)) for high in (2.0, 3.0)),
        K.RBFKernel(lengthscale_constraint=C.Positive(torch.exp, torch.log)),
        *(Powered(), Powered(2.0), Powered(signed=True), Powered(active_dims=[0])),
        *(nn.Linear(2, 3), nn.Linear(3, 2), nn.Linear(2, 3, bias=False)),
        *(nn.Conv1d(1, 1, 3), nn.Conv1d(1, 1, 3, stride=2), nn.Dropout(0.1), nn.Dropout(0.2)),
        *(nn.BatchNorm1d(2), nn.BatchNorm1d(2, momentum=None), nn.BatchNorm1d(2, eps=1e-3)),
        *(nn.RNN(2, 2), nn.RNN(2, 2, nonlinearity="relu"), nn.RNN(2, 2, batch_first=True)),
        *(nn.TransformerEncoderLayer(4, 2, 4, activation=name) for name in ("relu", "gelu")),
        *(nn.Sequential(nn.ReLU(), nn.Tanh()), nn.Sequential(nn.Tanh(), nn.ReLU())),
        *(tied(), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))),
        *(zoo.Configured(zoo.Config(4, pool)) for pool in zoo.Pool),
        *(zoo.Scaled(3, gain) for gain in (1.0, 2.0)),
    ]
    keys = [key_for(model) for model in models]
    assert [key for key in keys if keys.count(key) > 1] == []


def test_order_and_brackets_of_sums_and_products_do_not_count():
    a, b, c = K.RBFKernel(), K.MaternKernel(0.5), K.MaternKernel(1.5)
    assert key_for(a + b + c) == key_for(c + (b + a)) == key_for(K.AdditiveKernel(b, K.AdditiveKernel(c, a)))
    assert key_for(K.ScaleKernel(a * b) + c) == key_for(c + K.ScaleKernel(b * a))
    assert key_for(a * b + c) != key_for(a * c + b)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        name
        for name in zoo.CASES
        if not name.startswith(("lazy", "transformers", "pyro", "botorch", "static"))
    ],
)
def test_use_training_and_mode_do_not_count(name):
    model, probe = zoo.CASES[name]()
    key = key_for(model)
    probe(model)
    zoo.nudge(model).train(not model.training).requires_grad_(False)
    assert key_for(model) == key
    assert key_for(model.double()) == key


def test_what_a_users_kernel_keeps_from_forward_does_not_count():
    kernel = Powered()
    kernel(zoo.X).to_dense()
    assert kernel.calls == 1
    assert key_for(kernel) == key_for(Powered())


def test_training_data_does_not_count():
    keys = {key_for(zoo.Exact(x, y, L.GaussianLikelihood())) for x, y in [(zoo.X, zoo.Y), (None, None)]}
    assert len(keys) == 1


@pytest.mark.parametrize("name", zoo.KERNELS)
def test_recording_copying_and_loading_do_not_count(name):
    with graphser.GraphManager():
        recorded = zoo.KERNELS[name]()
    others = [recorded, copy.deepcopy(recorded), graphser.loads(graphser.dumps(recorded))]
    assert {key_for(other) for other in others} == {key_for(zoo.KERNELS[name]())}


def test_an_attribute_that_a_later_library_adds_does_not_count():
    kernel = copy.deepcopy(zoo.KERNELS["matern_ard_priors"]())  # all constraints share one Softplus
    key = key_for(kernel)
    for module in kernel.modules():
        module.fast_path = True
    assert key_for(kernel) == key


def test_keys_are_the_same_in_every_process_and_release():
    """These are also the keys under GPyTorch 1.9.1. Changing them would orphan users' entries."""
    script = "import graphser, zoo; print(*(graphser.Repository.key_for(zoo.KERNELS[n]()) for n in NAMES))"
    names = ["composite", "matern_ard_priors", "periodic_active_dims"]
    command = [sys.executable, "-c", script.replace("NAMES", repr(names))]
    printed = subprocess.run(
        command, cwd=Path(zoo.__file__).parent, capture_output=True, text=True, check=True
    )
    assert printed.stdout.split() == [
        "(Polynomial*RBF)+Scale(Linear)@86977e77",
        "Scale(Matern)@93c0b643",
        "Periodic@0418ca44",
    ]


def test_a_key_needs_a_model():
    with pytest.raises(graphser.GraphserError, match="not a str"):
        key_for("RBF")


def test_a_networks_wiring_counts():
    def key(join, order):
        net = graphser.Network()
        x = net.input("x")
        values = [x, net.add("fc", torch.nn.Linear(2, 2), x)]
        net.output(net.add("join", join, values[::order]))
        return graphser.Repository.key_for(net)

    assert key(torch.cat, 1) == key(torch.cat, 1)
    assert len({key(torch.cat, 1), key(torch.cat, -1), key(torch.stack, 1)}) == 3
