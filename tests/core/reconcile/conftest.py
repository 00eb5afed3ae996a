import importlib
import linecache
import sys
import textwrap

import pytest

NET = """
import graphser, torch
from torch import nn

@graphser.register
class Net(nn.Module):
    def __init__(self, width{arguments}):
        super().__init__()
        self.fc = nn.Linear(3, width)
        {body}

    def forward(self, x):
        return {result}
    {members}
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Write a version of a user's module, and import it afresh."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = set()

    def write(body="pass", arguments="", result="self.fc(x)", members="", name="user_code", record=True):
        source = NET.format(
            arguments=arguments,
            body=textwrap.indent(body, " " * 8).strip(),
            result=result,
            members=textwrap.indent(members, " " * 4).strip(),
        )
        (tmp_path / f"{name}.py").write_text(source if record else source.replace("@graphser.register", ""))
        names.add(name)
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        linecache.clearcache()
        return importlib.import_module(name)

    yield write
    for name in names:
        sys.modules.pop(name, None)
