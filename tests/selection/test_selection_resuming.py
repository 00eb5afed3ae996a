"""Searches with a repository, and on executors."""

import concurrent.futures
import functools
import multiprocessing

import pytest
import zoo
from gpytorch import kernels as K
from gpytorch import priors as P
from test_selection import Triangle, drawn, each_method

from graphser import Repository, select_kernel
from graphser.selection import fitting, smc

X, Y = drawn("Scale(Matern)", count=20)


def candidates():
    return [K.PeriodicKernel(period_length_prior=P.LogNormalPrior(1.0, 0.5)), K.LinearKernel(), Triangle()]


@pytest.fixture
def repo(tmp_path):
    with Repository(tmp_path / "kernels.db") as repo:
        yield repo


def counted(monkeypatch, module, name, interrupt_at=None):
    calls, original = [], getattr(module, name)

    def function(*arguments):
        calls.append(arguments)
        if len(calls) == interrupt_at:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(module, name, function)
    return calls


def test_an_interrupted_search_by_bic_resumes(repo, monkeypatch):
    whole = select_kernel(candidates()[1:], X, Y, depth=2, seed=0)
    fits = counted(monkeypatch, fitting, "fit", interrupt_at=4)
    with pytest.raises(KeyboardInterrupt):
        select_kernel(candidates()[1:], X, Y, depth=2, seed=0, repository=repo)
    assert len(repo) == 3
    resumed = select_kernel(candidates()[1:], X, Y, depth=2, seed=0, repository=repo)
    assert str(resumed) == str(whole) and len(fits) == len(whole.ranking) + 1
    stored = repo.find(tags="select_kernel", sort_by="bic")
    assert [(e.key, e.metadata["bic"]) for e in stored] == [(e.key, e.bic) for e in resumed.ranking]

    select_kernel(candidates()[1:2], X, 2 * Y, seed=0, repository=repo)
    assert len(fits) == len(whole.ranking) + 2  # other data is another search


def test_an_interrupted_sampler_resumes(repo, monkeypatch):
    options = {"method": "abc-smc", "particles": 50, "quantile": 0.7, "seed": 0}
    generations = counted(monkeypatch, smc, "_run_generation")
    whole = select_kernel(candidates(), X, Y, **options)
    needed = len(generations)
    generations = counted(monkeypatch, smc, "_run_generation", interrupt_at=2)
    with pytest.raises(KeyboardInterrupt):
        select_kernel(candidates(), X, Y, repository=repo, **options)
    for _ in range(2):
        assert str(select_kernel(candidates(), X, Y, repository=repo, **options)) == str(whole)
        assert len(generations) == needed + 1
    assert sorted(repo) == sorted(entry.key for entry in whole.ranking)


@pytest.mark.parametrize(
    ("options", "search"),
    [
        ({}, "d8c004723c6bb054"),
        ({"method": "abc-smc", "particles": 10, "generations": 2}, "5dc2f95c1555c3c3"),
    ],
)
def test_the_hashes_that_find_a_stored_search_never_change(repo, options, search):
    x, y = [1, 2, 3, 4, 5], [1, 2.1, 2.9, 4.2, 5]
    select_kernel([K.LinearKernel()], x, y, seed=0, repository=repo, **options)
    (entry,) = repo.find()
    assert (entry.metadata["data"], entry.metadata["search"]) == ("5a1f606d0e1cc723", search)


@each_method
def test_a_repository_is_candidates_and_store_at_once(repo, options):
    repo.update({"smooth": K.RBFKernel(), "line": K.LinearKernel(), "no kernel": zoo.trained_resnet()})
    options = options | ({"depth": 2} if options["method"] == "bic" else {})
    first = select_kernel(repo, X, Y, repository=repo, **options)
    assert len(first.ranking) == (6 if "depth" in options else 2)
    assert str(select_kernel(repo, X, Y, repository=repo, **options)) == str(first)
    assert len(repo.find()) == 3 + len(first.ranking)


@functools.cache
def without_executor(**options):
    return str(select_kernel(candidates(), X, Y, seed=0, **options))


def gives_the_same_as_no_executor(executor):
    for options in [{}, {"method": "abc-smc", "particles": 20, "generations": 2}]:
        result = select_kernel(candidates(), X, Y, seed=0, executor=executor, **options)
        assert str(result) == without_executor(**options)


def test_threads():
    with concurrent.futures.ThreadPoolExecutor(2) as executor:
        gives_the_same_as_no_executor(executor)


def test_processes():
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as executor:
        gives_the_same_as_no_executor(executor)


def test_a_dask_cluster():
    from distributed import Client, LocalCluster

    local = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(n_workers=1, threads_per_worker=2, **local) as cluster, Client(cluster) as client:
        gives_the_same_as_no_executor(client.get_executor(pure=False))
