"""Makes lines safe to print, and wraps them to 120 columns."""

from typing import NamedTuple

from graphser._terminal import printable

WIDTH = 120
_DRAWING = "├└─│×…"
_IN_ASCII = str.maketrans({"├": "|", "└": "`", "─": "-", "│": "|", "×": "x", "…": "..."})


class Span(NamedTuple):
    """A piece of text, with its style in the words of rich."""

    text: str
    style: str = ""


class Line(NamedTuple):
    """What is shown as one row, or as several if it is too long."""

    spans: list[Span]
    margin: str = ""  # before the first row
    hanging: str = "    "  # before each further row; at least as wide as the margin


Row = list[Span]


def lay_out(lines: list[Line], encoding: str = "utf-8") -> list[Row]:
    """Turn lines into rows that fit the width, and hold only what the encoding can print."""
    can_draw = _DRAWING.encode(encoding, "replace").decode(encoding) == _DRAWING

    def safe(text: str) -> str:
        text = printable(text if can_draw else text.translate(_IN_ASCII))
        return text.encode(encoding, "backslashreplace").decode(encoding)

    rows = []
    for line in lines:
        spans = [Span(safe(span.text), span.style) for span in line.spans]
        rows += _wrap(Line(spans, safe(line.margin), safe(line.hanging)))
    return rows


def plain_text(rows: list[Row]) -> str:
    """Join rows without their styles."""
    return "\n".join("".join(span.text for span in row) for row in rows)


def _wrap(line: Line) -> list[Row]:
    """Fill rows with whole spans. One that no row can hold is broken, at its spaces if it has any."""
    from rich.cells import cell_len, chop_cells  # late, since every command imports this module to start

    room = WIDTH - len(line.hanging)
    pieces = []
    for span in line.spans:
        if cell_len(span.text) <= room:
            pieces.append(span)
            continue
        first, *others = span.text.split(" ")
        for word in [first, *(f" {other}" for other in others)]:
            pieces += [Span(part, span.style) for part in chop_cells(word, room)]

    rows = [[Span(line.margin, "dim")]]
    used = len(line.margin)
    for piece in pieces:
        if used + cell_len(piece.text) > WIDTH:
            rows.append([Span(line.hanging, "dim")])
            used = len(line.hanging)
            piece = Span(piece.text.lstrip(" "), piece.style)
        rows[-1].append(piece)
        used += cell_len(piece.text)
    return rows
