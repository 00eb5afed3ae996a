"""Where a class of the default table looks a stored string up, or takes a stored class, that is checked."""

import argparse
import ast
import collections
import contextlib
import sys
from pathlib import Path

import gpytorch
import pytest
import torch
from crafting import Craft
from helpers import assert_same, roundtrip
from table_source import called_name, of_reviewed_releases, trees_that_mention
from torch import nn
from torch.nn.utils import parametrize, prune

import graphser
from graphser._core import registry
from graphser.libraries.torch import lookups

BY_NAME = {"getattr", "setattr", "delattr", "attrgetter", "methodcaller"}
METHODS_BY_NAME = {"__getattr__", "__getattribute__", "__setattr__", "__delattr__"}


def is_computed(node):
    """Tell a change of class, or an access to an attribute whose name is not written out."""
    if isinstance(node, ast.Attribute):
        return node.attr == "__class__" and isinstance(node.ctx, ast.Store)
    if not isinstance(node, ast.Call) or called_name(node) not in BY_NAME | METHODS_BY_NAME:
        return False
    name = node.args[name_position(node)]
    return not isinstance(name, ast.Constant) or name.value == "__class__"


def name_position(call):
    if called_name(call) in ("getattr", "setattr", "delattr"):
        return 1
    if called_name(call) == "__setattr__":
        return -2
    return -1 if called_name(call) in METHODS_BY_NAME else 0


def what_is_named(node):
    return "__class__" if isinstance(node, ast.Attribute) else ast.unparse(node.args[name_position(node)])


def places():
    """Return a line for each function that has such accesses, with what gives their names."""
    lines = set()
    for name, tree in trees_that_mention({*BY_NAME, *METHODS_BY_NAME, "__class__"}):
        if accesses := {what_is_named(node) for node in ast.walk(tree) if is_computed(node)}:
            lines.add(f"{name}: {', '.join(sorted(accesses))}")
    return lines


def reviewed_places():
    """Return the heading of each line of lookups.txt."""
    headings = {}
    for line in Path(__file__).with_name("lookups.txt").read_text().splitlines():
        if line.startswith("["):
            heading = line.strip("[]")
        elif line and not line.startswith("#"):
            headings[line] = heading
    return headings


def test_every_computed_access_has_been_reviewed():
    """A release that adds or changes one fails here. Read it, and list it under the check that covers it."""
    found, reviewed = places(), reviewed_places()
    assert of_reviewed_releases(found - reviewed.keys()) == set()
    gone = of_reviewed_releases(reviewed.keys() - found)
    assert {line for line in gone if line.partition(".")[0] not in sys.stdlib_module_names} == set()


def test_every_check_in_the_list_has_a_case():
    assert {heading for heading in reviewed_places().values() if " " not in heading} <= CASES.keys()


def having(obj, **attributes):
    vars(obj).update(attributes)
    return obj


def with_hook_on(name):
    layer = nn.utils.spectral_norm(nn.Linear(1, 1))
    next(iter(layer._forward_pre_hooks.values())).name = name
    return layer


def with_prior_on(name, **attributes):
    kernel = having(gpytorch.kernels.RBFKernel(), **attributes)
    kernel.register_prior("prior", gpytorch.priors.NormalPrior(0.0, 1.0), name)
    return kernel


def parametrized(name):
    layer = nn.Module()
    layer.register_buffer(name, torch.ones(1))
    return parametrize.register_parametrization(layer, name, nn.Identity())


# By check: objects that only it refuses.
CASES = {
    "check_keys": [
        lambda: having(nn.ParameterDict(), _keys={"__doc__": None}),
        lambda: having(nn.ParameterDict(), _keys={"extra_repr": None}),
        lambda: having(nn.ParameterDict(), _keys={torch.torch_version.TorchVersion("__doc__"): None}),
        lambda: having(nn.ParameterDict(), _keys=["weight"]),
        lambda: having(nn.ParameterDict(), _keys=collections.defaultdict(int)),
    ],
    "check_naming_methods": [
        lambda: having(nn.ParameterDict(), _key_to_attr=abs),
        lambda: having(nn.ParameterList(), _get_abs_string_index=abs),
        lambda: having(nn.ModuleList(), _get_abs_string_index=abs),
        lambda: having(nn.Sequential(), _get_item_by_idx=abs),
    ],
    "check_weight_names": [
        lambda: having(nn.GRU(1, 1), _all_weights=[["__doc__"]]),
        lambda: having(nn.GRU(1, 1), _all_weights=[{"__doc__": 1}]),
        lambda: having(nn.RNN(1, 1), all_weights=[["extra_repr"]]),
        lambda: having(nn.LSTM(1, 1), _flat_weights_names=["__doc__"]),
    ],
    "check_class_to_become": [
        lambda: having(nn.LazyLinear(1), cls_to_become=nn.Identity),
        lambda: having(nn.UninitializedBuffer(), cls_to_become=nn.Parameter),
        lambda: having(nn.Identity(), cls_to_become=nn.ReLU),
        lambda: argparse.Namespace(cls_to_become=collections.UserList),
        lambda: having(LazyScale(), cls_to_become=nn.ParameterDict),
    ],
    "check_hooks_name_tensors": [lambda: with_hook_on("extra_repr"), lambda: with_hook_on("_parameters")],
    "check_hook_name": [lambda: having(prune.Identity(), _tensor_name="__doc__")],
    "check_priors_name_tensors": [
        lambda: with_prior_on("__doc__"),
        lambda: with_prior_on("child.__doc__", **{"child.__doc__": torch.ones(1)}),
    ],
    "check_buffered_names": [
        lambda: having(gpytorch.priors.LogNormalPrior(0.0, 1.0), **{"_buffered___doc__": "text"})
    ],
    "check_parametrized_names": [lambda: parametrized("cls_to_become")],
    "check_chained_maps": [lambda: collections.ChainMap(nn.ParameterDict(), {"__doc__": None})],
}


