"""`graphser convert`: loads a file with restore options, and saves the result."""

import argparse
from typing import Any

from graphser import api
from graphser.commands._options import add_restore_options, restore_options
from graphser.storage import locations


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
    if args.example_shape:
        import torch

        dtype = options.get("dtype")
        dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
        examples = (
            torch.randn(sizes, dtype=dtype, device=options.get("device")) for sizes in args.example_shape
        )
        options["example_inputs"] = tuple(examples)
    with locations.opened(args.source) as graph:
        model = api.load(graph, **options)
    api.save(model, args.target, metadata=graph.metadata)
