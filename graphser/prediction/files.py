"""The `predict` command's .npy files, and its results as a table."""

import csv
import dataclasses
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphser.errors import GraphserError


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
        blocks.append(array.reshape(rows, len(places)).astype(str))
    return [header, *np.hstack(blocks).tolist()]


def as_csv(rows: list[list[str]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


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
