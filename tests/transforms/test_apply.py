"""`apply` changes a live model as a load would, and patterns may be classes or a GP's natural names."""

import copy
import gc
import io
import sys
import types

import gpytorch
import pytest
import torch
import zoo
from helpers import CountingFile, assert_same, graph_of, roundtrip
from torch import nn

import graphser
from graphser import RestoreError


def network():
    return nn.Sequential(
        nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    )


def trainable(model):
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


def step(model, optimizer):
    optimizer.zero_grad(set_to_none=False)
    model(torch.randn(8, 2)).pow(3).sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    "options",
    [
        {"freeze": True, "unlock": "model.2"},
        {"unlock": [nn.Linear]},
        {"freeze": 3, "batchnorm": {nn.BatchNorm1d: "const", "model.1": "remove"}},
    ],
)
def test_it_does_what_a_load_does(options):
    model = network()
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad])
    step(model, optimizer)
    run = {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)}
    loaded = roundtrip(run, **options)
    assert graphser.apply(run, **options) is run and run["model"] is model
    assert graphser.dumps(run) == graphser.dumps(loaded)


def test_two_stages():
    model = graphser.apply(network(), freeze=True, unlock="2")
    optimizer = torch.optim.SGD(model[2].parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    step(model.train(), optimizer)
    assert model[1].num_batches_tracked == 0

    graphser.apply([model, optimizer], unlock=True, freeze="0.2")
    before = copy.deepcopy(model.state_dict())
    step(model, optimizer)
    moved = {key[0] for key, value in model.state_dict().items() if not torch.equal(value, before[key])}
    assert moved == {"0", "1"} and model[1].num_batches_tracked == 1


@pytest.mark.parametrize(
    "options",
    [
        {"freeze": True, "unlock": "absent"},
        {"freeze": True, "batchnorm": "predict"},
        {"freeze": True, "batchnorm": {"1": "fold"}},
        {"freeze": [nn.Linear, nn.Conv2d]},
    ],
)
def test_a_mistake_changes_nothing(options):
    model = network().append(nn.BatchNorm1d(2, track_running_stats=False))
    before = graphser.dumps(model)
    with pytest.raises(RestoreError):
        graphser.apply(model, **options)
    assert graphser.dumps(model) == before


def test_a_model_that_cannot_be_saved_or_is_wrapped():
    model = network()
    model.stream = sys.stdout
    graphser.apply(nn.DataParallel(model), freeze=True, unlock=["0.bias", "module.1.bias"])
    assert trainable(model) == ["0.bias", "1.bias"]


def test_a_class_covers_its_subclasses_and_all_under_them():
    assert trainable(roundtrip(network(), freeze=nn.modules.batchnorm._BatchNorm)) == [
        *("0.weight", "0.bias", "2.0.weight", "2.0.bias")
    ]
    assert roundtrip(network(), override={nn.BatchNorm1d: {"eps": 0.5}})[2][1].eps == 0.5
    with pytest.raises(RestoreError, match="no module is a BatchNorm2d. Did you mean 'BatchNorm1d'"):
        roundtrip(network(), freeze=nn.BatchNorm2d)


@pytest.mark.parametrize(
    ("pattern", "frozen"),
    [
        ("kernel.base_kernel.lengthscale", "kernel.base_kernel.raw_lengthscale"),
        ("*.lengthscale", "kernel.base_kernel.raw_lengthscale"),
        ("lengthscale", "kernel.base_kernel.raw_lengthscale"),
        ("kernel.outputscale", "kernel.raw_outputscale"),
        ("likelihood.noise", "likelihood.noise_covar.raw_noise"),
    ],
)
def test_a_gp_parameter_answers_to_its_natural_name(pattern, frozen):
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
    model = nn.ModuleDict({"kernel": kernel, "likelihood": gpytorch.likelihoods.GaussianLikelihood()})
    others = [name for name in trainable(model) if name != frozen]
    assert (
        trainable(roundtrip(model, freeze=pattern))
        == trainable(graphser.apply(model, freeze=pattern))
        == others
    )


def test_a_pinned_batch_norm_shows_its_mode():
    norm = nn.BatchNorm1d(2)
    plain = repr(norm)
    for mode in ("predict", "const"):
        graphser.apply(norm, batchnorm=mode)
        for each in (norm, copy.deepcopy(norm), roundtrip(norm)):
            assert repr(each) == f"{plain[:-1]}, mode='{mode}')"
    norm.note = "set later"
    assert_same(roundtrip(norm), norm)
    assert repr(graphser.apply(norm, unlock=True)) == plain


@pytest.mark.parametrize("form", ["{}", "{}.*"])
def test_the_work_grows_with_the_number_of_patterns_and_not_its_square(form):
    def calls(count):
        model = nn.Sequential(*[nn.BatchNorm1d(1) for _ in range(count)])
        model[: count // 2].requires_grad_(False)
        run = {"m": model, "optimizer": torch.optim.SGD(model[count // 2 :].parameters())}
        patterns = [f"m.{form.format(number)}" for number in range(count)]
        options = {"unlock": patterns[: count // 2], "freeze": patterns[count // 2 :]}
        events = []
        gc.collect()
        sys.setprofile(lambda *event: events.append(None))
        try:
            graphser.apply(run, **options, batchnorm={f"m.{number}": "predict" for number in range(count)})
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(200) < 13 * calls(20)


@pytest.mark.parametrize("order", [("ngd", "adam"), ("adam", "ngd")])
def test_only_natural_parameters_join_a_natural_gradient_optimizer(order):
    model = gpytorch.Module()
    model.distribution = gpytorch.variational.NaturalVariationalDistribution(3)
    model.net, model.kernel = nn.Linear(2, 2), gpytorch.kernels.RBFKernel()
    graphser.apply(model, freeze=["net", "distribution.natural_vec"])
    optimizers = {
        "ngd": gpytorch.optim.NGD([model.distribution.natural_mat], 10),
        "adam": torch.optim.Adam(model.kernel.parameters()),
    }
    graphser.apply({"model": model} | {name: optimizers[name] for name in order}, unlock=True)
    held = {name: {*map(id, each.param_groups[0]["params"])} for name, each in optimizers.items()}
    assert held["ngd"] == {*map(id, model.distribution.parameters())}
    assert held["adam"] >= {*map(id, model.net.parameters())}


@pytest.mark.parametrize("options", [{"freeze": True}, {"unlock": "fc"}, {"batchnorm": "const"}])
def test_options_without_a_module_warn(options):
    state = network().state_dict()
    with pytest.warns(UserWarning, match=f"no module here, so {next(iter(options))} had no effect") as caught:
        assert_same(graphser.load(graph_of(state), **options), state)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("record", [False, True])
def test_only_a_node_needs_only_its_bytes_and_its_trust(record):
    with graphser.GraphManager() if record else io.BytesIO():
        model = zoo.ResNet([4], 2)
        model.large, model.encoder = nn.Linear(500, 500), network()
    file = CountingFile(graphser.dumps(model))
    assert_same(graphser.load(file, only="encoder"), model.encoder)
    assert file.bytes_read < 50_000


def test_names_start_from_the_node():
    inner = nn.ModuleDict({"encoder": nn.Linear(2, 2), "drop": nn.Dropout(), "last": nn.Linear(2, 2)})
    model = nn.ModuleDict({"first": nn.Linear(2, 2), "encoder": inner, "alias": inner})
    inner.last.weight = model.first.weight
    for only in ("encoder", "alias"):
        loaded = roundtrip(model, only=only, freeze="enc*", override={"drop": {"p": 0.1}})
        assert trainable(loaded) == ["last.weight", "last.bias"] and loaded.drop.p == 0.1
        assert torch.equal(loaded.last.weight, model.first.weight)
    assert type(roundtrip(model, only="alias.drop")) is nn.Dropout
    assert list(roundtrip(model, only=["first", "encoder.last"])) == ["first", "encoder.last"]


def test_a_key_wins_over_a_node():
    assert roundtrip({"model": network(), "model.0": 7}, only="model.0") == 7


def test_an_optimizer_among_the_attributes_of_the_given_object_is_kept_in_step():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    run = types.SimpleNamespace(model=model, optimizer=torch.optim.Adam(model[1].parameters()))
    graphser.apply(run, unlock=True)
    assert sum(len(group["params"]) for group in run.optimizer.param_groups) == 4
