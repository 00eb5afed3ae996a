"""What a `Graph`, a description and a load's report show in a notebook. A file's text stays text."""

import io
from html.parser import HTMLParser

import gpytorch
import torch
from torch import nn

import graphser
from graphser.cli import main

MARKUP = '</pre><script>alert("&amp;")</script><img src=x>'
HOSTILE = f"{MARKUP}\x1b"
SHOWN = f"{MARKUP}\\x1b"


class Page(HTMLParser):
    """The tags and the text that a browser would find."""

    def __init__(self, obj):
        super().__init__()
        self.tags = set()
        self.text = ""
        self.feed(obj._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_a_graph_shows_what_the_command_prints(tmp_path, capsys):
    model = nn.ModuleDict({HOSTILE: nn.Sequential(*[nn.Linear(2, 2) for _ in range(30)])})
    graphser.save(model, tmp_path / "model.gser", metadata={MARKUP: 10**5000})
    assert main(["inspect", str(tmp_path / "model.gser")]) == 0
    page = Page(graphser.inspect(tmp_path / "model.gser"))
    assert page.text + "\n" == capsys.readouterr().out
    assert page.tags == {"pre"} and f"{SHOWN}: Sequential" in page.text and "30 × Linear" in page.text


def test_a_description():
    description = graphser.describe({HOSTILE: gpytorch.kernels.RBFKernel(), "b": gpytorch.kernels.RQKernel()})
    page = Page(description)
    assert page.tags == {"pre"} and page.text == str(description) and SHOWN in page.text


def test_a_report():
    weights = {"weight": torch.ones(3, 3), "bias": torch.ones(2), HOSTILE: torch.ones(1)}
    report = graphser.load_into(nn.Linear(2, 2), io.BytesIO(graphser.dumps(weights)), strict=False)
    page = Page(report)
    assert page.tags == {"pre", "details", "summary", "table", "thead", "tbody", "tr", "th", "td"}
    assert page.text.startswith("1 loaded, 1 unexpected, 1 mismatched")
    assert SHOWN in page.text and "bias" in page.text and "(3, 3)" in page.text
