"""Restore options keep a checkpoint's optimizers true."""

import pytest
import resuming
import torch
import zoo
from torch import nn, optim

import graphser

X = zoo.data(6, 3)


def net():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))


def momentum(parameters):
    return optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1)


def adagrad_rmsprop(parameters):
    from pyro.optim.adagrad_rmsprop import AdagradRMSProp

    return AdagradRMSProp(parameters)


def lbfgs(parameters):
    return optim.LBFGS(parameters, lr=0.01, max_iter=2)


MAKERS = [momentum, optim.AdamW, optim.Adagrad, lbfgs, adagrad_rmsprop]


def train(run):
    """Take two steps, and name the parameters that moved."""
    model, optimizer = run["model"], run["optimizer"]
    before = {name: p.detach().clone() for name, p in model.named_parameters()}

    def closure():
        optimizer.zero_grad(set_to_none=False)
        loss = (model(X.to(model[0].weight.dtype)) - 1).square().mean()
        loss.backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
        if "scheduler" in run:
            run["scheduler"].step()
    return {name for name, p in model.named_parameters() if not p.equal(before[name])}


def reloaded(model, optimizer, **options):
    run = {"model": model, "optimizer": optimizer}
    if "lr" in optimizer.defaults:
        run["scheduler"] = optim.lr_scheduler.LambdaLR(optimizer, resuming.decay)
    train(run)
    return graphser.loads(graphser.dumps(run), trust=[resuming.decay], **options)


def groups(run, key="optimizer"):
    models = nn.ModuleDict({name: each for name, each in run.items() if isinstance(each, nn.Module)})
    names = {p: name.removeprefix("model.") for name, p in models.named_parameters()}
    assert set(run[key].state) <= set(names)
    return [[names[p] for p in group["params"]] for group in run[key].param_groups]


@pytest.mark.parametrize("make", MAKERS)
def test_a_frozen_parameter_stays_still(make):
    model = net()
    run = reloaded(model, make(model.parameters()), freeze=True, unlock="model.3")
    assert train(run) == {"3.weight", "3.bias"}


@pytest.mark.parametrize("make", MAKERS)
def test_an_unlocked_parameter_joins_the_group(make):
    model = net()
    model[0].requires_grad_(False)
    run = reloaded(model, make(p for p in model.parameters() if p.requires_grad), unlock=True)
    assert groups(run) == [["1.weight", "1.bias", "3.weight", "3.bias", "0.weight", "0.bias"]]
    assert "0.weight" in train(run)


def test_it_joins_its_own_kind_under_its_name():
    model = net()
    model[0].requires_grad_(False)
    kinds = [
        {"params": [("3.bias", model[3].bias)], "weight_decay": 0},
        {"params": [("3.weight", model[3].weight)]},
    ]
    run = reloaded(model, optim.AdamW(kinds), unlock=True)
    assert groups(run) == [["3.bias", "0.bias"], ["3.weight", "0.weight"]]
    assert [group["param_names"] for group in run["optimizer"].param_groups] == groups(run)


def test_one_that_was_left_out_on_purpose_joins_only_by_name():
    model = net()
    assert groups(reloaded(model, momentum(model[3].parameters()), unlock=True)) == [["3.weight", "3.bias"]]
    run = reloaded(model, momentum(model[3].parameters()), unlock="model.0.weight")
    assert train(run) == {"0.weight", "3.weight", "3.bias"}


def test_each_model_keeps_to_its_own_optimizer():
    run = {"g": net(), "d": net()}
    for key in "gd":
        run[key][0].weight.requires_grad_(False)
        run[f"{key}_optimizer"] = momentum([run[key][3].weight if key == "g" else run[key][3].bias])
    run = graphser.rebuild(run, unlock=True)
    assert groups(run, "g_optimizer") == [["g.3.weight", "g.0.weight"]]
    assert groups(run, "d_optimizer") == [["d.3.bias", "d.0.weight"]]


def test_a_parameter_that_no_optimizer_can_take_is_reported():
    model = net()
    model[0].requires_grad_(False)
    with pytest.warns(UserWarning, match="can take model.0.bias"):
        run = reloaded(model, optim.Muon([model[3].weight]), unlock=True)
    assert train(run) == {"0.weight", "3.weight"}


