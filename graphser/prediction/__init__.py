"""NumPy in and NumPy out: `predict` for a whole model, `autoflow` for a method."""

from graphser.prediction.batches import predict
from graphser.prediction.methods import autoflow

__all__ = ["autoflow", "predict"]
