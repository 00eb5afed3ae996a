import concurrent.futures
import math
import multiprocessing
import os
import pickle
import shutil
import signal
import sqlite3
from pathlib import PureWindowsPath

import pytest
import torch
import zoo
from gpytorch import kernels as K
from repository_flips import sql
from torch import nn

import graphser
from graphser import FormatError, GraphserError, Repository
from graphser.repository import chunks
from graphser.repository.database import file_uri

fork = multiprocessing.get_context("fork")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "models 100%?#.db"


@pytest.fixture
def repo(path):
    with Repository(path) as repo:
        yield repo


def size(path):
    return sum(file.stat().st_size for file in path.parent.iterdir())


def same(first, second):
    a, b = first.state_dict(), second.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def test_it_is_a_mapping(path):
    kernel = zoo.nudge(zoo.KERNELS["matern_ard_priors"]())
    with Repository(path) as repo:
        repo["default kernel"] = kernel
        repo["state"] = {"net": zoo.mlp(), "epoch": 3, "empty": torch.zeros(0)}
    with pytest.raises(GraphserError, match="closed"):
        len(repo)
    assert list(path.parent.iterdir()) == [path]
    with Repository(path) as repo:
        assert list(repo) == ["default kernel", "state"] and len(repo) == 2
        assert repo["state"]["epoch"] == 3
        assert all(map(torch.equal, *map(zoo.gram(zoo.TEST), [repo["default kernel"], kernel])))
        del repo["state"]
        assert "state" not in repo and 7 not in repo and repo.get("state") is None
        for action in (repo.__getitem__, repo.__delitem__, repo.versions):
            with pytest.raises(KeyError, match="no key 'state'"):
                action("state")
        repo.clear()
        assert len(repo) == 0
    assert sql(path, "PRAGMA journal_mode") == [("wal",)]


def test_storing_again_adds_a_version(repo):
    first, second = zoo.nudge(K.RBFKernel()), zoo.nudge(K.RBFKernel())
    key = repo.add(first, tags="first")
    assert repo.add(second) == key == Repository.key_for(first)
    repo[key] = second
    old, *_ = versions = repo.versions(key)
    assert [(entry.version, entry.tags) for entry in versions] == [(1, ("first",)), (2, ()), (3, ())]
    assert len(repo) == 1 and same(repo[key], second)
    assert same(repo.load(key, version=1), first) and same(repo[old], first)
    del repo[old]
    with pytest.raises(KeyError, match="no version 1. It has 2, 3"):
        repo.load(key, version=1)


def test_options_and_trust(repo, path):
    repo["net"] = zoo.trained_resnet()
    with pytest.raises(graphser.UntrustedError, match="zoo.ResNet"):
        repo["net"]
    with Repository(path, trust=zoo.ResNet) as trusting:
        net = trusting.load("net", trust=[zoo.Block], freeze=True, unlock="fc", dtype=torch.float64)
    assert [name for name, p in net.named_parameters() if p.requires_grad] == ["fc.weight", "fc.bias"]
    assert net.fc.weight.dtype == torch.float64


def test_find(repo, monkeypatch):
    repo.add(K.RBFKernel(), key="a", tags=["x", "y"], metadata={"rmse": 0.5, "data": "co2"})
    repo.add(K.RBFKernel() + K.PeriodicKernel(), key="b", tags="x", metadata={"rmse": torch.tensor(0.25)})
    repo.add(K.LinearKernel(), key="c", metadata={"rmse": math.nan, "data": "co2"})
    repo.add(zoo.trained_resnet(), key="d", metadata={"rmse": 2})
    monkeypatch.setattr(graphser.api, "load", None)

    def found(**query):
        return "".join(entry.key for entry in repo.find(**query))

    assert (found(), found(tags="x"), found(tags=["x", "y"]), found(tags="z")) == ("abcd", "ab", "a", "")
    for cls in (K.RBFKernel, "RBF", "RBFKernel", "gpytorch.kernels.RBFKernel"):
        assert found(contains=cls) == "ab"
    assert (found(contains=["RBF", "Periodic"]), found(contains=nn.Linear), found(contains="BF")) == (
        "b",
        "d",
        "",
    )
    assert (found(metadata={"data": "co2"}), found(metadata={"rmse": lambda v: v < 1})) == ("ac", "ab")
    assert (found(sort_by="rmse"), found(sort_by="rmse", descending=True)) == ("badc", "dabc")
    with pytest.raises(GraphserError, match="Did you mean 'rmse'"):
        found(sort_by="rsme")


