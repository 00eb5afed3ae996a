"""The `skip=` option."""

import fnmatch
from collections.abc import Iterable, Iterator, Set, ValuesView
from typing import Any

from graphser.errors import SaveError, suggest

_SEVERAL = list, tuple, Set, Iterator, ValuesView


class Skipping:
    def __init__(self, patterns: str | Iterable[str] | None) -> None:
        listed = list(patterns) if isinstance(patterns, _SEVERAL) else [patterns]
        self.patterns: list[Any] = [] if patterns is None else listed
        if not all(isinstance(pattern, str) for pattern in self.patterns):
            raise SaveError(f"skip takes the paths of attributes, such as 'encoder.lock', not {patterns!r}.")
        self._used: set[str] = set()
        self._offered: list[str] = []
        self._protected: list[str] = []

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def takes(self, path: str) -> bool:
        self._offered.append(path)
        matching = [pattern for pattern in self.patterns if _matches(path, pattern)]
        self._used.update(matching)
        return bool(matching)

    def protect(self, path: str) -> None:
        self._protected.append(path)

    def check_all_used(self) -> None:
        for pattern in self.patterns:
            if pattern in self._used:
                continue
            if path := next((path for path in self._protected if _matches(path, pattern)), None):
                raise SaveError(
                    f"skip={pattern!r} names {path!r}, but parameters are never left out. "
                    "To save the model without them, delete them from a copy."
                )
            raise SaveError(f"skip={pattern!r} matches no attribute. {suggest(pattern, self._offered)}")


def _matches(path: str, pattern: str) -> bool:
    return path == pattern or fnmatch.fnmatchcase(path, pattern)
