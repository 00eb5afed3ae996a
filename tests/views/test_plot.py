import itertools
import sys
from xml.etree import ElementTree

import gpytorch
import pytest
import torch
import zoo
from gpytorch import kernels
from matplotlib.image import imread
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.text import Text
from torch import nn

import graphser
from graphser.cli import main


def artists(picture, kind):
    return [artist for artist in picture.figure.artists if isinstance(artist, kind)]


def texts(model):
    return [text.get_text() for text in artists(graphser.plot(model), Text)]


def test_formats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with graphser.GraphManager() as manager:
        model = zoo.mlp()
    picture = manager.plot("a.PNG")
    assert imread("a.PNG").std() > 0
    assert ElementTree.fromstring(picture._repr_svg_()).tag.endswith("svg")
    graphser.save(model, "model.gser")
    assert main(["plot", "model.gser"]) == 0
    assert (tmp_path / "model.svg").read_text() == picture._repr_svg_()


def test_errors(tmp_path, monkeypatch):
    for path, cause in (("a.jpg", "ends in .svg or .png"), ("missing/a.svg", "Cannot write")):
        with pytest.raises(graphser.GraphserError, match=cause):
            graphser.plot(nn.ReLU(), tmp_path / path)
    monkeypatch.setitem(sys.modules, "graphser.views.picture.drawing", None)
    with pytest.raises(graphser.GraphserError, match=r"graphser\[plot\]"):
        graphser.plot(nn.ReLU())


def test_marks():
    model = graphser.rebuild(zoo.trained_resnet(), freeze="fc", batchnorm={"body.0": "predict"})
    shown = texts(model)
    assert (shown.count("frozen"), shown.count("predict")) == (1, 2)
    assert f"{sum(p.numel() for p in model.parameters()):,} parameters, 45 frozen" in shown
    assert {"weight = 0.weight", "same as 1"} <= {*texts(zoo.tied_weights_and_shared_module()[0])}


def test_only_equal_blocks_collapse():
    model = nn.Sequential(*[layer for _ in range(5) for layer in (nn.Linear(2, 2), nn.ReLU())])
    assert texts(model).count("Linear") == 1 and "× 5" in texts(model)
    model[8].requires_grad_(False)
    assert texts(model).count("Linear") == 2 and "× 4" in texts(model)


class Layer(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        if shape:
            self.weight = nn.Parameter(torch.zeros(shape))


def test_layers_without_a_call_show_their_shapes_and_stack_by_them():
    shown = texts(nn.Sequential(Layer(2, 3), Layer(3, 2), Layer(3, 2)))
    assert shown[2:] == ["0", "Layer", "weight 2×3", "1, 2", "Layer", "weight 3×2", "× 2"]


def test_only_idle_helpers_are_left_out():
    model = nn.Module()
    model.empty = nn.ModuleDict({"default": nn.Identity(), "none": nn.ParameterDict()})
    model._table = {"function": Layer()}
    assert texts(model) == ["Module", "0 parameters"]
    model.single = nn.ModuleDict({"default": nn.Dropout()})
    model._activation = nn.ReLU()
    model._weights = [Layer(2)]
    model.listed = [Layer()]
    assert {"single.default", "_activation", "_weights.0", "listed.0"} <= set(texts(model))


def test_a_trace_has_no_box_for_the_naming_of_an_output():
    model = nn.Sequential(nn.Sequential(nn.ReLU()), nn.Tanh())
    picture = graphser.plot(graphser.trace(model, example_inputs=(torch.ones(1),)))
    assert "identity" not in [text.get_text() for text in artists(picture, Text)]
    assert len(artists(picture, FancyArrowPatch)) == 3


def test_a_checkpoint_shows_its_other_entries():
    assert "epoch=3" in texts({"model": nn.Linear(1, 1), "epoch": 3})


def kernel_tree():
    matern = kernels.MaternKernel(1.5, active_dims=[0, 1], lengthscale_prior=gpytorch.priors.GammaPrior(3, 6))
    periodic = kernels.PeriodicKernel(period_length_constraint=gpytorch.constraints.Interval(1, 2))
    return kernels.ScaleKernel(matern * periodic) + kernels.LinearKernel()


def test_a_kernel_is_drawn_as_a_tree():
    drawn = artists(graphser.plot(kernel_tree()), Text)
    left = {text.get_text(): text.get_position()[0] for text in drawn}
    assert left["AdditiveKernel"] < left["+"] < left["ScaleKernel"] == left["LinearKernel"]
    assert (
        left["ScaleKernel"]
        < left["ProductKernel"]
        < left["×"]
        < left["MaternKernel"]
        == left["PeriodicKernel"]
    )
    for text in ("active_dims=[0, 1]", "lengthscale ~ Gamma(concentration=3, rate=6)", "period from 1 to 2"):
        assert left[text] == left["MaternKernel"]
    assert not {"ModuleList", "Positive", "Softplus", "GammaPrior"} & left.keys()


def test_a_network_is_drawn_by_its_flow():
    net = graphser.Network()
    x = net.input("x")
    a, b = net.split("halves", net.add("conv", nn.Conv2d(3, 6, 1), x), 2, dim=1)
    net.output(net.add("joined", torch.cat, [a, b, x], dim=1))
    picture = graphser.plot(net)
    height = {text.get_text(): text.get_window_extent().y0 for text in artists(picture, Text)}
    assert height["x"] > height["conv"] > height["halves"] > height["joined"] > height["output"]
    assert len(artists(picture, FancyArrowPatch)) == 6


@pytest.mark.parametrize("name", ["resnet", "variational_gp_with_a_cycle", "holds_a_lock", "traced", "tree"])
def test_texts_lie_apart_and_within_the_frame(name):
    others = {"traced": lambda: graphser.trace(zoo.trained_resnet()), "tree": kernel_tree}
    picture = graphser.plot(others[name]() if name in others else zoo.CASES[name]()[0])
    frame = artists(picture, FancyBboxPatch)[0].get_window_extent()
    extents = [text.get_window_extent() for text in artists(picture, Text)]
    assert all(frame.contains(*each.p0) and frame.contains(*each.p1) for each in extents)
    assert not any(a.padded(-1).overlaps(b.padded(-1)) for a, b in itertools.combinations(extents, 2))


def test_names_stay_text():
    model = nn.ModuleDict({"$\\nosuch{$ --> <b>\n": nn.ReLU()})
    assert "$\\nosuch{$ --> <b>\\n" in texts(model)
    tags = {element.tag for element in ElementTree.fromstring(graphser.plot(model)._repr_svg_()).iter()}
    assert not any(tag.endswith("}b") for tag in tags)
