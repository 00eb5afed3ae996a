"""After each option, training moves exactly the right parameters and statistics."""

import copy

import gpytorch
import numpy as np
import pytest
import torch
import zoo
from helpers import assert_same, roundtrip
from torch import nn

import graphser

X = zoo.data(6, 3, 8, 8)
KEYS = set(zoo.trained_resnet().state_dict())
STATISTICS = {key for key in KEYS if "running" in key or "num_batches" in key}
NORMS = {key for key in KEYS if ".bn" in key}
HEAD = {"fc.weight", "fc.bias"}


def under(*prefixes):
    return {key for key in KEYS if key.startswith(prefixes)}


def load(model=None, **options):
    return roundtrip(model or zoo.trained_resnet(), trust=["zoo"], **options)


def moved_by_training(model):
    before = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    model.train()
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(X).square().mean()
        if loss.requires_grad:
            loss.backward()
        optimizer.step()
    return {key for key, value in model.state_dict().items() if not torch.equal(value, before[key])}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, KEYS),
        ({"freeze": True}, set()),
        ({"freeze": False, "unlock": False}, KEYS),
        ({"freeze": "body"}, HEAD),
        ({"freeze": ["body.0", "fc.bias"]}, under("body.1", "fc.weight")),
        ({"freeze": "*.conv?"}, {key for key in KEYS if "conv" not in key}),
        ({"freeze": "body.0.bn1.bias"}, KEYS - {"body.0.bn1.bias"}),
        ({"freeze": 0}, KEYS),
        ({"freeze": 1}, KEYS - under("body.0.conv1")),
        ({"freeze": 2}, KEYS - under("body.0.conv1", "body.0.bn1")),
        ({"freeze": True, "unlock": "fc"}, HEAD),
        ({"freeze": "*", "unlock": ["fc", "body.1.bn2"]}, HEAD | under("body.1.bn2")),
        ({"freeze": "body.0", "unlock": True}, KEYS - under("body.0")),
        ({"freeze": ["body", "body.1.skip"], "unlock": "body.1"}, HEAD | under("body.1.bn", "body.1.conv")),
        ({"batchnorm": "predict"}, KEYS - STATISTICS),
        ({"batchnorm": "const"}, KEYS - NORMS),
        ({"batchnorm": "const", "unlock": True}, KEYS - NORMS),
        ({"batchnorm": "remove"}, KEYS - NORMS),
        ({"batchnorm": "train", "freeze": True}, STATISTICS),
        ({"batchnorm": {"body.0.bn1": "train", "*": "const"}}, KEYS - NORMS | under("body.0.bn1")),
    ],
    ids=lambda value: repr(value) if isinstance(value, dict) else "",
)
def test_training_moves_the_right_tensors(options, expected):
    model = load(**options)
    for candidate in (load(model), copy.deepcopy(model), model):
        assert moved_by_training(candidate) == expected


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"freeze": True}, {"unlock": True}, KEYS),
        ({"freeze": True}, {"unlock": "body.0"}, under("body.0")),
        ({"freeze": True}, {"batchnorm": "train"}, STATISTICS),
        ({"batchnorm": "predict"}, {"batchnorm": "train"}, KEYS),
        ({"batchnorm": "const"}, {"batchnorm": "train"}, KEYS),
        ({"batchnorm": "const"}, {"batchnorm": "predict"}, KEYS - STATISTICS),
        ({"batchnorm": "const"}, {"freeze": "body", "unlock": "body.0.bn1.bias"}, None),
    ],
    ids=lambda value: repr(value) if isinstance(value, dict) else "",
)
def test_a_second_load_undoes_the_first(first, second, expected):
    expected = expected or HEAD | under("body.0.bn1.bias") | (STATISTICS & under("body.0.bn1"))
    assert moved_by_training(load(load(**first), **second)) == expected


@pytest.mark.parametrize("mode", ["predict", "const"])
def test_modes_keep_class_keys_and_outputs(mode):
    original = zoo.trained_resnet()
    model = load(original, batchnorm=mode).train()
    torch.optim.swa_utils.update_bn([X + 1], model)
    assert type(model.body[0].bn1) is nn.BatchNorm2d
    assert list(model.state_dict()) == list(original.state_dict())
    assert torch.equal(model(X), original(X))


def test_a_released_batch_norm_follows_its_parent():
    model = load(zoo.trained_resnet().train(), batchnorm="predict")
    assert load(model, batchnorm="train").body[0].bn1.training


def test_remove_equals_a_model_without_batch_norms():
    expected = zoo.trained_resnet()
    removed = load(expected, batchnorm="remove")
    for block in expected.body:
        block.bn1 = block.bn2 = nn.Identity()
    assert torch.equal(removed(X), expected(X))