@pytest.mark.parametrize("make", MAKERS)
def test_a_removed_parameter_leaves(make):
    model = net()
    run = reloaded(model, make(model.named_parameters()), batchnorm="remove")
    assert groups(run) == [run["optimizer"].param_groups[0]["param_names"]]
    assert train(run) == {"0.weight", "0.bias", "3.weight", "3.bias"} == set(groups(run)[0])


@pytest.mark.parametrize("make", MAKERS)
def test_a_reshaped_parameter_starts_afresh_in_its_place(make):
    model = net()
    with pytest.warns(UserWarning, match="newly initialised"):
        run = reloaded(model, make(model.parameters()), override={"model.3": {"out_features": 5}})
    assert groups(run) == [[name for name, _ in model.named_parameters()]]
    if make is optim.AdamW:
        assert [p in run["optimizer"].state for p in run["model"].parameters()] == [True] * 4 + [False] * 2
    assert {"0.weight", "3.weight", "3.bias"} <= train(run)


def test_a_parameter_that_an_override_adds_joins():
    model = nn.Sequential(nn.Linear(3, 2, bias=False))
    with pytest.warns(UserWarning, match="newly initialised"):
        run = reloaded(model, momentum(model.parameters()), override={"model.0": {"bias": True}})
    assert train(run) == {"0.weight", "0.bias"}


def test_folding_leaves_exactly_the_models_parameters():
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4))
    run = reloaded(model, optim.Adam(model.parameters()), batchnorm="fold", example_inputs=(X,))
    assert groups(run) == [["0.weight", "0.bias"]]
    assert train(run) == {"0.weight", "0.bias"}


def test_a_wrapper_keeps_sharing_its_groups_with_the_optimizer_inside():
    class Wrapper(optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.base = optim.Adam(self.param_groups)
            self.param_groups = self.base.param_groups

        def step(self, closure):
            return self.base.step(closure)

    model = net()
    model[0].requires_grad_(False)
    run = graphser.rebuild(
        {"model": model, "optimizer": Wrapper(model[3].parameters())}, unlock="model.0.weight"
    )
    assert run["optimizer"].param_groups is run["optimizer"].base.param_groups
    assert train(run) == {"0.weight", "3.weight", "3.bias"}


def test_an_optimizer_cannot_be_overridden():
    model = net()
    with pytest.raises(graphser.RestoreError, match="param_groups"):
        reloaded(model, momentum(model.parameters()), override={"optimizer": {"lr": 1}})


@pytest.mark.parametrize("cls", [optim.Adam, optim.NAdam, optim.ASGD])
def test_state_follows_dtype_but_counts_and_rates_do_not(cls):
    model = net()
    run = reloaded(model, cls(model.parameters(), lr=torch.tensor(0.01)), dtype=torch.bfloat16)
    for state in run["optimizer"].state.values():
        assert {(v.ndim > 0, v.dtype) for v in state.values()} == {
            (True, torch.bfloat16),
            (False, torch.float32),
        }
    assert run["optimizer"].param_groups[0]["lr"].dtype == run["scheduler"].base_lrs[0].dtype == torch.float32
    assert "3.weight" in train(run)


@pytest.mark.parametrize("fused, device", [(False, "cpu"), (True, "meta")])
def test_state_follows_the_device(fused, device):
    model = net()
    run = reloaded(model, optim.Adam(model.parameters(), fused=fused), device="meta")
    state = run["optimizer"].state[run["model"][0].weight]
    assert (state["exp_avg"].device.type, state["step"].device.type) == ("meta", device)


def test_a_scaler_keeps_its_scale_under_dtype():
    run = resuming.start("GradScaler")
    resuming.train(run, 4)
    assert graphser.rebuild(run, dtype=torch.float16)["scaler"].state_dict() == run["scaler"].state_dict()


def test_a_dense_model_goes_on_training():
    model = nn.Sequential(nn.Conv1d(1, 2, 3), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(4, 2))
    optimizer, x = optim.Adam(model.parameters()), zoo.data(2, 1, 6)
    model(x).sum().backward()
    optimizer.step()
    run = graphser.rebuild({"model": model, "optimizer": optimizer}, dense=True, example_inputs=(x,))
    before = {name: p.detach().clone() for name, p in run["model"].named_parameters()}
    assert sorted(groups(run)[0]) == sorted(before)
    run["model"](zoo.data(2, 1, 9)).sum().backward()
    run["optimizer"].step()
    assert not any(p.equal(before[name]) for name, p in run["model"].named_parameters())
