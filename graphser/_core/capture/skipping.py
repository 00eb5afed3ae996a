"""The `skip=` option."""

import fnmatch
from collections.abc import Iterator, Set, ValuesView
from typing import Any

from torch import nn

from graphser._core.state import descendants
from graphser.errors import SaveError, suggest
from graphser.options import Patterns

_COLLECTIONS = list, tuple, Set, Iterator, ValuesView


class Skipping:
    """Decides what one save leaves out, and remembers enough to explain a pattern that matched nothing."""

    def __init__(self, patterns: Patterns | None) -> None:
        listed = list(patterns) if isinstance(patterns, _COLLECTIONS) else [patterns]
        self.patterns: list[Any] = [] if patterns is None else listed
        if not all(isinstance(pattern, str) for pattern in self.patterns):
            raise SaveError(f"skip takes the paths of attributes, such as 'encoder.lock', not {patterns!r}.")
        self._used_patterns: set[str] = set()
        self._paths: list[str] = []
        self._paths_with_parameters: list[str] = []

    def leaves_out(self, path: str, value: Any) -> bool:
        if _has_parameters(value):
            self._paths_with_parameters.append(path)
            return False
        self._paths.append(path)
        matching = [pattern for pattern in self.patterns if _matches(path, pattern)]
        self._used_patterns.update(matching)
        return bool(matching)

    def check_all_used(self) -> None:
        for pattern in self.patterns:
            if pattern in self._used_patterns:
                continue
            for path in self._paths_with_parameters:
                if _matches(path, pattern):
                    raise SaveError(
                        f"skip={pattern!r} names {path!r}, but parameters are never left out. "
                        "To save the model without them, delete them from a copy.",
                        paths=[path],
                    )
            raise SaveError(f"skip={pattern!r} matches no attribute. {suggest(pattern, self._paths)}")


def _matches(path: str, pattern: str) -> bool:
    return path == pattern or fnmatch.fnmatchcase(path, pattern)


def _has_parameters(value: Any) -> bool:
    if isinstance(value, nn.Module):
        return any(list(module.parameters(recurse=False)) for module in descendants(value))
    return isinstance(value, nn.Parameter)