@pytest.mark.parametrize("text", ["'; DROP TABLE entries; --", "%", "", "a\0b", "näive 核", "1"])
def test_keys_and_tags_stay_text(repo, text):
    repo.add(nn.ReLU(), key="a", tags="a")
    repo.add(nn.Tanh(), key=text, tags=text, metadata={text: text})
    assert list(repo) == ["a", text] and type(repo[text]) is nn.Tanh
    assert [entry.key for entry in repo.find(tags=text, metadata={text: text})] == [text]


def test_a_refused_add_stores_nothing(repo):
    locked, _ = zoo.holds_a_lock()
    for model, options in [(locked, {}), (nn.ReLU(), {"key": 1}), (nn.ReLU(), {"tags": [1]})]:
        with pytest.raises(GraphserError):
            repo.add(model, **options)
    assert len(repo) == 0
    assert same(repo[repo.add(locked, skip="mutex")], locked)


def test_equal_tensors_are_stored_once_and_deleting_frees_them(repo, path):
    empty, body = size(path), nn.Sequential(nn.Linear(500, 500), nn.Linear(500, 500))
    models = [nn.Sequential(body, nn.Linear(500, 10)) for _ in range(10)]
    repo["0"] = models[0]
    one = size(path)
    repo.update({str(index): model for index, model in enumerate(models) if index})
    assert 2_000_000 < one < size(path) < 1.3 * one
    for index in range(9):
        del repo[str(index)]
    assert same(repo["9"], models[9])
    del repo["9"]
    assert size(path) < empty + 20_000


def test_a_tensor_above_the_blob_limit(repo):
    repo._database._connected().setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 5_000_000)
    model = nn.Embedding(2900, 1000)
    assert same(repo[repo.add(model)], model)


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE chunks SET data = zeroblob(length(data))",
        "DELETE FROM chunks",
        "UPDATE graphs SET blocks = substr(blocks, 1, length(blocks) - 1) || x'ff'",
        "UPDATE graphs SET graph = replace(graph, 'training', 'draining')",
        "DELETE FROM graphs",
    ],
)
def test_damage_is_detected_and_storing_again_mends_it(repo, path, damage):
    repo["net"] = model = nn.Linear(50, 4)
    sql(path, damage)
    with pytest.raises(FormatError, match="damaged"):
        repo["net"]
    repo["net"] = model
    assert same(repo["net"], model)


def test_damaged_metadata_is_detected(repo, path):
    repo.add(nn.ReLU(), metadata={"data": "co2"})
    sql(path, "UPDATE entries SET summary = zeroblob(9)")
    with pytest.raises(FormatError, match="checksum"):
        repo.find()


def test_other_files_are_refused_and_left_alone(tmp_path):
    model, foreign, newer, cut = (
        tmp_path / name for name in ("model.gser", "foreign.db", "newer.db", "cut.db")
    )
    graphser.save(zoo.mlp(), model)
    sql(foreign, "CREATE TABLE people (name)")
    Repository(newer).close()
    cut.write_bytes(newer.read_bytes()[:5000])
    sql(newer, "PRAGMA user_version = 2")
    causes = {model: "not a repository", foreign: "another program", newer: "version 2", cut: "damaged"}
    for file, cause in causes.items():
        before = file.read_bytes()
        with pytest.raises(FormatError, match=cause):
            Repository(file)
        assert file.read_bytes() == before


def test_readonly(path):
    with pytest.raises(FormatError, match="no repository"):
        Repository(path, readonly=True)
    assert size(path) == 0 and not path.exists()
    with Repository(path) as repo:
        repo["a"] = nn.ReLU()
    with Repository(path, readonly=True) as repo:
        for change in (lambda: repo.add(nn.ReLU()), lambda: repo.pop("a"), repo.clear):
            with pytest.raises(GraphserError, match="readonly"):
                change()
        assert list(repo) == ["a"]
    assert list(path.parent.iterdir()) == [path]


def add_some(target, number, barrier):
    barrier.wait()
    repo = target if isinstance(target, Repository) else Repository(target)
    for step in range(5):
        repo.add({"net": nn.Linear(9, 9), "id": (number, step)}, key="shared")


@pytest.mark.parametrize("inherited", [False, True])
def test_eight_processes_adding_at_once_lose_nothing(path, inherited):
    graphser.dumps(nn.Linear(1, 1))  # so that the children need not import
    barrier, target = fork.Barrier(9), Repository(path) if inherited else path
    workers = [fork.Process(target=add_some, args=(target, number, barrier)) for number in range(8)]
    for worker in workers:
        worker.start()
    barrier.wait()
    if inherited:
        target.close()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 8
    with Repository(path) as repo:
        stored = sorted(repo[entry]["id"] for entry in repo.versions("shared"))
    assert stored == [(number, step) for number in range(8) for step in range(5)]


