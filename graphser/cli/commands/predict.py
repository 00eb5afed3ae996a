"""`graphser predict FILE INPUT -o OUTPUT`: its options. `graphser/prediction/command.py` does the work."""

import argparse
from pathlib import Path
from typing import Any

from graphser.cli.commands import _output


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("predict", help="run a saved model on the rows of a .npy or .csv file")
    add = parser.add_argument
    add("file", metavar="FILE", help="a model, or a checkpoint that holds one")
    add("input", metavar="INPUT", type=Path, help="a .npy or .csv file with one row for each sample")
    add("-o", dest="target", metavar="OUTPUT", type=Path, help="a .npy or .csv file (default: print CSV)")
    add(
        "--output",
        choices=["raw", "probabilities", "labels"],
        help="what to write (default: labels if the file has a label encoder, else raw)",
    )
    add("--model", metavar="KEY", help="the checkpoint's entry with the model")
    add("--labels", metavar="KEY", help="the entry with the label encoder or list of labels")
    add("--encoder", metavar="KEY", help="the entry, such as a scaler or tokenizer, that prepares the input")
    add("--columns", metavar="A,B", help="the columns of a .csv to use, in this order")
    add("--header", action=argparse.BooleanOptionalAction, help="whether a .csv starts with column names")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark of a .csv")
    add("--text", action="store_true", help="the .csv holds text for the encoder, not numbers")
    add("--batch-size", type=int, default=128, metavar="N", help="the most rows in one call (default: 128)")
    add("--device", default="cpu", help="where to run (default: cpu)")
    add(
        "--trust", action="append", default=[], metavar="NAME", help="a class or package to trust; repeatable"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from graphser.prediction import command  # only now, since it imports torch

    _output.print_data(command.run(args))
