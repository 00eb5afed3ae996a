"""Files of format 2 open, whole, in this release."""

import format_two
import pytest
import torch
from format_one import ramp

import graphser

pytestmark = pytest.mark.filterwarnings("ignore")  # torch's, about nested and quantized tensors


def load(name):
    return graphser.load(format_two.FOLDER / f"{name}.gser", trust=["format_two", "torch"])


def test_values():
    assert repr(load("values")) == repr(format_two.values())


def test_layers():
    loaded = load("layers")
    for got, want in zip(loaded, format_two.layers(), strict=True):
        torch.testing.assert_close(got(ramp(3, 2)), want(ramp(3, 2)))
    assert loaded[0].restored and loaded[0].table is loaded[0]._parameters and loaded[0].halve(4) == 2


def test_packed_weights_need_no_trust():
    loaded = graphser.load(format_two.FOLDER / "packed.gser")
    assert loaded[0][0].qconfig.weight().dtype is torch.qint8
    for (got, x), (want, _) in zip(loaded, format_two.packed(), strict=True):
        torch.testing.assert_close(got(x), want(x))


def test_tensors():
    (*nested, quantized), (*expected, expected_quantized) = load("tensors"), format_two.tensors()
    for got, want in zip(nested, expected, strict=True):
        assert got.layout == want.layout and torch.equal(
            got.to_padded_tensor(0.0), want.to_padded_tensor(0.0)
        )
    assert torch.equal(quantized.dequantize(), expected_quantized.dequantize())
