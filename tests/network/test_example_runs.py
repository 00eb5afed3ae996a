"""Which differences between two outputs pass for rounding."""

import math

import pytest
import torch

from graphser.network.example_runs import describe_difference

SCORES = torch.randn(100, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("masked", [1, 50, 99])
@pytest.mark.parametrize("mask", [-1e4, -1e9, -3e38, -math.inf, math.nan])
def test_a_mask_hides_no_difference(mask, masked, dtype):
    old = SCORES.to(dtype, copy=True)
    old[:masked] += mask
    new = old.clone()
    new[-1] += 1
    assert "differ by up to" in describe_difference([old], [new])
    assert "nan" not in describe_difference([old], [new])
    assert describe_difference([old], [old * (1 + 2 * torch.finfo(dtype).eps)]) is None


def test_zeros_beside_a_mask_must_stay_zeros():
    old, new = torch.tensor([0, -1e9]), torch.tensor([0.5, -1e9])
    assert describe_difference([old], [new]) == "the outputs differ by up to 0.5"


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_a_value_near_zero_may_have_the_rounding_error_of_the_others(scale):
    old = SCORES * scale
    assert describe_difference([old], [old + 1e-4 * scale]) is None
    assert describe_difference([old], [old + 1e-2 * scale]) is not None
