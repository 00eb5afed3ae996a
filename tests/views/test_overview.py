"""`graphser inspect` as a tree: what it folds, what it must not fold, its width, and where the bytes are."""

import argparse
import re

import pytest
import torch
from rich.cells import cell_len
from torch import nn

import graphser
from graphser.cli import main


class Layer(nn.Module):
    def __init__(self, index, config):
        super().__init__()
        self.index = index
        self.path = f"layers.{index}"
        self.config = config
        self.options = {"scales": [1.0, float("nan")]}
        self.fc = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)
        self.drop = nn.Dropout(0.1)
        self.helpers = [nn.ReLU()]  # a node that is no child
        self.register_buffer("mask", torch.ones(4))
        self.register_forward_hook(hook)


def hook(module, inputs, output):
    return output


def stack(length=30):
    config = {"width": 4}
    return nn.ModuleDict({"layers": nn.ModuleList(Layer(index, config) for index in range(length))})


@pytest.fixture
def inspect(tmp_path, capsys):
    def inspect(obj, *flags, save=graphser.save, **options):
        save(obj, tmp_path / "file", **options)
        assert main(["inspect", str(tmp_path / "file"), *flags]) == 0
        output = capsys.readouterr().out
        assert max(map(cell_len, output.splitlines())) <= 120
        return output

    return inspect


def labels(output):
    return re.findall(r"── ([\d., …]+): ", output)


@pytest.mark.parametrize("recorded", [False, True])
def test_equal_layers_are_written_once(inspect, recorded):
    if recorded:
        with graphser.GraphManager():
            model = stack()
    else:
        model = stack()
    output = inspect(model)
    assert labels(output) == ["0..29"] and output.count("fc: Linear") == 1
    assert "30 × Layer" in output and "[index counts up]" in output
    assert len(output.splitlines()) < 20


def test_all_gives_every_node(inspect):
    output = inspect(stack(), "--all")
    assert len(output.partition("\n\n")[0].splitlines()) == 2 + 30 * 5
    assert "×" not in output and "like" not in output


CHANGES = {
    "[frozen]": lambda layer, other: layer.fc.requires_grad_(False),
    "[partly frozen]": lambda layer, other: layer.fc.bias.requires_grad_(False),
    "[float16]": lambda layer, other: layer.fc.half(),
    "[weight tied to @layers.3.fc.weight]": lambda layer, other: setattr(layer.fc, "weight", other.fc.weight),
    "[mask shares memory with @layers.3.mask]": lambda layer, other: setattr(layer, "mask", other.mask),
    "drop: Dropout(p=0.1)  [shared]": lambda layer, other: setattr(layer, "drop", other.drop),
    "drop: Identity()": lambda layer, other: setattr(layer, "drop", nn.Identity()),
    "fc: Linear(4, 5)": lambda layer, other: setattr(layer, "fc", nn.Linear(4, 5)),
    "[batchnorm const]": lambda layer, other: graphser.apply(layer, batchnorm="const"),
    "but index=7, drop.p=0.2]": lambda layer, other: setattr(layer.drop, "p", 0.2),
    "but index=8]": lambda layer, other: setattr(layer, "index", 8),
    "path='layers.3']": lambda layer, other: setattr(layer, "path", other.path),
    "[differs from 0 in training]": lambda layer, other: layer.eval().helpers[0].eval(),
    "[differs from 0 in shape]": lambda layer, other: setattr(layer, "mask", torch.ones(5)),
    "[differs from 0 in layout]": lambda layer, other: setattr(layer, "mask", torch.ones(1).expand(4)),
    "[differs from 0 in options]": lambda layer, other: layer.options["scales"].append(2.0),
    "[differs from 0 in config]": lambda layer, other: setattr(layer, "config", {"width": 5}),
    "extra=1]": lambda layer, other: setattr(layer, "extra", 1),
    "[differs from 0 in _forward_hooks]": lambda layer, other: layer.fc.register_forward_hook(hook),
}


@pytest.mark.parametrize("mark", CHANGES)
def test_folding_hides_no_difference(inspect, mark):
    model = stack(12)
    CHANGES[mark](model.layers[7], model.layers[3])
    output = inspect(model)
    assert labels(output) == ["0..6", "7", "8..11"]
    before, rest = output.split("── 7: ")
    changed, after = rest.split("── 8..11: ")
    assert mark in changed and mark not in before + after and "[like 0]" in after


def test_an_index_must_count_in_every_layer_of_a_run(inspect):
    model = stack(7)
    model.layers[3].index = 0
    assert labels(inspect(model)) == ["0..2", "3", "4..6"]


def test_a_leaf_says_what_its_line_would_hide(inspect):
    model = nn.Sequential(*[nn.Dropout(p) for p in (0.1, 0.1, 0.1, 0.1, 0.2)])
    model[3].eval()
    assert inspect(model).splitlines()[1:4] == [
        "├── 0..2: 3 × Dropout(p=0.1)",
        "├── 3: Dropout(p=0.1)  [like 0, but training=False]",
        "└── 4: Dropout(p=0.2)",
    ]


def test_a_repeating_pattern_and_a_repeated_module(inspect):
    pattern = [layer for _ in range(30) for layer in (nn.Linear(2, 2), nn.ReLU())]
    assert inspect(nn.Sequential(*pattern, *[nn.Tanh()] * 4)).splitlines()[1:5] == [
        "├── 0, 2, …, 58: 30 × Linear(2, 2)  6 parameters each",
        "├── 1, 3, …, 59: 30 × ReLU()",
        "├── 60: Tanh()",
        "└── 61..63: 3 × Tanh()  [shared]",
    ]


