"""HTML for notebooks. All text is escaped here, so a name or a value from a file stays text."""

import html
from collections.abc import Iterable, Sequence

from graphser._terminal import printable


def text_html(text: str) -> str:
    """Show lines as a terminal would, with their indentation."""
    lines = [_escape(line) for line in text.split("\n")]
    return "<pre>" + "\n".join(lines) + "</pre>"


def table_html(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Show a table of plain text, aligned to the left."""
    body = "".join(_row("td", row) for row in rows)
    return f"<table><thead>{_row('th', header)}</thead><tbody>{body}</tbody></table>"


def folded_html(summary: str, inner_html: str) -> str:
    """Hide HTML from this module behind one line of text, which opens on a click."""
    return f"<details><summary>{_escape(summary)}</summary>{inner_html}</details>"


def _row(tag: str, cells: Sequence[str]) -> str:
    written = [f'<{tag} style="text-align: left">{_escape(cell)}</{tag}>' for cell in cells]
    return "<tr>" + "".join(written) + "</tr>"


def _escape(text: str) -> str:
    return html.escape(printable(text))
