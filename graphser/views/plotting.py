"""`plot`: a picture of a model."""

import io
import os
from typing import Any

from graphser._core import replacing_file
from graphser.errors import GraphserError
from graphser.views.reading import graph_of

_FORMATS = "svg", "png"


class Picture:
    """Shows itself in a notebook. `figure` is the matplotlib Figure."""

    def __init__(self, figure: Any) -> None:
        self.figure = figure

    def _repr_svg_(self) -> str:
        return self._encoded("svg").decode()

    def _encoded(self, kind: str) -> bytes:
        import matplotlib

        file, (width, height) = io.BytesIO(), self.figure.get_size_inches()
        dpi = min(144, 30_000 / max(width, height), (5e7 / width / height) ** 0.5)
        with matplotlib.rc_context({"svg.hashsalt": "graphser", "savefig.bbox": None}):
            self.figure.savefig(file, format=kind, dpi=dpi, metadata={"Date": None, "Creator": None})
        return file.getvalue()


def plot(model_or_file: Any, path: str | os.PathLike[str] | None = None) -> Picture:
    """Draw a live model, a `Graph` or a file. With a `path`, write SVG or PNG, by its ending.

    >>> graphser.plot(model, "model.svg")
    """
    kind = None if path is None else _format(path)
    try:
        from graphser.views.picture.drawing import draw
    except ModuleNotFoundError as error:
        raise GraphserError(f"plot needs matplotlib ({error}). Run: pip install 'graphser[plot]'") from error
    graph = graph_of(model_or_file, lenient=True)
    if not graph.nodes:
        raise GraphserError("There is no module to draw. Pass a model, or a file that holds one.")
    picture = Picture(draw(graph))
    if path is not None and kind:
        data = picture._encoded(kind)
        try:
            with replacing_file(os.path.expanduser(path), durable=False) as file:
                file.write(data)
        except OSError as error:
            raise GraphserError(
                f"Cannot write {os.fspath(path)!r}: {error.strerror}. Check the path."
            ) from error
    return picture


def _format(path: Any) -> str:
    kind = os.path.splitext(path)[1][1:].lower() if isinstance(path, str | os.PathLike) else None
    if kind not in _FORMATS:
        raise GraphserError(f"Cannot tell the format of {path!r}. Give a path that ends in .svg or .png.")
    return kind
