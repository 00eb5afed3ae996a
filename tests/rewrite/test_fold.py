"""Folded models against the models that they came from."""

import functools
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn

import graphser
from graphser._changes import apply_changes, as_restored
from graphser.cli import main


def settled(model, x):
    zoo.nudge(model)(3 * x + 1)
    return model.eval()


def norms(model):
    return [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (nn.Linear(4, 6), nn.BatchNorm1d(6, affine=False), ()),
        (nn.Conv1d(4, 6, 3, bias=False), nn.BatchNorm1d(6), (7,)),
        (nn.Conv2d(4, 6, 3, padding=1, groups=2), nn.BatchNorm2d(6, eps=0.1), (5, 5)),
        (nn.Conv3d(4, 6, 2), nn.BatchNorm3d(6), (3, 3, 3)),
        (nn.ConvTranspose1d(4, 4, 2), nn.BatchNorm1d(4), (3,)),
        (nn.ConvTranspose2d(4, 6, 2, 2, groups=2), nn.BatchNorm2d(6), (3, 3)),
    ],
)
def test_each_kind_of_layer(layer, norm, shape):
    x = torch.randn(5, 4, *shape)
    model = settled(nn.Sequential(layer, norm, nn.ReLU(inplace=True)), x)
    folded = graphser.rebuild(model, batchnorm="fold", example_inputs=(x,))
    assert not norms(folded)
    torch.testing.assert_close(folded(-x), model(-x))
    assert torch.equal(graphser.loads(graphser.dumps(folded))(x), folded(x))


class Pair(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.fc = nn.Linear(4, 4)
        self.bn = nn.BatchNorm1d(4)
        self.other = nn.Linear(4, 4)

    def forward(self, x):
        return self.function(self, x)


def plain(m, x):
    return m.bn(m.fc(x)) if x.sum() != 0 else x


@pytest.mark.parametrize(
    ("function", "edit", "reason"),
    [
        (lambda m, x: m.bn(h := m.fc(x)) + h, None, "used elsewhere"),
        (lambda m, x: (m.bn(h := m.fc(x)), h), None, "used elsewhere"),
        (lambda m, x: m.bn(m.fc(x)) + m.fc(-x), None, "also called without"),
        (lambda m, x: m.bn(m.fc(x)) + m.bn(m.other(x)), None, "more than one"),
        (lambda m, x: m.bn(m.fc(x)) @ m.fc.weight, None, "read directly"),
        (lambda m, x: m.bn(m.fc(x)) * m.bn.weight, None, "read directly"),
        (lambda m, x: m.bn(m.fc(x).relu_()), None, "straight from"),
        (lambda m, x: m.bn(m.fc(x).T), None, "straight from"),
        (lambda m, x: m.bn(F.dropout(m.fc(x), 0.5, m.training)), None, "straight from"),
        (lambda m, x: m.bn(m.fc(x.expand(2, 4, 4))), None, "dimension 1"),
        (plain, lambda m: setattr(m.other, "weight", m.fc.weight), "tied"),
        (plain, lambda m: m.fc.register_forward_hook(lambda *_: None), "hook"),
        (plain, lambda m: nn.utils.parametrizations.weight_norm(m.fc), "parametrization"),
    ],
)
def test_what_must_not_fold_becomes_const(function, edit, reason):
    x, model = torch.randn(4, 4), Pair(function)
    if edit:
        edit(model)
    expected = settled(model, x)(x)
    with pytest.warns(UserWarning, match=f"bn: .*{reason}") as caught:
        apply_changes(as_restored(model), {"batchnorm": "fold", "example_inputs": (x,)})
    assert len(caught) == 1 and not model.bn.weight.requires_grad
    torch.testing.assert_close(model(x), expected, rtol=0, atol=0)


def test_a_dict_of_models_with_control_flow():
    x, images = torch.randn(4, 4), zoo.data(2, 3, 8, 8)
    saved = {"pair": settled(Pair(plain), x), "resnet": zoo.trained_resnet(), "epoch": 3}
    examples = {"pair": (x,), "resnet": (images,)}
    folded = graphser.rebuild(saved, batchnorm="fold", example_inputs=examples, freeze=True)
    for name, inputs in examples.items():
        assert not norms(folded[name]) and not any(p.requires_grad for p in folded[name].parameters())
        torch.testing.assert_close(folded[name](*inputs), saved[name](*inputs))


def in_a_list(layer):
    other = Pair(plain)
    del other.bn
    other.layers = [layer]
    return other


def holding(value):
    other = nn.Identity()
    other.value = value
    return other


def closure_over(value):
    return lambda x: value(x)


WAYS_TO_SHARE = {
    "child": lambda stem: nn.Sequential(stem, nn.Tanh()),
    "list": in_a_list,
    "itself": lambda stem: stem,
    "weight": lambda stem: stem.weight,
    "method": lambda stem: holding(stem.forward),
    "partial": lambda stem: holding(functools.partial(nn.functional.linear, weight=stem.weight)),
    "closure": lambda stem: holding(closure_over(stem)),
    "object": lambda stem: holding(types.SimpleNamespace(layer=stem)),
    "weak reference": lambda stem: holding(weakref.ref(stem)),
    "method as an entry": lambda stem: [stem.forward],
}


@pytest.mark.parametrize("share", [lambda stem: stem, lambda stem: stem.forward], ids=["itself", "method"])
def test_a_layer_that_a_saved_object_shares_is_not_folded(share):
    x = torch.randn(4, 4)
    model = settled(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.BatchNorm1d(4)), x)
    saved = types.SimpleNamespace(model=model, probe=share(model[0]))
    with pytest.warns(UserWarning, match="shared with 'SimpleNamespace"):
        folded = graphser.rebuild(saved, batchnorm="fold", example_inputs=(x,))
    assert norms(folded.model) == [folded.model[1]]
    assert torch.equal(folded.probe(x), model[0](x))


