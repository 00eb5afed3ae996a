"""The constructor call that is read off each module of torch.nn and GPyTorch is right by itself."""

import copy
import subprocess
import sys
import warnings

import catalogue_gpytorch
import catalogue_torch
import gpytorch
import pytest
import torch
from catalogue import parameters_of, settings
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from graphser.libraries.rules import rules_for

LIBRARIES = pytest.mark.parametrize("library", [catalogue_torch, catalogue_gpytorch], ids=["nn", "gpytorch"])
CASES = catalogue_torch.CASES + catalogue_gpytorch.CASES
ASSEMBLED = {*catalogue_torch.ASSEMBLED, *catalogue_gpytorch.ASSEMBLED}

ONE_VALUE_ONLY = {"padding_mode": "ConvTranspose", "combine_terms": "DeepPredictiveLogLikelihood"}


def call_of(module):
    return rules_for(type(module)).infer(module)


def constructed(module):
    args, kwargs = call_of(module)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", DeprecationWarning)
        return parametrize.type_before_parametrizations(module)(*args, **kwargs)


@LIBRARIES
def test_every_class_has_a_case_or_a_reason(library):
    covered = {case.cls for case in library.CASES}
    assert not {cls.__name__ for cls in library.CLASSES - covered} - set(library.NO_CASE)
    assert not {cls.__name__ for cls in covered} & set(library.NO_CASE)


@LIBRARIES
def test_every_argument_is_given_a_value_other_than_its_default(library):
    missing = {case.cls: set(parameters_of(case.cls.__init__)) - library.NOT_VARIED for case in library.CASES}
    for case in library.CASES:
        case.build()
        missing[case.cls] -= case.given
        missing[case.cls] -= {name for name, owner in ONE_VALUE_ONLY.items() if owner in case.cls.__name__}
    assert not {cls: names for cls, names in missing.items() if names}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.cls.__name__)
def test_the_call_alone_gives_the_same_structure_and_settings(case):
    model = case.build()
    for module in model.modules():
        if type(module).__name__ in ASSEMBLED or type(module) in catalogue_gpytorch.USER_CLASSES:
            assert rules_for(type(module)).infer is None
            continue
        before, generator = settings(module), torch.get_rng_state()
        call_of(module)
        assert torch.equal(torch.get_rng_state(), generator)
        assert settings(module) == before
        again = settings(constructed(module))
        if isinstance(module, nn.TransformerEncoder):  # it is asked for only where it can be used
            before[".enable_nested_tensor"] = before[".use_nested_tensor"]
        assert again == before


@pytest.mark.parametrize(
    ("module", "args", "kwargs"),
    [
        (nn.Linear(8, 5), (8, 5), {}),
        (nn.Conv2d(3, 4, 3, bias=False), (3, 4, (3, 3)), {"bias": False}),
        (nn.BatchNorm2d(4, momentum=None, affine=False), (4,), {"momentum": None, "affine": False}),
        (nn.MaxPool2d(2), (2,), {}),
        (nn.LSTM(3, 4, 2), (3, 4), {"num_layers": 2}),
        (nn.MultiheadAttention(4, 2), (4, 2), {}),
        (gpytorch.priors.GammaPrior(3.0, 0.1), (3.0, 0.1), {}),
        (gpytorch.priors.SmoothedBoxPrior(0.1, 3.0), (0.1, 3.0), {}),
        (gpytorch.constraints.Interval(0.01, 9.0).double(), (0.01, 9.0), {}),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_a_call_reads_as_it_was_typed(module, args, kwargs):
    assert call_of(module) == (args, kwargs)


def test_a_number_that_float32_cannot_hold_stays_a_tensor():
    prior = gpytorch.priors.NormalPrior(*torch.tensor([0.0, 1e-60], dtype=torch.float64))
    assert constructed(prior).scale.item() == 1e-60


def test_the_call_follows_later_edits():
    conv, norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
    conv.bias, conv.stride, norm.eps = None, 2, 0.1
    assert call_of(conv).kwargs == {"stride": 2, "bias": False}
    assert call_of(norm).kwargs == {"eps": 0.1}


def test_a_pruned_or_parametrized_bias_counts_and_is_not_computed():
    assert call_of(prune.l1_unstructured(nn.Linear(3, 4), "bias", 0.5)) == ((3, 4), {})
    layer = parametrizations.spectral_norm(parametrizations.spectral_norm(nn.Linear(3, 4)), "bias")
    before = copy.deepcopy(layer.state_dict())
    assert rules_for(nn.Linear).infer(layer) == ((3, 4), {})
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, dropout=0.5),
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6), 2),
        lambda: nn.Transformer(4, 2, 1, 1, 6),
    ],
)
def test_the_call_does_not_repeat_the_constructors_warning(make):
    module = make()
    assert constructed(module).state_dict().keys() == module.state_dict().keys()


def test_children_that_no_call_can_name_mean_assembly():
    modules, layers = nn.ModuleList([nn.ReLU()]), nn.Sequential()
    modules.extra, layers.type = nn.ReLU(), nn.ReLU()
    assert call_of(modules) is None
    assert call_of(layers) is None


def test_the_rules_for_torch_import_nothing_heavy():
    code = (
        "import sys, torch; before = set(sys.modules); import graphser.libraries.torch.calls;"
        "print(*{'torch._dynamo', 'gpytorch'} & set(sys.modules) - before)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""