def test_threads_and_pickled_copies_share_a_repository(repo):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        widths = list(pool.map(lambda width: repo[repo.add(nn.Linear(width, 9))].in_features, range(1, 13)))
    with pickle.loads(pickle.dumps(repo)) as copy:
        assert widths == list(range(1, 13)) and len(copy) == 12


def die_while_writing(path):
    def store(*arguments, original=chunks.store_blocks):
        original(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    chunks.store_blocks = store
    Repository(path)["net"] = nn.Linear(2000, 1000)


def test_sigkill_in_a_write_leaves_it_whole(path):
    with Repository(path) as repo:
        repo["net"] = model = nn.Linear(50, 50)
    writer = fork.Process(target=die_while_writing, args=(path,))
    writer.start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL and size(path) > 4_000_000  # part of it had reached the disk
    with Repository(path) as repo:
        assert len(repo.versions("net")) == 1 and same(repo["net"], model)
        repo["other"] = model
    assert sql(path, "PRAGMA integrity_check") == [("ok",)] and size(path) < 200_000


def test_mistakes_in_a_look_up_get_a_plain_message(tmp_path):
    with graphser.Repository(tmp_path / "r.db") as repo:
        repo["net"] = zoo.mlp()
        with pytest.raises(KeyError, match=r"^'net' has no version 4\. It has 1\.$"):
            repo.load("net", version=4)
        with pytest.raises(graphser.GraphserError, match="metadata is a dict"):
            repo.find(metadata="rmse")


def test_bad_arguments_raise_our_errors_of_pythons_types(repo):
    repo["a"] = nn.ReLU()
    for kind, mistake in [
        (ValueError, lambda: Repository("a\0b")),
        (ValueError, lambda: Repository("a\ud800b")),
        (TypeError, lambda: Repository(None)),
        (TypeError, lambda: repo.find(sort_by=["rmse", "loss"])),
    ]:
        with pytest.raises(kind) as caught:
            mistake()
        assert isinstance(caught.value, GraphserError)


@pytest.mark.skipif(os.name == "nt", reason="there any name after a tilde is taken for a user's")
def test_a_tilde_that_names_no_user_is_part_of_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Repository("~models.db").close()
    assert os.listdir() == ["~models.db"]


@pytest.mark.skipif(os.name == "nt", reason="there these are real places")
@pytest.mark.parametrize(
    "name", [r"\\server\share\r.db", r"\\wsl$\Ubuntu\r.db", r"\\?\UNC\server\share\r.db", r"C:\é #%41\r.db"]
)
def test_a_windows_path_reaches_the_system_as_it_is(tmp_path, monkeypatch, name):
    """Here a backslash is an ordinary character, so the file that appears shows what SQLite asked for."""
    monkeypatch.chdir(tmp_path)
    sqlite3.connect(f"{file_uri(PureWindowsPath(name))}?mode=rwc", uri=True).close()
    assert os.listdir() == [name]


def test_an_entry_is_a_source_for_load_into_also_after_closing(tmp_path):
    first, second, target = (torch.nn.Linear(300, 300) for _ in range(3))
    with graphser.Repository(tmp_path / "sources.db") as repo:
        repo["net"] = first
        repo["net"] = second
        entry = repo.versions("net")[0]
    graphser.load_into(target, entry)
    assert torch.equal(target.weight, first.weight)
    with graphser.Repository(tmp_path / "sources.db") as repo:
        del repo[entry]
    with pytest.raises(KeyError, match="no version 1"):
        graphser.load_into(target, entry)


def assert_refuses(repo, entry):
    before = repo.find()
    assert entry not in repo and repo.get(entry) is None
    for action in (repo.__getitem__, repo.__delitem__):
        with pytest.raises(KeyError, match="has been deleted, or is of another repository"):
            action(entry)
    assert repo.find() == before


def test_an_entry_does_not_stand_for_a_later_model_with_its_number(repo):
    repo["net"] = nn.Linear(2, 2)
    (stale,) = repo.versions("net")
    del repo["net"]
    repo["net"] = nn.Linear(2, 2)
    assert_refuses(repo, stale)
    with pytest.raises(KeyError, match="has been deleted"):
        graphser.load_into(nn.Linear(2, 2), stale)


def test_an_entry_holds_in_a_copy_of_its_repository_and_in_no_other(repo, path, tmp_path):
    repo["net"] = model = nn.Linear(2, 2)
    (entry,) = repo.versions("net")
    repo.close()
    with Repository(tmp_path / "other.db") as other:
        other["net"] = nn.Linear(2, 2)
        assert_refuses(other, entry)
    with Repository(shutil.copy(path, tmp_path / "copy.db")) as copy:
        assert entry in copy and same(copy[entry], model)
