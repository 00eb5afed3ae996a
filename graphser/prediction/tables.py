"""Read the rows to predict from a .csv file, as people and spreadsheets write them."""

import collections
import csv
import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphser.errors import GraphserError, suggest
from graphser.prediction.numerals import is_missing, is_number, read_numbers

_MOST_TITLES = 50  # lines above a table


def read_table(
    path: Path,
    *,
    columns: Sequence[str] = (),
    expected: Sequence[str] = (),
    header: bool | None = None,
    decimal: str | None = None,
    text: bool = False,
) -> np.ndarray:
    """Return the numbers as a matrix or, for `text`, the one column as a vector of strings.

    `columns` must be found in a header. Without them, the `expected` ones must, if there is a header.
    """
    cells = _cells(path)
    if cells.empty:
        raise GraphserError(f"{path} is empty. Give it one line for each sample.")
    wanted = columns or expected
    if columns and header is None:
        header = True
    cells, names = _split_header(cells, header, wanted, text)
    if columns and not names:
        raise GraphserError("--columns picks columns by name, so it cannot go with --no-header.")
    cells = cells.set_axis(names or [str(number + 1) for number in range(cells.shape[1])], axis=1)
    if not text:
        _warn_of_totals(cells)
    if names and wanted:
        cells = cells.iloc[:, [_position(name, names) for name in wanted]]
    elif len(names) > 1:
        cells = cells.iloc[:, 1:] if names[0] in ("", "Unnamed: 0") else cells  # pandas' or R's row index
    if text:
        if cells.shape[1] != 1:
            raise GraphserError(f"{path} has several columns. Name the one with the text in --columns.")
        for line in cells.index[cells.iloc[:, 0] == ""]:
            raise GraphserError(f"Line {line} has no text in its column. Fill it in, or remove the line.")
        return cells.iloc[:, 0].to_numpy(dtype=object)
    numbers = read_numbers(cells, decimal)
    if names and not wanted:
        used = ",".join(cells.columns)
        warnings.warn(f"The model gets the columns in this order; --columns sets it: {used}", stacklevel=1)
    return numbers


def _warn_of_totals(cells: Any) -> None:
    """A spreadsheet's last row may add up the others, and say so only in a column that is not used."""
    for line, row in cells.tail(1).iterrows():
        if row.str.fullmatch(r"(?i)((grand |sub)?totals?|sum|average|mean):?").any():
            warnings.warn(f"Line {line} looks like a total. Remove it, unless it is a sample.", stacklevel=1)


def _position(name: str, names: list[str]) -> int:
    fold = str if name in names else str.casefold
    found = [index for index, other in enumerate(names) if fold(other) == fold(name)]
    if len(found) != 1:
        problem = "several columns" if found else "no column"
        raise GraphserError(f"The input has {problem} named {name!r}. {suggest(name, names)}")
    return found[0]


def _cells(path: Path) -> Any:
    """Return the cells as text, indexed by line number, without the empty rows and columns."""
    try:
        import pandas as pd
    except ImportError as error:
        raise GraphserError("Reading .csv needs pandas: pip install 'graphser[csv]'") from error
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise GraphserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    if content[:4] == "sep=" and content[5:6] == "\n":  # Excel's hint
        content = content[5:]
    try:
        delimiter, width = _delimiter(content)
        cells = pd.read_csv(
            io.StringIO(content),
            sep=delimiter,
            names=range(width),
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (csv.Error, pd.errors.ParserError) as error:
        raise GraphserError(f"{path} is not a valid table: {error}. Check its quotation marks.") from error
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    cells.index += 1
    filled = cells != ""
    return cells.loc[filled.any(axis=1), filled.any(axis=0)]


def _delimiter(content: str) -> tuple[str, int]:
    """Choose the delimiter that splits the most lines alike. The comma is last: it may be a decimal mark."""
    widths = {
        mark: collections.Counter(len(row) for row in csv.reader(io.StringIO(content), delimiter=mark) if row)
        for mark in "\t;|,"
    }

    def agreement(mark: str) -> int:
        width, lines = max(widths[mark].items(), key=lambda item: item[::-1], default=(1, 0))
        return lines if width > 1 else 0

    best = max(widths, key=agreement)
    best = best if agreement(best) else ","
    return best, max(widths[best], default=1)


def _split_header(
    cells: Any, header: bool | None, wanted: Sequence[str], text: bool
) -> tuple[Any, list[str]]:
    """Return the rows of data, and the columns' names if there are any. Titles are passed over."""
    top = cells.head(_MOST_TITLES)
    folded = {name.casefold() for name in wanted}
    matches = top.apply(lambda column: column.str.casefold().isin(folded)).sum(axis=1)
    filled = (top != "").sum(axis=1)
    if header is not False and matches.any():
        cells, header = cells.loc[matches.idxmax() :], True
    elif filled.max() > 1 and not text:
        titles = (filled == 1) & ~top.apply(is_number).any(axis=1)
        cells = cells.iloc[titles.cummin().sum() :]
    cells = cells.loc[:, (cells != "").any(axis=0)]
    first = cells.iloc[0]
    if not (_is_header(first, text) if header is None else header):
        return cells, []
    for position in np.flatnonzero(first.to_numpy()[1:] == "")[:1]:
        line = (cells.iloc[:, position + 1] != "").idxmax()
        raise GraphserError(
            f"Line {line} has a value in a column that the header on line {first.name} does not name. "
            "Put quotes around cells that hold the delimiter, or name the column."
        )
    return cells.iloc[1:], first.tolist()


def _is_header(row: Any, text: bool) -> bool:
    names = row.tolist()[1:] if row.iloc[0] == "" else row.tolist()
    if text or (len(row) > 1 and names == [str(number) for number in range(len(names))]):  # pandas' default
        raise GraphserError(f"Line {row.name} may be a header or a sample. Pass --header or --no-header.")
    words = row[~is_missing(row)]
    return len(words) > 0 and not is_number(words).any()
