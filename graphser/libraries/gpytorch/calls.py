"""How to read the constructor call off each module of GPyTorch: one file for each family."""

from graphser.libraries.gpytorch import kernel_calls, likelihood_calls, model_calls, prior_calls

__all__ = ["kernel_calls", "likelihood_calls", "model_calls", "prior_calls"]
