"""`evaluate` with a given loss. test_predict_gps.py has the default loss of a GP."""

import functools

import numpy as np
import pytest
import torch
import zoo
from torch import nn
from torch.nn import functional

from graphser import GraphserError, evaluate

X = zoo.data(11, 3)
VALUES = 10 * zoo.data(11, 4, seed=2)
CLASSES = torch.tensor([0, 0, 0, 0, 1, 2, 3, 1, 0, 2, 3])


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 4), nn.Dropout())


@pytest.mark.parametrize(
    "loss, targets",
    [
        (nn.MSELoss(), VALUES),
        (nn.L1Loss(reduction="none"), VALUES),
        (lambda output, targets: (output - targets).abs().mean().item(), VALUES),
        (functional.cross_entropy, CLASSES),
        (nn.CrossEntropyLoss(weight=torch.tensor([0.1, 1, 2, 5])), CLASSES),
        (functools.partial(functional.cross_entropy, ignore_index=0), CLASSES),
    ],
)
def test_batches_give_the_loss_of_the_whole(model, loss, targets):
    result = evaluate(model, X.double().numpy(), targets=targets.numpy(), loss=loss, batch_size=4)
    assert type(result) is float and model.training
    assert result == pytest.approx(torch.as_tensor(loss(model.eval()(X), targets)).mean().item(), rel=1e-5)


def test_a_summed_loss_is_divided_by_the_rows(model):
    loss = nn.CrossEntropyLoss(reduction="sum")
    result = evaluate(model, X, targets=CLASSES.numpy().astype(np.int32), loss=loss, batch_size=4)
    assert result == pytest.approx(loss(model.eval()(X), CLASSES).item() / 11, rel=1e-5)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"loss": None}, "Only a GP has a default loss"),
        ({"loss": nn.MSELoss}, "loss must be a function"),
        ({"loss": lambda output, targets: None}, "must return a number"),
        ({"targets": VALUES[:3]}, "a target for each"),
        ({"targets": ["a"] * 11}, "not numbers"),
        ({"batch_size": 0}, "batch_size"),
        ({"targets": [-100] * 11, "loss": nn.CrossEntropyLoss()}, "ignores every target"),
    ],
)
def test_errors(model, options, message):
    with pytest.raises(GraphserError, match=message):
        evaluate(model, X, **{"targets": VALUES, "loss": nn.MSELoss()} | options)
