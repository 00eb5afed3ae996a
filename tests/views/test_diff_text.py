"""The text of a diff: its summary, wrappers, folding, and its display in a notebook."""

import copy
import fnmatch
import random
import re
from xml.etree import ElementTree

import gpytorch
import pytest
import torch
from torch import nn

import graphser
from graphser.cli import main


class Adapter(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.decoy = nn.Linear(layer.in_features, layer.out_features)
        self.base = layer
        self.gate = nn.Parameter(torch.zeros(3))


class Holder(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module


def blocks(count=30):
    layers = [nn.ModuleDict({"query": nn.Linear(2, 2), "value": nn.Linear(2, 2)}) for _ in range(count)]
    return nn.ModuleDict({"layers": nn.ModuleList(layers), "head": nn.Linear(2, 1)})


def adapted(model):
    model = copy.deepcopy(model)
    for layer in model.layers:
        layer["query"] = Adapter(layer["query"])
    return model


def text(a, b):
    return str(graphser.diff(a, b)).replace(f"{__name__}.", "").splitlines()


def test_wrapped_layers_read_as_wrapped():
    model = blocks()
    assert text(model, adapted(model)) == [
        "Modules: 30 wrapped, 30 added. Parameters: 363 -> 633. Tensors: 122 unchanged.",
        "~ layers.{0..29}.query: wrapped in Adapter as base, weights unchanged (30 times)",
        "+ layers.{0..29}.query.decoy: Linear(2, 2) (30 times)",
        "+ layers.{0..29}.query.gate: <float32[3]> (30 times)",
    ]
    assert text(adapted(model), model)[1:3] == [
        "~ layers.{0..29}.query: unwrapped from Adapter as base, weights unchanged (30 times)",
        "- layers.{0..29}.query.decoy: Linear(2, 2) (30 times)",
    ]


def test_peft_wraps_the_model_and_its_layers():
    import peft

    model = blocks(6)
    config = peft.LoraConfig(r=2, target_modules=["query"])  # so that an adapter has its layer's shape
    lines = text(model, peft.get_peft_model(copy.deepcopy(model), config))
    assert lines[1:3] == [
        "~ (root): wrapped in peft.PeftModel as base_model.model, weights unchanged",
        "~ layers.{0..5}.query: wrapped in peft.Linear as base_layer, weights unchanged (6 times)",
    ]
    assert lines[0].endswith("Tensors: 26 unchanged.") and "removed" not in lines[0]


def test_the_fields_go_by_name():
    model = blocks(1)
    found = graphser.diff(model, adapted(model))
    assert set(found.added) == {"layers.0.query.decoy", "layers.0.query.base"}
    assert list(found.changed) == ["layers.0.query"]
    assert found.tensors["layers.0.query.weight"].new == "(absent)"


def test_a_change_inside_a_wrapper_is_named():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Dropout(0.1))
    other = copy.deepcopy(model)
    other[1].bias.data[0] += 1
    other[2].p = 0.3
    other = Holder(Holder(nn.Sequential(Holder(other[0]), Holder(other[1]), other[2])))
    *lines, last = text(model, other)
    assert lines[1:] == [
        "~ (root): wrapped in Holder as module.module, weights changed",
        "~ 0: wrapped in Holder as module, weights unchanged",
        "~ 1: wrapped in Holder as module, weights changed",
        "+ module: Holder",
        "~ 2: Dropout(p=0.1) -> Dropout(p=0.3)",
        "~ 2.p: 0.1 -> 0.3",
    ]
    assert last.startswith("~ 1.bias: <float32[2]>, 1 differ, by up to 1 ")


@pytest.mark.parametrize("place", ["shared", "attribute", "replaced"])
def test_weights_are_unchanged_only_if_all_are(place):
    model = nn.ModuleDict({"first": nn.Linear(2, 2), "block": Holder(nn.Linear(2, 2))})
    model.block.shared = model.first
    model.block.listed = [nn.Linear(2, 2)]
    other = copy.deepcopy(model)
    block = other.block
    other["block"] = nn.Sequential(block)
    assert text(model, other)[1:] == ["~ block: wrapped in Sequential(@.0) as 0, weights unchanged"]
    if place == "replaced":
        block.module = nn.ReLU()
    else:
        (block.shared if place == "shared" else block.listed[0]).bias.data += 1
    assert text(model, other)[1] == "~ block: wrapped in Sequential(@.0) as 0, weights changed"


def test_a_wrapper_of_the_same_class_is_told_by_its_weights():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    assert text(model, nn.Sequential(model, nn.Linear(2, 5)))[1:] == [
        "~ (root): wrapped in Sequential(@0, @1) as 0, weights unchanged",
        "+ 1: Linear(2, 5)",
    ]


def test_a_new_head_is_no_wrapper():
    model = Holder(nn.Linear(2, 2))
    for head in (nn.Sequential(nn.Linear(2, 3)), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))):
        assert "wrapped" not in str(graphser.diff(model, Holder(head)))


def test_a_wrapped_kernel_has_its_constrained_values():
    kernel = gpytorch.kernels.RBFKernel().initialize(lengthscale=2.0)
    scaled = gpytorch.kernels.ScaleKernel(copy.deepcopy(kernel).initialize(lengthscale=3.0))
    lines = text(kernel, scaled)
    assert lines[1].endswith("as base_kernel, weights changed") and "~ lengthscale: 2 -> 3" in lines


