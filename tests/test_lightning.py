"""Lightning trains, checkpoints and resumes through graphser files."""

import copy
import json
import os
import pickle
import threading
import types

import lightning
import lightning_models
import pytest
import pytorch_lightning
import torch
import torchmetrics
from helpers import assert_same, python, roundtrip
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning_models import LOADER, QUIET, FitsGP, Regression, Steps, X, fit_gp, network

import graphser
from graphser.lightning import GraphserCheckpoints

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
TRUST = ["lightning_models", "torchmetrics", __name__]


@pytest.fixture(autouse=True)
def no_pickle(monkeypatch):
    for name in ("save", "load"):
        monkeypatch.setattr(torch, name, lambda *args, **kwargs: pytest.fail("torch was asked to pickle"))


def fit(folder, epochs, module=None, *, resume=None, ours=None, more=(), plugins=None, **options):
    module = module or Regression()
    callbacks = [ours or GraphserCheckpoints(), ModelCheckpoint(folder, save_last=True, **options), *more]
    trainer = lightning.Trainer(callbacks=callbacks, max_epochs=epochs, plugins=plugins, **QUIET)
    trainer.fit(module, LOADER, ckpt_path=resume)
    return module


def model_in(path, **options):
    return graphser.load(path, only="model", trust=TRUST, **options)


def assert_same_weights(got, want):
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_model_is_rebuilt_from_a_checkpoint_alone(tmp_path, weights_only):
    module = fit(tmp_path / "new", 2, Regression(6), save_weights_only=weights_only)
    assert sorted(os.listdir(tmp_path / "new")) == ["epoch=1-step=4.ckpt", "last.ckpt"]
    checkpoint = graphser.load(tmp_path / "new" / "last.ckpt", trust=TRUST)
    assert ("optimizer_states" in checkpoint) != weights_only
    loaded = checkpoint["model"]
    assert_same(loaded.net, module.net)
    assert (type(loaded), loaded.hparams.width, loaded._trainer) == (Regression, 6, None)
    assert checkpoint["state_dict"]["net.0.weight"].data_ptr() == loaded.net[0].weight.data_ptr()
    assert module.trainer is not None


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, asynchronous):
    fit(tmp_path / "a", 2, plugins=[AsyncCheckpointIO()] if asynchronous else None)
    assert sorted(os.listdir(tmp_path / "a")) == ["epoch=1-step=4.ckpt", "last.ckpt"]
    resumed = Regression()
    resumed.net[0].weight.data.zero_()
    fit(tmp_path / "a", 3, resumed, resume="last")
    assert_same_weights(resumed, fit(tmp_path / "b", 3))


def test_a_checkpoint_without_the_model_resumes(tmp_path):
    """As one that was converted from torch.save's."""
    module = fit(tmp_path, 1)
    checkpoint = graphser.load(tmp_path / "last.ckpt", trust=TRUST)
    del checkpoint["model"]
    graphser.save(checkpoint, tmp_path / "converted.ckpt")
    assert_same_weights(fit(tmp_path / "on", 1, resume=tmp_path / "converted.ckpt"), module)


def test_a_loaded_module_trains_on_with_options(tmp_path):
    module = fit(tmp_path / "a", 1)
    tuned = fit(tmp_path / "b", 1, model_in(tmp_path / "a" / "last.ckpt", freeze="net.0"))
    assert torch.equal(tuned.net[0].weight, module.net[0].weight)
    assert not torch.equal(tuned.net[2].weight, module.net[2].weight)
    assert (roundtrip(module, trust=TRUST, dtype=torch.float64).dtype, module.dtype) == (
        torch.float64,
        torch.float32,
    )


def test_the_model_has_the_averaged_weights_of_the_state_dict(tmp_path):
    pytest.importorskip("lightning", minversion="2.6")
    fit(tmp_path, 2, more=[lightning.pytorch.callbacks.WeightAveraging()])
    checkpoint = graphser.load(tmp_path / "last.ckpt", trust=TRUST)
    weight = checkpoint["model"].net[0].weight
    assert torch.equal(weight, checkpoint["state_dict"]["net.0.weight"]) and weight.requires_grad
    assert not torch.equal(weight, checkpoint["current_model_state"]["net.0.weight"])


def test_checkpoints_at_a_url():
    module = fit("memory://lightning", 2)
    assert_same_weights(model_in("memory://lightning/last.ckpt"), module)
    assert_same_weights(fit("memory://other", 2, resume="memory://lightning/last.ckpt"), module)
    with pytest.raises(graphser.FormatError, match="does not exist"):
        graphser.inspect("memory://lightning/epoch=0-step=2.ckpt")


class Note:
    pass


class Particular(Regression):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = Note()


def test_skip_and_trust(tmp_path):
    with pytest.raises(graphser.SaveError, match="model.lock"):
        fit(tmp_path, 1, Particular())
    fit(tmp_path, 1, Particular(), ours=GraphserCheckpoints(skip="model.lock"))
    with pytest.raises(graphser.UntrustedError, match="Note"):
        fit(tmp_path, 2, Particular(), resume="last")
    ours = GraphserCheckpoints(skip=["model.lock"], trust=Note)
    assert fit(tmp_path, 2, Particular(), resume="last", ours=ours).trainer.global_step == 4


class LocksLater(Regression):
    def __init__(self, hook):
        super().__init__()
        self.hook = hook

    def on_train_start(self):
        if self.hook == "on_train_start":
            self.lock = threading.Lock()

    def on_train_batch_start(self, batch, index):
        self.lock = threading.Lock()


