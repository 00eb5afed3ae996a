"""GPyTorch: how to read constructor calls off its modules, and which state needs care."""

from graphser.libraries.gpytorch import calls, constraints, data, prediction_strategies, random_modules, state

__all__ = ["calls", "constraints", "data", "prediction_strategies", "random_modules", "state"]
