"""Draws shapes on a matplotlib Figure."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path
from matplotlib.text import Text
from matplotlib.transforms import Affine2D

from graphser.graph import Graph
from graphser.views import summary
from graphser.views.picture.boxes import Box, Boxes
from graphser.views.picture.layout import FONTS, LINE, Point, Shape, shape_of

_MARGIN = 6
_INK = {"name": "#111827", "title": "#1f2937", "detail": "#4b5563"}
_FILL_AND_EDGE = {
    "convolution": ("#ffe8cc", "#e0a458"),
    "linear": ("#ffdede", "#e08e8e"),
    "norm": ("#dcf3df", "#7dbb87"),
    "kernel": ("#e9e1fa", "#a995d6"),
    "prior": ("#fdf6c9", "#cdbb55"),
    "function": ("#ffffff", "#9ca3af"),
    "end": ("#d9dee7", "#6b7280"),
    "other": ("#eceff3", "#aab2bf"),
}
_FRAMES = "#ffffff", "#f6f8fa"
_MARKS = {
    "frozen": "#1d6fd1",
    "shared": "#c2185b",
    "predict": "#0b7a6b",
    "const": "#6a3fc0",
    "repeats": "#374151",
}


def draw(graph: Graph, live_modules: Mapping[str, Any]) -> Figure:
    tops = Boxes(graph, live_modules).all()
    root = tops[0] if len(tops) == 1 else Box("", "", parts=tops)
    count, frozen = summary.total_counts(graph)
    root.details.append(f"{count:,} parameters" + f", {frozen:,} frozen" * bool(frozen))
    shape = shape_of(root)
    width, height = shape.width + 2 * _MARGIN, shape.height + 2 * _MARGIN
    figure = Figure((width / 72, height / 72), facecolor="white")
    figure.set_layout_engine("none")
    _Canvas(figure, height).shape(shape, _MARGIN, _MARGIN, 0)
    return figure


class _Canvas:
    def __init__(self, figure: Figure, height: float) -> None:
        self.figure = figure
        points = Affine2D().translate(0, -height).scale(1 / 72, -1 / 72) + figure.dpi_scale_trans
        self.common: dict[str, Any] = {"transform": points, "zorder": 1}

    def shape(self, shape: Shape, x: float, y: float, depth: int) -> None:
        if shape.box is None:
            return
        fill, edge = _FILL_AND_EDGE[shape.box.family]
        if shape.parts:
            fill, edge = _FRAMES[depth % 2], edge if shape.box.family != "other" else "#c5ccd6"
        frozen = any(kind == "frozen" for kind, _ in shape.box.marks)
        if shape.box.repeats > 1:  # a stack of cards
            self.rectangle(x + 2.5, y + 2.5, shape.width, shape.height, 5, fc="#dde2e9", ec="#9aa3b0", lw=0.7)
        outline = (
            {"ec": _MARKS["frozen"], "ls": (0, (3, 1.6)), "lw": 1.1} if frozen else {"ec": edge, "lw": 0.8}
        )
        self.rectangle(x, y, shape.width, shape.height, 5, fc=fill, **outline)
        for text, style, left, top, width in shape.labels:
            if style in _MARKS:
                self.rectangle(x + left, y + top, width, LINE - 0.5, 4, fc=_MARKS[style], lw=0)
                self.text(text, x + left + 4, y + top + 8.4, "mark", "white")
            else:
                self.text(text, x + left, y + top + 9, style, _INK[style])
        for part in shape.parts:
            self.shape(part, x + part.x, y + part.y, depth + 1)
        for route, label in shape.edges:
            self.arrow([(x + px, y + py) for px, py in _course(route, shape.edges)], label)

    def rectangle(self, x: float, y: float, width: float, height: float, radius: float, **style: Any) -> None:
        rounded = f"round,pad=0,rounding_size={radius}"
        self.figure.add_artist(FancyBboxPatch((x, y), width, height, rounded, **style, **self.common))

    def text(self, text: str, x: float, y: float, style: str, colour: str) -> None:
        """Dollar signs and backslashes in a user's names stay as they are."""
        plain: dict[str, Any] = {"parse_math": False, "usetex": False, "fontproperties": FONTS[style]}
        self.figure.add_artist(Text(x, y, text, color=colour, **plain, **self.common))

    def arrow(self, points: list[Point], label: str) -> None:
        vertices = points[:1]
        for (x0, y0), (x1, y1) in zip(points, points[1:]):
            vertices += [(x0, y0 + (y1 - y0) * 0.45), (x1, y0 + (y1 - y0) * 0.45), (x1, y1)]
        path = Path(vertices, [Path.MOVETO] + [Path.CURVE4] * (len(vertices) - 1))
        style: dict[str, Any] = {"arrowstyle": "-|>", "mutation_scale": 8, "color": "#4b5563", "lw": 0.9}
        self.figure.add_artist(FancyArrowPatch(path=path, **style, **self.common))
        if label:
            self.text(label, points[0][0] - 8, points[0][1] + 9, "detail", _INK["detail"])


def _course(route: list[Shape], edges: list[tuple[list[Shape], str]]) -> list[Point]:
    """Edges that meet at a box are spread along its side, in the order of where they lead."""

    def port(end: int, neighbour: int) -> float:
        routes = [other for other, _ in edges if other[end] is route[end]]
        routes.sort(key=lambda other: other[neighbour].x + other[neighbour].width / 2)
        position = next(number for number, other in enumerate(routes, 1) if other is route)
        return route[end].x + route[end].width * position / (len(routes) + 1)

    first, *lane, last = route
    through = [(point.x + point.width / 2, point.y + down) for point in lane for down in (0, point.height)]
    return [(port(0, 1), first.y + first.height), *through, (port(-1, -2), last.y)]
