"""The default table of trusted names is what was reviewed, and no upgrade widens it unseen."""

import argparse
import ast
import collections
import contextlib
import datetime
import decimal
import fractions
import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import random
import re
import textwrap
import types
import uuid
from pathlib import Path

import catalogue_gpytorch
import catalogue_torch
import gpytorch
import numpy as np
import pytest
import torch
from helpers import roundtrip
from packaging.version import Version
from torch.distributions.constraints import Constraint
from torch.optim import swa_utils

from graphser._core.trust import table as trusted

# The table was drawn up with these. An older release may lack an entry.
REVIEWED_WITH = {"torch": "2.13", "gpytorch": "1.15", "linear_operator": "0.6", "numpy": "2.4"}
OTHER_SPELLINGS = {
    "numpy.bool_",  # NumPy 2 calls it `bool`
    "gpytorch.distributions.delta.Delta",  # Pyro's class stands here where Pyro is installed
}

REVIEWED_CALLS = {
    *("collections.Counter", "decimal.Decimal", "fractions.Fraction", "random.Random"),
    *("types.SimpleNamespace", "torch.torch_version.TorchVersion"),
    *("datetime.date", "datetime.datetime", "datetime.time", "datetime.timedelta", "datetime.timezone"),
    "graphser.libraries.tokenizers.from_json",
    "torch.nn.utils.rnn.PackedSequence",
}

# One entry covers every lambda of its function, so these are all the bodies that there may be.
HYPERPARAMETERS = """
    alpha angle angular_weights beta constant deg_free noise offset period_length probs radius scale variance
"""
REVIEWED_LAMBDAS = {
    *(f"m.{name}" for name in HYPERPARAMETERS.split()),
    *(f"m._set_{name}(v)" for name in HYPERPARAMETERS.split()),
    *("m.task_noises", "m._eval_covar_matrix", "m._eval_covar_matrix()"),
}

DANGEROUS = {
    *("open", "eval", "exec", "compile", "__import__", "import_module", "load", "loads", "save", "dump"),
    *("from_file", "fromfile", "system", "Popen", "urlopen", "script", "load_library", "share_memory_"),
}
# On a GPU, these fetch one fixed module of torch's own. No argument takes part in its name.
REVIEWED_IMPORTS = {
    "torch.nn.functional.interpolate",
    "torch.nn.functional.pad",
    "torch.nn.functional.max_pool3d_with_indices",
}


def resolve(name):
    """The object that a name leads to, through modules and then classes, or None."""
    parts = name.split(".")
    for cut in range(len(parts) - 1, 0, -1):
        try:
            module = importlib.import_module(".".join(parts[:cut]))
        except ImportError:
            continue
        return functools.reduce(
            lambda owner, part: None if owner is None else getattr(owner, part, None), parts[cut:], module
        )
    return None


def tree_of(function):
    return ast.parse(textwrap.dedent(inspect.getsource(function)))


def inner_functions(name):
    outer, _, inner = name.partition(".<locals>.")
    nodes = ast.walk(tree_of(resolve(outer))) if resolve(outer) else ()
    functions = [node for node in nodes if isinstance(node, ast.Lambda | ast.FunctionDef)]
    return [node for node in functions if getattr(node, "name", "<lambda>") == inner]


def own_names(value):
    owner = getattr(value, "__objclass__", value)
    module = "numpy" if isinstance(value, np.ufunc) else owner.__module__  # NumPy 1's know none
    return {f"{module}.{getattr(value, key, '')}" for key in ("__qualname__", "__name__")}


INNER = sorted(name for name in trusted.TRUSTED_NAMES if "<locals>" in name)
RESOLVED = {name: resolve(name) for name in sorted(trusted.TRUSTED_NAMES.difference(INNER))}


def test_each_line_is_one_name_and_comes_once():
    files = Path(trusted.__file__).parent.glob("*.txt")
    lines = [line for path in files for line in path.read_text().splitlines() if line and line[0] != "#"]
    assert all(re.fullmatch(r"\w+(\.(\w+|<locals>|<lambda>))+( call)?", line) for line in lines)
    assert len(lines) == len(trusted.TRUSTED_NAMES)


def test_each_name_exists():
    absent = [name for name, value in RESOLVED.items() if value is None]
    absent += [name for name in INNER if not inner_functions(name)]
    if importlib.util.find_spec("tokenizers") is None:
        absent = [name for name in absent if "tokenizers" not in name]
    installed = {library: importlib.metadata.version(library) for library in REVIEWED_WITH}
    older = {
        library for library, seen in REVIEWED_WITH.items() if Version(installed[library]) < Version(seen)
    }
    assert {name for name in absent if name.partition(".")[0] not in older} <= OTHER_SPELLINGS


def test_no_name_is_a_package_or_leads_to_something_defined_elsewhere():
    found = {name: value for name, value in RESOLVED.items() if value is not None}
    assert [name for name, value in found.items() if isinstance(value, types.ModuleType)] == []
    named = {name: value for name, value in found.items() if not isinstance(value, Constraint)}  # constants
    assert {name for name, value in named.items() if name not in own_names(value)} <= OTHER_SPELLINGS


