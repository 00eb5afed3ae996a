"""A search's result as HTML."""

from xml.etree import ElementTree

import pytest
from gpytorch import kernels as K
from test_selection import drawn

from graphser import select_kernel
from graphser.description.formulas import kernel_formula
from graphser.selection.data import as_training_data
from graphser.selection.result import Ranked, Selection

HOSTILE = "</td><script>alert(1)</script>&amp;"
TAGS = {"div", "table", "thead", "tbody", "tr", "th", "td", "details", "summary", "pre"}


def page(result):
    root = ElementTree.fromstring(f"<div>{result._repr_html_()}</div>")
    assert {element.tag for element in root.iter()} <= TAGS
    return root


def rows(table):
    return [[cell.text or "" for cell in row] for row in table.iter("tr")]


def test_the_table_has_what_the_printed_ranking_has():
    result = select_kernel([K.LinearKernel(), K.RBFKernel()], *drawn("Linear", count=12), seed=0)
    (table,) = page(result)
    assert [" ".join(row).split() for row in rows(table)] == [
        line.split() for line in str(result).split("\n")
    ]
    _, best, _ = rows(table)
    assert best[:2] == ["1", result.ranking[0].key] and best[-1] == kernel_formula(result.best)


def test_names_and_errors_stay_text():
    def refuse(self, x1, x2, **params):
        raise ValueError(f"{HOSTILE}\x1b[2J")

    fitting = type(HOSTILE, (K.LinearKernel,), {})
    failing = type(f"{HOSTILE}\n", (K.Kernel,), {"forward": refuse})
    with pytest.warns(UserWarning, match="could not be fitted") as caught:
        result = select_kernel([fitting(), failing()], *drawn("Linear", count=12), seed=0)
    _, fitted, failed = rows(page(result))
    assert fitted[1].startswith(HOSTILE) and HOSTILE in fitted[-1]
    assert failed[1].startswith(f"Scale({HOSTILE}\\n)")
    assert failed[-1] == f"failed: ValueError: {HOSTILE}\\x1b[2J"
    assert "\x1b" not in str(caught[0].message)


def test_a_long_ranking_is_folded_and_the_verdict_is_not():
    fitted = [Ranked(f"kernel {number}", K.RBFKernel(), bic=100 + number, noise=1) for number in range(12)]
    failed = Ranked("broken", error="singular")
    table, folded, verdict = page(Selection([*fitted, failed], as_training_data(range(5), range(5))))
    assert len(rows(table)) == 1 + 10
    assert folded.findtext("summary") == "3 more, of which 1 failed"
    assert [row[0] for row in rows(folded)] == ["rank", "11", "12", "-"]
    assert "no better than noise alone" in verdict.text
