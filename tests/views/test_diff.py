import copy
import io

import gpytorch
import numpy as np
import pytest
import torch
import zoo
from torch import nn

import graphser
from graphser.cli import main


@pytest.mark.parametrize(
    "name", ["parametrized", "lambda_and_hook_made_by_constructor", "variational_gp_with_a_cycle", "lstm"]
)
def test_a_model_equals_its_file(name):
    model, _ = zoo.CASES[name]()
    found = graphser.diff(model, io.BytesIO(graphser.dumps(model)))
    assert not found, found


def test_recording_is_no_difference():
    with graphser.GraphManager():
        recorded = zoo.trained_resnet()
    torch.manual_seed(0)
    assert not graphser.diff(recorded, zoo.trained_resnet())


def test_the_figures_agree_with_numpy():
    a = zoo.trained_resnet()
    b = copy.deepcopy(a)
    b.fc.weight.data[:2] += torch.randn(2, 8)
    x, y = (model.fc.weight.detach().double().numpy() for model in (a, b))
    found = graphser.diff(a, b)
    assert list(found.tensors) == ["fc.weight"] and not found.changed
    change = found.tensors["fc.weight"]
    assert (change.count, change.max_abs) == (16, np.abs(y - x).max())
    assert change.relative == pytest.approx(np.linalg.norm(y - x) / np.linalg.norm(x))


def test_edits_are_listed():
    a = zoo.trained_resnet()
    torch.manual_seed(0)
    b, _ = zoo.resnet_edited_after_construction()
    found = graphser.diff(a, b)
    assert set(found.added) == dict(b.named_modules()).keys() - dict(a.named_modules()).keys()
    assert graphser.diff(b, a).removed == found.added
    assert found.changed["body.0.bn1.eps"][:2] == ("1e-05", "0.1")
    assert {"fc", "class_names", "body.0.conv1.weight.requires_grad"} <= found.changed.keys()
    assert set(found.tensors) == a.state_dict().keys() - b.state_dict().keys()


def test_what_the_values_alone_do_not_show():
    a = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
    a[1].weight.data.copy_(a[0].weight)
    tied = copy.deepcopy(a)
    tied[1].weight = tied[0].weight
    assert graphser.diff(a, tied).changed["1.weight (role)"].new == "tied to @0.weight"
    assert "2._forward_pre_hooks" in graphser.diff(a, graphser.rebuild(a, batchnorm="predict")).changed
    assert "float64" in graphser.diff(a, copy.deepcopy(a).double()).tensors["0.bias"].new
    a.names, tied.names = ["x"] * 50, ["x"] * 49 + ["y"]
    assert graphser.diff(a, tied).changed["names.49"][:2] == ("'x'", "'y'")


def test_nan_and_large_integers():
    a = {"nan": torch.tensor([float("nan")]), "big": torch.tensor([2**60]), "step": 1}
    found = graphser.diff(a, a | {"big": a["big"] + 1, "step": 2})
    assert (list(found.tensors), list(found.changed)) == (["big"], ["step"])


def test_training_data_is_compared():
    a, b = (zoo.Exact(zoo.X, y, gpytorch.likelihoods.GaussianLikelihood()) for y in (zoo.Y, zoo.Y + 1))
    assert graphser.diff(a, b).tensors["_train_targets"].max_abs == pytest.approx(1)


def test_the_status_is_that_of_diff(tmp_path, capsys):
    a, b = str(tmp_path / "a.gser"), str(tmp_path / "b.gser")
    graphser.save(nn.Sequential(nn.Dropout(0.1)), a)
    graphser.save(nn.Sequential(nn.Dropout(0.2)), b, metadata={"\x1b[2J": 1})
    assert (main(["diff", a, a]), capsys.readouterr().out) == (0, "")
    assert main(["diff", a, b]) == 1
    out = capsys.readouterr().out
    assert "~ 0.p: 0.1 -> 0.2" in out and "(metadata)" in out and "\x1b" not in out
    assert main(["diff", a, str(tmp_path / "missing.gser")]) == 2


def test_every_tensor_of_a_state_dict_or_a_tuple_is_listed():
    a, b = nn.Linear(2, 2), nn.Linear(2, 2)
    found = graphser.diff({"model": a.state_dict()}, {"model": b.state_dict()})
    assert list(found.tensors) == ["model.weight", "model.bias"] and not found.changed
    b = copy.deepcopy(a)
    a.pair, b.pair = (torch.zeros(1), torch.zeros(1)), (torch.ones(1), 2 * torch.ones(1))
    assert sorted(change.max_abs for change in graphser.diff(a, b).tensors.values()) == [1, 2]
