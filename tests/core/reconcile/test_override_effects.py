"""`override=` takes effect wherever an argument ends up, or says that it did not."""

import argparse
import collections
import fractions
import functools
import random
import re
import time
import types
import warnings

import numpy as np
import pytest
import torch
import zoo
from gpytorch import kernels, priors
from helpers import assert_same, roundtrip
from torch import nn

import graphser

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def recorded(build):
    with graphser.GraphManager():
        return build()


class Slotted:
    __slots__ = ("k",)

    def __init__(self, k):
        self.k = k


HOLDERS = {
    "nested containers": lambda k: {"a": [({k},)]},
    "key": lambda k: {k: None},
    "type of a number": lambda k: 1 if k == 2 else 1.0,
    "sign of zero": lambda k: 0.0 if k == 2 else -0.0,
    "order of a dict": lambda k: dict.fromkeys("ab" if k == 2 else "ba"),
    "deque's length": lambda k: collections.deque(maxlen=k),
    "default factory": lambda k: collections.defaultdict(list if k == 2 else set),
    "range": range,
    "pattern": lambda k: re.compile("a", re.I if k == 2 else re.S),
    "fraction": fractions.Fraction,
    "slot": Slotted,
    "namespace": lambda k: argparse.Namespace(inner=types.SimpleNamespace(k=k)),
    "closure": lambda k: lambda: k,
    "keyword-only default": lambda k: lambda *, k=k: k,
    "which lambda": lambda k: (lambda: 1) if k == 2 else (lambda: 2),
    "partial": lambda k: functools.partial(max, key=k),
    "bound method": lambda k: [k].count,
    "torch's generator": lambda k: torch.Generator().manual_seed(k),
    "NumPy's generator": np.random.default_rng,
    "Python's generator": random.Random,
    "array's dtype": lambda k: np.zeros(2, np.int32 if k == 2 else np.float32),
    "tensor in a list": lambda k: [torch.full((5000,), float(k))],
    "large fill": lambda k: nn.init.constant_(torch.empty(5000), k),
    "dtype of a tensor in a list": lambda k: [torch.zeros(1, dtype=torch.int32 if k == 2 else torch.int64)],
    "distribution": lambda k: torch.distributions.Normal(0.0, float(k)),
    "layer in a list": lambda k: [nn.LeakyReLU(k)],
    "class of a layer": lambda k: nn.ReLU() if k == 2 else nn.Tanh(),
    "mode of a layer": lambda k: nn.Dropout().train(k == 2),
    "order of layers": lambda k: nn.ModuleDict([(key, nn.ReLU()) for key in ("ab" if k == 2 else "ba")]),
}


class Holder(nn.Module):
    def __init__(self, k, kind):
        super().__init__()
        self.held = HOLDERS[kind](k)


@pytest.mark.parametrize("kind", HOLDERS)
def test_it_reaches_any_holder(kind):
    loaded = graphser.rebuild(recorded(lambda: Holder(2, kind)), override={"": {"k": 3}})
    assert_same(loaded, Holder(3, kind))


class Chancy(nn.Module):
    def __init__(self, k=2, sigma=1.0, std=1.0, depth=1):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(depth))
        self.fc = nn.Linear(2, 2)
        nn.init.normal_(self.fc.weight, std=std)
        self.register_buffer("features", sigma * torch.randn(7))
        self.order, self.pick = np.random.permutation(9).tolist(), random.random()
        self.k, self.sigma = k, sigma


def test_random_members_keep_their_saved_values():
    model = recorded(Chancy)
    with pytest.warns(UserWarning, match=r"^override: no saved .*: layers.1.weight, layers.1.bias.$"):
        loaded = graphser.rebuild(model, override={"": {"k": 3, "depth": 2}})
    del loaded.layers[1]
    model.k = 3
    assert_same(loaded, model)


def test_a_random_member_that_an_argument_scales_is_named():
    model = recorded(Chancy)
    with pytest.warns(UserWarning, match="keep their saved values.*: features.$"):
        assert torch.equal(graphser.rebuild(model, override={"": {"sigma": 2.0}}).features, model.features)


@pytest.mark.parametrize("others", [{}, {"k": 3}])
def test_an_argument_without_effect_is_named(others):
    model = recorded(Chancy)
    with pytest.warns(UserWarning, match="^override: std has no effect[^\n]*$"):
        loaded = graphser.rebuild(model, override={"": {"std": 2.0, **others}})
    assert torch.equal(loaded.fc.weight, model.fc.weight)


class Stamped(nn.Module):
    def __init__(self, k):
        super().__init__()
        self.settings = {"k": k, "made": time.perf_counter()}


def test_a_holder_with_a_part_that_always_differs():
    model = recorded(lambda: Stamped(2))
    model.settings["mine"] = 1
    settings = graphser.rebuild(model, override={"": {"k": 3}}).settings
    assert settings == model.settings | {"k": 3}


