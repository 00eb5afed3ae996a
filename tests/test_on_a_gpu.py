"""Whole jobs on a real GPU. Tests of single mechanisms lie elsewhere, and also run on a simulated one."""

import copy

import gpytorch
import pytest
import torch
import zoo
from helpers import assert_same, roundtrip, run_code, trusting_roundtrip
from simulated_gpu import needs_cuda
from torch import nn

import graphser

pytestmark = needs_cuda
DEVICE = "cuda"


def convnet():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(144, 2)
    return nn.Sequential(*layers).to(DEVICE)


def images():
    return zoo.data(5, 3, 8, 8).to(DEVICE)


def take_steps(run, count):
    for _ in range(count):
        run["optimizer"].zero_grad()
        with torch.autocast(DEVICE):
            loss = run["model"](images()).square().mean()
        run["scaler"].scale(loss).backward()
        run["scaler"].step(run["optimizer"])
        run["scaler"].update()
    return run


def new_run(**options):
    model = convnet()
    optimizer = torch.optim.Adam(model.parameters(), **options)
    return {"model": model, "optimizer": optimizer, "scaler": torch.amp.GradScaler(DEVICE, init_scale=8.0)}


@pytest.fixture(autouse=True)
def deterministic_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.mark.parametrize("name", sorted(zoo.CASES.keys() - zoo.MAY_REFUSE))
def test_the_zoo_goes_to_the_gpu_and_back(name):
    model, probe = zoo.CASES[name]()
    there = trusting_roundtrip(model, device=DEVICE)
    assert {tensor.device.type for tensor in [*there.parameters(), *there.buffers()]} <= {DEVICE}
    back = trusting_roundtrip(there)
    outputs = []
    for each in (back, model):
        torch.manual_seed(0)
        outputs.append(probe(each))
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}, {"foreach": False}])
def test_a_run_resumes_bit_for_bit_in_a_new_process(options, tmp_path):
    run = take_steps(new_run(**options), 3)
    graphser.Checkpoints(tmp_path / "run").save(run, 3)
    take_steps(run, 3)
    code = f"""
        import torch, graphser
        from test_on_a_gpu import take_steps

        torch.backends.cudnn.deterministic = True
        run = graphser.Checkpoints("run").resume(device={DEVICE!r})
        graphser.save(take_steps(run, 3), "resumed.gser")
        """
    run_code(code, cwd=tmp_path)
    resumed = graphser.load(tmp_path / "resumed.gser", device=DEVICE)
    assert_same(resumed["model"].state_dict(), run["model"].state_dict())
    assert_same(resumed["optimizer"].state_dict(), run["optimizer"].state_dict())


def test_options_apply_on_the_gpu():
    model = convnet().eval()
    x = images()
    folded = roundtrip(model, device=DEVICE, batchnorm="fold", example_inputs=(x,))
    torch.testing.assert_close(folded(x), model(x), rtol=1e-2, atol=1e-3)  # convolutions round to TF32
    half = roundtrip(model, device=DEVICE, dtype=torch.bfloat16)
    assert_same(half.state_dict(), copy.deepcopy(model).bfloat16().state_dict())
    with pytest.warns(UserWarning, match="override"):
        wider = roundtrip(model, device=DEVICE, override={"5": {"out_features": 7}})
    assert wider(x).shape == (5, 7)


def test_a_load_draws_no_random_numbers_of_the_gpu():
    model = convnet()
    before = torch.get_device_module(DEVICE).get_rng_state()
    with pytest.warns(UserWarning, match="override"):
        roundtrip(model, device=DEVICE, override={"5": {"out_features": 7}})
    assert torch.equal(torch.get_device_module(DEVICE).get_rng_state(), before)


def test_the_add_ons_take_a_model_on_the_gpu(tmp_path):
    model = convnet().eval()
    x = images()
    expected = model(x)
    assert graphser.predict(model, x.cpu()).tolist() == expected.tolist()
    assert torch.equal(roundtrip(graphser.trace(model, (x,)), device=DEVICE)(x), expected)

    graphser.save_async(model, tmp_path / "model.gser").result()
    assert not graphser.diff(model, tmp_path / "model.gser")
    other = convnet().eval()
    graphser.load_into(other, tmp_path / "model.gser")
    assert torch.equal(other(x), expected)

    with graphser.Repository(tmp_path / "models.db") as repository:
        repository["net"] = model
        assert torch.equal(repository.load("net", device=DEVICE)(x), expected)


class Regression(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean = gpytorch.means.ConstantMean()
        prior = gpytorch.priors.LogNormalPrior(0.0, 1.0)
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(lengthscale_prior=prior))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def test_a_conditioned_gp_predicts_the_same():
    x = zoo.data(30, 2).to(DEVICE)
    y = x.sum(1).sin()
    gp = Regression(x[:20], y[:20]).to(DEVICE).eval()
    with torch.no_grad():
        gp(x[25:])
        conditioned = gp.get_fantasy_model(x[20:25], y[20:25])
        loaded = roundtrip(conditioned, device=DEVICE, trust=Regression)
        got, want = loaded(x[25:]), conditioned(x[25:])
        assert torch.equal(got.mean, want.mean) and torch.equal(got.variance, want.variance)
    assert_same(zoo.log_priors(loaded), zoo.log_priors(conditioned))
    assert str(graphser.describe(loaded)) == str(graphser.describe(gp)).replace("20 points", "25 points")
