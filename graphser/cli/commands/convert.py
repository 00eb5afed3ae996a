"""`graphser convert`: loads a file with restore options, and saves the result."""

import argparse
from typing import Any

from graphser import api
from graphser._core import open_graph
from graphser.cli.commands._options import add_restore_options, restore_options
from graphser.graph.graph import Graph, tensor_info


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("convert", help="load a file with restore options, and save the result")
    parser.add_argument("source", metavar="IN")
    parser.add_argument("target", metavar="OUT")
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
    sizes = [int(size) for size in text.strip("()[] ").replace("x", ",").split(",")]
    if min(sizes) < 1:
        raise ValueError(text)
    return sizes


def run(args: argparse.Namespace) -> None:
    options = restore_options(args) | {"dense": args.dense}
    with open_graph(args.source) as graph:
        if args.example_shape:
            options["example_inputs"] = _examples(args, graph)
        model = api.load(graph, **options)
    api.save(model, args.target, metadata=graph.metadata)


def _examples(args: argparse.Namespace, graph: Graph) -> tuple[Any, ...]:
    """Random inputs, on the device and in the dtype that the model's first weight will have."""
    import torch

    from graphser._core import placement

    where = placement(args.device, args.dtype, mmap=False)
    weights = (tensor_info(graph, term) for node in graph.nodes.values() for term in node.parameters.values())
    stored = (vars(torch).get(weight.dtype) for weight in weights if weight and "float" in weight.dtype)
    dtype = where.dtype or next(stored, None)
    return tuple(torch.randn(sizes, dtype=dtype, device=where.device) for sizes in args.example_shape)
