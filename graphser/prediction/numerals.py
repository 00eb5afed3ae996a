"""Numbers as a table's cells spell them. The arguments are pandas objects that hold text."""

import contextlib
from typing import Any

import numpy as np

from graphser.errors import GraphserError

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
_NUMBER = r"[+-]?(?:(?:\d[\d.,'’ ]*|[.,]\d+)(?:[eE][+-]?\d+)?|(?i:inf|infinity|true|false))"
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:[{marks}]\d{{3}})+"


def is_missing(cells: Any) -> Any:
    return cells.str.lower().isin(_MISSING)


def is_number(cells: Any) -> Any:
    return _plain(cells).str.fullmatch(_NUMBER)


def _plain(cells: Any) -> Any:
    return cells.str.normalize("NFKC").str.replace("\u2212", "-")


def read_numbers(cells: Any, decimal: str | None) -> np.ndarray:
    """Return a table as integers if all its cells are, else as floats."""
    if decimal != ",":
        with contextlib.suppress(ValueError):  # the usual file, at speed
            values = _parse(cells.to_numpy(dtype=object))
            if not np.isnan(values).any():
                return values
    import pandas as pd

    flat = _plain(pd.Series(cells.to_numpy().ravel(), dtype=str))

    def refuse(wrong: Any, problem: str) -> None:
        if wrong.any():
            row, column = divmod(int(wrong.idxmax()), cells.shape[1])
            place = f"Line {cells.index[row]}, column {cells.columns[column]!r}"
            raise GraphserError(f"{place}: {cells.iat[row, column]!r} {problem}")

    refuse(is_missing(flat), "is a missing value. Fill it in, or remove the line.")
    if decimal is None:
        commas = flat.str.contains(",")
        unclear = flat.str.fullmatch(_GROUPED.format(marks=",")) & (flat.str.count(",") == 1)
        decimal = "," if (flat.str.fullmatch(r"[^,]*,\d+(?:[eE][+-]?\d+)?") & ~unclear).any() else "."
        if decimal == "." and not (flat.str.contains(".", regex=False) | (commas & ~unclear)).any():
            refuse(unclear, "is ambiguous. Say which mark is the decimal one: --decimal . or --decimal ,")
    marks = "'’ " + ("." if decimal == "," else ",")
    grouped = flat.str.fullmatch(_GROUPED.format(marks=marks) + rf"(?:[{decimal}]\d*)?")
    flat = flat.mask(grouped, flat.str.replace(f"[{marks}]", "", regex=True))
    flat = flat.str.lower().replace({"true": "1", "false": "0"})
    refuse(
        ~flat.str.fullmatch(rf"[+-]?(?:(?:\d+[{decimal}]?\d*|[{decimal}]\d+)(?:e[+-]?\d+)?|inf|infinity)"),
        f"is not a number with the decimal mark {decimal!r}. Correct it, or see --columns and --text.",
    )
    return _parse(flat.str.replace(",", ".").to_numpy(dtype=object)).reshape(cells.shape)


def _parse(texts: np.ndarray) -> np.ndarray:
    try:
        return texts.astype(np.int64)
    except (ValueError, OverflowError):
        return texts.astype(np.float64)
