"""Gives each box a size, and a place within its frame. Lengths are in points, and y runs down."""

import functools
import itertools
import textwrap
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from graphser._terminal import printable
from graphser.views.picture.boxes import Box, Edge
from graphser.views.picture.captions import Mark

LINE = 12  # the height of a line of text
MARK_PAD = 4  # between a mark's text and its ends
BRANCH_GAP = 36  # between the root of a tree and its branches
FONTS = {
    "name": FontProperties(family="DejaVu Sans", size=9, weight="bold"),
    "title": FontProperties(family="DejaVu Sans", size=9, weight="normal"),
    "detail": FontProperties(family="DejaVu Sans", size=8, weight="normal"),
    "mark": FontProperties(family="DejaVu Sans", size=7.5, weight="bold"),
}
_PAD = 7  # inside a box
_GAP = 6  # between boxes
_RANK_GAP = 24  # between the ranks of a flow
_LANE_WIDTH = 4
_WIDEST = 720  # a row of boxes
_WIDEST_MARKS = 100  # a row of marks on a layer
_LONGEST_TEXT = 44  # characters
_LONGEST_VALUE = 52


@dataclass
class Label:
    """One text in a box."""

    text: str
    style: str  # a key of FONTS
    mark_kind: str | None = None
    x: float = 0
    y: float = 0

    @property
    def width(self) -> float:
        return _text_width(self.text, self.style) + (2 * MARK_PAD if self.mark_kind else 0)


class Route(NamedTuple):
    """The way of an edge: its source, a lane in each rank that it skips, and its target."""

    stops: list["Shape"]
    label: str


@dataclass(eq=False)
class Shape:
    """A box with its size and place. A lane and a tree have no box, and so no outline."""

    box: Box | None
    width: float = 0
    height: float = 0
    x: float = 0
    y: float = 0
    labels: list[Label] = field(default_factory=list)
    parts: list["Shape"] = field(default_factory=list)
    routes: list[Route] = field(default_factory=list)
    is_tree: bool = False  # then its first part is the root, and the others are the branches

    @property
    def is_lane(self) -> bool:
        return self.box is None and not self.is_tree

    @property
    def centre(self) -> float:
        return self.x + self.width / 2

    @property
    def joint(self) -> float:
        """The height at which a line from the left meets it: that of its middle, or of its root's."""
        return self.y + (self.parts[0].joint if self.is_tree else self.height / 2)


def shape_of(box: Box, room: float = _WIDEST) -> Shape:
    """Lay out a box with all that it holds. Rows are broken so that they fit into `room`."""
    shape = Shape(box, labels=_labels(box))
    text_bottom = _place_labels(shape.labels, room if box.parts else None)
    top = text_bottom + 4 if shape.labels else _PAD
    shape.parts = [shape_of(part, room - 2 * _PAD) for part in box.parts]
    if box.edges is None:
        _place_in_rows(shape.parts, top, room - _PAD)
    else:
        _place_by_flow(shape, box.edges, top)
    contents: list[Label | Shape] = [*shape.labels, *shape.parts]
    shape.width = max((each.x + each.width for each in contents), default=0) + _PAD
    shape.height = max([text_bottom - 1, *(part.y + part.height for part in shape.parts)]) + _PAD
    _stretch(shape)
    return _tree(shape, box.branches, room) if box.branches else shape


@functools.lru_cache(maxsize=4096)
def _text_width(text: str, style: str) -> float:
    width, _height, _descent = text_to_path.get_text_width_height_descent(text, FONTS[style], ismath=False)
    return float(width)


def _labels(box: Box) -> list[Label]:
    labels = [Label(_shortened(box.name), "name"), Label(_shortened(box.title), "title")]
    labels += [Label(_shortened(detail), "detail") for detail in box.details]
    for value in box.values:  # wrapped, since shortening would show parts of numbers
        lines = textwrap.wrap(printable(value), _LONGEST_VALUE, break_on_hyphens=False)
        labels += [Label(line, "detail") for line in lines]
    repeats = [Mark("repeats", f"× {box.repeats}")] if box.repeats > 1 else []
    labels += [Label(_shortened(mark.text), "mark", mark.kind) for mark in repeats + box.marks]
    return [label for label in labels if label.text]


def _shortened(text: str) -> str:
    text = printable(text)
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[: half - 1]}…{text[-half:]}"


def _place_labels(labels: list[Label], row_width: float | None) -> float:
    """Put a frame's texts in rows of this width, or else a layer's one below the other. Return their end."""
    if not labels:
        return _PAD - 1 + LINE
    labels[0].x = _PAD
    labels[0].y = _PAD - 1
    for previous, label in itertools.pairwise(labels):
        label.x = previous.x + previous.width + _GAP + 1
        label.y = previous.y
        room = row_width or (_WIDEST_MARKS if previous.mark_kind else 0)
        if label.x + label.width > room:
            label.x = _PAD
            label.y += LINE + 2 if label.mark_kind else LINE
    return labels[-1].y + LINE


