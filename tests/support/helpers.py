"""Ways to compare models, and to run code in a new process."""

import io
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

# The tests import the judge's functions from here.
from judge import assert_same, assert_same_tensor, bits  # noqa: F401

import graphser

ROOT = Path(__file__).parents[2]
TEST_FOLDERS = sorted({path.parent for path in (ROOT / "tests").rglob("test_*.py")})


def roundtrip(obj, **options):
    return graphser.loads(graphser.dumps(obj), **options)


def graph_of(obj):
    return graphser.inspect(io.BytesIO(graphser.dumps(obj)))


def python(*args, cwd=None, check=True, **options):
    """Run Python in a new process that can import the tests' modules."""
    env = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, [*TEST_FOLDERS, ROOT])),
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, *map(str, args)]
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_code(code, *args, **options):
    return python("-c", textwrap.dedent(code), *args, **options).stdout


def trusting_roundtrip(obj, **options):
    """Save and load, with trust in all that the file names."""
    data = graphser.dumps(obj)
    return graphser.loads(data, trust=graphser.inspect(io.BytesIO(data)).untrusted, **options)


def pickled(obj):
    """Return the copy that pickle makes, through torch so that tensors keep sharing their memory."""
    stream = io.BytesIO()
    torch.save(obj, stream, pickle_protocol=4)
    stream.seek(0)
    return torch.load(stream, weights_only=False)


class CountingFile(io.BytesIO):
    bytes_read = 0

    def read(self, size=-1):
        data = super().read(size)
        self.bytes_read += len(data)
        return data