def test_an_unsavable_attribute_stops_each_run_before_its_first_step(tmp_path):
    ours = GraphserCheckpoints()
    fit(tmp_path / "first", 1, ours=ours)
    for module in (Particular(), LocksLater("on_train_start")):
        with pytest.raises(graphser.SaveError, match="model.lock"):
            fit(tmp_path / "second", 1, module, ours=ours)
        assert module.trainer.global_step == 0


def test_the_check_only_warns_if_the_run_may_yet_succeed(tmp_path):
    with pytest.warns(UserWarning, match="matches no attribute"):
        fit(tmp_path, 1, LocksLater("on_train_batch_start"), ours=GraphserCheckpoints(skip="model.lock"))
    assert (tmp_path / "last.ckpt").exists()
    callbacks = [GraphserCheckpoints()]
    trainer = lightning.Trainer(callbacks=callbacks, enable_checkpointing=False, max_epochs=2, **QUIET)
    with pytest.warns(UserWarning, match="model.lock") as caught:
        trainer.fit(Particular(), LOADER)
    assert sum("model.lock" in str(warning.message) for warning in caught) == 1
    assert trainer.global_step == 4


def test_a_skip_that_is_no_name_is_refused():
    with pytest.raises(TypeError, match="skip takes") as caught:
        GraphserCheckpoints(skip=5)
    assert isinstance(caught.value, graphser.GraphserError)


class WithData(Regression):
    def __init__(self, width: int = 4):
        super().__init__(width)

    def train_dataloader(self):
        return LOADER


@pytest.mark.filterwarnings("ignore:LightningCLI's args")
@pytest.mark.parametrize("checkpoint", ["last", "file://runs/last.ckpt"])
def test_lightning_cli_resumes(tmp_path, monkeypatch, checkpoint):
    pytest.importorskip("jsonargparse")
    monkeypatch.chdir(tmp_path)
    callbacks = [
        {"class_path": "graphser.lightning.GraphserCheckpoints"},
        {"class_path": "ModelCheckpoint", "init_args": {"dirpath": "runs", "save_last": True}},
    ]
    config = {"model": {"width": 3}, "trainer": {"callbacks": callbacks, **QUIET}}
    (tmp_path / "run.yaml").write_text(json.dumps(config))

    def run(*flags):
        args = ["fit", "--config=run.yaml", *flags]
        return LightningCLI(WithData, args=args, seed_everything_default=False, save_config_callback=None)

    run("--trainer.max_epochs=1")
    resumed = run("--trainer.max_epochs=2", f"--ckpt_path={checkpoint}")
    assert resumed.trainer.ckpt_path.endswith("last.ckpt")
    assert_same_weights(resumed.model, fit(tmp_path / "unbroken", 2, Regression(3)))


def test_other_files_and_strategies_are_refused(tmp_path):
    (tmp_path / "old.ckpt").write_bytes(pickle.dumps({}))
    with pytest.raises(graphser.FormatError, match="never unpickles"):
        fit(tmp_path / "a", 1, resume=tmp_path / "old.ckpt")
    graphser.save(Regression(), tmp_path / "model.gser")
    with pytest.raises(graphser.GraphserError, match="not a Lightning checkpoint"):
        fit(tmp_path / "a", 1, resume=tmp_path / "model.gser")
    with pytest.raises(graphser.GraphserError, match="graphser.distributed.save"):
        GraphserCheckpoints().setup(types.SimpleNamespace(strategy=ModelParallelStrategy()), None, "fit")


class OfTheOtherPackage(Steps, pytorch_lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.error = network(width), torchmetrics.MeanAbsoluteError()


def test_pytorch_lightning(tmp_path):
    module = OfTheOtherPackage(3)
    trainer = pytorch_lightning.Trainer(
        callbacks=[GraphserCheckpoints()], default_root_dir=tmp_path, max_epochs=1, **QUIET
    )
    trainer.fit(module, LOADER)
    assert_same(model_in(trainer.checkpoint_callback.best_model_path).net, module.net)


def test_a_module_set_up_by_fabric():
    module = Regression()
    assert_same_weights(roundtrip(lightning.Fabric(accelerator="cpu").setup(module), trust=TRUST), module)


@pytest.mark.parametrize("duplicate", [lambda m: roundtrip(m, trust=TRUST), copy.deepcopy])
def test_a_metric_goes_on_counting(duplicate):
    metric = graphser.portable(torchmetrics.MeanMetric())
    metric.update(1.0)
    twin = duplicate(metric)
    twin.update(3.0)
    assert (twin.compute(), twin.update_count, metric.compute()) == (2, 2, 1)


def test_ddp_spawn_trains_a_portable_gp_on_two_processes(tmp_path):
    python(lightning_models.__file__, cwd=tmp_path, timeout=900)
    alone = FitsGP()
    fit_gp(tmp_path / "alone", alone, 2)
    assert alone.period != 0
    returned = graphser.load(tmp_path / "returned.gser", trust=TRUST)
    for module in (
        returned,
        model_in(tmp_path / "spawned" / "last.ckpt"),
        model_in(tmp_path / "from_parent.ckpt"),
        model_in(tmp_path / "weights_from_parent.ckpt"),
    ):
        torch.testing.assert_close(module.state_dict(), alone.state_dict())
        torch.testing.assert_close(module.gp.eval()(X + 1).mean, alone.gp.eval()(X + 1).mean)