def _tree(root: Shape, branches: list[Box], room: float) -> Shape:
    """Put the branches one below the other, and the root to the left of their middle."""
    left = root.width + BRANCH_GAP
    shapes = [shape_of(branch, room - left) for branch in branches]
    top = 0.0
    for shape in shapes:
        shape.x = left
        shape.y = top
        top += shape.height + _GAP
    root.y = (shapes[0].joint + shapes[-1].joint - root.height) / 2
    tree = Shape(None, parts=[root, *shapes], is_tree=True)
    overhang = max(-root.y, 0)
    for part in tree.parts:
        part.y += overhang
    tree.width = max(part.x + part.width for part in tree.parts)
    tree.height = max(part.y + part.height for part in tree.parts)
    return tree


def _stretch(shape: Shape) -> None:
    """Widen each frame that has a row to itself."""
    if shape.routes:
        return
    per_row = Counter(part.y for part in shape.parts)
    for part in shape.parts:
        if per_row[part.y] == 1 and part.box and part.parts and not part.routes:
            part.width = shape.width - 2 * _PAD
            _stretch(part)


def _place_in_rows(parts: list[Shape], top: float, room: float) -> None:
    """Fill rows as words fill lines. A tree or a large frame gets a row to itself."""
    rows: list[list[Shape]] = []
    x = room
    for part in parts:
        is_stage = part.box is not None and part.box.is_stage
        stands_alone = part.is_tree or is_stage or (bool(part.parts) and part.width > room / 2)
        if not rows or stands_alone or x + part.width > room:
            rows.append([])
            x = _PAD
        part.x = x
        rows[-1].append(part)
        x = room if stands_alone else x + part.width + _GAP
    for row in rows:
        layers = [part for part in row if not part.parts]
        tallest = max((layer.height for layer in layers), default=0)
        for layer in layers:
            layer.height = tallest
        for part in row:
            part.y = top
        top += max(part.height for part in row) + _GAP


def _place_by_flow(shape: Shape, edges: list[Edge], top: float) -> None:
    """Put the parts in ranks from the top down, and keep a lane free for each edge that skips ranks."""
    assert shape.box is not None
    shapes = dict(zip(shape.box.parts, shape.parts))
    ranks = _ranks(shape.box.parts, edges)
    rows: list[list[Shape]] = [[] for _ in range(max(ranks.values(), default=0) + 1)]
    for box, part in shapes.items():
        rows[ranks[box]].append(part)

    above: defaultdict[Shape, list[Shape]] = defaultdict(list)
    for edge in edges:
        stops = [shapes[edge.source]]
        for row in rows[ranks[edge.source] + 1 : ranks[edge.target]]:
            row.append(Shape(None, width=_LANE_WIDTH))
            stops.append(row[-1])
        stops.append(shapes[edge.target])
        for upper, lower in itertools.pairwise(stops):
            above[lower].append(upper)
        shape.routes.append(Route(stops, edge.label))

    for row in rows:
        top += _place_rank(row, above, top) + _RANK_GAP
    shape.parts = [part for row in rows for part in row]
    left = min((part.x for part in shape.parts), default=0)
    for part in shape.parts:
        part.x += 3 * _PAD - left


def _ranks(boxes: list[Box], edges: list[Edge]) -> dict[Box, int]:
    """Rank each box just below its last source. One without sources waits until it is needed."""
    ranks = dict.fromkeys(boxes, 0)
    for edge in edges:  # they come in the order of their targets
        ranks[edge.target] = max(ranks[edge.target], ranks[edge.source] + 1)
    for box in set(boxes) - {edge.target for edge in edges}:
        readers = [ranks[edge.target] for edge in edges if edge.source is box]
        ranks[box] = min(readers, default=1) - 1
    return ranks


def _place_rank(row: list[Shape], above: dict[Shape, list[Shape]], top: float) -> float:
    """Put each shape as nearly below its sources as its neighbours allow. Return the height of the row."""
    wanted = {}  # centres
    for part in row:
        sources = [upper for upper in above[part] if not upper.is_lane] or above[part]
        wanted[part] = fmean(source.centre for source in sources) if sources else 0
    row.sort(key=wanted.__getitem__)
    free_from = float("-inf")
    for part in row:
        part.x = max(wanted[part] - part.width / 2, free_from)
        free_from = part.x + part.width + 3 * _GAP

    # Shapes were only ever pushed to the right, so move the row back by the mean of that.
    layers = [part for part in row if not part.is_lane] or row
    drift = fmean([part.centre - wanted[part] for part in layers] or [0])
    height = max((part.height for part in row), default=0)
    for part in row:
        if part.is_lane:
            part.height = height
        part.x -= drift
        part.y = top + (height - part.height) / 2
    return height
