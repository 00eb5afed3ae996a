"""Files that one Python has saved load in another, give the same outputs, and have the same keys."""

import json
import os
import subprocess
import sys

import pytest
from helpers import ROOT, TEST_FOLDERS


def problems(interpreter, verb, folder):
    """Have an interpreter save or load all the files, and return what went wrong with any."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [*TEST_FOLDERS, ROOT]))}
    command = [interpreter, "-c", "import sys, exchanged; exchanged.main(*sys.argv[1:])", verb, folder]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    assert len(found) > 30
    return [f"{name}: {problem}" for name, problem in found.items() if problem]


@pytest.mark.parametrize("saves_here", [False, True], ids=["from the other", "to the other"])
def test_files_load_in_another_python(saves_here, request, tmp_path):
    other = request.config.getoption("--other-python")
    if other is None:
        pytest.skip("needs --other-python, as make test-exchange gives it")
    saver, loader = (sys.executable, other) if saves_here else (other, sys.executable)
    found = problems(saver, "save", tmp_path) or problems(loader, "load", tmp_path)
    assert not found, "\n".join(found)