PRESETS = {2: {"k": 2, "steps": 0}, 3: {"k": 3, "steps": 0}}


class Mixed(nn.Module):
    def __init__(self, k):
        super().__init__()
        parts = {
            "k": k,
            "layer": nn.Linear(2, 2),
            "weight": nn.Parameter(torch.ones(2)),
            "noise": torch.randn(3),
        }
        self.parts, self.preset = argparse.Namespace(inner=[parts]), PRESETS[k]


def test_what_lies_beside_the_argument_in_a_holder_stays_as_saved():
    model = recorded(lambda: Mixed(2))
    parts = model.parts.inner[0]
    zoo.nudge(parts["layer"]), parts["weight"].data.zero_()
    model.preset = model.preset | {"steps": 9}
    loaded = graphser.rebuild(model, override={"": {"k": 3}})
    parts["k"] = model.preset["k"] = 3
    assert_same(loaded, model)
    assert PRESETS[3]["steps"] == 0


class Stack(nn.Module):
    def __init__(self, depth=3, p=0.1, width=2, temperature=1.0):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(p)) for _ in range(depth))
        self.head = nn.Linear(width, 2)
        self.temperature, self.scale = temperature, nn.Parameter(torch.tensor(temperature))


def test_a_deleted_layer_stays_deleted():
    model = recorded(Stack)
    del model.blocks[0]
    model.blocks[0](zoo.data(4, 2))
    loaded = graphser.rebuild(model, override={"": {"p": 0.3}})
    for block in model.blocks:
        block[1].p = 0.3
    assert_same(loaded, model)
    with pytest.raises(graphser.RestoreError, match="'blocks' cannot get more layers"):
        graphser.rebuild(model, override={"": {"depth": 4}})


def test_an_edit_that_an_override_undoes_is_named_and_undone_whole():
    model = recorded(Stack)
    model.head = nn.Linear(2, 9)
    with pytest.warns(UserWarning, match="now as the constructor makes them: head."):
        head = graphser.rebuild(model, override={"": {"width": 6}}).head
    assert (head.weight.shape, head.bias.shape, head.out_features) == ((2, 6), (2,), 2)


def test_a_parameter_that_would_start_otherwise_is_named():
    with pytest.warns(UserWarning, match="other initial values, but they keep their saved ones: scale.$"):
        assert graphser.rebuild(recorded(Stack), override={"": {"temperature": 5.0}}).scale == 1


class Head(nn.Module):
    def __init__(self, body, freeze=False, p=0.1, classes=2):
        super().__init__()
        self.body = body.requires_grad_(not freeze)
        self.drop, self.fc = nn.Dropout(p), nn.Linear(body.out_features, classes)


def test_dtype_and_requires_grad_follow_and_the_values_stay():
    model = recorded(lambda: Head(nn.Linear(2, 3)))
    loaded = roundtrip(model, trust=[Head], override={"": {"freeze": True}})
    assert not loaded.body.weight.requires_grad and torch.equal(loaded.body.weight, model.body.weight)
    norm = zoo.nudge(nn.BatchNorm1d(2))
    norm(zoo.data(4, 2))
    assert_same(roundtrip(norm, override={"": {"dtype": torch.float64}}), norm.double())