class WithFeatures(nn.Sequential):
    def features(self, x):
        return self[0](x)


def test_another_method_of_the_model_that_the_file_holds_keeps_its_values():
    x = torch.randn(4, 4)
    model = settled(WithFeatures(nn.Linear(4, 4), nn.BatchNorm1d(4)), x)
    with pytest.warns(UserWarning, match="shared with 'probe'"):
        folded = graphser.rebuild(
            {"model": model, "probe": model.features}, batchnorm="fold", example_inputs=(x,)
        )
    assert torch.equal(folded["probe"](x), model.features(x))


def test_helpers_of_the_whole_model_do_not_prevent_folding():
    x = torch.randn(4, 4)
    model = settled(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), x)
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.Adam(model.parameters()), 1)
    saved = {"model": model, "scheduler": scheduler, "predict": model.forward}
    folded = graphser.rebuild(saved, batchnorm="fold", example_inputs=(x,))
    assert not norms(folded["model"])
    torch.testing.assert_close(folded["predict"](x), model(x))


@pytest.mark.parametrize("share", WAYS_TO_SHARE.values(), ids=WAYS_TO_SHARE)
def test_a_layer_that_the_rest_of_the_file_shares_is_not_folded(share):
    x = torch.randn(4, 4)
    model = settled(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.BatchNorm1d(4)), x)
    with pytest.warns(UserWarning, match="a.1: .*shared with 'b") as caught:
        folded = graphser.rebuild({"a": model, "b": share(model[0])}, batchnorm="fold", example_inputs=(x,))
    assert caught[0].filename == __file__
    assert norms(folded["a"]) == [folded["a"][1]]
    assert torch.equal(folded["a"][0].weight, model[0].weight)
    torch.testing.assert_close(folded["a"](x), model(x))


def test_a_shared_pair_is_folded_if_every_model_that_holds_it_is_run():
    x = torch.randn(4, 4)
    stem = settled(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), x)
    saved = {"a": nn.Sequential(stem, nn.Tanh()).eval(), "b": nn.Sequential(*stem, nn.ReLU()).eval()}
    folded = graphser.rebuild(saved, batchnorm="fold", example_inputs=(x,))
    for name, model in saved.items():
        assert not norms(folded[name])
        torch.testing.assert_close(folded[name](x), model(x))
    with pytest.warns(UserWarning, match="shared with 'b"):
        graphser.rebuild(saved, batchnorm="fold", example_inputs={"a": (x,)})


def test_a_change_of_output_is_an_error():
    x = torch.randn(4, 4)
    model = settled(Pair(lambda m, x: m.bn(m.fc(x)) + (m.fc.weight.tolist()[0][0] * 100)), 10 * x)

    with pytest.raises(graphser.RestoreError, match="After folding"):
        apply_changes(as_restored(model), {"batchnorm": "fold", "example_inputs": (x,)})


@pytest.mark.parametrize(
    ("inputs", "message"), [(None, "needs example_inputs"), ((torch.ones(1),), "fails on")]
)
def test_missing_or_wrong_examples(inputs, message):
    with pytest.raises(graphser.RestoreError, match=message):
        graphser.rebuild(zoo.trained_resnet(), batchnorm="fold", example_inputs=inputs)


def test_the_command(tmp_path):
    model, x, path = zoo.trained_resnet(), zoo.data(2, 3, 8, 8), str(tmp_path / "net.gser")
    graphser.save(graphser.trace(model, (x,)), path)
    assert not main(["convert", path, path, "--batchnorm", "fold", "--example-shape", "1,3,8,8"])
    assert not norms(graphser.load(path))
    torch.testing.assert_close(graphser.load(path)(x), model(x))


def test_tracing_and_folding_under_inference_mode():
    model = zoo.trained_resnet()
    with torch.inference_mode():
        x = zoo.data(2, 3, 8, 8)
        folded = graphser.rebuild(graphser.trace(model, (x,)), batchnorm="fold", example_inputs=(x,))
        assert not norms(folded)
        torch.testing.assert_close(folded(x), model(x))
