"""A damaged repository gives the right answer or a FormatError, at a cost that does not grow with it."""

import contextlib
import io
import random
import shutil
import sqlite3
from pathlib import Path

import fsspec
import pytest
from repository_flips import Campaign, as_release_one, sql
from torch import nn

import graphser
from graphser import FormatError, Repository
from graphser.cli import main

RELEASE_ONE = Path(__file__).parents[1] / "compat/fixtures/format-1/kernels.sqlite"
both_releases = pytest.mark.parametrize("release_one", [False, True], ids=["today", "release 1"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "r.db"


@both_releases
def test_flipped_bits(tmp_path, release_one):
    campaign = Campaign(tmp_path, release_one)
    pages = range(0, len(campaign.whole), 512)
    cell_counts = [8 * (page + 4) for page in pages]  # a lower count hides a page's last row
    used = [at for at, byte in enumerate(campaign.whole) if byte]
    chance = random.Random(0)
    anywhere = [8 * at + chance.randrange(8) for at in chance.sample(used, 60)]
    verdicts = campaign.run(cell_counts + anywhere)
    assert verdicts.keys() <= {"detected", "harmless"} and len(verdicts["detected"]) > 50


@both_releases
def test_a_flip_in_any_copy_of_a_key_gives_no_older_version_and_hides_nothing(path, release_one):
    with Repository(path) as repo:
        for number in (1, 2):
            repo.add({"number": number}, key="alpha", tags="gamma")
    if release_one:
        as_release_one(path)
    whole = path.read_bytes()
    places = [at for at in range(len(whole)) if whole.startswith((b"alpha", b"gamma"), at)]
    questions = [
        lambda repo: repo.get("alpha") == {"number": 2},
        lambda repo: repo.load("alpha", version=1) == {"number": 1},
        lambda repo: list(repo) == ["alpha"],
        lambda repo: len(repo.versions("alpha")) == 2,
        lambda repo: len(repo.find(tags="gamma")) == 2,
    ]
    for at in places:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with Repository(path, readonly=True) as repo:
            for question in questions:
                with contextlib.suppress(FormatError):
                    assert question(repo)
        assert main(["verify", str(path)]) == 1
    assert len(places) >= 10


def test_a_new_entry_does_not_inherit_a_label_that_the_table_had_lost(path):
    with Repository(path) as repo:
        repo.add({}, key="old", tags="best")
    (root,) = sql(path, "SELECT rootpage FROM sqlite_master WHERE name = 'labels'")[0]
    data = bytearray(path.read_bytes())
    data[(root - 1) * 4096 + 4] ^= 1  # the page's count of rows
    path.write_bytes(data)
    with Repository(path) as repo:
        del repo["old"]
        repo["new"] = {}
        with pytest.raises(FormatError, match="disagree"):
            repo.find(tags="best")


@pytest.mark.parametrize(
    "word, flipped", [(b"digest = old", b"digest < old"), (b"labels_by", b"\xecabels_by")]
)
def test_damage_to_the_schema_is_detected(path, word, flipped):
    Repository(path).close()
    path.write_bytes(path.read_bytes().replace(word, flipped, 1))
    with pytest.raises(FormatError, match="damaged"):
        Repository(path)


def test_a_failure_to_empty_the_log_is_our_error(path):
    def fail_checkpoints(action, name, *rest):
        return sqlite3.SQLITE_DENY if name == "wal_checkpoint" else sqlite3.SQLITE_OK

    with Repository(path) as repo:
        repo["a"] = {}
        repo._database._connected().set_authorizer(fail_checkpoints)
        with pytest.raises(graphser.GraphserError):
            del repo["a"]


@both_releases
def test_a_read_does_not_grow_with_the_repository(tmp_path, release_one):
    graph = graphser.inspect(io.BytesIO(graphser.dumps(nn.ReLU())))

    def steps_of_reading(size):
        path, steps = tmp_path / f"{size}.db", []
        with Repository(path) as repo:
            repo.add(graph, key="rare", tags="rare")
            for number in range(size):
                repo.add(graph, key=f"key {number}" if number % 2 else "often", tags="usual")
        if release_one:
            as_release_one(path)
        with Repository(path, readonly=True) as repo:
            assert repo.find(tags="rare") and "rare" in repo  # here a file of release 1 is checked, once
            repo._database._connected().set_progress_handler(lambda: steps.append(None), 1)
            assert type(repo["often"]) is type(repo.load("often", version=2)) is nn.ReLU
            assert "often" in repo and repo.get("absent") is None
            assert repo.versions("rare") == repo.find(tags="rare")
        return len(steps)

    assert steps_of_reading(100) == steps_of_reading(4) > 0


def test_a_look_up_does_not_read_the_schema_again(path):
    statements = []
    with Repository(path) as repo:
        repo["a"] = {}
        repo._database._connected().set_trace_callback(statements.append)
        assert "a" in repo
    assert any("entries_second" in statement for statement in statements)
    assert not any("sqlite_master" in statement for statement in statements)


def test_a_repository_of_release_one_changes_only_with_its_first_write(path):
    shutil.copy(RELEASE_ONE, path)
    with Repository(path) as repo:
        keys, entries = list(repo), repo.find()
        with pytest.raises(KeyError):
            del repo["absent"]
        assert list(repo) == keys  # the failed write has taken its indexes back
    assert main(["verify", str(path)]) == 0
    assert path.read_bytes() == RELEASE_ONE.read_bytes()
    with Repository(path) as repo, Repository(path, readonly=True) as reader:
        assert len(reader) == 2
        repo["network"] = nn.Tanh()
        assert repo._database.has_second_indexes()
        assert list(reader) == keys and reader.find()[:-1] == entries and type(reader["network"]) is nn.Tanh
    assert main(["verify", str(path)]) == 0
    assert sql(path, "PRAGMA user_version") == [(1,)]  # which release 1 still opens


def test_verify_names_each_damaged_version(path, capsys):
    shared = nn.Linear(50, 4)
    with Repository(path) as repo:
        repo.update({"whole": nn.ReLU(), "a": shared, "b": nn.ReLU()})
        repo["b"] = shared
    assert main(["verify", str(path)]) == 0
    assert capsys.readouterr().out == f"{path}: ok\n"
    assert main(["verify", str(path), "--base", "base.gser"]) == 1
    assert "has no base" in capsys.readouterr().err
    sql(path, "UPDATE chunks SET data = zeroblob(length(data))")
    assert main(["verify", str(path)]) == 1
    named = [line.partition(" in ")[0] for line in capsys.readouterr().err.splitlines()]
    assert named == ["Version 1 of 'a'", "Version 2 of 'b'"]
    assert list(path.parent.iterdir()) == [path]


def test_verify_says_that_a_repository_must_be_local(capsys):
    with fsspec.open("memory://verified.db", "wb") as file:
        file.write(RELEASE_ONE.read_bytes())
    assert main(["verify", "memory://verified.db"]) == 1
    assert "local disk" in capsys.readouterr().err
