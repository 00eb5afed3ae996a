"""The guide to GPs runs and prints what it shows, and so does its example."""

import re
import runpy
from pathlib import Path

import pytest
from test_docs import ROOT, blocks

GUIDE = ROOT / "docs" / "reference" / "gaussian-processes.md"


def without_numbers(text):
    """A fit ends at slightly other values under another release of BoTorch."""
    return re.sub(r"-?\d[\d.]*(e[+-]\d+)?", "#", text)


def test_the_guide(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("guide.py").write_text("\n".join(blocks(GUIDE, "python")))
    runpy.run_path("guide.py", run_name="guide")
    assert without_numbers(capsys.readouterr().out) == without_numbers("".join(blocks(GUIDE, "text")))


def test_the_loop_resumes_with_the_same_candidates(monkeypatch, capfd):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # for the process that is killed
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "examples" / "bayesian_optimisation.py"), run_name="__main__")
    output = capfd.readouterr().out
    killed, resumed, undisturbed = (
        re.findall(r"round \d: .*", part) for part in re.split("Resumed in|never stopped", output)
    )
    assert killed[-1] == resumed[0] and killed[:-1] + resumed == undisturbed
    assert "The same candidates: yes" in output and re.search(r"kernel +RBF\(lengthscale=\[", output)
