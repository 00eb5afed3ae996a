"""`graphser inspect`: prints what a file holds, from its header alone, as a tree or as JSON."""

import argparse
import json
import math
import sys
from collections import OrderedDict
from typing import Any

from graphser._core import loans_of
from graphser._terminal import warn
from graphser.graph import Graph, Name, NodeDescriptor, NodePointer, ParamPointer, Term
from graphser.graph.terms import ATOMS
from graphser.transfer.finding import flatten
from graphser.transfer.sources import Contents, open_contents
from graphser.views import summary
from graphser.views.overview.foreign import foreign_lines
from graphser.views.overview.layout import Line, lay_out, plain_text
from graphser.views.overview.report import integers_of_any_length, overview_lines


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("inspect", help="show what a file holds, without loading it")
    parser.add_argument("file")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a tree")
    parser.add_argument("--depth", type=levels, metavar="N", help="show only N levels below the top")
    parser.add_argument("--all", action="store_true", help="show every node, and fold no equal blocks")
    parser.set_defaults(run=run)


def levels(text: str) -> int:
    """Read the value of `--depth`. argparse puts this function's name in its message."""
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"it takes 0 or more, not {text}")
    return int(text)


def run(args: argparse.Namespace) -> None:
    with open_contents(args.file) as contents:
        if args.depth is not None and args.json:
            warn("--depth has no effect with --json, which lists everything.")
        elif args.depth is not None and contents.graph is None:
            warn(f"--depth has no effect on {contents.label}, which has no tree of modules.")

        if contents.graph is not None:
            show(contents.graph, as_json=args.json, depth=args.depth, folds=not args.all)
        elif args.json:
            print(json.dumps(_foreign_json(contents), indent=2))
        else:
            _print(foreign_lines(contents, folds=not args.all))


def show(graph: Graph, *, as_json: bool = False, depth: int | None = None, folds: bool = True) -> None:
    """Print the overview of a graph, or its JSON."""
    if as_json:
        with integers_of_any_length():
            print(json.dumps(_graph_json(graph), indent=2))
    else:
        _print(overview_lines(graph, depth=depth, folds=folds))


def _print(lines: list[Line]) -> None:
    """Print lines, in colour if they go to a terminal."""
    rows = lay_out(lines, sys.stdout.encoding or "utf-8")
    if not sys.stdout.isatty():
        print(plain_text(rows))
        return
    from rich.console import Console
    from rich.text import Text

    Console(soft_wrap=True).print(Text("\n").join(Text.assemble(*row) for row in rows))


def _foreign_json(contents: Contents) -> dict[str, Any]:
    tensors = {}
    for key, stored in flatten(contents).items():
        if info := stored.tensor:
            tensors[key] = {"dtype": info.dtype, "shape": info.shape}
    return {"tensors": tensors}


def _graph_json(graph: Graph) -> dict[str, Any]:
    report = {
        "nodes": {name: _node_json(graph, node) for name, node in graph.nodes.items()},
        **summary.total_counts(graph)._asdict(),
        "metadata": _term_json(graph, graph.metadata),
        "versions": graph.versions,
        "untrusted": graph.untrusted,
    }
    if loans := loans_of(graph):
        report["base"] = loans.base_name
    return report


def _node_json(graph: Graph, node: NodeDescriptor) -> dict[str, Any]:
    return {
        "cls": node.cls,
        "args": _term_json(graph, node.args),
        "kwargs": _term_json(graph, node.kwargs),
        "origin": node.origin,
        "children": {key: term and term.target_id for key, term in node.children.items()},
        **summary.own_counts(graph, node)._asdict(),
        "batchnorm": summary.batchnorm_mode(graph, node),
    }


def _term_json(graph: Graph, term: Term) -> Any:
    """Turn a term into strict JSON, which has no NaN."""
    kind = type(term)
    if kind is Name:
        return {"name": term}
    if kind is NodePointer:
        return {"node": term.target_id}
    if kind is ParamPointer:
        return {"node": term.target_id, "parameter": term.param_name}
    if kind in (tuple, list):
        return [_term_json(graph, item) for item in term]
    if kind in (dict, OrderedDict):
        return {str(key): _term_json(graph, item) for key, item in term.items()}
    if kind is float and not math.isfinite(term):
        return str(term)
    return term if kind in ATOMS else {"value": summary.term_text(graph, term)}
