"""Dense models against a brute-force sliding window."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn

import graphser
from graphser.cli import main


def assert_slides(model, window, size, example=True):
    model = zoo.nudge(model).double().eval()
    image, patch = (torch.randn(2, 2, *shape, dtype=torch.double) for shape in (size, window))
    saved = graphser.rebuild({"net": model}, dense=True, example_inputs=(patch,) if example else None)
    positions = [n - w + 1 for n, w in zip(size, window)]
    outputs = [
        model(image[(..., *(slice(at, at + w) for at, w in zip(corner, window)))]).flatten(1)
        for corner in itertools.product(*map(range, positions))
    ]
    torch.testing.assert_close(saved["net"](image), torch.stack(outputs, -1).unflatten(-1, positions))
    assert torch.equal(graphser.loads(graphser.dumps(saved))["net"](image), saved["net"](image))


@pytest.mark.parametrize(
    ("window", "size"), [((17,), (30,)), ((14, 17), (19, 23)), ((14, 15, 14), (15, 18, 16))]
)
def test_one_to_three_dimensions(window, size):
    conv, norm, top, mean = (
        getattr(nn, f"{n}{len(window)}d") for n in ("Conv", "BatchNorm", "MaxPool", "AvgPool")
    )
    body = nn.Sequential(
        conv(2, 4, 3), norm(4), nn.ReLU(), top(2), conv(4, 4, 2, groups=2, dilation=2), mean(2)
    )
    width = body(torch.randn(2, 2, *window))[0].numel()
    head = [
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(width, 5),
        nn.BatchNorm1d(5),
        nn.Linear(5, 3),
        nn.Softmax(-1),
    ]
    assert_slides(nn.Sequential(body, *head), window, size)


def test_a_shared_strided_convolution_needs_no_example():
    conv = nn.Conv2d(2, 2, 3, stride=(2, 1))
    assert_slides(nn.Sequential(conv, nn.Tanh(), conv), (7, 5), (12, 9), example=False)


def test_a_network_with_a_split_and_unequal_branches():
    net = graphser.Network()
    a, b = net.split("halves", net.input("x"), 2, dim=1)
    a, b = net.add("a", nn.Conv1d(1, 3, 2, 2), a), net.add("b", nn.Conv1d(1, 3, 3, 2), b)
    h = net.add("pool", nn.AdaptiveMaxPool1d(1), net.add("both", torch.cat, [a, b], 1))
    net.output(net.add("fc", nn.Linear(6, 2), net.add("flat", torch.flatten, h, 1)))
    assert_slides(net, (9,), (16,))


class LeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 3)
        self.pool = nn.MaxPool2d(2)
        self.fc = nn.Linear(3, 4)
        self.side = nn.Linear(3, 4)

    def forward(self, x):
        h = F.max_pool2d(F.relu(self.conv(x)), 2)
        x = self.pool(self.pool(h))
        x = self.fc(F.dropout(x.view(x.size(0), -1), 0.5, self.training)) + self.side(h.mean((2, 3)))
        return F.log_softmax(x, dim=-1)


def test_a_traced_model():
    assert_slides(graphser.trace(LeNet()), (13, 12), (16, 17))


def test_a_layer_that_replaces_a_function_is_in_the_networks_mode():
    net = graphser.Network()
    h = net.add("conv", nn.Conv1d(1, 1, 2), net.input("x"))
    net.output(net.add("pool", F.max_pool1d, h, 2))
    for training in (True, False):
        dense = graphser.rebuild(net.train(training), dense=True)
        assert {layer.training for layer in dense.modules()} == {training}


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.Conv2d(2, 2, 3, padding=1), "pads"),
        (nn.Conv2d(2, 2, 3, padding="same"), "pads"),
        (nn.MaxPool2d(1, ceil_mode=True), "ceil_mode"),
        (nn.GroupNorm(1, 2), "GroupNorm"),
        (nn.InstanceNorm2d(2), "InstanceNorm2d"),
        (nn.BatchNorm2d(2, track_running_stats=False), "no statistics"),
        (nn.Softmax(-1), "not along"),
        (nn.Linear(4, 4), "does not follow a Flatten"),
        (zoo.Block(2, 2), "graphser.trace"),
    ],
)
def test_layers_that_would_be_wrong_are_refused_by_name(layer, message):
    model = nn.Sequential(nn.ReLU(), layer, nn.Conv2d(2, 2, 4))
    with pytest.raises(graphser.RestoreError, match=f"'1' .*{message}"):
        graphser.rebuild(model, dense=True, example_inputs=(torch.randn(2, 2, 4, 4),))


def test_the_example_must_be_one_patch():
    with pytest.raises(graphser.RestoreError, match="exactly one patch"):
        graphser.rebuild(nn.Sequential(nn.Conv1d(1, 1, 3)), dense=True, example_inputs=(torch.ones(1, 1, 5),))
    with pytest.raises(graphser.RestoreError, match="pass example_inputs"):
        graphser.rebuild(nn.Sequential(nn.Flatten(), nn.Linear(3, 1)), dense=True)


def test_the_command(tmp_path, capsys):
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(6, 2)).double()
    source, target = str(tmp_path / "patches.gser"), str(tmp_path / "dense.gser")
    graphser.save(model, source)
    command = ["convert", source, target, "--dense", "--example-shape", "1,2,7"]
    assert main([*command, "--device", "nowhere"]) == 2 and "Cannot use the device" in capsys.readouterr().err
    assert main(command) == 0
    image = torch.randn(1, 2, 11, dtype=torch.double)
    windows = [model(image[..., start : start + 7]) for start in range(5)]
    torch.testing.assert_close(graphser.load(target)(image), torch.stack(windows, -1))


def test_a_model_that_another_one_holds_is_not_changed_under_it():
    body = nn.Sequential(nn.Conv1d(1, 2, 2), nn.MaxPool1d(2))
    saved = {"body": body, "whole": nn.Sequential(body, nn.Conv1d(2, 1, 2))}
    with pytest.raises(graphser.RestoreError, match="'body' .* is shared with 'whole'"):
        graphser.rebuild(saved, dense=True, example_inputs={"body": (torch.zeros(1, 1, 3),)})

    x = torch.rand(1, 1, 9)
    loaded = graphser.rebuild(saved, dense=True, example_inputs={"whole": (torch.zeros(1, 1, 5),)})
    assert torch.equal(loaded["body"](x), body(x)) and loaded["whole"](x).shape == (1, 1, 5)


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


def test_a_step_for_one_mode_is_refused():
    net = graphser.trace(nn.Sequential(Noise(), nn.Conv1d(1, 1, 2)), (torch.rand(1, 1, 2),))
    with pytest.raises(graphser.RestoreError, match="only one of training and evaluation"):
        graphser.rebuild(net, dense=True)


def after_a_convolution(function, *args, **kwargs):
    net = graphser.Network()
    h = net.add("conv", nn.Conv2d(2, 3, 2), net.input("x"))
    net.output(net.add("last", function, h, *args, **kwargs))
    return net


@pytest.mark.parametrize("example", [True, False])
def test_a_pools_divisor_may_be_given_by_position(example):
    net = after_a_convolution(F.avg_pool2d, 2, 2, 0, False, True, 3)
    assert_slides(net, (3, 3), (6, 5), example)


@pytest.mark.parametrize(
    "call", [(torch.softmax, 1, torch.double), (F.log_softmax, -3, 3, torch.double)], ids=["torch", "F"]
)
def test_arguments_after_dim_are_kept(call):
    net, image = after_a_convolution(*call), torch.randn(1, 2, 4, 4)
    torch.testing.assert_close(graphser.rebuild(net, dense=True)(image), net(image))


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (after_a_convolution(F.max_pool2d, 2, 2, 0, 1, False, True), "returns indices"),
        (after_a_convolution(F.adaptive_max_pool2d, 1, True), "returns indices"),
        (after_a_convolution(nn.AdaptiveMaxPool2d(1, True)), "returns indices"),
        (after_a_convolution(torch.mean, (2, 3), dtype=torch.double), "has the argument 'dtype'"),
    ],
)
def test_an_argument_with_no_dense_form_is_refused(net, message):
    with pytest.raises(graphser.RestoreError, match=f"'last' .*{message}"):
        graphser.rebuild(net, dense=True, example_inputs=(torch.randn(2, 2, 3, 3),))
