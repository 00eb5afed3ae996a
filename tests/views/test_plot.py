import itertools
import sys
from xml.etree import ElementTree

import pytest
import torch
import zoo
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


def test_a_network_is_drawn_by_its_flow():
    net = graphser.Network()
    x = net.input("x")
    a, b = net.split("halves", net.add("conv", nn.Conv2d(3, 6, 1), x), 2, dim=1)
    net.output(net.add("joined", torch.cat, [a, b, x], dim=1))
    picture = graphser.plot(net)
    height = {text.get_text(): text.get_window_extent().y0 for text in artists(picture, Text)}
    assert height["x"] > height["conv"] > height["halves"] > height["joined"] > height["output"]
    assert len(artists(picture, FancyArrowPatch)) == 6


@pytest.mark.parametrize("name", ["resnet", "variational_gp_with_a_cycle", "holds_a_lock", "traced"])
def test_texts_lie_apart_and_within_the_frame(name):
    picture = graphser.plot(
        graphser.trace(zoo.trained_resnet()) if name == "traced" else zoo.CASES[name]()[0]
    )
    frame = artists(picture, FancyBboxPatch)[0].get_window_extent()
    extents = [text.get_window_extent() for text in artists(picture, Text)]
    assert all(frame.contains(*each.p0) and frame.contains(*each.p1) for each in extents)
    assert not any(a.padded(-1).overlaps(b.padded(-1)) for a, b in itertools.combinations(extents, 2))


def test_names_stay_text():
    model = nn.ModuleDict({"$\\nosuch{$ --> <b>\n": nn.ReLU()})
    assert "$\\nosuch{$ --> <b>\\n" in texts(model)
    tags = {element.tag for element in ElementTree.fromstring(graphser.plot(model)._repr_svg_()).iter()}
    assert not any(tag.endswith("}b") for tag in tags)
