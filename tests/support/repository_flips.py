"""Flip single bits of a repository, and judge all that it answers afterwards.

As a script it tries every bit, or one in STEP, of today's repository and of release 1's:

    python tests/support/repository_flips.py [STEP]
"""

import collections
import contextlib
import functools
import io
import sqlite3
import sys
import tempfile
from pathlib import Path

from torch import nn

import graphser
from graphser import FormatError, Repository, SaveError
from graphser.repository import verifying

KEYS = [f"{letter} {'long ' * 12}" for letter in "abcde"]
REFUSED = object()


def sql(path, *statements):
    """Run statements, and return the rows of the last."""
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return [connection.execute(statement).fetchall() for statement in statements][-1]


def as_release_one(path):
    sql(path, "DROP INDEX entries_second", "DROP INDEX labels_second")


def build(path, release_one):
    """Write ten versions, in pages so small that tables and indexes have several levels."""
    shared = nn.Linear(5, 5)
    with Repository(path) as repo:
        for number, key in enumerate(KEYS * 2):
            model = shared if number % 4 == 0 else nn.Tanh()
            repo.add(model, key=key, tags=f"tag {number % 2}", metadata={"number": number})
    if release_one:
        as_release_one(path)
    sql(path, "PRAGMA journal_mode = DELETE", "PRAGMA page_size = 512", "VACUUM", "PRAGMA journal_mode = WAL")


def answers(repo):
    def content(key, version=None):
        graph = repo._graph(key, version)
        return graph.metadata, [b"".join(graph.source.chunks(index)) for index in range(len(graph.blocks))]

    def described(entries):
        return [(entry.key, entry.version, entry.tags, entry.metadata) for entry in entries]

    questions = {
        "keys": lambda: list(repo),
        "len": lambda: len(repo),
        "find": lambda: described(repo.find()),
        "tagged": lambda: described(repo.find(tags="tag 1")),
        "containing": lambda: described(repo.find(contains="Tanh")),
        "versions": lambda: described(repo.versions(KEYS[2])),
        "first version": lambda: content(KEYS[3], 1),
        "in": lambda: [key in repo for key in [*KEYS, "absent"]],
        **{f"newest {key[0]}": functools.partial(content, key) for key in KEYS},
    }
    return {name: attempt(question) for name, question in questions.items()}


def agrees(found, expected):
    return all(answer is REFUSED or answer == expected[name] for name, answer in found.items())


def attempt(action, refusals=FormatError):
    try:
        return action()
    except refusals:
        return REFUSED


def changes(repo, graph):
    """The second takes the id that the first has freed, and must inherit nothing from it."""
    return [lambda: repo._delete(KEYS[-1], 2), lambda: repo.add(graph, key=KEYS[0])]


class Campaign:
    def __init__(self, folder, release_one):
        self.path = Path(folder) / "flipped.db"
        self.graph = graphser.inspect(io.BytesIO(graphser.dumps(nn.ReLU())))
        build(self.path, release_one)
        self.whole = self.path.read_bytes()
        with Repository(self.path) as repo:
            self.expected = [answers(repo)]  # after no change, after one, and after both
            for change in changes(repo, self.graph):
                change()
                self.expected.append(answers(repo))
        assert not any(REFUSED in found.values() for found in self.expected)

    def judge(self, bit):
        """Return "harmless", "detected", or what went wrong."""
        data = bytearray(self.whole)
        data[bit // 8] ^= 1 << bit % 8
        for file in self.path.parent.glob("flipped.db*"):
            file.unlink()
        self.path.write_bytes(data)
        is_reported = bool(verifying.faults(self.path))
        repo = attempt(lambda: Repository(self.path))
        if repo is REFUSED:
            return "detected" if is_reported else "missed by verify"
        with repo:
            before = answers(repo)
            done = 0
            for change in changes(repo, self.graph):
                if attempt(change, (FormatError, SaveError)) is REFUSED:
                    break
                done += 1
            after = answers(repo)
        if not agrees(before, self.expected[0]):
            return "wrong"
        # A change that met damage may have been stored all the same.
        if not any(agrees(after, expected) for expected in self.expected[done : done + 2]):
            return "wrong after a change"
        if is_reported:
            return "detected"
        return "missed by verify" if REFUSED in before.values() else "harmless"

    def run(self, bits):
        """Return the bits, grouped by their verdict."""
        verdicts = collections.defaultdict(list)
        for bit in bits:
            try:
                verdicts[self.judge(bit)].append(bit)
            except Exception as error:
                verdicts[f"raised {type(error).__name__}"].append(bit)
        return dict(verdicts)


if __name__ == "__main__":
    step = int(sys.argv[1]) if sys.argv[1:] else 1
    for release_one in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            campaign = Campaign(folder, release_one)
            print(f"{'release 1' if release_one else 'today'}: {len(campaign.whole):,} bytes", flush=True)
            for verdict, bits in campaign.run(range(0, 8 * len(campaign.whole), step)).items():
                print(f"  {verdict}: {len(bits):,}, such as bits {bits[:5]}", flush=True)
