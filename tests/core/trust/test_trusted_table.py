"""The default table of trusted names is what was reviewed, and no upgrade widens it unseen."""

import argparse
import ast
import collections
import datetime
import decimal
import fractions
import importlib.util
import random
import re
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
from table_source import (
    INNER,
    RESOLVED,
    called_name,
    inner_functions,
    of_reviewed_releases,
    trees_that_mention,
)
from torch.distributions.constraints import Constraint
from torch.optim import swa_utils

from graphser._core.trust import table as trusted

OTHER_SPELLINGS = {
    "numpy.bool_",  # NumPy 2 calls it `bool`
    "gpytorch.distributions.delta.Delta",  # Pyro's class stands here where Pyro is installed
}

REVIEWED_CALLS = {
    *("collections.Counter", "decimal.Decimal", "fractions.Fraction", "random.Random"),
    *("types.SimpleNamespace", "torch.torch_version.TorchVersion"),
    *("datetime.date", "datetime.datetime", "datetime.time", "datetime.timedelta", "datetime.timezone"),
    "graphser.libraries.tokenizers.from_json",
    *(f"graphser.libraries.torch.packing.pack_{kind}" for kind in ("linear", "convolution", "embedding")),
    *("graphser.libraries.torch.packing.pack_cell", "graphser.libraries.torch.packing.pack_half_cell"),
    "graphser.libraries.torch.quantized.make_qconfig",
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
REVIEWED_USES = {
    # On a GPU, these fetch one fixed module of torch's own. No argument takes part in its name.
    "torch.nn.functional.interpolate",
    "torch.nn.functional.pad",
    "torch.nn.functional.max_pool3d_with_indices",
    # Only under torch.jit.trace does it script the function that it wraps, which is torch's own.
    "torch.jit._trace._script_if_tracing.<locals>.wrapper",
    # The `eval` of a module.
    "gpytorch.likelihoods.noise_models.HeteroskedasticNoise.forward",
    "gpytorch.variational._variational_strategy._VariationalStrategy.amortized_exact_gp",
    "torch.ao.nn.quantizable.modules.activation.MultiheadAttention.from_float",
    "torch.ao.nn.quantizable.modules.rnn.LSTM.from_float",
    # Methods for the user, which are not in the table, and which no load or forward pass calls.
    "pyro.optim.adagrad_rmsprop.AdagradRMSProp.share_memory",
    "pyro.optim.optim.PyroOptim.load",
    "pyro.optim.optim.PyroOptim.save",
    "pyro.params.param_store.ParamStoreDict.load",
    "pyro.params.param_store.ParamStoreDict.match",
    "pyro.params.param_store.ParamStoreDict.save",
    "sklearn.utils._repr_html.estimator.estimator_html_repr",
    "torch._dynamo.eval_frame.OptimizedModule._save_aot_compiled_module",
    "torch.nn.modules.module.Module.compile",
    "torch.nn.modules.module.Module.share_memory",
    "torch.optim.adagrad.Adagrad.share_memory",
}


def own_names(value):
    owner = getattr(value, "__objclass__", value)
    module = "numpy" if isinstance(value, np.ufunc) else owner.__module__  # NumPy 1's know none
    return {f"{module}.{getattr(value, key, '')}" for key in ("__qualname__", "__name__")}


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
    assert of_reviewed_releases(absent) <= OTHER_SPELLINGS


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
    return {called_name(node) for node in ast.walk(tree) if isinstance(node, ast.Call)}


def test_what_a_file_can_run_calls_nothing_that_opens_imports_or_compiles():
    found = {name for name, tree in trees_that_mention(DANGEROUS) if calls_in(tree) & DANGEROUS}
    assert "torch.nn.modules.module.Module.compile" in found  # so methods are read
    assert of_reviewed_releases(found - REVIEWED_USES) == set()


STAY_OUT = """
    builtins.getattr builtins.setattr builtins.type builtins.eval builtins.open builtins.str builtins.bytes
    _operator.attrgetter operator.attrgetter operator.methodcaller re.compile functools.reduce
    torch.serialization.load torch.from_file torch.compile torch._C.TensorBase.type torch._C.TensorBase.set_
    torch._C.TensorBase.apply_ numpy.load numpy.ndarray gpytorch.module.Module.initialize
    gpytorch.kernels.keops.rbf_kernel.RBFKernel gpytorch.module.Module.register_prior.<locals>.closure_new
    linear_operator.operators.keops_linear_operator.KeOpsLinearOperator
    torch.ScriptObject torch.ao.nn.sparse.quantized.linear.LinearPackedParams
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
