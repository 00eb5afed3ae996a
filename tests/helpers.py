"""Ways to compare models, and to run code in a new process."""

import io
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

import graphser

TESTS = Path(__file__).parent


def roundtrip(obj, **options):
    return graphser.loads(graphser.dumps(obj), **options)


def graph_of(obj):
    return graphser.inspect(io.BytesIO(graphser.dumps(obj)))


def bits(tensor):
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    return dense.new_empty(dense.numel()).copy_(dense.reshape(-1)).view(torch.uint8)


def assert_same_tensor(got, want):
    assert (type(got), got.dtype, got.layout, got.requires_grad) == (
        type(want),
        want.dtype,
        want.layout,
        want.requires_grad,
    )
    if not torch.nn.parameter.is_lazy(want):
        assert got.shape == want.shape
        assert got.is_meta if want.is_meta else torch.equal(bits(got), bits(want))


def is_plain(value):
    if type(value) in (list, tuple, torch.Size):
        return all(map(is_plain, value))
    return type(value) in (bool, int, float, str)


def assert_same(got, want):
    """Classes, flags, plain attributes, hooks, sharing and the bits of all tensors are equal."""
    partner, pending = {}, [("", got, want)]
    while pending:
        path, a, b = pending.pop()
        assert (a is None) == (b is None), path
        if b is None:
            continue
        if id(b) in partner:
            assert partner[id(b)] is a, f"{path} is no longer shared"
            continue
        partner[id(b)] = a
        if torch.is_tensor(b):
            assert_same_tensor(a, b)
            continue
        assert type(a).__qualname__ == type(b).__qualname__, path
        assert a._non_persistent_buffers_set == b._non_persistent_buffers_set, path
        for table in ("_parameters", "_buffers", "_modules"):
            assert list(getattr(a, table)) == list(getattr(b, table)), f"{path}: {table}"
            pending += [(f"{path}.{k}", getattr(a, table)[k], v) for k, v in getattr(b, table).items()]
        for key, value in vars(b).items():
            if "_hooks" in key and isinstance(value, dict):
                assert len(vars(a)[key]) == len(value), f"{path}.{key}"
            elif torch.is_tensor(value) and not key.startswith("_cached"):
                pending.append((f"{path}.{key}", vars(a)[key], value))
        plain = [{k: repr(v) for k, v in vars(m).items() if is_plain(v)} for m in (a, b)]
        assert plain[0] == plain[1], path
    assert len({id(a) for a in partner.values()}) == len(partner), "something has become shared"


def python(*args, cwd=None, check=True, **options):
    """Run Python in a new process that can import the tests' modules."""
    env = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent)]),
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, *map(str, args)]
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_code(code, *args, **options):
    return python("-c", textwrap.dedent(code), *args, **options).stdout