def test_changed_values_fold_and_a_nan_stands_out():
    model = blocks()
    other = copy.deepcopy(model)
    for name, parameter in other.named_parameters():
        if name.endswith("weight"):
            parameter.data += 0.5
    other.layers[7].value.weight.data[0, 0] += 2
    assert text(model, other) == [
        "Tensors: 61 changed, 61 unchanged.",
        "~ *.weight: 61 tensors of float32, 242 differ, by up to 2.5 (in layers.7.value.weight)",
    ]
    other.head.weight.data[0, 0] = torch.nan
    assert text(model, other)[2] == "~ head.weight: <float32[1, 2]>, 2 differ, by up to nan (relative nan)"


def test_a_change_of_precision_folds():
    model = blocks()
    assert text(model, copy.deepcopy(model).double())[1:] == [
        "~ *.{weight,bias}: float32 -> float64 (122 times)"
    ]


def expand(pattern):
    """List what the braces of a pattern stand for."""
    if not (match := re.search(r"\{(.*?)\}", pattern)):
        return [pattern]
    steps = []
    for item in match[1].split(","):
        first, _, last = item.partition("..")
        steps += map(str, range(int(first), int(last) + 1)) if last else [item]
    return [path for step in steps for path in expand(pattern.replace(match[0], step, 1))]


@pytest.mark.parametrize("seed", range(8))
def test_patterns_stand_for_exactly_the_changed_paths(seed):
    generator = random.Random(seed)
    model = blocks(12)
    other = copy.deepcopy(model)
    for module in generator.sample([other.layers, *list(other.modules())[2:]], 16):
        module.requires_grad_(False)
    generator.choice(list(other.parameters())).requires_grad_(seed % 2 == 0)
    found = graphser.diff(model, other)
    every_path = [f"{name}.requires_grad" for name, _ in model.named_parameters()]
    shown = []
    for line in str(found).splitlines()[1:]:
        patterns = expand(line[2:].partition(": ")[0])
        paths = [path for pattern in patterns for path in fnmatch.filter(every_path, pattern)]
        assert line.endswith(f"False ({len(paths)} times)" if len(paths) > 1 else "False")
        shown += paths
    assert sorted(shown) == sorted(found.changed)
    assert len(str(found).splitlines()) < len(found.lines()) == len(shown) + 1


def test_the_command_gives_every_line_on_request(tmp_path, capsys):
    model = blocks()
    paths = [str(tmp_path / "a.gser"), str(tmp_path / "b.gser")]
    graphser.save(model, paths[0])
    graphser.save(model.eval(), paths[1])
    assert main(["diff", *paths]) == 1
    summary, *folded = capsys.readouterr().out.splitlines()
    assert folded == ["~ *.training: True -> False (93 times)"]
    assert main(["diff", "--all", *paths]) == 1
    lines = [f"~ {f'{name}.training'.lstrip('.')}: True -> False" for name, _ in model.named_modules()]
    assert capsys.readouterr().out.splitlines() == [summary, *lines]


def test_a_notebook_shows_names_as_text():
    hostile = "</pre><script>alert(1)</script>&\x1b\n"
    model = nn.ModuleDict({hostile: blocks(6)})
    other = nn.ModuleDict({hostile: adapted(model[hostile])})
    other.note = "<img src=x onerror=alert(1)>"
    found = graphser.diff(model, other)
    page = ElementTree.fromstring(f"<div>{found._repr_html_()}</div>")
    assert [element.tag for element in page.iter()] == ["div", "pre", "details", "summary", "pre"]
    folded, whole = (element.text for element in page.iter("pre"))
    assert folded == str(found) and whole.splitlines() == found.lines()[1:]
    assert "</pre><script>alert(1)</script>&\\x1b\\n.layers.{0..5}" in folded and other.note in folded
    assert graphser.diff(model, model)._repr_html_() == "<pre>No differences.</pre>"


@pytest.mark.parametrize(("old", "new"), [("train", "predict"), ("predict", "const"), ("const", "train")])
def test_the_mode_of_a_batch_norm_is_one_line(old, new):
    norm = nn.BatchNorm1d(2, affine=False).eval()
    before, after = (graphser.rebuild(nn.Sequential(norm).eval(), batchnorm=mode) for mode in (old, new))
    assert text(before, after)[1:] == [f"~ 0 (batchnorm): {old} -> {new}"]
    after[0].register_forward_pre_hook(max)
    assert any("_forward_pre_hooks" in line for line in text(before, after))


def test_the_steps_of_an_optimizer_are_listed_once():
    weight = nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    optimizer = torch.optim.Adam([weight])
    optimizer.step()
    before = copy.deepcopy(optimizer)
    optimizer.state[weight]["step"] += 1
    changed = [line for line in text([before], [optimizer]) if "1 differ" in line]
    assert len(changed) == 1 and "state.step" in changed[0]


def test_a_stateless_module_that_is_shared_otherwise_takes_one_line():
    def model(*activations):
        return nn.Sequential(*map(nn.Sequential, activations))

    relu = nn.ReLU()
    result = graphser.diff(model(relu, relu), model(nn.ReLU(), nn.ReLU()))
    assert result.lines()[1:] == [
        "+ 1.0: ReLU()",
        "~ 1.0: an equal ReLU, shared otherwise than before",
    ]
    assert result.changed.keys() == {"1", "1.0"}
    assert "~ 1.0: @0.0 -> @1.0" in graphser.diff(model(relu, relu), model(relu, nn.Tanh())).lines()


def test_long_bytes_are_shown_by_their_length():
    old = {"state": bytes(100), "tag": b"a"}
    new = {"state": bytes(99) + b"x", "tag": b"b"}
    assert graphser.diff(old, new).lines()[1:] == [
        "~ state: 100 bytes -> 100 other bytes",
        "~ tag: b'a' -> b'b'",
    ]


def test_a_dict_is_written_with_braces():
    assert graphser.diff({"hp": None}, {"hp": {"lr": 0.1}}).lines()[1:] == ["~ hp: None -> {'lr': 0.1}"]
