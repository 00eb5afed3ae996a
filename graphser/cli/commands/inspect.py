"""`graphser inspect`: the tree of constructor calls, from the header alone, or another tool's tensors."""

import argparse
import json
import math
import sys
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from graphser._core import loans_of
from graphser._terminal import printable
from graphser.cli.commands import _output
from graphser.graph import Graph, Name, NodePointer, ParamPointer, Term
from graphser.graph.parts import entries
from graphser.graph.terms import ATOMS
from graphser.transfer.finding import flatten
from graphser.transfer.sources import Contents, open_contents
from graphser.views import summary

Line = list[tuple[str, str]]  # pieces of text, each with its style
_MOST_BYTES = 100
# What stands before a child and before the lines under it: for a child in the middle, and for the last.
_BRANCHES = ("├── ", "│   "), ("└── ", "    ")
_ASCII_BRANCHES = ("|-- ", "|   "), ("`-- ", "    ")


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("inspect", help="show what a file holds, without loading it")
    parser.add_argument("file")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a tree")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    with open_contents(args.file) as contents:
        if contents.graph is None:
            _show_tensors(contents, args.json)
        else:
            show(contents.graph, as_json=args.json)


def _show_tensors(contents: Contents, as_json: bool) -> None:
    """List what a file of another tool's holds, under the keys that it has there."""
    values = flatten(contents)
    tensors = {key: info for key, stored in values.items() if (info := stored.tensor)}
    if as_json:
        listed = {key: {"dtype": info.dtype, "shape": info.shape} for key, info in tensors.items()}
        print(json.dumps({"tensors": listed}, indent=2))
        return
    lines = [_entry_line(stored.graph, key, stored.term) for key, stored in values.items()]
    count = sum(math.prod(info.shape) for info in tensors.values())
    footer = f"{len(tensors):,} tensors, {count:,} elements. It is not a graphser file, and holds no model."
    _print([*lines, [], [(footer, "")]])


def show(graph: Graph, *, as_json: bool = False) -> None:
    digits = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)  # a file may hold an integer of any length, wherever it holds one
    try:
        _show(graph, as_json)
    finally:
        sys.set_int_max_str_digits(digits)


def _show(graph: Graph, as_json: bool) -> None:
    if as_json:
        print(json.dumps(_report(graph), indent=2))
    else:
        _print([*_tree(graph), [], *_footer(graph)])


def _print(lines: list[Line]) -> None:
    lines = [[(printable(text), style) for text, style in line] for line in lines]
    if not sys.stdout.isatty():
        print("\n".join("".join(text for text, _ in line) for line in lines))
        return
    from rich.console import Console
    from rich.text import Text

    Console(soft_wrap=True).print(Text("\n").join(Text.assemble(*line) for line in lines))


def _tree(graph: Graph) -> Iterator[Line]:
    middle, last = _BRANCHES if _output.can_print("├└─│") else _ASCII_BRANCHES
    shown: set[str] = set()
    for top in graph.nodes:
        pending = [] if top in shown else [(top, top, "", "")]
        while pending:
            name, label, branch, indent = pending.pop()
            head = [(branch, "dim"), (f"{label}: " if label else "", "bold")]
            if name in shown:
                yield [*head, (f"@{name or '(root)'}", "cyan")]
                continue
            shown.add(name)
            yield head + _describe(graph, name)
            children = [(key, term) for key, term in graph.nodes[name].children.items() if term is not None]
            for number, (key, term) in enumerate(reversed(children)):
                twig, stem = middle if number else last
                pending.append((term.target_id, key, indent + twig, indent + stem))
    for key, term in entries(graph).items():
        if type(term) is not NodePointer:
            yield _entry_line(graph, key, term)


def _entry_line(graph: Graph, key: object, term: Term) -> Line:
    return [(f"{key}: ", "bold"), (summary.term_text(graph, term), "")]


def _describe(graph: Graph, name: str) -> Line:
    node = graph.nodes[name]
    count, frozen = summary.own_counts(graph, node)
    mode = summary.batchnorm_mode(graph, node)
    marks = [
        (f"{count:,} parameter{'s' * (count != 1)}" if count else "", "dim"),
        ("" if not frozen else "[frozen]" if frozen == count else "[partly frozen]", "blue"),
        (f"[batchnorm {mode}]" if mode else "", "magenta"),
        ("[assembled]" if node.origin == "assembled" else "", "dim"),
        ("" if node.held else "[argument only]", "dim"),
    ]
    return [
        (summary.call_text(graph, node), "green"),
        *[(f"  {text}", style) for text, style in marks if text],
    ]


def _footer(graph: Graph) -> Iterator[Line]:
    count, frozen = summary.total_counts(graph)
    nbytes = sum(block.nbytes for block in graph.blocks)
    sizes = f"{count:,} parameters ({frozen:,} frozen), {nbytes:,} bytes of values"
    versions = ", ".join(f"{name} {version}" for name, version in graph.versions.items())
    yield [(f"{len(graph.nodes):,} nodes, {sizes}", "")]
    yield [(f"Saved with {versions}", "dim")]
    if loans := loans_of(graph):
        yield [("Base: ", "bold"), (f"{loans.base_name}, which holds {loans.nbytes:,} of those bytes", "")]
    # Long bytes, such as the states of a checkpoint's random generators, would fill the screen.
    metadata = {
        key: f"<{len(value):,} bytes>" if type(value) is bytes and len(value) > _MOST_BYTES else value
        for key, value in graph.metadata.items()
    }
    if metadata:
        yield [("Metadata: ", "bold"), (repr(metadata), "")]
    untrusted = graph.untrusted
    yield (
        [("Needs trust: ", "bold yellow"), (" ".join(untrusted), "")]
        if untrusted
        else [("Needs no trust", "")]
    )


def _report(graph: Graph) -> dict[str, Any]:
    nodes = {
        name: {
            "cls": node.cls,
            "args": _data(graph, node.args),
            "kwargs": _data(graph, node.kwargs),
            "origin": node.origin,
            "children": {key: term and term.target_id for key, term in node.children.items()},
            **summary.own_counts(graph, node)._asdict(),
            "batchnorm": summary.batchnorm_mode(graph, node),
        }
        for name, node in graph.nodes.items()
    }
    loans = loans_of(graph)
    return {
        "nodes": nodes,
        **summary.total_counts(graph)._asdict(),
        "metadata": _data(graph, graph.metadata),
        "versions": graph.versions,
        "untrusted": graph.untrusted,
        **({"base": loans.base_name} if loans else {}),
    }


def _data(graph: Graph, term: Term) -> Any:
    """Turn a term into strict JSON, which has no NaN."""
    kind = type(term)
    if kind is Name:
        return {"name": term}
    if kind is NodePointer:
        return {"node": term.target_id}
    if kind is ParamPointer:
        return {"node": term.target_id, "parameter": term.param_name}
    if kind in (tuple, list):
        return [_data(graph, item) for item in term]
    if kind in (dict, OrderedDict):
        return {str(key): _data(graph, item) for key, item in term.items()}
    if kind is float and not math.isfinite(term):
        return str(term)
    return term if kind in ATOMS else {"value": summary.term_text(graph, term)}
