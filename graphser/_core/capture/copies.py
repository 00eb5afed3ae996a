"""Keeps a state dict's copy of a stored tensor, such as an unpacked weight, from taking bytes of its own."""

import dataclasses
from collections import defaultdict
from typing import TypeGuard

from xxhash import xxh3_128

from graphser._core.tensors.memory import raw_chunks
from graphser._core.tensors.table import Member, TensorTable

_WORTH_SHARING = 1024  # bytes


class Copies:
    """Finds equal tensors in a table. A tensor is hashed only once another of its shape is added."""

    def __init__(self, table: TensorTable) -> None:
        self._rows = table.rows
        self._noted_count = 0  # of rows
        self._unhashed: defaultdict[object, list[Member]] = defaultdict(list)  # by dtype and shape
        self._by_content: dict[object, Member] = {}

    def share_from(self, first_row: int) -> None:
        """Point each row from this one on at the memory of an earlier one with the same values, if any."""
        for row in filter(_is_worth_sharing, self._rows[self._noted_count : first_row]):
            self._unhashed[row.dtype, row.shape].append(row)
        self._noted_count = first_row
        for row in filter(_is_worth_sharing, self._rows[first_row:]):
            for earlier in self._unhashed.pop((row.dtype, row.shape), ()):
                self._by_content.setdefault(_content(earlier), earlier)
            if original := self._by_content.get(_content(row)):
                self._rows[row.ref] = dataclasses.replace(original, ref=row.ref, flags=row.flags)


def _is_worth_sharing(row: object) -> TypeGuard[Member]:
    return isinstance(row, Member) and row.row_major and row.end - row.start >= _WORTH_SHARING


def _content(row: Member) -> object:
    digest = xxh3_128()
    for chunk in raw_chunks(row.tensor, 0, row.end - row.start):
        digest.update(chunk)
    return row.dtype, row.shape, digest.digest()
