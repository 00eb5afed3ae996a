"""The automatic keys of models that hold lambdas, and the keys under which release 1 stored such models."""

import shutil
import sys

import format_one_functions as stored
import pytest
import torch
from format_one_functions import Apply
from torch import nn

import graphser
from graphser._core import find_definition
from graphser.repository.outlines import outline_from_source, outline_of

key_for = graphser.Repository.key_for
X = torch.arange(8.0).view(2, 4)
pytestmark = pytest.mark.filterwarnings("ignore:The file was saved with")


@pytest.fixture
def repo(tmp_path):
    with graphser.Repository(shutil.copy(stored.PATH, tmp_path), trust=["format_one_functions"]) as opened:
        yield opened


def times(factor):
    return lambda x: x * factor


def test_different_functions_have_different_keys():
    functions = [
        *(lambda x: x + 1, lambda x: x - 1, lambda x: 1 - x, lambda x: x + 2),
        *(lambda x: x[:, 0], lambda x: x[0, :], lambda x: x.view((2, 4)), lambda x: x.view((4, 2))),
        *(lambda x: x.div(2, rounding_mode="floor"), lambda x: x.div(2, rounding_mode="trunc")),
        *(lambda x: [y * 2 for y in x], lambda x: [y * 3 for y in x]),
        *(lambda x, i=i: x * i for i in range(2)),
        *(lambda x, *, i=i: x * i for i in range(2)),
        *map(times, range(2)),
        *(eval("lambda x: x + 1"), eval("lambda x: x - 1")),  # these have no source
    ]
    assert len({key_for(Apply(function)) for function in functions}) == len(functions)


def test_it_counts_which_function_is_where():
    up, down = stored.shifted(True), stored.shifted(False)
    assert key_for(nn.Sequential(up, down)) != key_for(nn.Sequential(down, up))


def test_keys_are_the_same_in_every_python():
    assert [key_for(build()) for build in stored.BUILDERS] == [
        "Apply@8e6eb659-fn07ca2a38",
        "Apply@126f0bcf-fn03b4d8ec",
        "Sequential@beed7064-fn898c266c",
        "Apply@1f311e81-fned10c14e",
        "Apply@7c34bd6e-fnd28cfd6b",
    ]


@pytest.mark.parametrize("build", stored.BUILDERS)
def test_a_model_of_release_1_is_found_by_its_key(repo, build):
    key = key_for(build())
    assert key in repo
    assert [entry.tags for entry in repo.versions(key)] == [(build.__name__,)]
    assert torch.equal(repo[key](X), build()(X))
    del repo[key]
    assert key not in repo and len(repo) == len(stored.BUILDERS) - 1


@pytest.mark.parametrize("build", stored.BUILDERS)
def test_a_key_of_release_1_gets_further_versions(repo, build):
    (first,) = repo.find(tags=build.__name__)
    assert repo.add(build()) == first.key
    assert [entry.version for entry in repo.versions(first.key)] == [1, 2]


def test_a_function_that_release_1_took_for_the_same_gets_its_own_key(repo):
    key = repo.add(stored.shifted(False))
    assert key == key_for(stored.shifted(False)) and len(repo) == len(stored.BUILDERS) + 1
    for up in (True, False):
        assert torch.equal(repo[key_for(stored.shifted(up))](X), stored.shifted(up)(X))


def test_the_key_of_another_function_leads_nowhere(repo):
    key = key_for(stored.shifted(False))
    assert key not in repo
    for action in (repo.__getitem__, repo.__delitem__, repo.versions):
        with pytest.raises(KeyError, match="has no key"):
            action(key)
    assert key_for(stored.shifted(True)) in repo and len(repo) == len(stored.BUILDERS)


@pytest.mark.parametrize(
    "build",
    [
        stored.shifted,
        lambda up: nn.Sequential(stored.shifted(up), stored.shifted(not up)),
        lambda up: Apply(lambda x, shift=int(up): x + shift),
    ],
    ids=["source", "place", "default"],
)
def test_models_that_share_a_key_of_release_1_each_get_their_own_versions(tmp_path, build):
    up, down = key_for(build(True)), key_for(build(False))
    former_key = up.partition("-fn")[0]
    with graphser.Repository(tmp_path / "shared.db", trust=["format_one_functions", __name__]) as repo:
        for is_up in (True, False, True, False):
            repo[former_key] = build(is_up)
        assert [entry.version for entry in repo.versions(up)] == [1, 3]
        assert torch.equal(repo[up](X), build(True)(X))
        assert torch.equal(repo.load(down, version=2)(X), build(False)(X))
        with pytest.raises(KeyError, match="no version 2. It has 1, 3"):
            repo.load(up, version=2)
        assert repo.add(build(True)) == former_key
        del repo[up]
        assert up not in repo and down in repo
        assert [entry.version for entry in repo.versions(former_key)] == [2, 4]


def test_without_trust_a_key_of_release_1_is_found_but_not_deleted(tmp_path):
    key = key_for(stored.shifted())
    with graphser.Repository(shutil.copy(stored.PATH, tmp_path)) as repo:
        with pytest.warns(UserWarning, match="may hold a model with other functions"):
            assert key in repo
        with pytest.warns(UserWarning, match="may hold a model with other functions"):
            assert len(repo.versions(key)) == 1
        with pytest.raises(graphser.GraphserError, match="may hold a model with other functions"):
            del repo[key]
        assert torch.equal(repo.load(key, trust="format_one_functions")(X), stored.shifted()(X))


class Outlined:
    """Each function has a construct that Python 3.11 compiles in a way of its own."""

    def functions(self):
        def statements(x):
            from math import pi

            x.first = y = x.second + 1
            try:
                y += x.third
            except KeyError:
                y = 2
            else:
                y = x.fourth * 3
            return y * pi

        return [
            statements,
            lambda x: (x * -1 + 2 * 3 + 1 / 4, 1.0, True, 1),
            lambda x: x[1:2, ::-1].view([1, 2, 3], [4, 5], (6, 7)),
            lambda x: {"a": 1, 2: x.b} | {x.c: 3, 4: x.d},
            lambda x: x in [1, 2] or x.f(3, 4, **x.options) or x.f(5, 6, 7, **x.options),
            lambda x: [torch.abs(y) * 2 for y in range(3)],
            lambda x: lambda y=2: y.inner * 3,
            lambda x: self.__private,
            *{name: lambda x: x for name in "a"}.values(),
        ]


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the compiler of Python 3.11 is the reference")
@pytest.mark.parametrize("function", Outlined().functions())
def test_an_outline_follows_from_the_source(function):
    definition = find_definition(function.__code__, function.__globals__)
    assert repr(outline_from_source(definition)) == repr(outline_of(function))


def test_a_closure_may_have_an_unassigned_variable():
    def function(x):
        return x * later

    before = key_for(Apply(function))
    later = 2
    assert key_for(Apply(function)) != before


def test_a_model_may_be_too_deep_for_a_key():
    model = nn.Identity()
    for _ in range(sys.getrecursionlimit()):
        model = nn.Sequential(model)
    with pytest.raises(graphser.GraphserError, match="nested too deeply.*key of your own"):
        key_for(model)
