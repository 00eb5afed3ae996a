"""Patterns: the name of a module or parameter, or a glob. A module's name covers all under it."""

import fnmatch
import re
from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

from torch import nn

from graphser.errors import RestoreError, suggest

_MOST_PATHS = 16  # to one shared module, which bounds the walk where sharing doubles at every level


class Index:
    """The modules and parameters of a loaded object, under every name that leads to them."""

    def __init__(self, root: Any, tops: dict[str, Any], prefix: str = "") -> None:
        self.prefix = prefix
        self.named: dict[str, Any] = {}
        self.modules: dict[str, nn.Module] = {}  # each once, in the order of `named_modules()`
        self.parents: dict[int, nn.Module] = {}
        self._visits: Counter[int] = Counter()
        for name, top in [*_entries(root, prefix), *tops.items()]:
            if isinstance(top, nn.Parameter):
                self.named[name] = top
            elif isinstance(top, nn.Module) and name not in self.named:
                self._walk(name, top)

    def _walk(self, name: str, top: nn.Module) -> None:
        pending: list[tuple[str, nn.Module, frozenset[int]]] = [(name, top, frozenset())]
        while pending:
            name, module, above = pending.pop()
            self.named[name] = module
            self._visits[id(module)] += 1
            if self._visits[id(module)] == 1:
                self.modules[name] = module
            prefix = f"{name}." if name else ""
            self.named.update({prefix + key: p for key, p in module._parameters.items() if p is not None})
            if self._visits[id(module)] <= _MOST_PATHS:
                above |= {id(module)}
                for key, child in reversed(module._modules.items()):
                    if child is not None and id(child) not in above:  # a way back up a cycle is no name
                        self.parents.setdefault(id(child), module)
                        pending.append((prefix + key, child, above))

    def matches(self, pattern: Any, option: str) -> dict[str, Any]:
        """Return the modules and parameters that a pattern names."""
        if not isinstance(pattern, str):
            raise RestoreError(f"{option} takes names such as 'fc' or 'layer1.*', not {pattern!r}.")
        for text in [pattern, f"{self.prefix}.{pattern}"] if self.prefix else [pattern]:
            if text in self.named:
                return {text: self.named[text]}
            fits = re.compile(fnmatch.translate(text)).match
            if found := {name: thing for name, thing in self.named.items() if fits(name)}:
                return found
        raise RestoreError(
            f"{option}: {pattern!r} matches no module or parameter. {suggest(pattern, self.named)}"
        )

    def covered(self, pattern: Any, option: str) -> dict[int, Any]:
        """Return what a pattern names and all under it, modules and parameters alike, by id."""
        names = self.matches(pattern, option).keys()
        return {id(thing): thing for path, thing in self.named.items() if _lies_under(path, names)}

    def everything(self) -> dict[int, Any]:
        return {id(thing): thing for thing in self.named.values()}


def _lies_under(path: str, names: Container[str]) -> bool:
    while path and path not in names:
        path = path[: max(path.rfind("."), path.rfind("#"), 0)]
    return path in names


def _entries(root: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield what plain containers hold, by path."""
    if not isinstance(root, dict | list | tuple):
        yield name, root
    elif depth < 4:
        for key, value in root.items() if isinstance(root, dict) else enumerate(root):
            if isinstance(value, nn.Module | nn.Parameter | dict | list | tuple):
                yield from _entries(value, f"{name}.{key}" if name else str(key), depth + 1)
