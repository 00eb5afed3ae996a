"""Small BoTorch models of each kind, on data whose units are far from those that the models work in."""

import warnings

import torch
from botorch import models
from botorch.models.map_saas import EnsembleMapSaasSingleTaskGP
from botorch.models.transforms import input as inputs
from botorch.models.transforms import outcome as outcomes
from gpytorch.likelihoods import StudentTLikelihood
from zoo import data

X = 10 * data(12, 2).double()
Y = torch.stack([50 * (X[:, 0] / 2).sin() + 300, X.sum(1) + 1], 1)
Y1, Y2 = Y[:, :1], Y[:, 1:]
TEST = 10 * data(7, 2, seed=3).double()
TASKS = torch.cat([X, torch.arange(12.0)[:, None] % 2], 1)


def single(y=Y1, x=X, **options):
    options.setdefault("input_transform", inputs.Normalize(2, batch_shape=x.shape[:-2]))
    return models.SingleTaskGP(x, y, **options)


def logged():
    chain = outcomes.ChainedOutcomeTransform(log=outcomes.Log(), scale=outcomes.Standardize(1))
    return single(Y2, outcome_transform=chain)


def warped():
    chain = inputs.ChainedInputTransform(scale=inputs.Normalize(2), warp=inputs.Warp(2, [0]))
    return single(input_transform=chain)


def variational(**options):
    return models.SingleTaskVariationalGP(X, Y1, input_transform=inputs.Normalize(2), **options)


def conditioned():
    model = single().eval()
    model.posterior(TEST)
    return model.condition_on_observations(TEST[:2], Y1[:2])


GAUSSIAN = {
    "single": single,
    "two outputs": lambda: single(Y),
    "batch": lambda: single(torch.stack([Y1, Y2, Y1 + Y2]), X.expand(3, 12, 2)),
    "batch with two outputs": lambda: single(
        torch.stack([Y, 2 * Y, Y + 1]), X.expand(3, 12, 2) / 10, input_transform=None
    ),
    "fixed noise": lambda: single(train_Yvar=Y2),
    "warped": warped,
    "conditioned": conditioned,
    "list": lambda: models.ModelListGP(single(), single(Y2)),
    "multitask": lambda: models.MultiTaskGP(TASKS, Y1, task_feature=-1),
    "mixed": lambda: models.MixedSingleTaskGP(X.round(), Y1, cat_dims=[1]),
    "fidelity": lambda: models.SingleTaskMultiFidelityGP(X / 10, Y1, data_fidelities=[1]),
    "variational": lambda: variational(outcome_transform=outcomes.Standardize(1)),
}
OTHER = {
    "log": logged,
    "bilog": lambda: single(Y2, outcome_transform=outcomes.Bilog()),
    "list with a log": lambda: models.ModelListGP(single(Y), logged()),
    "plain list": lambda: models.ModelList(single(), single(Y2)),
    "kronecker": lambda: models.KroneckerMultiTaskGP(X / 10, Y, outcome_transform=outcomes.Standardize(2)),
    "higher order": lambda: models.HigherOrderGP(X / 10, data(12, 2, 3).double()),
    "ensemble": lambda: EnsembleMapSaasSingleTaskGP(X, Y1, num_taus=3, input_transform=inputs.Normalize(2)),
    "student": lambda: variational(likelihood=StudentTLikelihood()),
    "pairwise": lambda: models.PairwiseGP(
        X, torch.tensor([[0, 1], [2, 3]]), input_transform=inputs.Normalize(2)
    ),
}


def build(name):
    """Build a model in train mode, with hyperparameters that differ from each other and from the defaults."""
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = (GAUSSIAN | OTHER)[name]()
    if name != "conditioned":
        with torch.no_grad():
            for key, parameter in model.named_parameters():
                if "raw_" in key:
                    parameter.mul_(1 + torch.rand_like(parameter) / 3)
    return model
