"""NumPy in and NumPy out: `predict` and `evaluate` for a whole model, `autoflow` for a method."""

from graphser.prediction.batches import predict
from graphser.prediction.losses import evaluate
from graphser.prediction.methods import autoflow

__all__ = ["autoflow", "evaluate", "predict"]
