"""Runs models with NumPy in and NumPy out: `predict` and `evaluate` a whole model, `autoflow` a method.

`predict` holds the model in eval mode and cuts its inputs into batches of rows. It runs the model on each
batch, turns the result into the output that was asked for, and joins the batches into arrays. `evaluate`
runs the same batches, and averages a loss over them.

`autoflow` converts a method's arguments and its result. With `compile=True` it traces the method's tensor
operations once, and replays them for as long as a snapshot shows that the instance has not changed.

| file | job |
|---|---|
| `batches.py` | `predict`: choose what to compute for a batch, and join the batches |
| `evaluation.py` | `evaluate`: each batch's loss, and its weight in the mean |
| `inputs.py` | cut the inputs into batches, and call a model on one |
| `running.py` | what `predict` and `evaluate` do around a run: checks, and eval mode |
| `arrays.py` | convert between arrays and tensors, also within nested results |
| `classification.py` | tell logits from probabilities, and find the most probable class |
| `labels.py` | replace the numbers of classes by their names |
| `gaussian_processes.py` | call a GP as GPyTorch or BoTorch asks |
| `distributions.py` | one interface to what a GP predicts, and its form for GPyTorch |
| `botorch_posteriors.py` | its forms for BoTorch |
| `methods.py` | `autoflow` |
| `compiling.py` | choose a program to replay, or compile and check a new one |
| `tracing.py` | record one call's tensor operations as a program |
| `caches.py` | notice that an instance has changed, and drop its programs and a GP's caches |
| `command.py` | `graphser predict`: pick a checkpoint's entries, read, predict and write |
| `csv_reader.py` | find the table in a .csv file, and read its numbers |
| `result_files.py` | write a result as .npy or .csv |
"""

from graphser.prediction.batches import predict
from graphser.prediction.evaluation import evaluate
from graphser.prediction.methods import autoflow

__all__ = ["autoflow", "evaluate", "predict"]
