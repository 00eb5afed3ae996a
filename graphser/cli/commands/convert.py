"""`graphser convert`: loads a file with restore options, or fills a model from it, and saves the result."""

import argparse
import pkgutil
from typing import Any

from graphser import api
from graphser._core import FileKind, kind_of_file, loans_of, open_file, read_graph
from graphser.cli.commands._options import add_restore_options, import_from_working_directory, restore_options
from graphser.errors import FormatError, RestoreError
from graphser.graph.graph import Graph, tensor_info
from graphser.views.reading import graph_of


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("convert", help="load a file with restore options, and save the result")
    parser.add_argument("source", metavar="IN")
    parser.add_argument("target", metavar="OUT")
    parser.add_argument(
        "--model",
        metavar="MODULE:FACTORY",
        help="a function or class that builds the model, for a file that holds only weights",
    )
    add_restore_options(parser)
    parser.add_argument("--dense", action="store_true", help="give an output for every window position")
    parser.add_argument(
        "--example-shape",
        metavar="N,C,...",
        type=shape,
        action="append",
        help="the shape of a random example input, for fold and --dense; once for each input",
    )
    parser.set_defaults(run=run)


def shape(text: str) -> list[int]:
    """Read sizes such as "1,3,32" or "1x3x32". argparse puts this function's name in its message."""
    sizes = [int(size) for size in text.strip("()[] ").replace("x", ",").split(",")]
    if min(sizes) < 1:
        raise ValueError(text)
    return sizes


def run(args: argparse.Namespace) -> None:
    options = restore_options(args) | {"dense": args.dense}
    if args.model:
        _build_and_fill(args, options)
    else:
        _load_and_save(args, options)


def _load_and_save(args: argparse.Namespace, options: dict[str, Any]) -> None:
    """Convert a graphser file, and keep its metadata."""
    with open_file(args.source) as opened:
        if kind_of_file(opened.peek()) in (FileKind.SAFETENSORS, FileKind.TORCH, FileKind.JSON):
            raise FormatError(
                f"{opened.label} is not a graphser file. If it holds weights, say what builds their model, "
                "as in --model package.module:factory. If it is a pickled model that you trust, load it with "
                "torch.load and write it with graphser.save."
            )
        graph = api.inspect(read_graph(opened), base=options.pop("base"))
        if loans_of(graph) and not _changes_model(options):
            api.save(graph, args.target)  # making it whole builds nothing, so it needs no trust
            return
        if args.example_shape:
            options["example_inputs"] = _examples(args, graph)
        model = api.load(graph, **options)
    if graph.needed_rules:
        _require_same_rules(graph, model)
    api.save(model, args.target, metadata=graph.metadata)


def _require_same_rules(source: Graph, model: Any) -> None:
    """Refuse to save objects that a missing rule has left incomplete: the new file would not tell of it."""
    from graphser._core import Walker

    converted = Walker(lenient=True).walk(model)
    for cls, rule in source.needed_rules.items():
        if cls in converted.names and cls not in converted.needed_rules:
            raise RestoreError(
                f"{cls} was saved under the rule {rule}, which this command has not found. Nothing is "
                "written. Add the rule in the class's own module or by an entry point, or convert the file "
                "in Python, with add_rule, load and save."
            )


def _build_and_fill(args: argparse.Namespace, options: dict[str, Any]) -> None:
    """Convert a file of weights, by filling the model that `--model` builds."""
    from graphser.transfer.filling import load_into

    base = options.pop("base")
    model = _build(args.model)
    source = api.inspect(args.source, base=base) if base else args.source
    load_into(model, source, only=options.pop("only"))
    if _changes_model(options):
        if args.example_shape:
            options["example_inputs"] = _examples(args, graph_of(model))
        model = api.rebuild(model, **options)
    api.save(model, args.target)


def _changes_model(options: dict[str, Any]) -> bool:
    """Tell whether any option is set that makes the result differ from the source."""
    return any(value for key, value in options.items() if key != "trust")


def _build(factory_name: str) -> Any:
    """Import and call the factory that the user has named on the command line."""
    from torch import nn

    import_from_working_directory()
    try:
        factory = pkgutil.resolve_name(factory_name)
    except Exception as error:
        raise RestoreError(
            f"--model: cannot import {factory_name!r} ({error!r}). Name it as in package.module:factory."
        ) from error
    try:
        model = factory if isinstance(factory, nn.Module) else factory()
    except Exception as error:
        raise RestoreError(
            f"--model: calling {factory_name} failed with {error!r}. Name a function that takes no arguments."
        ) from error
    if not isinstance(model, nn.Module):
        raise RestoreError(
            f"--model: {factory_name} returned a {type(model).__name__}, not a torch.nn.Module."
        )
    return model


def _examples(args: argparse.Namespace, graph: Graph) -> tuple[Any, ...]:
    """Draw random inputs, on the device and in the dtype that the model's first weight will have."""
    import torch

    from graphser._core import placement

    target = placement(args.device, args.dtype, mmap=False)
    weights = (tensor_info(graph, term) for node in graph.nodes.values() for term in node.parameters.values())
    stored = (vars(torch).get(weight.dtype) for weight in weights if weight and "float" in weight.dtype)
    dtype = target.dtype or next(stored, None)
    return tuple(torch.randn(sizes, dtype=dtype, device=target.device) for sizes in args.example_shape)
