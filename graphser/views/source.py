"""Writes a model as source code: `to_python`. The `code` package has the algorithm."""

import contextlib
import warnings
from typing import NamedTuple

import torch

from graphser._core import NEVER, TensorWrites, interruptible, recording_paused
from graphser._terminal import warn
from graphser.errors import GraphserError
from graphser.graph import Graph, Name
from graphser.graph.parts import reachable
from graphser.views.code.dry_run import DryRun, SpoiltByConstructor
from graphser.views.code.writer import Writer
from graphser.views.plotting import ModelOrFile
from graphser.views.reading import graph_of


class _Draft(NamedTuple):
    source: str
    made_by_chance: set[Name]  # the classes whose constructors it calls, although they make random choices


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
    part = reachable(graph, graph.root)
    if evaluators := sorted(filter(NEVER.covers, part.names)):
        raise GraphserError(
            f"The model names {', '.join(evaluators)}, which would run text as code. Remove that."
        )
    try:
        with recording_paused(), torch.inference_mode(False), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # those of the constructors that are tried out
            draft = _write_without_chance(graph)
    except RecursionError as error:
        raise GraphserError(
            "The model is nested too deeply to be written as code. Write its parts."
        ) from error
    if draft.made_by_chance:
        warn(
            f"The constructor of {', '.join(sorted(draft.made_by_chance))} makes random choices, so the "
            "script may build another model. Pass those choices to it as arguments."
        )
    return draft.source


def _write_without_chance(graph: Graph) -> _Draft:
    """Write the script without the constructors that make random choices, if it can do without them."""
    avoided: set[Name] = set()
    draft = _write(graph, avoided)
    with contextlib.suppress(GraphserError):  # only such a constructor can make some member
        while draft.made_by_chance:
            avoided |= draft.made_by_chance
            draft = _write(graph, avoided)
    return draft


def _write(graph: Graph, avoided: set[Name]) -> _Draft:
    """Write the script. Add the class of a constructor that spoils the dry run to `avoided`, and go again."""
    while True:
        writes = TensorWrites()
        dry_run = DryRun(graph, writes)
        try:
            source = Writer(dry_run, avoided).write()
            return _Draft(source, dry_run.made_by_chance)
        except SpoiltByConstructor as spoilt:
            avoided.add(spoilt.cls)
        finally:  # the constructors leave no tensor changed, and none that they have cached uninitialised
            dry_run.close()
            writes.apply_to_survivors()