def test_only_the_reviewed_names_may_be_called():
    assert trusted.CALLABLE_NAMES == REVIEWED_CALLS


def test_the_lambdas_are_those_that_were_reviewed():
    lambdas = [node for name in INNER if name.endswith("<lambda>") for node in inner_functions(name)]
    assert lambdas
    assert {ast.unparse(node.body) for node in lambdas} <= REVIEWED_LAMBDAS


def calls_in(tree):
    called = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return {getattr(node, "attr", getattr(node, "id", None)) for node in called}


def test_what_a_file_can_run_calls_nothing_that_opens_imports_or_compiles():
    """Looks one level deep: into each function, and into what builds or fills an instance of each class."""
    trees = [(name, tree) for name in INNER for tree in inner_functions(name)]
    seen = set()
    for name, value in RESOLVED.items():
        functions = [value]
        if isinstance(value, type):
            functions = [getattr(value, key, None) for key in ("__new__", "__init__", "__setstate__")]
        for function in set(filter(inspect.isfunction, functions)) - seen:
            seen.add(function)
            with contextlib.suppress(OSError, TypeError):  # generated, or a wrapper around C
                trees.append((name, tree_of(function)))
    assert len(trees) > 400
    assert {name for name, tree in trees if calls_in(tree) & DANGEROUS} <= REVIEWED_IMPORTS


STAY_OUT = """
    builtins.getattr builtins.setattr builtins.type builtins.eval builtins.open builtins.str builtins.bytes
    _operator.attrgetter operator.attrgetter operator.methodcaller re.compile functools.reduce
    torch.serialization.load torch.from_file torch.compile torch._C.TensorBase.type torch._C.TensorBase.set_
    torch._C.TensorBase.apply_ numpy.load numpy.ndarray gpytorch.module.Module.initialize
    gpytorch.kernels.keops.rbf_kernel.RBFKernel gpytorch.module.Module.register_prior.<locals>.closure_new
    linear_operator.operators.keops_linear_operator.KeOpsLinearOperator
"""


@pytest.mark.parametrize("name", STAY_OUT.split())
def test_what_must_stay_out(name):
    assert name not in trusted.TRUSTED_NAMES


def test_every_class_that_users_expect_is_listed():
    """A release that adds one fails here until the class has been reviewed."""
    optim = [torch.optim, torch.optim.lr_scheduler, torch.distributions]
    bases = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.distributions.Distribution)
    classes = {c for m in optim for c in vars(m).values() if isinstance(c, type) and issubclass(c, bases)}
    classes -= {*bases, torch.optim.lr_scheduler._LRScheduler}
    classes |= {case.cls for case in catalogue_torch.CASES + catalogue_gpytorch.CASES}
    names = {f"{cls.__module__}.{cls.__qualname__}" for cls in classes}
    assert {name for name in names - trusted.TRUSTED_NAMES if ".keops." not in name} == set()


@pytest.mark.parametrize(
    "value",
    [
        *(datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), datetime.date(2020, 1, 2), datetime.time(1)),
        *(decimal.Decimal("0.1"), fractions.Fraction(1, 3), uuid.UUID(int=5), collections.Counter("aab")),
        *(types.SimpleNamespace(a=1), argparse.Namespace(a=1), collections.defaultdict(list, a=[1])),
        *(collections.ChainMap({"a": 1}), collections.UserDict(a=1), np.float32, torch.Tensor.relu),
        *(torch.nn.functional.max_pool2d, torch.nn.functional.logsigmoid, torch.special.expit),
        *(torch.nn.init.xavier_uniform_, torch.distributions.constraints.simplex),
    ],
    ids=lambda value: getattr(value, "__name__", type(value).__name__),
)
def test_a_listed_value_comes_back_with_no_trust(value):
    assert roundtrip([value]) == [value]


@pytest.mark.parametrize(
    "rng",
    [random.Random(1), np.random.RandomState(1), np.random.default_rng(1)],
    ids=lambda rng: type(rng).__name__,
)
def test_a_random_generator_goes_on_where_it_was(rng):
    rng.random()
    assert roundtrip([rng])[0].random() == rng.random()


def test_distributions_come_back_with_no_trust():
    d, x = torch.distributions, torch.tensor([0.2, 0.7])
    lazy = gpytorch.kernels.RBFKernel()(x).evaluate_kernel().add_jitter()
    saved = [
        d.Independent(d.Beta(x, 2.0), 1),
        d.TransformedDistribution(d.LogNormal(x, 1.0), [d.ExpTransform().inv, d.AffineTransform(0, 2)]),
        gpytorch.distributions.MultivariateNormal(x, lazy),
    ]
    for got, want in zip(roundtrip(saved), saved, strict=True):
        assert torch.equal(got.log_prob(x), want.log_prob(x))


def test_an_averaged_model_goes_on_averaging():
    averaged = swa_utils.AveragedModel(
        torch.nn.Linear(2, 2), multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9)
    )
    averaged.update_parameters(torch.nn.Linear(2, 2))
    loaded, newer = roundtrip(averaged), torch.nn.Linear(2, 2)
    for model in (averaged, loaded):
        model.update_parameters(newer)
    assert torch.equal(loaded.module.weight, averaged.module.weight)
