"""Reads the rows to predict from a .csv file, as people and spreadsheets write them.

1. Choose the delimiter, and split the file into cells of text.
2. Pass over any titles above the table, and take off its header.
3. Pick the columns that the model needs.
4. Parse the numbers, with the decimal mark and the thousands separators that they show.

Whatever is ambiguous is an error that names its line. So `cells` is throughout a data frame of stripped
strings, whose index is the line numbers. pandas is optional, so this module is imported only when needed.
"""

import collections
import contextlib
import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from graphser._terminal import warn
from graphser.errors import GraphserError, suggest

_DELIMITERS = "\t;|,"  # in a tie the comma comes last, since it may be a decimal mark
_MAX_TITLE_LINES = 50  # above a table
_INDEX_TITLES = ("", "Unnamed: 0")  # of the row index that pandas or R writes as a first column
_TOTAL = r"(?i)((grand |sub)?totals?|sum|average|mean):?"
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
_ANY_NUMBER = r"[+-]?(?:(?:\d[\d.,'’ ]*|[.,]\d+)(?:[eE][+-]?\d+)?|(?i:inf|infinity|true|false))"
_WITH_DECIMAL_COMMA = r"[^,]*,\d+(?:[eE][+-]?\d+)?"
_AMBIGUOUS_COMMA = r"[+-]?[1-9]\d{0,2},\d{3}"  # 1,234 is a little over one, or over a thousand


class _Table(NamedTuple):
    cells: pd.DataFrame  # the rows of data
    header: list[str]  # empty if the file has none


def read_csv(
    path: Path,
    *,
    columns: Sequence[str],
    default_columns: Sequence[str],
    has_header: bool | None,
    decimal_mark: str | None,
    as_text: bool,
) -> np.ndarray:
    """Return a file's numbers as a matrix, or its one column of text as a vector of strings.

    Args:
        path: The file.
        columns: The names of the columns to use, in order. They imply a header.
        default_columns: Those to use without `columns`, if the file has a header. Without either, all.
        has_header: Whether the table starts with the columns' names. None tells it from the cells.
        decimal_mark: "." or ",". None tells it from the numbers.
        as_text: Whether to return text.
    """
    cells = _read_cells(path)
    if cells.empty:
        raise GraphserError(f"{path} is empty. Give it one line for each sample.")
    if columns and has_header is False:
        raise GraphserError("--columns picks columns by name, so it cannot go with --no-header.")
    wanted = columns or default_columns
    table = _find_table(cells, True if columns else has_header, wanted, as_text)
    if as_text:
        return _only_text_column(_pick_columns(table, wanted), path)

    _warn_of_totals(table.cells)
    picked = _pick_columns(table, wanted)
    numbers = _parse_numbers(picked, decimal_mark)
    if table.header and not wanted:
        warn(f"The model gets the columns in this order; --columns sets it: {','.join(picked.columns)}")
    return numbers


# 1. Cells.