def test_only_keys_that_count_evenly_are_joined(inspect):
    keys = ["q", "k", "v", "fc1", "fc2", "fc3", "fc5"]
    output = inspect(nn.ModuleDict({key: nn.Linear(2, 2) for key in keys}))
    assert re.findall(r"── (\S+): ", output) == ["q", "k", "v", "fc1..fc3", "fc5"]


def test_depth_sums_up_what_it_leaves_out(inspect):
    model = stack(3)
    model.layers[1].fc.requires_grad_(False)
    tree = inspect(model, "--depth", "1").partition("\n\n")[0].splitlines()
    assert len(tree) == 2 and tree[1].endswith("84 parameters  [partly frozen]  [15 nodes inside]")
    assert labels(inspect(model, "--depth", "2", "--all")) == ["0", "1", "2"]


def test_depth_says_when_it_does_nothing(tmp_path, capsys):
    graphser.save(nn.ReLU(), tmp_path / "a.gser")
    torch.save({"weight": torch.ones(1)}, tmp_path / "b.pt")
    for arguments in ([str(tmp_path / "a.gser"), "--json"], [str(tmp_path / "b.pt")]):
        assert main(["inspect", *arguments, "--depth", "1"]) == 0
        assert "warning: --depth has no effect" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["inspect", str(tmp_path / "a.gser"), "--depth", "-1"])
    assert "0 or more" in capsys.readouterr().err


def test_long_wide_and_deep_lines_are_wrapped_whole(inspect):
    model = nn.ModuleDict({"名" * 150: nn.ReLU(), "z" * 300: nn.ReLU()})
    for _ in range(40):
        model = nn.Sequential(model)
    output = inspect(model, "--all", metadata={"note": "q" * 2000})
    assert output.count("q") - output.count("Sequential") == 2000
    assert "名" * 150 in re.sub(r"[\s│]", "", output) and "(41) " in output


def rows(output, heading):
    table = re.search(rf"{heading}.*\n((?:  .*\n)+)", output)[1]
    return {path: size for size, path in re.findall(r"([\d.]+ \w+) +\d+%  (\S+)", table)}


def test_the_bytes_of_a_checkpoint(inspect):
    model = nn.Linear(100, 100, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model.weight.sum().backward()
    optimizer.step()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    hparams = argparse.Namespace(lr=0.1, data=torch.zeros(250_000), losses=[0.5] * 10_000)
    # Each entry comes before that which it refers to, and still does not take its bytes.
    output = inspect({"scheduler": scheduler, "optimizer": optimizer, "model": model, "hparams": hparams})
    sizes = rows(output, "Bytes by entry")
    assert list(sizes) == ["hparams", "optimizer", "model", "scheduler"]
    assert sizes["hparams"] == "1.1 MB" and sizes["model"] == "40.0 kB" and sizes["scheduler"].endswith(" B")
    large = rows(output, "Large values")
    assert large == {
        "hparams.data": "1.0 MB",
        "hparams.losses": "90.0 kB",
        "scheduler.optimizer.state": "40.0 kB",  # a node is named by the first path to it
    }


def test_a_data_set_in_a_model_is_found_and_weights_are_not(inspect):
    assert "Large values" not in inspect(nn.Linear(100, 100))
    assert "Large values" not in inspect({"model": nn.Linear(100, 100).state_dict(), "epoch": 1})
    model = nn.Sequential(nn.Linear(100, 100))
    model[0].hparams = {"lr": 0.1, "data": {"x": torch.zeros(50_000), "y": torch.zeros(500)}}
    model.register_buffer("table", torch.zeros(10_000))
    assert rows(inspect(model), "Large values") == {"0.hparams.data": "202.0 kB", "table": "40.0 kB"}


@pytest.mark.parametrize("save", [graphser.save, torch.save])
def test_the_keys_of_a_state_dict_are_folded(inspect, save):
    model = nn.Sequential(*[nn.Linear(2, 2, bias=False) for _ in range(30)])
    model[7].half()
    assert inspect(model.state_dict(), save=save).splitlines()[:3] == [
        "{0..6}.weight: <float32[2, 2]>",
        "7.weight: <float16[2, 2]>",
        "{8..29}.weight: <float32[2, 2]>",
    ]
    assert inspect(model.state_dict(), "--all", save=save).count("<float32[2, 2]>") == 29


def test_the_bytes_of_another_tools_checkpoint(inspect):
    output = inspect({"model": {"weight": torch.zeros(500)}, "data": torch.zeros(5000)}, save=torch.save)
    assert rows(output, "Bytes of tensors") == {"data": "20.0 kB", "model": "2.0 kB"}


def test_a_shared_module_is_named_only_if_it_has_state(inspect):
    layer = nn.Linear(2, 2)
    relu = nn.ReLU()
    model = nn.Sequential(layer, relu, nn.Sequential(relu, layer))
    assert inspect(model).splitlines()[3:6] == [
        "└── 2: Sequential(@.0, @.1)",
        "    ├── 0: ReLU()  [shared]",
        "    └── 1: @0",
    ]
    assert "├── 0: @1\n" in inspect(model, "--all")


def test_the_integers_of_a_list_share_a_line(tmp_path, capsys):
    path = tmp_path / "old.pt"
    torch.save({"w": torch.ones(1), "params": list(range(10, 20)), "mixed": [1, 2, "3"]}, path)
    main(["inspect", str(path)])
    lines = capsys.readouterr().out.splitlines()
    assert lines[1:5] == [
        "params.{0..9}: 10, 11, 12, 13, 14, …, 19",
        "mixed.0: 1",
        "mixed.1: 2",
        "mixed.2: '3'",
    ]
