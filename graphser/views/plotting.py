"""`plot`: a picture of a model."""

import io
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

from graphser._core import Location, replacing_file, require_valid_path
from graphser.errors import GraphserError, InvalidValueError
from graphser.graph import Graph
from graphser.views.reading import graph_and_modules

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = "svg", "png"
_DPI = 144  # of a PNG, unless that would pass one of the two limits below
_LONGEST_SIDE = 30_000  # pixels
_MOST_PIXELS = 50_000_000


class _HasStateDict(Protocol):
    """A live module or optimizer, described without importing torch."""

    def state_dict(self) -> Mapping[str, Any]: ...


ModelOrFile = _HasStateDict | dict[Any, Any] | list[Any] | tuple[Any, ...] | Graph | Location
"""What the views take: a live model, a dict, list or tuple that holds some, a `Graph`, or a file."""


class Picture:
    """A drawing of a model, which shows itself in a notebook.

    Attributes:
        figure: The matplotlib figure.
    """

    def __init__(self, figure: "Figure") -> None:
        self.figure = figure

    def _repr_svg_(self) -> str:
        return self._encoded("svg").decode()

    def _encoded(self, kind: str) -> bytes:
        """Return the bytes of an SVG or PNG file, which are the same each time."""
        import matplotlib

        width, height = self.figure.get_size_inches()
        dpi = min(_DPI, _LONGEST_SIDE / max(width, height), (_MOST_PIXELS / width / height) ** 0.5)
        file = io.BytesIO()
        with matplotlib.rc_context({"svg.hashsalt": "graphser", "savefig.bbox": None}):
            self.figure.savefig(file, format=kind, dpi=dpi, metadata={"Date": None, "Creator": None})
        return file.getvalue()


def plot(model_or_file: ModelOrFile, path: str | os.PathLike[str] | None = None) -> Picture:
    """Draw a model's modules as nested frames, and the data flow of a `Network` as arrows.

    A GP's kernel is drawn as a tree, with its hyperparameters as `describe` gives them. Helpers that hold no
    tensor and compute nothing are left out. Nothing needs trust. docs/reference/views.md explains the
    colours and marks.

    Args:
        model_or_file: A live model, a `Graph`, or a path, URL or binary file.
        path: Where to write the picture. Its ending, `.svg` or `.png`, chooses the format.

    Returns:
        A picture that shows itself in a notebook. Its `figure` is the matplotlib `Figure`.

    Raises:
        FormatError: The file is missing, damaged, or not a graphser file.
        GraphserError: There is no module to draw, matplotlib is missing, or `path` has another ending or
            cannot be written.

    Example:
        >>> graphser.plot(model, "model.svg")
    """
    kind = None if path is None else _format(path)
    try:
        from graphser.views.picture.drawing import draw
    except ModuleNotFoundError as error:
        raise GraphserError(f"plot needs matplotlib ({error}). Run: pip install 'graphser[plot]'") from error
    graph, live_modules = graph_and_modules(model_or_file, lenient=True)
    if not graph.nodes:
        raise GraphserError("There is no module to draw. Pass a model, or a file that holds one.")
    picture = Picture(draw(graph, live_modules))
    if path is not None and kind:
        _write(picture._encoded(kind), path)
    return picture


def _write(data: bytes, path: str | os.PathLike[str]) -> None:
    require_valid_path(path, InvalidValueError)
    try:
        with replacing_file(os.path.expanduser(path), durable=False) as file:
            file.write(data)
    except OSError as error:
        raise GraphserError(f"Cannot write {os.fspath(path)!r}: {error.strerror}. Check the path.") from error


def _format(path: Any) -> str:
    kind = os.path.splitext(path)[1][1:].lower() if isinstance(path, str | os.PathLike) else None
    if kind not in _FORMATS:
        raise GraphserError(f"Cannot tell the format of {path!r}. Give a path that ends in .svg or .png.")
    return kind
