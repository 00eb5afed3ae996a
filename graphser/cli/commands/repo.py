"""`graphser repo`: list, show, add, export and remove the models of a repository."""

import argparse
import json
import os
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

    def action(name: str, run: Any, text: str, *, keyed: bool = False) -> argparse.ArgumentParser:
        own = actions.add_parser(name, help=text, description=text)
        own.set_defaults(run=run)
        own.add_argument("repository", help="the repository's file")
        if keyed:
            own.add_argument("key")
            own.add_argument("--version", type=int, help="just this version")
        return own

    listing = action("list", _list, "list the versions of all keys")
    _repeated(listing, "--tag", "TAG", "only those with this tag")
    _repeated(listing, "--contains", "CLASS", "only those that contain this class")
    _repeated(listing, "--metadata", "NAME=VALUE", "only those with this value")
    listing.add_argument("--sort-by", metavar="NAME", help="sort by this value of the metadata, lowest first")
    listing.add_argument("--descending", action="store_true", help="reverse the order")
    action("show", _show, "show the versions of a key, and the nodes of the newest", keyed=True)
    adding = action("add", _add, "store a saved model, and print its key")
    adding.add_argument("file", help="a file that graphser saved")
    adding.add_argument("--key", help="store under this key, in which case the model is not built")
    _repeated(adding, "--tag", "TAG", "a tag to store with it")
    _repeated(adding, "--metadata", "NAME=VALUE", "a value to store with it")
    _repeated(adding, "--trust", "NAME", "a class, function or package that the file may name")
    action("export", _export, "write the newest version to a file", keyed=True).add_argument("file")
    action("remove", _remove, "delete all versions of a key", keyed=True)


def _repeated(parser: argparse.ArgumentParser, flag: str, metavar: str, text: str) -> None:
    parser.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{text} (repeatable)")


def _list(args: argparse.Namespace) -> None:
    with _open(args.repository, readonly=True) as repo:
        filters = {"tags": args.tag, "contains": args.contains, "metadata": _pairs(args.metadata)}
        _table(repo.find(**filters, sort_by=args.sort_by, descending=args.descending))


def _show(args: argparse.Namespace) -> None:
    with _open(args.repository, readonly=True) as repo:
        entries = _chosen(repo, args)
        graph = repo._graph(entries[-1])
    _table(entries)
    print()
    _columns([("node", "class"), *((name or "(root)", node.cls) for name, node in graph.nodes.items())])
    if untrusted := graph.untrusted:
        print("\nneeds trust:", printable(", ".join(untrusted)))


def _add(args: argparse.Namespace) -> None:
    from graphser.repository import Repository  # late, as in `_open`

    metadata = _pairs(args.metadata)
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
        api.save(repo._graph(_chosen(repo, args)[-1]), args.file)


def _remove(args: argparse.Namespace) -> None:
    _open(args.repository, readonly=True).close()  # a mistyped path must not become one
    with _open(args.repository) as repo:
        _require(repo, args.key)
        repo._remove(args.key, args.version)


def _open(path: str, *, readonly: bool = False) -> "Repository":
    from graphser.repository import Repository  # late, since every command imports this module to start

    return Repository(path, readonly=readonly)


def _chosen(repo: "Repository", args: argparse.Namespace) -> list["Entry"]:
    _require(repo, args.key)
    if args.version is not None:
        repo._graph(args.key, args.version)  # raises, naming the versions that there are
    return [entry for entry in repo.versions(args.key) if args.version in (None, entry.version)]


def _require(repo: "Repository", key: str) -> None:
    if key not in repo:
        raise GraphserError(f"The repository has no key {key!r}. {suggest(key, repo)}")


def _pairs(texts: list[str]) -> dict[str, Any]:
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


def _table(entries: list["Entry"]) -> None:
    rows: list[tuple[Any, ...]] = [("key", "version", "stored (UTC)", "bytes", "tags", "metadata", "formula")]
    for entry in entries:
        metadata = " ".join(f"{name}={value!r}" for name, value in entry.metadata.items())
        stored = f"{entry.created:%Y-%m-%d %H:%M}"
        tags = ",".join(entry.tags)
        rows.append((entry.key, entry.version, stored, f"{entry.nbytes:,}", tags, metadata, entry.formula))
    _columns(rows)


def _columns(rows: list[tuple[Any, ...]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
