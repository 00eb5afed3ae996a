"""Draws shapes on a matplotlib Figure."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Circle, FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path
from matplotlib.text import Text
from matplotlib.transforms import Affine2D

from graphser.graph import Graph
from graphser.views.picture.boxes import Box, root_box
from graphser.views.picture.layout import BRANCH_GAP, FONTS, LINE, MARK_PAD, Label, Route, Shape, shape_of

Point = tuple[float, float]


class _Colours(NamedTuple):
    fill: str
    edge: str


_POINTS_PER_INCH = 72
_MARGIN = 6
_INK = {"name": "#111827", "title": "#1f2937", "detail": "#4b5563", "mark": "white"}
_LINE_COLOUR = "#4b5563"
_FAMILIES = {
    "convolution": _Colours("#ffe8cc", "#e0a458"),
    "linear": _Colours("#ffdede", "#e08e8e"),
    "norm": _Colours("#dcf3df", "#7dbb87"),
    "kernel": _Colours("#e9e1fa", "#a995d6"),
    "likelihood": _Colours("#fdf6c9", "#cdbb55"),
    "function": _Colours("#ffffff", "#9ca3af"),
    "end": _Colours("#d9dee7", "#6b7280"),
    "other": _Colours("#eceff3", "#aab2bf"),
}
_FRAME_FILLS = "#ffffff", "#f6f8fa"  # by depth, in turn
_FRAME_EDGE = "#c5ccd6"
_MARKS = {
    "frozen": "#1d6fd1",
    "shared": "#c2185b",
    "predict": "#0b7a6b",
    "const": "#6a3fc0",
    "repeats": "#374151",
}


def draw(graph: Graph, live_modules: Mapping[str, Any]) -> Figure:
    """Draw a graph on a new figure that is just large enough."""
    shape = shape_of(root_box(graph, live_modules))
    width = shape.width + 2 * _MARGIN
    height = shape.height + 2 * _MARGIN
    figure = Figure((width / _POINTS_PER_INCH, height / _POINTS_PER_INCH), facecolor="white")
    figure.set_layout_engine("none")
    _Canvas(figure, height).shape(shape, _MARGIN, _MARGIN, depth=0)
    return figure


class _Canvas:
    """Adds artists to a figure, in points from its top left corner. Later ones cover earlier ones."""

    def __init__(self, figure: Figure, height: float) -> None:
        self._figure = figure
        to_inches = Affine2D().translate(0, -height).scale(1 / _POINTS_PER_INCH, -1 / _POINTS_PER_INCH)
        self._placed: dict[str, Any] = {"transform": to_inches + figure.dpi_scale_trans, "zorder": 1}

    def shape(self, shape: Shape, x: float, y: float, depth: int) -> None:
        """Draw a shape and all that it holds, with its corner at (x, y)."""
        if shape.box:
            self._outline(shape, shape.box, x, y, depth)
        if shape.is_tree:
            self._fork(shape, x, y)
        for label in shape.labels:
            self._label(label, x + label.x, y + label.y)
        for part in shape.parts:
            self.shape(part, x + part.x, y + part.y, depth + 1)
        for route in shape.routes:
            self._arrow([(x + right, y + down) for right, down in _course(route, shape.routes)], route.label)

    def _outline(self, shape: Shape, box: Box, x: float, y: float, depth: int) -> None:
        colours = _FAMILIES[box.family]
        if shape.parts:
            colours = _Colours(
                _FRAME_FILLS[depth % 2], _FRAME_EDGE if box.family == "other" else colours.edge
            )
        if box.repeats > 1:  # a stack of cards
            self._rectangle(x + 2.5, y + 2.5, shape.width, shape.height, fc="#dde2e9", ec="#9aa3b0", lw=0.7)
        line: dict[str, Any] = {"ec": colours.edge, "lw": 0.8}
        if any(mark.kind == "frozen" for mark in box.marks):
            line = {"ec": _MARKS["frozen"], "ls": (0, (3, 1.6)), "lw": 1.1}
        self._rectangle(x, y, shape.width, shape.height, fc=colours.fill, **line)

    def _label(self, label: Label, x: float, y: float) -> None:
        if label.mark_kind:
            self._rectangle(x, y, label.width, LINE - 0.5, radius=4, fc=_MARKS[label.mark_kind], lw=0)
            self._text(label.text, x + MARK_PAD, y + 8.4, label.style)
        else:
            self._text(label.text, x, y + 9, label.style)

    def _fork(self, tree: Shape, x: float, y: float) -> None:
        """Join the root of a tree to its branches, with its operator where the lines part."""
        root, *branches = tree.parts
        start = x + root.width
        fork = start + BRANCH_GAP / 2
        level = y + root.joint
        for branch in branches:
            xs = [start, fork, fork, x + branch.x]
            ys = [level, level, y + branch.joint, y + branch.joint]
            self._figure.add_artist(Line2D(xs, ys, color=_LINE_COLOUR, lw=0.9, **self._placed))
        if root.box and root.box.operator:
            self._figure.add_artist(Circle((fork, level), 7, fc="white", ec=_LINE_COLOUR, **self._placed))
            self._text(root.box.operator, fork, level + 2.8, "name", ha="center")

    def _rectangle(
        self, x: float, y: float, width: float, height: float, radius: int = 5, **style: Any
    ) -> None:
        rounded = f"round,pad=0,rounding_size={radius}"
        self._figure.add_artist(FancyBboxPatch((x, y), width, height, rounded, **style, **self._placed))

    def _text(self, text: str, x: float, y: float, style: str, **alignment: Any) -> None:
        """Write on the baseline y. Dollar signs and backslashes in a user's names stay as they are."""
        plain: dict[str, Any] = {"parse_math": False, "usetex": False, "fontproperties": FONTS[style]}
        self._figure.add_artist(Text(x, y, text, color=_INK[style], **plain, **alignment, **self._placed))

    def _arrow(self, points: list[Point], label: str) -> None:
        """Draw a curve that passes each point vertically."""
        vertices = points[:1]
        for (x0, y0), (x1, y1) in itertools.pairwise(points):
            bend = y0 + (y1 - y0) * 0.45
            vertices += [(x0, bend), (x1, bend), (x1, y1)]
        path = Path(vertices, [Path.MOVETO] + [Path.CURVE4] * (len(vertices) - 1))
        style: dict[str, Any] = {"arrowstyle": "-|>", "mutation_scale": 8, "color": _LINE_COLOUR, "lw": 0.9}
        self._figure.add_artist(FancyArrowPatch(path=path, **style, **self._placed))
        if label:
            x, y = points[0]
            self._text(label, x - 8, y + 9, "detail")


def _course(route: Route, routes: list[Route]) -> list[Point]:
    """List the points of an edge: on its source, at both ends of each lane, and on its target."""
    source, *lanes, target = route.stops
    points = [(_port(route, routes, end=0, neighbour=1), source.y + source.height)]
    for lane in lanes:
        points += [(lane.centre, lane.y), (lane.centre, lane.y + lane.height)]
    points.append((_port(route, routes, end=-1, neighbour=-2), target.y))
    return points


def _port(route: Route, routes: list[Route], end: int, neighbour: int) -> float:
    """Return where an edge meets a box. Those that meet there are spread in the order of where they lead."""
    shape = route.stops[end]
    meeting = [other for other in routes if other.stops[end] is shape]
    meeting.sort(key=lambda other: other.stops[neighbour].centre)
    return shape.x + shape.width * (meeting.index(route) + 1) / (len(meeting) + 1)
