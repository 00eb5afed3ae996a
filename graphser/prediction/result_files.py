"""Writes the result of `graphser predict` as .npy, or as CSV in which a spreadsheet evaluates nothing."""

import dataclasses
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphser._core import replacing_file
from graphser._terminal import printable
from graphser.errors import GraphserError

_TITLE_BY_OUTPUT = {"raw": "output", "probabilities": "probability", "labels": "label"}

# What a spreadsheet would evaluate. Apostrophes before it count too, so that no two texts are written alike.
_FORMULA = re.compile(r"['\s]*[-=+@＝＋－＠\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')  # some spreadsheets also split a line at a semicolon or a tab


class _Part(NamedTuple):
    """One array of a nested result, with the title of its columns."""

    title: str
    array: np.ndarray


def write_result(result: Any, target: Path | None, output: str, row_count: int, labels: Any) -> str:
    """Replace the target by a file with the result. Without a target, return the result as CSV to print."""
    parts = list(_flatten(result, _TITLE_BY_OUTPUT[output]))
    if target is not None and target.suffix.lower() == ".npy":
        content = _as_npy(parts)
    else:
        table = _as_table(parts, row_count, _class_names(labels) if output == "probabilities" else None)
        if target is None:
            return _as_csv([list(map(printable, row)) for row in table])
        content = _as_csv(table).encode(errors="backslashreplace")
    with replacing_file(str(target), durable=True) as file:
        file.write(content)
    return ""


def _flatten(result: Any, title: str) -> Iterator[_Part]:
    """Yield the arrays in a result. Each is titled by the keys and positions that lead to it."""
    if isinstance(result, np.ndarray):
        yield _Part(title, result)
    elif hasattr(result, "_asdict"):
        yield from _flatten(result._asdict(), title)
    elif dataclasses.is_dataclass(result) and not isinstance(result, type):
        yield from _flatten(dataclasses.asdict(result), title)
    elif isinstance(result, Mapping):
        prefix = "" if title == _TITLE_BY_OUTPUT["raw"] else f"{title}_"  # "mean", not "output_mean"
        for key, item in result.items():
            yield from _flatten(item, f"{prefix}{key}")
    elif result is not None:
        for index, item in enumerate(result):
            yield from _flatten(item, f"{title}_{index}")


def _as_npy(parts: list[_Part]) -> bytes:
    """Return the bytes of a .npy file. Several parts, such as a mean and a variance, lie on a last axis."""
    arrays = [part.array for part in parts]
    if len({array.shape for array in arrays}) != 1:
        raise GraphserError("The model's results differ in shape, and .npy holds one array. Write a .csv.")
    array = arrays[0] if len(arrays) == 1 else np.stack(arrays, axis=-1)
    if array.dtype == object:  # which only a pickle could hold
        array = array.astype(str)
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _class_names(labels: Any) -> list[str] | None:
    """List the names of the classes in their order, if the labels are such a list or hold one."""
    classes = getattr(labels, "classes_", labels)
    return list(map(str, classes)) if isinstance(classes, list | tuple | np.ndarray) else None


def _as_table(parts: list[_Part], row_count: int, class_names: list[str] | None) -> list[list[str]]:
    """Return a header, and one row of cells for each sample. The parts stand side by side."""
    header: list[str] = []
    blocks = []
    for part in parts:
        if len(part.array) != row_count:
            raise GraphserError(
                f"A result of shape {part.array.shape} has no row for each sample. Write a .npy."
            )
        titles = _column_titles(part, class_names)
        header += map(_escape_formula, titles)
        blocks.append(_as_cells(part.array.reshape(row_count, len(titles))))
    return [header, *np.hstack(blocks).tolist()]


def _column_titles(part: _Part, class_names: list[str] | None) -> list[str]:
    """Title each element of a part's rows: by its class, or by its index, as in `output_2_0`."""
    row_shape = part.array.shape[1:]
    if class_names is not None and row_shape == (len(class_names),):
        return class_names
    indices = list(np.ndindex(row_shape))
    if len(indices) == 1:
        return [part.title]
    return ["_".join([part.title, *map(str, index)]) for index in indices]


def _as_cells(array: np.ndarray) -> np.ndarray:
    texts = array.astype(str)
    if np.issubdtype(array.dtype, np.number):
        return texts
    return np.vectorize(_escape_formula, otypes=[object])(texts)


def _escape_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _as_csv(table: list[list[str]]) -> str:
    """Join cells into lines. Under Python 3.11, `csv.writer` would leave a carriage return unquoted."""
    return "".join(",".join(map(_quote, row)) + "\n" for row in table)


def _quote(cell: str) -> str:
    """Put a cell in quotes if it needs them. A blank one does: alone, it would be an empty line."""
    if cell.strip() and not _NEEDS_QUOTES.search(cell):
        return cell
    return '"' + cell.replace('"', '""') + '"'
