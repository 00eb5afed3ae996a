"""Every module of torch.nn and GPyTorch loads exactly, with no `trust` but for the user's own classes."""

import collections
import contextlib
import warnings

import catalogue_gpytorch
import catalogue_torch
import gpytorch
import pytest
import torch
import zoo
from helpers import assert_same, roundtrip

import graphser

CASES = catalogue_torch.CASES + catalogue_gpytorch.CASES
ASSEMBLED = {*catalogue_torch.ASSEMBLED, *catalogue_gpytorch.ASSEMBLED}
EACH_CASE = pytest.mark.parametrize("case", CASES, ids=lambda case: case.cls.__name__)


def trust_for(case):
    """KeOps compiles code, so its kernels are not in the default table."""
    keops = [case.cls] if ".keops." in case.cls.__module__ else []
    return [*catalogue_gpytorch.USER_CLASSES, catalogue_gpytorch.whitened, *keops]


def reloaded(case, model):
    """A constructor may warn again, say that its class is deprecated. Nothing else may."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaded = graphser.loads(graphser.dumps(model), trust=trust_for(case))
    assert {str(warning.message) for warning in caught} <= case.warned
    return loaded


def assert_same_outputs(case, model, loaded):
    torch.testing.assert_close(case.outputs(loaded), case.outputs(model), rtol=0, atol=0)


@pytest.mark.parametrize(
    "recording", [contextlib.nullcontext, graphser.GraphManager], ids=["plain", "recorded"]
)
@EACH_CASE
def test_it_loads_exactly(case, recording):
    with recording():
        model = case.build()
    if not any(map(torch.nn.parameter.is_lazy, model.parameters())):
        zoo.nudge(model)
    loaded = reloaded(case, model)
    assert_same(loaded, model)
    assert_same_outputs(case, model, loaded)


@EACH_CASE
def test_it_loads_after_it_has_been_used(case):
    model = case.build()
    case.outputs(model)
    assert_same_outputs(case, model, reloaded(case, model))


def test_nearly_all_nodes_come_back_by_constructor(tmp_path):
    origins = collections.Counter()
    for case in CASES:
        graphser.save(case.build(), tmp_path / "case.gser", durable=False)
        for node in graphser.inspect(tmp_path / "case.gser").nodes.values():
            if node.cls.startswith(("torch.", "gpytorch.")):
                origins[node.origin] += 1
                assert node.origin == "inferred" or node.cls.rpartition(".")[2] in ASSEMBLED, node.cls
    assert origins["inferred"] >= 0.95 * origins.total()


def test_an_added_loss_term_that_no_forward_pass_renews_is_kept():
    model, noise_model = catalogue_gpytorch.gaussian(), catalogue_gpytorch.gaussian()
    model.register_added_loss_term("noise")
    model.update_added_loss_term("noise", gpytorch.mlls.NoiseModelAddedLossTerm(noise_model))
    (term,) = roundtrip(model, trust=[type(model)]).added_loss_terms()
    x = catalogue_gpytorch.X
    assert torch.equal(term.loss(x), next(model.added_loss_terms()).loss(x))


@pytest.mark.parametrize("recording", [contextlib.nullcontext, graphser.GraphManager])
def test_loading_leaves_the_transform_that_all_constraints_share_alone(recording, monkeypatch):
    shared = gpytorch.constraints.Positive()._transform
    with recording():
        kernel = gpytorch.kernels.RBFKernel(ard_num_dims=11)  # a call that no other test has made
    monkeypatch.setattr(shared, "beta", 2.0)
    saved, lengthscale = graphser.dumps(kernel), kernel.lengthscale
    shared.beta = 1.0
    assert torch.equal(graphser.loads(saved).lengthscale, lengthscale)
    assert shared.beta == 1.0
