"""The modules for test_lightning.py, and as a script its run on two spawned processes."""

import os
import sys
from unittest import mock

import gpytorch
import lightning
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import graphser
from graphser.lightning import GraphserCheckpoints

X = torch.rand(8, 2, generator=torch.Generator().manual_seed(1))
LOADER = DataLoader(TensorDataset(X, X.sum(1).sin()), batch_size=4)
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Steps:
    def training_step(self, batch, index):
        predicted = self.net(batch[0])[:, 0]
        self.error(predicted, batch[1])
        self.log("error", self.error, on_step=False, on_epoch=True)
        return (predicted - batch[1]).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def network(width):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.Linear(width, 1))


class Regression(Steps, lightning.LightningModule):
    def __init__(self, width=4):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.error = network(width), torchmetrics.MeanAbsoluteError()


class Periodic(gpytorch.models.ExactGP):
    def __init__(self):
        super().__init__(X, X.sum(1).sin(), gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = gpytorch.kernels.PeriodicKernel(
            period_length_prior=gpytorch.priors.GammaPrior(2.0, 3.0)
        )

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


class FitsGP(lightning.LightningModule):
    """Only the GP is made portable. It shares its likelihood with the loss, which is not."""

    def __init__(self):
        super().__init__()
        self.gp = graphser.portable(Periodic())
        self.mll = gpytorch.mlls.ExactMarginalLogLikelihood(self.gp.likelihood, self.gp)
        self.period = self.gp.kernel.raw_period_length

    def training_step(self, batch, index):
        assert self.period is self.gp.kernel.raw_period_length and self.mll.likelihood is self.gp.likelihood
        return -self.mll(self.gp(*self.gp.train_inputs), self.gp.train_targets)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def fit_gp(folder, module, steps, *, set_up_first=False, **options):
    callbacks = [GraphserCheckpoints(), ModelCheckpoint(folder, save_last=True)]
    trainer = lightning.Trainer(callbacks=callbacks, max_steps=steps, **QUIET, **options)
    if set_up_first:
        callbacks[0].setup(trainer, module, "fit")
    trainer.fit(module, LOADER)
    return trainer


if __name__ == "__main__":
    from lightning_models import FitsGP as Importable

    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    with mock.patch("lightning.fabric.plugins.io.torch_io._atomic_save", side_effect=AssertionError):
        trainer = fit_gp("forked", Importable(), 2, set_up_first=True, strategy="ddp_fork", devices=2)
        trainer.save_checkpoint("weights_from_parent.ckpt", weights_only=True)
    module = Importable()
    fit_gp("spawned", module, 2, strategy="ddp_spawn", devices=2).save_checkpoint("from_parent.ckpt")
    graphser.save(module, "returned.gser")
