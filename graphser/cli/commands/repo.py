"""`graphser repo`: lists, shows, adds, exports and removes the models of a repository."""

import argparse
import json
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from graphser import api
from graphser._terminal import printable
from graphser.errors import GraphserError, suggest

if TYPE_CHECKING:
    from graphser.repository import Repository
    from graphser.repository.entries import Entry


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("repo", help="work with a repository of models")
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def add_action(
        name: str, run: Callable[[argparse.Namespace], None], text: str
    ) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=text, description=text)
        action.set_defaults(run=run)
        action.add_argument("repository", help="the repository's file")
        return action

    listing = add_action("list", _list, "list the versions of all keys")
    _add_repeatable(listing, "--tag", "TAG", "only those with this tag")
    _add_repeatable(listing, "--contains", "CLASS", "only those that contain this class")
    _add_repeatable(listing, "--metadata", "NAME=VALUE", "only those with this value")
    listing.add_argument("--sort-by", metavar="NAME", help="sort by this value of the metadata, lowest first")
    listing.add_argument("--descending", action="store_true", help="reverse the order")

    showing = add_action("show", _show, "show the versions of a key, and the nodes of the newest")
    _add_key_and_version(showing)

    adding = add_action("add", _add, "store a saved model, and print its key")
    adding.add_argument("file", help="a file that graphser saved")
    adding.add_argument("--key", help="store under this key, in which case the model is not built")
    _add_repeatable(adding, "--tag", "TAG", "a tag to store with it")
    _add_repeatable(adding, "--metadata", "NAME=VALUE", "a value to store with it")
    _add_repeatable(adding, "--trust", "NAME", "a class, function or package that the file may name")

    exporting = add_action("export", _export, "write the newest version to a file")
    _add_key_and_version(exporting)
    exporting.add_argument("file")

    removing = add_action("remove", _remove, "delete all versions of a key")
    _add_key_and_version(removing)


def _add_key_and_version(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("key")
    parser.add_argument("--version", type=int, help="just this version")


def _add_repeatable(parser: argparse.ArgumentParser, flag: str, metavar: str, text: str) -> None:
    parser.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{text} (repeatable)")


def _list(args: argparse.Namespace) -> None:
    with _open(args.repository, readonly=True) as repo:
        entries = repo.find(
            tags=args.tag,
            contains=args.contains,
            metadata=_parse_metadata(args.metadata),
            sort_by=args.sort_by,
            descending=args.descending,
        )
    _print_entries(entries)


def _show(args: argparse.Namespace) -> None:
    with _open(args.repository, readonly=True) as repo:
        _require_key(repo, args.key)
        graph = repo._graph(args.key, args.version)
        entries = [entry for entry in repo.versions(args.key) if args.version in (None, entry.version)]
    _print_entries(entries)
    print()
    nodes = [(name or "(root)", node.cls) for name, node in graph.nodes.items()]
    _print_table(("node", "class"), nodes)
    if untrusted := graph.untrusted:
        print("\nneeds trust:", printable(", ".join(untrusted)))


def _add(args: argparse.Namespace) -> None:
    from graphser.repository import Repository  # late, as in `_open`

    metadata = _parse_metadata(args.metadata)
    graph = api.inspect(args.file)
    key = args.key
    if key is None:  # before the repository is opened, so that a refused file creates nothing
        key = Repository.key_for(api.load(graph, trust=args.trust))
    with _open(args.repository) as repo:
        print(printable(repo.add(graph, key=key, tags=args.tag, metadata=metadata)))


def _export(args: argparse.Namespace) -> None:
    with _open(args.repository, readonly=True) as repo:
        if os.path.exists(args.file) and os.path.samefile(args.file, repo._path):
            raise GraphserError(f"{args.file} is the repository itself. Export to another file.")
        _require_key(repo, args.key)
        api.save(repo._graph(args.key, args.version), args.file)


def _remove(args: argparse.Namespace) -> None:
    _open(args.repository, readonly=True).close()  # a mistyped path must not become a repository
    with _open(args.repository) as repo:
        _require_key(repo, args.key)
        repo._delete(args.key, args.version)


def _open(path: str, *, readonly: bool = False) -> "Repository":
    from graphser.repository import Repository  # late, since every command imports this module to start

    return Repository(path, readonly=readonly)


def _require_key(repo: "Repository", key: str) -> None:
    if key not in repo:
        raise GraphserError(f"The repository has no key {key!r}. {suggest(key, repo)}")


def _parse_metadata(texts: list[str]) -> dict[str, Any]:
    """Read NAME=VALUE pairs. A value is JSON if it can be, and otherwise text."""
    pairs = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise GraphserError(f"--metadata {text!r} is not NAME=VALUE, such as rmse=0.3.")
        try:
            pairs[name] = json.loads(value)
        except ValueError:
            pairs[name] = value
    return pairs


def _print_entries(entries: list["Entry"]) -> None:
    rows = []
    for entry in entries:
        metadata = " ".join(f"{name}={value!r}" for name, value in entry.metadata.items())
        stored = f"{entry.created:%Y-%m-%d %H:%M}"
        tags = ",".join(entry.tags)
        rows.append((entry.key, entry.version, stored, f"{entry.nbytes:,}", tags, metadata, entry.formula))
    _print_table(("key", "version", "stored (UTC)", "bytes", "tags", "metadata", "formula"), rows)


def _print_table(header: tuple[str, ...], rows: list[Any]) -> None:
    """Print rows in columns that are aligned to the left."""
    cells = [[printable(str(cell)) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
