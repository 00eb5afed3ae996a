"""Trains a batch-norm net and a GP, saves both, and reloads and fine-tunes them in a new process."""

import subprocess
import sys
import tempfile
from pathlib import Path

import gpytorch
import torch
from torch import nn

import graphser


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.ReLU())
        self.head = nn.Linear(width, 2)

    def forward(self, x):
        return self.head(self.body(x))


class GP(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        prior = gpytorch.priors.GammaPrior(8.0, 8.0)  # pickle fails on this kernel
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.PeriodicKernel(period_length_prior=prior))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


torch.manual_seed(0)
POINTS = torch.randn(256, 2)
TIMES, FUTURE = torch.linspace(0, 3, 40), torch.linspace(3, 4, 10)


def train(model, loss, steps=100):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    model.train()
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    model.eval()


def classify(net, labels):
    train(net, lambda: nn.functional.cross_entropy(net(POINTS), labels.long()))
    return (net(POINTS).argmax(1) == labels).float().mean().item()


def check(claim, holds):
    print(f"  {claim}: {'yes' if holds else 'NO'}")
    if not holds:
        sys.exit(1)


def train_and_save(folder):
    net = Net(32)
    accuracy = classify(net, POINTS.norm(dim=1) < 1)
    graphser.save(net, folder / "net.gser", metadata={"accuracy": round(accuracy, 3)})

    gp = GP(TIMES, torch.sin(2 * torch.pi * TIMES) + 0.1 * torch.randn(40))
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(gp.likelihood, gp)
    train(gp, lambda: -likelihood(gp(TIMES), gp.train_targets))
    graphser.save(gp, folder / "gp.gser")

    with torch.no_grad():
        outputs = {"net": net(POINTS), "mean": gp(FUTURE).mean, "variance": gp(FUTURE).variance}
    graphser.save(outputs, folder / "outputs.gser")


def load_and_tune(folder):
    expected = graphser.load(folder / "outputs.gser")
    net = graphser.load(folder / "net.gser", trust=[Net], freeze=True, unlock="head")
    gp = graphser.load(folder / "gp.gser", trust=[GP])
    print("\nLoaded in a new process, bit for bit:")
    with torch.no_grad():
        check("the net's outputs are equal", torch.equal(net(POINTS), expected["net"]))
        check("the GP's mean is equal", torch.equal(gp(FUTURE).mean, expected["mean"]))
        check("the GP's variance is equal", torch.equal(gp(FUTURE).variance, expected["variance"]))

    before = {name: value.clone() for name, value in net.state_dict().items()}
    accuracy = classify(net, POINTS[:, 0] > POINTS[:, 1])
    moved = [name for name, value in net.state_dict().items() if not torch.equal(value, before[name])]
    print(f"\nFine-tuned on a new task with freeze=True, unlock='head', to an accuracy of {accuracy:.0%}:")
    check("the body and its batch-norm statistics stayed equal", not any("body" in name for name in moved))
    check("the head moved", moved == ["head.weight", "head.bias"])


if __name__ == "__main__":
    if sys.argv[1:]:
        load_and_tune(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as name:
            train_and_save(Path(name))
            for file in ("net.gser", "gp.gser"):
                print(f"\n$ graphser inspect {file}", flush=True)
                subprocess.run([sys.executable, "-m", "graphser", "inspect", file], cwd=name, check=True)
            sys.exit(subprocess.run([sys.executable, __file__, name]).returncode)
