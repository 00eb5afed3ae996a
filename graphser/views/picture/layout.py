"""Gives each box a size, and a place within its frame. Lengths are in points, and y runs down."""

import functools
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from graphser._terminal import printable
from graphser.views.picture.boxes import Box

PAD, GAP, LINE, RANK_GAP = 7, 6, 12, 24
WIDEST = 720
_LONGEST_TEXT = 44  # characters
FONTS = {
    style: FontProperties(family="DejaVu Sans", size=size, weight=weight)
    for style, size, weight in (
        ("name", 9, "bold"),
        ("title", 9, "normal"),
        ("detail", 8, "normal"),
        ("mark", 7.5, "bold"),
    )
}
Point = tuple[float, float]


class Label(NamedTuple):
    text: str
    style: str  # a key of FONTS, or the kind of a mark
    x: float
    y: float
    width: float


@dataclass(eq=False)
class Shape:
    box: Box | None  # None for a point that a long edge passes through
    width: float = 0
    height: float = 0
    x: float = 0
    y: float = 0
    labels: list[Label] = field(default_factory=list)
    parts: list["Shape"] = field(default_factory=list)
    edges: list[tuple[list["Shape"], str]] = field(default_factory=list)


@functools.lru_cache(maxsize=4096)
def _width(text: str, style: str) -> float:
    return float(
        text_to_path.get_text_width_height_descent(text, FONTS.get(style, FONTS["mark"]), ismath=False)[0]
    )


def shape_of(box: Box, room: float = WIDEST) -> Shape:
    """A layer has its texts one below the other, and a frame has them in a row."""
    shape = Shape(box)
    marks = [("repeats", f"× {box.repeats}")] * (box.repeats > 1) + box.marks
    x, y = PAD, PAD - 1
    for style, text in [
        ("name", box.name),
        ("title", box.title),
        *[("detail", d) for d in box.details],
        *[("detail", line) for value in box.values for line in _wrapped(value)],
        *marks,
    ]:
        if not text:
            continue
        text = printable(text)
        text = text if len(text) <= _LONGEST_TEXT else f"{text[:21]}…{text[-22:]}"
        width = _width(text, style) + 8 * (style not in FONTS)
        beside = box.parts or (style not in FONTS and shape.labels and shape.labels[-1].style not in FONTS)
        if shape.labels and (not beside or x + width > (room if box.parts else 100)):
            x, y = PAD, y + LINE + 2 * (style not in FONTS)
        shape.labels.append(Label(text, style, x, y, width))
        x += width + GAP + 1  # type: ignore[assignment]
    top = y + LINE + 4 if shape.labels else PAD
    shape.parts = [shape_of(part, room - 2 * PAD) for part in box.parts]
    if box.edges is None:
        _in_rows(shape.parts, top, room - PAD)
    else:
        _by_flow(shape, top)
    items: list[Label | Shape] = [*shape.labels, *shape.parts]
    shape.width = max((item.x + item.width for item in items), default=0) + PAD
    shape.height = max([y + LINE - 1, *[part.y + part.height for part in shape.parts]]) + PAD
    _stretch(shape)
    return shape


def _wrapped(value: str) -> list[str]:
    """Break a list of numbers between two of them. Shortening it would show parts of numbers."""
    return textwrap.wrap(value, _LONGEST_TEXT, break_on_hyphens=False)


def _stretch(shape: Shape) -> None:
    """Widen each frame that has a row to itself."""
    per_row = Counter(part.y for part in shape.parts)
    for part in shape.parts if shape.box and shape.box.edges is None else ():
        if per_row[part.y] == 1 and part.parts and not part.edges:
            part.width = shape.width - 2 * PAD
            _stretch(part)


def _in_rows(parts: list[Shape], top: float, room: float) -> None:
    """Fill rows as words fill lines. A large frame gets a row to itself."""
    rows: list[list[Shape]] = []
    x = room
    for part in parts:
        is_large = bool(part.parts) and (part.width > room / 2 or bool(part.box and part.box.is_stage))
        if not rows or is_large or x + part.width > room:
            rows.append([])
            x = PAD
        part.x = x
        rows[-1].append(part)
        x = room if is_large else x + part.width + GAP
    for row in rows:
        tallest = max((part.height for part in row if not part.parts), default=0)
        for part in row:
            part.y, part.height = top, part.height if part.parts else tallest
        top += max(part.height for part in row) + GAP


def _by_flow(shape: Shape, top: float) -> None:
    """Put each part one rank below its last source, and keep a lane free for each edge that skips ranks."""
    assert shape.box is not None and shape.box.edges is not None
    of = {part.box: part for part in shape.parts}
    edges = [(of[a], of[b], label) for a, b, label in shape.box.edges]
    rank = dict.fromkeys(shape.parts, 0)
    for a, b, _ in edges:  # they come in the order of their targets
        rank[b] = max(rank[b], rank[a] + 1)
    for part in set(shape.parts) - {b for _, b, _ in edges}:  # a source waits until it is needed
        rank[part] = min((rank[b] for a, b, _ in edges if a is part), default=1) - 1
    rows: list[list[Shape]] = [[] for _ in range(max(rank.values(), default=0) + 1)]
    above: dict[Shape, list[Shape]] = {part: [] for part in shape.parts}
    for part in shape.parts:
        rows[rank[part]].append(part)
    for a, b, label in edges:
        lane = [Shape(None, width=4) for _ in range(rank[a] + 1, rank[b])]
        for number, point in enumerate(lane, rank[a] + 1):
            rows[number].append(point)
        for upper, lower in zip([a, *lane], [*lane, b]):
            above.setdefault(lower, []).append(upper)
        shape.edges.append(([a, *lane, b], label))
    for row in rows:
        wish = {}
        for part in row:
            uppers = [upper for upper in above[part] if upper.box] or above[part]
            wish[part] = fmean(upper.x + upper.width / 2 for upper in uppers) if uppers else 0
        row.sort(key=wish.__getitem__)
        edge = float("-inf")
        for part in row:
            part.x = max(wish[part] - part.width / 2, edge)
            edge = part.x + part.width + 3 * GAP
        layers = [part for part in row if part.box] or row
        drift = fmean([part.x + part.width / 2 - wish[part] for part in layers] or [0])
        height = max((part.height for part in row), default=0)
        for part in row:
            part.x, part.height = part.x - drift, part.height if part.box else height
            part.y = top + (height - part.height) / 2
        top += height + RANK_GAP
    shape.parts = [part for row in rows for part in row]
    left = min((part.x for part in shape.parts), default=0)
    for part in shape.parts:
        part.x += 3 * PAD - left
