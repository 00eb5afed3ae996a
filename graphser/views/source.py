"""`to_python`: a model as source code."""

import warnings
from typing import Any

import torch

from graphser._core import NEVER, recording_paused
from graphser.errors import GraphserError
from graphser.views.code.modules import Writer
from graphser.views.reading import graph_of


def to_python(model_or_file: Any) -> str:
    """Return a script that constructs the model, as the variable `model`, without its trained weights.

    >>> print(graphser.to_python("kernel.gser"))

    It takes a live model, a `Graph` or a file. What cannot be written as code raises `GraphserError`.
    """
    graph = graph_of(model_or_file)
    if evaluators := sorted(filter(NEVER.covers, graph.names)):
        raise GraphserError(
            f"The model names {', '.join(evaluators)}, which would run text as code. Remove that."
        )
    try:
        with recording_paused(), torch.inference_mode(False), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # those of the constructors that are tried out
            return Writer(graph).write()
    except RecursionError as error:
        raise GraphserError(
            "The model is nested too deeply to be written as code. Write its parts."
        ) from error