class NormAct(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


def test_unusual_batch_norms():
    model = nn.Sequential(
        nn.BatchNorm1d(3, affine=False), nn.BatchNorm1d(3, track_running_stats=False), NormAct(3)
    )
    frozen = roundtrip(model, trust=[NormAct], freeze=True).train()
    frozen(torch.randn(4, 3))
    assert frozen[0].num_batches_tracked == frozen[2].num_batches_tracked == 0
    with pytest.raises(graphser.RestoreError, match="'1' keeps no statistics"):
        roundtrip(model, trust=[NormAct], batchnorm="predict")
    with pytest.raises(graphser.RestoreError, match="'2'.*forward of its own"):
        roundtrip(model, trust=[NormAct], batchnorm="remove")


def test_unlock_spares_integers_and_buffers():
    model = nn.BatchNorm1d(2).requires_grad_(False)
    model.count = nn.Parameter(torch.tensor([1]), requires_grad=False)
    model.phase = nn.Parameter(torch.tensor([1j]), requires_grad=False)
    loaded = roundtrip(model, unlock=True)
    assert {name for name, t in loaded.state_dict(keep_vars=True).items() if t.requires_grad} == {
        "weight",
        "bias",
        "phase",
    }


def test_a_shared_parameter_answers_to_every_name():
    model, _ = zoo.tied_weights_and_shared_module()
    loaded = roundtrip(model, freeze=["4.weight", "3"])
    assert not any(p.requires_grad for p in loaded.parameters())


def test_options_reach_a_dict_and_modules_outside_the_tree():
    model = zoo.mlp()
    model.spares = [nn.Linear(2, 2)]
    saved = {"head": model[2], "model": model, "loose": nn.Parameter(torch.ones(1))}
    frozen = roundtrip(saved, freeze=True, unlock="model.2")
    assert frozen["head"] is frozen["model"][2]
    assert frozen["head"].weight.requires_grad
    others = frozen["loose"], frozen["model"][0].weight, frozen["model"].spares[0].weight
    assert not any(p.requires_grad for p in others)
    for pattern in ("0", "model.0"):
        assert not roundtrip(saved, only="model", freeze=pattern)[0].weight.requires_grad


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze": "bdoy"}, "Did you mean 'body'"),
        ({"unlock": ["fc", "head"]}, "'head' matches no"),
        ({"freeze": True, "unlock": True}, "both True"),
        ({"freeze": ["fc"], "unlock": "fc"}, "both 'fc'"),
        ({"freeze": 99}, "out of range"),
        ({"freeze": 1.5}, "takes names"),
        ({"batchnorm": "eval"}, "one of train, predict"),
        ({"batchnorm": {"fc": "const"}}, "covers no batch norm"),
        ({"dtype": torch.int8}, "floating-point"),
        ({"device": "nowhere"}, "Cannot use the device"),
        ({"only": "model"}, "has no entry 'model'"),
        ({"mmap": True}, "local file"),
    ],
    ids=lambda value: repr(value) if isinstance(value, dict) else "",
)
def test_mistakes_are_explained(options, message):
    with pytest.raises(graphser.RestoreError, match=message):
        load(**options)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_dtype_equals_converting_afterwards(dtype):
    model = zoo.trained_resnet().to(memory_format=torch.channels_last)
    loaded = load(model, dtype=dtype)
    assert_same(loaded, model.to(dtype))
    assert loaded.body[0].conv1.weight.stride() == model.body[0].conv1.weight.stride()


def test_dtype_keeps_sharing_and_spares_arrays():
    model, _ = zoo.parameters_are_views_of_one_buffer()
    model.table = torch.ones(3).numpy()
    loaded = roundtrip(model, dtype="float64")
    loaded.flat.zero_()
    assert loaded[2].weight.dtype == torch.float64 and not loaded[2].weight.any()
    assert loaded.table.dtype == "float32"


def test_device_maps_tensors_and_stored_devices():
    model = zoo.mlp()
    model.home = torch.device("cuda", 1)
    assert roundtrip(model).home == torch.device("cpu")
    loaded = roundtrip(model, device="meta")
    assert loaded.home == torch.device("meta") and all(p.is_meta for p in loaded.parameters())


def test_mmap_is_copy_on_write(tmp_path):
    model = zoo.trained_resnet()
    graphser.save(model, tmp_path / "m.gser")
    assert moved_by_training(graphser.load(tmp_path / "m.gser", trust="zoo", mmap=True)) == KEYS
    assert_same(graphser.load(tmp_path / "m.gser", trust="zoo", mmap=True), model)


def test_a_gp_keeps_priors_constraints_and_data_and_trains():
    noise = gpytorch.constraints.Interval(0.01, 2.0)
    model = zoo.Exact(zoo.X, zoo.Y, gpytorch.likelihoods.GaussianLikelihood(noise_constraint=noise))
    loaded = load(load(model, freeze="covar_module", dtype=torch.float64))
    assert torch.equal(loaded.train_inputs[0], zoo.X.double())
    assert loaded.likelihood.noise_covar.raw_noise_constraint.upper_bound == 2.0
    before = copy.deepcopy(loaded.state_dict())
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(loaded.likelihood, loaded)
    value = mll(loaded(*loaded.train_inputs), loaded.train_targets)
    expected = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)(model(zoo.X), zoo.Y)
    assert value.item() == pytest.approx(expected.item(), rel=1e-4)
    value.backward()
    torch.optim.SGD(loaded.parameters(), lr=0.1).step()
    moved = {key for key, tensor in loaded.state_dict().items() if not torch.equal(tensor, before[key])}
    assert moved == {"likelihood.noise_covar.raw_noise", "mean_module.raw_constant"}


def test_rebuild_leaves_the_original_and_takes_local_code():
    class Local(nn.Linear):
        pass

    model = Local(2, 2)
    model.act = lambda x: x * model.weight.sum()
    twin = graphser.rebuild(model, freeze=True)
    twin.weight.zero_()
    assert type(twin) is Local and twin.act(1) == 0
    assert model.weight.requires_grad and model.act(1) != 0


def test_a_lazy_batch_norm_has_no_statistics_to_fix():
    frozen = roundtrip(nn.LazyBatchNorm1d(), freeze=True).eval()
    frozen(zoo.data(4, 3))
    assert torch.equal(frozen.running_var, torch.ones(3))
    with pytest.raises(graphser.RestoreError, match="lazy and has not run"):
        roundtrip(nn.LazyBatchNorm1d(), batchnorm="predict")


def test_patterns_from_a_generator_and_a_count_from_numpy():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    loaded = roundtrip(model, freeze=np.int64(2), unlock=(f"{i}.bias" for i in range(2)))
    assert [p.requires_grad for p in loaded.parameters()] == [False, True, False, True]
