"""Scripts for Lightning's modules, whose hyperparameters and dtype are stored in ways of their own."""

import contextlib
import io

import lightning
import pytest
import torch
from helpers import assert_same
from torch import nn

import graphser


class Regressor(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.fc = nn.Linear(width, 1)


@pytest.mark.parametrize("recording", [contextlib.nullcontext, graphser.GraphManager])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_live_and_stored(recording, dtype):
    with recording():
        model = Regressor(3).to(dtype)
    for given in (model, io.BytesIO(graphser.dumps(model))):
        exec(graphser.to_python(given), script := {})
        script["model"].load_state_dict(model.state_dict())
        assert script["model"].dtype is dtype
        assert_same(script["model"], model)
