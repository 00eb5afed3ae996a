"""A Network of format 2 follows its mode in this release."""

import pytest
import torch
from format_one import filled, ramp
from format_two_network import FILE, Branches

import graphser


@pytest.mark.filterwarnings("ignore:The file was saved with")
@pytest.mark.parametrize("training", [True, False])
def test_a_network_that_branches_on_its_mode(training):
    loaded = graphser.load(FILE).train(training)
    torch.testing.assert_close(loaded(ramp(3, 4)), filled(Branches()).train(training)(ramp(3, 4)))