class LazyScale(nn.modules.lazy.LazyModuleMixin, nn.Module):
    pass


TRUST = [LazyScale, nn.ParameterDict, collections.ChainMap]  # no check gives way to trust


@contextlib.contextmanager
def without(check):
    """Take one check out of the registry."""
    registry.rules_for(gpytorch.priors.Prior)  # which imports all of them
    by_class = registry._rules["checks"]
    taken = [(cls, rule) for cls, rules in by_class.items() for rule in rules if rule.__name__ == check]
    assert taken
    for cls, rule in taken:
        registry.unregister_rule("checks", cls, rule)
    try:
        yield
    finally:
        for cls, rule in taken:
            registry.register_rule("checks", [cls], rule)


@pytest.mark.parametrize(("check", "number"), [(key, n) for key in CASES for n in range(len(CASES[key]))])
def test_save_and_load_refuse_alike_and_only_because_of_the_check(check, number):
    saved = {"culprit": CASES[check][number]()}
    with without(check):
        data = graphser.dumps(saved)
        graphser.loads(data, trust=TRUST)
    with pytest.raises(graphser.SaveError, match="culprit"):
        graphser.dumps(saved)
    with pytest.raises(graphser.FormatError, match="never allowed"):
        graphser.loads(data, trust=TRUST)


@pytest.mark.parametrize("check", ["check_keys", "check_chained_maps"])
def test_a_constructor_is_given_nothing_unchecked(check):
    with without(check):
        c = Craft(CASES[check][0]())
    for node in c.graph.nodes.values():
        node.held, node.origin = False, "assembled"
    root = c.node(nn.Identity, c.graph.root, origin="recorded")
    c.graph.versions["torch"] = "1.0"  # so that constructors run
    with pytest.raises(graphser.FormatError, match="never allowed"):
        graphser.loads(c.file(root), trust=TRUST)


@pytest.mark.parametrize("cls", [nn.ParameterDict, nn.ModuleDict, nn.Sequential])
def test_a_constructor_sets_no_dunder_for_a_file(cls):
    c = Craft()
    items = collections.OrderedDict(__note__=c.node(nn.ReLU))
    root = c.node(cls, items, origin="recorded", fields={"attributes": {"_keys": c.dict()}})
    c.graph.versions["torch"] = "1.0"
    with pytest.raises(graphser.FormatError, match="dunder as a key"):
        graphser.loads(c.file(root))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.ParameterDict({"weight": torch.ones(1), "copy": 3, "layer": nn.ReLU()}),
        lambda: parametrize.register_parametrization(nn.ParameterDict({"a": torch.ones(1)}), "a", nn.Tanh()),
        lambda: nn.GRU(1, 1, num_layers=2, bidirectional=True),
        lambda: having(nn.LazyLinear(1), cls_to_become=None),
        lambda: having(nn.LazyLinear(1), cls_to_become=nn.Linear),
        lambda: having(LazyScale(), cls_to_become=nn.Identity),
        lambda: with_prior_on("lengthscale"),
    ],
)
def test_what_users_do_is_not_refused(make):
    model = make()
    assert_same(roundtrip(model, trust=LazyScale), model)


def test_a_parametrized_tensor_is_not_computed_to_check_its_name():
    kernel = with_prior_on("raw_lengthscale")
    parametrize.register_parametrization(kernel, "raw_lengthscale", nn.Identity())
    calls = []
    kernel.parametrizations.raw_lengthscale[0].register_forward_hook(lambda *_: calls.append(1))
    assert lookups.fault_in_tensor_name(kernel, "raw_lengthscale") is None and not calls