def _read_cells(path: Path) -> pd.DataFrame:
    """Return all cells of a file, without its empty rows and columns."""
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise GraphserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    content = re.sub(r"\Asep=.\n", "\n", content)  # Excel's hint; its line still counts
    try:
        delimiter = _choose_delimiter(content)
        cells = pd.read_csv(
            io.StringIO(content),
            sep=delimiter.character,
            names=range(delimiter.max_width),  # so that lines may differ in width
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (csv.Error, pd.errors.ParserError) as error:
        raise GraphserError(f"{path} is not a valid table: {error}. Check its quotation marks.") from error
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    cells.index += 1
    is_filled = cells != ""
    return cells.loc[is_filled.any(axis=1), is_filled.any(axis=0)]


class _Delimiter(NamedTuple):
    """How well a character splits a file's lines."""

    character: str
    max_width: int  # the most cells in a line
    agreeing_lines: int  # how many lines have the commonest width, or 0 if that is a single cell


def _choose_delimiter(content: str) -> _Delimiter:
    """Choose the delimiter that splits the most lines alike. A file of one column counts as having commas."""
    candidates = {character: _try_delimiter(content, character) for character in _DELIMITERS}
    best = max(candidates.values(), key=lambda candidate: candidate.agreeing_lines)
    return best if best.agreeing_lines else candidates[","]


def _try_delimiter(content: str, character: str) -> _Delimiter:
    rows = csv.reader(io.StringIO(content), delimiter=character)
    lines_by_width = collections.Counter(len(row) for row in rows if row)
    commonest = max(lines_by_width, key=lambda width: (lines_by_width[width], width), default=1)
    agreeing_lines = lines_by_width[commonest] if commonest > 1 else 0
    return _Delimiter(character, max(lines_by_width, default=1), agreeing_lines)


# 2. Titles and the header.


def _find_table(cells: pd.DataFrame, has_header: bool | None, wanted: Sequence[str], as_text: bool) -> _Table:
    """Pass over the titles above a table, and part its header from its data."""
    header_line = None if has_header is False else _line_with_names(cells, wanted)
    if header_line is not None:
        cells = cells.loc[header_line:]
        has_header = True
    elif not as_text:
        cells = cells.iloc[_count_titles(cells) :]
    cells = cells.loc[:, (cells != "").any(axis=0)]  # a column may have held only a title

    if has_header is None:
        has_header = _looks_like_header(cells.iloc[0], as_text)
    if not has_header:
        return _Table(cells, header=[])
    _require_named_columns(cells)
    return _Table(cells.iloc[1:], header=cells.iloc[0].tolist())


def _line_with_names(cells: pd.DataFrame, names: Sequence[str]) -> int | None:
    """Find the line near the top that holds the most of these names, in any case, if one holds any."""
    folded = {name.casefold() for name in names}
    is_name = cells.head(_MAX_TITLE_LINES).apply(lambda column: column.str.casefold().isin(folded))
    names_by_line = is_name.sum(axis=1)
    return names_by_line.idxmax() if names_by_line.any() else None


def _count_titles(cells: pd.DataFrame) -> int:
    """Count the first rows that hold a single cell, which is no number, above a table that is wider."""
    top = cells.head(_MAX_TITLE_LINES)
    widths = (top != "").sum(axis=1)
    if widths.max() <= 1:
        return 0
    is_title = (widths == 1) & ~top.apply(_is_number).any(axis=1)
    return is_title.cummin().sum()  # up to the first row that is none


def _looks_like_header(row: pd.Series, as_text: bool) -> bool:
    """Tell whether a table's first row is its header: it holds words, and no number."""
    names = row.tolist()
    if names[0] == "":  # above a row index
        names = names[1:]
    # pandas names columns 0, 1, 2 by default.
    counts_up = len(row) > 1 and names == [str(number) for number in range(len(names))]
    if as_text or counts_up:
        raise GraphserError(f"Line {row.name} may be a header or a sample. Pass --header or --no-header.")
    present = row[~_is_missing(row)]
    return len(present) > 0 and not _is_number(present).any()


def _require_named_columns(cells: pd.DataFrame) -> None:
    """Check that the first row names each column. Only the first column may lack a name: it is an index."""
    header = cells.iloc[0]
    for position in range(1, len(header)):
        if header.iloc[position] == "":
            line = (cells.iloc[:, position] != "").idxmax()
            raise GraphserError(
                f"Line {line} has a value in a column that the header on line {header.name} does not name. "
                "Put quotes around cells that hold the delimiter, or name the column."
            )


def _warn_of_totals(cells: pd.DataFrame) -> None:
    """Warn if the last row seems to add up the others. It may say so only in a column that is not used."""
    if len(cells) and cells.iloc[-1].str.fullmatch(_TOTAL).any():
        warn(f"Line {cells.index[-1]} looks like a total. Remove it, unless it is a sample.")


# 3. Columns.


def _pick_columns(table: _Table, wanted: Sequence[str]) -> pd.DataFrame:
    """Return the wanted columns, or else all but a row index. Each is labelled by its name or its number."""
    if not table.header:
        numbers = [str(number) for number in range(1, table.cells.shape[1] + 1)]
        return table.cells.set_axis(numbers, axis=1)
    cells = table.cells.set_axis(table.header, axis=1)
    if wanted:
        return cells.iloc[:, [_column_position(name, table.header) for name in wanted]]
    has_index = len(table.header) > 1 and table.header[0] in _INDEX_TITLES
    return cells.iloc[:, 1:] if has_index else cells


def _column_position(name: str, header: list[str]) -> int:
    """Find the one column that has this name, exactly or else in another case."""
    exact = [position for position, title in enumerate(header) if title == name]
    in_any_case = [position for position, title in enumerate(header) if title.casefold() == name.casefold()]
    positions = exact or in_any_case
    if len(positions) != 1:
        problem = "several columns" if positions else "no column"
        raise GraphserError(f"The input has {problem} named {name!r}. {suggest(name, header)}")
    return positions[0]


def _only_text_column(cells: pd.DataFrame, path: Path) -> np.ndarray:
    if cells.shape[1] != 1:
        raise GraphserError(f"{path} has several columns. Name the one with the text in --columns.")
    texts = cells.iloc[:, 0]
    is_empty = texts == ""
    if is_empty.any():
        line = is_empty.idxmax()
        raise GraphserError(f"Line {line} has no text in its column. Fill it in, or remove the line.")
    return texts.to_numpy(dtype=object)


# 4. Numbers.


def _parse_numbers(cells: pd.DataFrame, decimal_mark: str | None) -> np.ndarray:
    """Return a table as integers if all its cells are, else as floats."""
    if decimal_mark != ",":
        with contextlib.suppress(ValueError):  # the usual file needs none of the slow steps below
            numbers = _to_numbers(cells.to_numpy(dtype=object))
            if not np.isnan(numbers).any():
                return numbers

    texts = _normalized(pd.Series(cells.to_numpy().ravel(), dtype=str))  # all cells, row by row
    _refuse_any(cells, _is_missing(texts), "is a missing value. Fill it in, or remove the line.")
    mark = decimal_mark or _guess_decimal_mark(cells, texts)
    texts = _without_thousands_separators(texts, mark)
    texts = texts.str.lower().replace({"true": "1", "false": "0"})
    number = rf"[+-]?(?:(?:\d+[{mark}]?\d*|[{mark}]\d+)(?:e[+-]?\d+)?|inf|infinity)"
    _refuse_any(
        cells,
        ~texts.str.fullmatch(number),
        f"is not a number with the decimal mark {mark!r}. Correct it, or see --columns and --text.",
    )
    return _to_numbers(texts.str.replace(",", ".").to_numpy(dtype=object)).reshape(cells.shape)


def _guess_decimal_mark(cells: pd.DataFrame, texts: pd.Series) -> str:
    """Tell the decimal mark from any cell that shows it, or refuse the cells that depend on it."""
    is_ambiguous = texts.str.fullmatch(_AMBIGUOUS_COMMA)
    clear = texts[~is_ambiguous]
    if clear.str.fullmatch(_WITH_DECIMAL_COMMA).any():
        return ","
    if not clear.str.contains("[.,]").any():
        problem = "is ambiguous. Say which mark is the decimal one: --decimal . or --decimal ,"
        _refuse_any(cells, is_ambiguous, problem)
    return "."


def _without_thousands_separators(texts: pd.Series, decimal_mark: str) -> pd.Series:
    """Remove the separators from those numbers in which they stand between groups of three digits."""
    separator = "['’ .]" if decimal_mark == "," else "['’ ,]"
    grouped_number = rf"[+-]?[1-9]\d{{0,2}}(?:{separator}\d{{3}})+(?:[{decimal_mark}]\d*)?"
    return texts.mask(texts.str.fullmatch(grouped_number), texts.str.replace(separator, "", regex=True))


def _refuse_any(cells: pd.DataFrame, is_wrong: pd.Series, problem: str) -> None:
    """Raise an error for the first wrong cell, if there is one. `is_wrong` lists all cells, row by row."""
    if is_wrong.any():
        row, column = divmod(int(is_wrong.idxmax()), cells.shape[1])
        place = f"Line {cells.index[row]}, column {cells.columns[column]!r}"
        raise GraphserError(f"{place}: {cells.iat[row, column]!r} {problem}")


def _to_numbers(texts: np.ndarray) -> np.ndarray:
    try:
        return texts.astype(np.int64)
    except (ValueError, OverflowError):
        return texts.astype(np.float64)


def _is_missing(texts: pd.Series) -> pd.Series:
    return texts.str.lower().isin(_MISSING)


def _is_number(texts: pd.Series) -> pd.Series:
    """Tell which texts could be a number, with any decimal mark and separators."""
    return _normalized(texts).str.fullmatch(_ANY_NUMBER)


def _normalized(texts: pd.Series) -> pd.Series:
    """Replace wide digits, unusual spaces and the typographic minus by their ASCII forms."""
    return texts.str.normalize("NFKC").str.replace("\u2212", "-")
