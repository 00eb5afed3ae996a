"""`to_python`: a model as source code."""

import warnings

import torch

from graphser._core import NEVER, interruptible, modules_in, own_tensors, recording_paused
from graphser.errors import GraphserError
from graphser.graph import Graph
from graphser.views.code.modules import Writer
from graphser.views.plotting import ModelOrFile
from graphser.views.reading import graph_of


@interruptible
def to_python(model_or_file: ModelOrFile) -> str:
    """Write a model as Python source that constructs it, without its trained weights.

    Nothing needs trust. The script does import and call the classes that a file names, so read it before
    you run one made from a stranger's file.

    Args:
        model_or_file: A live model, a `Graph`, or a path, URL or binary file.

    Returns:
        A script that leaves the model in the variable `model`, on the CPU. Its `state_dict` has the
        original's keys and shapes.

    Raises:
        FormatError: The file is missing, damaged, or not a graphser file.
        GraphserError: Something cannot be written as code, such as an optimizer or a class that cannot be
            imported. The message names the attribute.

    Example:
        >>> print(graphser.to_python("kernel.gser"))
    """
    graph = graph_of(model_or_file)
    graph.source.require_blocks()  # before the limits are set by their sizes
    if evaluators := sorted(filter(NEVER.covers, graph.names)):
        raise GraphserError(
            f"The model names {', '.join(evaluators)}, which would run text as code. Remove that."
        )
    try:
        with recording_paused(), torch.inference_mode(False), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # those of the constructors that are tried out
            return _write(graph)
    except RecursionError as error:
        raise GraphserError(
            "The model is nested too deeply to be written as code. Write its parts."
        ) from error


def _write(graph: Graph) -> str:
    writer = Writer(graph)
    writes = writer.simulation.writes
    try:
        return writer.write()
    finally:  # the constructors that were tried out leave nothing changed or uninitialised behind
        modules = modules_in(list(writer.simulation.modules.values()))
        writes.undo([tensor for module in modules for tensor in own_tensors(module)])
        del writer, modules
        writes.apply_to_survivors()
