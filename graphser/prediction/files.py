"""The `predict` command's .npy files, and its results as a table."""

import dataclasses
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphser.errors import GraphserError

# What a spreadsheet would evaluate. Apostrophes before it count too, so that no two texts are written alike.
_FORMULA = re.compile(r"['\s]*[-=+@＝＋－＠\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')  # some spreadsheets also split a line at a semicolon or a tab


def read_npy(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise GraphserError(
            f"{path} cannot be read as .npy ({error}). Write it with numpy.save, from numbers or strings."
        ) from error


def as_npy(result: Any, name: str) -> bytes:
    """Several results of one shape, such as a GP's mean and variance, lie along a last axis."""
    arrays = [array for _, array in _named(result, name)]
    if len({array.shape for array in arrays}) != 1:
        raise GraphserError("The model's results differ in shape, and .npy holds one array. Write a .csv.")
    array = arrays[0] if len(arrays) == 1 else np.stack(arrays, axis=-1)
    buffer = io.BytesIO()
    np.save(buffer, array.astype(str) if array.dtype == object else array, allow_pickle=False)
    return buffer.getvalue()


def as_rows(result: Any, name: str, rows: int, classes: Sequence[Any] | None) -> list[list[str]]:
    """Return a header and one row of cells for each sample. `classes` may name a matrix's columns."""
    header: list[str] = []
    blocks = []
    for title, array in _named(result, name):
        if len(array) != rows:
            raise GraphserError(f"A result of shape {array.shape} has no row for each sample. Write a .npy.")
        places = list(np.ndindex(array.shape[1:]))
        if classes is not None and array.shape[1:] == (len(classes),):
            header += map(str, classes)
        else:
            header += [title] if len(places) == 1 else ["_".join(map(str, [title, *at])) for at in places]
        blocks.append(_as_cells(array.reshape(rows, len(places))))
    return [list(map(_as_cell, header)), *np.hstack(blocks).tolist()]


def as_csv(rows: list[list[str]]) -> str:
    """Join cells into lines. Under Python 3.11, `csv.writer` would leave a carriage return unquoted."""
    return "".join(",".join(map(_quoted, row)) + "\n" for row in rows)


def _quoted(cell: str) -> str:
    if cell.strip() and not _NEEDS_QUOTES.search(cell):  # a blank cell alone would be an empty line
        return cell
    return '"' + cell.replace('"', '""') + '"'


def _as_cells(array: np.ndarray) -> np.ndarray:
    if np.issubdtype(array.dtype, np.number):
        return array.astype(str)
    return np.vectorize(_as_cell, otypes=[object])(array.astype(str))


def _as_cell(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _named(result: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(result, np.ndarray):
        yield name, result
    elif hasattr(result, "_asdict"):
        yield from _named(result._asdict(), name)
    elif dataclasses.is_dataclass(result) and not isinstance(result, type):
        yield from _named(dataclasses.asdict(result), name)
    elif isinstance(result, Mapping):
        for key, item in result.items():
            yield from _named(item, str(key) if name == "output" else f"{name}_{key}")
    elif result is not None:
        for index, item in enumerate(result):
            yield from _named(item, f"{name}_{index}")
