"""The examples of the README and of the core's pages run, and every link leads somewhere."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from helpers import python

from graphser.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore:override")
@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "docs/reference/saving.md",
        "docs/reference/rules.md",
        "docs/reference/options.md",
        "docs/reference/weights.md",
        "docs/internals/save.md",
    ],
)
def test_examples_run(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text("\n".join(blocks(ROOT / name, "python")))
    runpy.run_path("page.py", run_name="page")
    assert list(tmp_path.glob("*.gser"))
    for block in blocks(ROOT / name, "console") + blocks(ROOT / name, "sh"):
        command, _, output = block.removeprefix("$ ").partition("\n")
        if command.startswith("graphser "):
            assert main(shlex.split(command)[1:]) == 0
            assert capsys.readouterr().out.startswith(output)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for link in re.findall(
        r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    ):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
                link
            )


def test_the_demo():
    output = python(ROOT / "examples" / "demo.py").stdout
    assert output.count(": yes") == 5 and ": NO" not in output
