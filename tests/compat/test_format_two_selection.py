"""The stored model of a kernel search opens in this release, with no trust."""

import pytest
import torch
from format_two_selection import LENGTHSCALE, MEAN, NOISE, OUTPUTSCALE, PATH, X, Y

import graphser

pytestmark = pytest.mark.filterwarnings("ignore:The file was saved with")


def covariance(left, right):
    return OUTPUTSCALE * torch.exp(-(((left[:, None] - right) / LENGTHSCALE) ** 2) / 2)


def test_the_model_predicts_what_its_values_imply():
    new_x = torch.tensor([2.5, 7.0], dtype=torch.float64)
    weights = torch.linalg.solve(covariance(X, X) + NOISE * torch.eye(len(X)), Y - MEAN)
    torch.testing.assert_close(graphser.load(PATH)(new_x).mean, MEAN + covariance(new_x, X) @ weights)