class Averaging(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.register_buffer("mean", torch.tensor(0.1, dtype=dtype))


def test_a_buffer_that_is_only_rounded_otherwise_keeps_its_values():
    model = recorded(Averaging)
    model.mean.fill_(9)
    assert_same(graphser.rebuild(model, override={"": {"dtype": torch.float64}}), model.double())


def test_after_an_edit():
    model = recorded(lambda: Head(nn.Linear(2, 3)))
    edited = graphser.rebuild(model, override={"drop": {"p": 0.3}})
    edited.fc = nn.Linear(3, 7)
    loaded = graphser.rebuild(edited, override={"": {"p": 0.2, "classes": 7}})
    assert loaded.drop.p == 0.2 and torch.equal(loaded.fc.weight, edited.fc.weight)
    with pytest.warns(UserWarning, match="p is what the module was built with.*: drop, fc, drop.p, "):
        graphser.rebuild(edited, override={"": {"p": 0.1}})
    assert_same(graphser.rebuild(model, override={"": {"p": 0.1}}), model)


def test_a_module_that_takes_the_overridden_one_follows():
    model = recorded(lambda: Head(nn.Linear(2, 3)))
    with pytest.warns(UserWarning, match="initialised: fc.weight, body.weight, body.bias.$"):
        loaded = roundtrip(model, trust=[Head], override={"body": {"out_features": 5}})
    assert loaded.fc(loaded.body(torch.ones(2))).shape == (2,) and torch.equal(loaded.fc.bias, model.fc.bias)


@pytest.mark.parametrize("build", [lambda make: make(), recorded])
def test_active_dims_under_scale_kernels(build):
    def kernel(dims):
        torch.manual_seed(0)
        return zoo.nudge(kernels.ScaleKernel(kernels.ScaleKernel(kernels.RBFKernel(active_dims=dims))))

    loaded = roundtrip(build(lambda: kernel([0])), override={"base_kernel.base_kernel": {"active_dims": [1]}})
    assert_same(loaded, kernel([1]))


def test_a_prior_that_the_user_registered_survives_another():
    kernel = recorded(kernels.RBFKernel)
    kernel.register_prior("mine", priors.NormalPrior(0.0, 1.0), "raw_lengthscale")
    loaded = roundtrip(kernel, override={"": {"lengthscale_prior": priors.GammaPrior(2.0, 3.0)}})
    assert {name for name, *_ in loaded.named_priors()} == {"mine", "lengthscale_prior"}


def test_one_layer_of_an_unrecorded_stack_changes_alone():
    stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
    loaded = roundtrip(stack, override={"layers.0": {"dropout": 0.0}})
    assert [layer.dropout.p for layer in loaded.layers] == [0.0, 0.1]


@pytest.mark.parametrize("build", [lambda make: make(), recorded])
@pytest.mark.parametrize(
    ("cls", "changes"),
    [
        *[(nn.LSTM, each) for each in ({"hidden_size": 5}, {"input_size": 3}, {"proj_size": 2})],
        *[(nn.RNN, {"nonlinearity": "relu"}), (nn.GRU, {"bidirectional": True})],
        *[(nn.Transformer, each) for each in ({"dropout": 0.0}, {"nhead": 1}, {"num_encoder_layers": 2})],
        *[
            (nn.Transformer, each)
            for each in ({"batch_first": True}, {"dim_feedforward": 6}, {"bias": False})
        ],
    ],
)
def test_arguments_that_a_signature_hides(build, cls, changes):
    warnings.filterwarnings("ignore", "enable_nested_tensor|override: no saved values")
    names = ["input_size", "hidden_size"]
    if cls is nn.Transformer:
        names = ["d_model", "nhead", "num_encoder_layers", "num_decoder_layers", "dim_feedforward"]
    arguments = dict(zip(names, (4, 2, 1, 1, 8) if cls is nn.Transformer else (2, 4)))
    model = build(lambda: cls(*arguments.values()))
    loaded = roundtrip(model, override={"": changes})
    expected = cls(**arguments | changes)
    expected.load_state_dict(loaded.state_dict())
    assert_same(loaded, expected)
    saved = model.state_dict()
    fitting = [
        key for key, value in loaded.state_dict().items() if key in saved and saved[key].shape == value.shape
    ]
    assert all(torch.equal(loaded.state_dict()[key], saved[key]) for key in fitting)


def test_a_transformer_with_custom_stacks_says_that_it_cannot():
    model = nn.Transformer(4, 2, custom_encoder=nn.Identity(), custom_decoder=nn.Identity())
    with pytest.raises(graphser.RestoreError, match="nhead would not reach the layers"):
        roundtrip(model, override={"": {"nhead": 1}})


def blocks():
    return nn.ModuleDict(
        {key: nn.ModuleDict({"dropout": nn.Dropout(), "fc": nn.Linear(2, 2)}) for key in "ab"}
    )


def test_a_glob_names_the_nodes_that_match_and_an_exact_key_wins():
    override = {"b.dropout": {"p": 0.2}, "*.dropout": {"p": 0.0, "inplace": True}}
    loaded = roundtrip(blocks(), override=override)
    assert [(block.dropout.p, block.dropout.inplace) for block in loaded.values()] == [
        (0.0, True),
        (0.2, True),
    ]
    assert roundtrip({"m": blocks()}, only="m", override={"a.d*": {"p": 0.0}}).a.dropout.p == 0.0


def test_a_glob_does_not_name_the_children():
    model = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8))
    assert roundtrip(model, override={"?": {"norm_first": True}})[0].norm_first


def test_a_shared_module_answers_to_each_name():
    model = blocks()
    model.b.dropout = model.a.dropout
    loaded = roundtrip(model, override={"b.*out": {"p": 0.0}})
    assert loaded.a.dropout is loaded.b.dropout and loaded.a.dropout.p == 0.0


@pytest.mark.parametrize(
    ("key", "message"), [("*.dropuot", "there is no node"), ("a.*", "takes no argument 'p'")]
)
def test_a_glob_that_does_not_fit_is_an_error(key, message):
    with pytest.raises(graphser.RestoreError, match=message):
        roundtrip(blocks(), override={key: {"p": 0.0}})
