"""A file needs trust for the stock names with which it could compute the name of an attribute."""

import argparse
import collections
import contextlib
import io
import operator
import types
from functools import partial

import pytest
import torch
from crafting import Craft
from helpers import assert_same, roundtrip
from table_source import RESOLVED
from torch import nn
from torch.nn.utils.weight_norm import WeightNorm

import graphser
from graphser._core.trust.computed_names import CLASSES_THAT_TAKE_NAMES

NOTE = {"__doc__": "note"}
PARAMETER_DICT = "torch.nn.modules.container.ParameterDict"


def network_of(function):
    net = graphser.Network()
    net.output(net.add("result", function, net.input("a"), net.input("b")))
    return net


def updater_of_members():
    layer = nn.Linear(1, 1)
    return layer, partial(operator.ior, layer._buffers, NOTE)


@pytest.mark.parametrize(
    ("make", "needed"),
    [
        (lambda: partial(operator.ior, nn.ParameterDict(), NOTE), "_operator.ior"),
        (lambda: partial(operator.or_, nn.ParameterDict(), NOTE), "_operator.or_"),
        (lambda: [network_of(operator.ior), nn.ParameterDict()], "_operator.ior"),
        (lambda: [collections.ChainMap(NOTE), nn.ParameterDict()], "collections.ChainMap"),
        (updater_of_members, "_operator.ior"),
        (lambda: partial(nn.ParameterDict, NOTE), PARAMETER_DICT),
        (lambda: nn.TransformerEncoderLayer(2, 1, 2, activation=nn.ParameterDict), PARAMETER_DICT),
        (lambda: collections.defaultdict(argparse.Namespace), "argparse.Namespace"),
        (lambda: types.SimpleNamespace(inner=types.SimpleNamespace), "types.SimpleNamespace"),
        (lambda: WeightNorm, "torch.nn.utils.weight_norm.WeightNorm"),
    ],
)
def test_they_need_trust_and_inspect_says_so(make, needed):
    data = graphser.dumps(make())
    assert graphser.inspect(io.BytesIO(data)).untrusted == [needed]
    with pytest.raises(graphser.UntrustedError) as refusal:
        graphser.loads(data)
    assert refusal.value.names == [needed]
    assert type(graphser.loads(data, trust=[needed])) is type(make())


@pytest.mark.parametrize(
    "make",
    [
        lambda: [argparse.Namespace(rate=0.1), types.SimpleNamespace(rate=0.1)],
        lambda: [nn.ParameterDict({"a": torch.ones(1)}), network_of(operator.iadd)],
        lambda: [network_of(operator.ior), network_of(operator.or_), collections.ChainMap({"a": 1})],
        lambda: WeightNorm("weight", 0),
        lambda: [nn.Sequential, nn.ModuleDict, nn.LSTM],
    ],
)
def test_their_usual_uses_need_none(make):
    saved = make()
    assert_same(roundtrip(saved), saved)


def test_an_entry_without_them_loads_alone():
    data = graphser.dumps({"mask": network_of(operator.or_), "weights": nn.ParameterDict()})
    assert graphser.loads(data, only="mask")(1, 2) == 3


def test_a_namespace_is_never_made_from_a_dict():
    craft = Craft()
    root = craft.call(types.SimpleNamespace, craft.dict(**NOTE))
    with pytest.raises(graphser.FormatError, match="arguments that no saved value has"):
        graphser.loads(craft.file(root))


def takes_a_name(cls):
    """Tell whether an instance ends up with the attribute that it is told, or with a note to look it up."""
    for args, kwargs in [((NOTE,), {}), ((), NOTE), (("__doc__", 1), {})]:
        with contextlib.suppress(Exception):
            state = vars(cls(*args, **kwargs))
            if "__doc__" in state or state.get("name") == "__doc__":
                return True
    return False


@pytest.mark.filterwarnings("ignore")
def test_the_list_has_every_class_of_the_table_that_takes_a_name():
    classes = {name: found for name, found in RESOLVED.items() if isinstance(found, type)}
    assert {name for name, cls in classes.items() if takes_a_name(cls)} == CLASSES_THAT_TAKE_NAMES
