"""Whatever a graph holds, the only outcomes are a model or a GraphserError."""

import io

import fuzzing
import msgpack
import pytest
import torch
from crafting import Craft, packed_graph, with_graph
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import graphser
from graphser.graph.blocks import REQUIRES_GRAD

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
FILES = st.integers(0, len(fuzzing.seeds()) - 1).map(fuzzing.seeds().__getitem__)


def test_the_seeds_load_and_mutations_both_pass_and_fail():
    assert all(fuzzing.exercise(fuzzing.mutated(seed, [])) for seed in fuzzing.seeds())
    files = [fuzzing.mutated(fuzzing.seeds()[0], fuzzing.random_edits(number)) for number in range(40)]
    assert set(map(fuzzing.exercise, files)) == {True, False}


@settings(SEEDED, max_examples=400)
@given(FILES, st.integers(0, 2**32), st.integers(0, 3))
def test_edits_of_the_decoded_graph(data, seed, variant):
    fuzzing.exercise(fuzzing.mutated(data, fuzzing.random_edits(seed)), variant)


@settings(SEEDED, max_examples=200)
@given(FILES, st.floats(0, 1), st.integers(0, 2), st.binary(max_size=2))
def test_edits_of_the_packed_graph(data, where, removed, inserted):
    packed = packed_graph(data)
    at = int(where * len(packed))
    fuzzing.exercise(with_graph(data, packed[:at] + inserted + packed[at + removed :]))


def test_inspect_shows_an_integer_too_long_for_python_to_print():
    assert fuzzing.exercise(graphser.dumps({10**5000: 1}, metadata={"a": 10**5000}))


def test_an_option_that_trips_over_a_malformed_model():
    c = Craft(nn.BatchNorm1d(1))
    c.graph.nodes[""].buffers["training"] = None
    with pytest.raises(graphser.RestoreError, match="Applying the options"):
        graphser.loads(c.file(), freeze=True)


def unusual(c, *values):
    return c.value("tensor", "float32", (1,), False, None, values, (), None, None)


MALFORMED_TENSORS = {
    "an unknown layout": lambda c: unusual(c, 1, c.tensor((1,))),
    "no parts": lambda c: unusual(c, "strided"),
    "a part that is no tensor": lambda c: unusual(c, "sparse_coo", c.tensor((1,)), c.tensor((1,)), "a"),
    "integers that train": lambda c: c.tensor((1,), dtype="int32", flags=REQUIRES_GRAD),
}


@pytest.mark.parametrize("fault", MALFORMED_TENSORS)
def test_a_malformed_tensor_read_on_demand(fault):
    c = Craft()
    data = c.file(c.node(nn.Module, fields={"buffers": {"a": MALFORMED_TENSORS[fault](c)}}))
    with pytest.raises(graphser.FormatError, match="malformed"):
        graphser.inspect(io.BytesIO(data)).param_values()["n0"]


@pytest.mark.parametrize("foreign", [msgpack.Timestamp(1), msgpack.ExtType(6, b""), msgpack.ExtType(99, b"")])
def test_what_msgpack_knows_and_the_format_does_not(foreign):
    data = graphser.dumps((torch.ones(1), "marker"))
    packed = packed_graph(data).replace(msgpack.packb("marker"), msgpack.packb(foreign))
    with pytest.raises(graphser.FormatError, match="malformed"):
        graphser.inspect(io.BytesIO(with_graph(data, packed)))
