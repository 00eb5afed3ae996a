"""Find the modules and parameters that a pattern of `freeze=`, `unlock=` or `batchnorm=` refers to.

A pattern is the name of a module or parameter, or a glob in which `*` crosses dots. It *matches* the
names that it spells out, and *covers* those and everything under them.
"""

import fnmatch
import re
from collections import Counter
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from torch import nn

from graphser.errors import RestoreError, suggest

Member = nn.Module | nn.Parameter
"""What a pattern can refer to."""

# Where sharing doubles at every level, the number of paths to a module grows exponentially.
_MAX_PATHS_PER_MODULE = 16
_MAX_CONTAINER_DEPTH = 4


class _Visit(NamedTuple):
    """One path to a module, which the walk has yet to follow."""

    name: str
    module: nn.Module
    ancestor_ids: frozenset[int]


class Index:
    """The modules and parameters of a loaded object, under every name that leads to them.

    Args:
        root: The loaded object: a module, or a dict, list or tuple that holds some.
        tops: Its outermost modules and optimizers, by name.
        prefix: The name that `root` has in the file, if `only=` chose it. A pattern may leave it out.

    Attributes:
        named: Each module and parameter by name. A shared one appears under each of its names.
        modules: Each module once, under its first name, in the order of `named_modules()`.
        parents: For the id of a module, the first module found to hold it.
    """

    def __init__(self, root: Any, tops: dict[str, Any], prefix: str = "") -> None:
        self.prefix = prefix
        self.named: dict[str, Any] = {}
        self.modules: dict[str, nn.Module] = {}
        self.parents: dict[int, nn.Module] = {}
        self._path_counts: Counter[int] = Counter()
        for name, value in [*_container_items(root, prefix), *tops.items()]:
            if isinstance(value, nn.Parameter):
                self.named[name] = value
            elif isinstance(value, nn.Module) and name not in self.named:
                self._add_tree(name, value)

    def matches(self, pattern: object, option: str) -> dict[str, Member]:
        """Return the modules and parameters that a pattern matches, by name.

        An exact name is tried before a glob, since a name may hold a glob's special characters.

        Raises:
            RestoreError: The pattern is no string or matches nothing. The message names `option`.
        """
        if not isinstance(pattern, str):
            raise RestoreError(f"{option} takes names such as 'fc' or 'layer1.*', not {pattern!r}.")
        spellings = [pattern]
        if self.prefix:
            spellings.append(f"{self.prefix}.{pattern}")
        for spelling in spellings:
            if spelling in self.named:
                return {spelling: self.named[spelling]}
            glob = re.compile(fnmatch.translate(spelling))
            matched = {name: member for name, member in self.named.items() if glob.match(name)}
            if matched:
                return matched
        raise RestoreError(
            f"{option}: {pattern!r} matches no module or parameter. {suggest(pattern, self.named)}"
        )

    def covered(self, pattern: object, option: str) -> dict[int, Member]:
        """Return what a pattern matches and every module and parameter under that, by id."""
        matched = self.matches(pattern, option)
        return {id(member): member for name, member in self.named.items() if _is_at_or_under(name, matched)}

    def everything(self) -> dict[int, Member]:
        """Return all modules and parameters, by id."""
        return {id(member): member for member in self.named.values()}

    def _add_tree(self, top_name: str, top: nn.Module) -> None:
        """Add a module and everything under it, depth first."""
        stack = [_Visit(top_name, top, frozenset())]
        while stack:
            name, module, ancestor_ids = stack.pop()
            self.named[name] = module
            self._path_counts[id(module)] += 1
            path_count = self._path_counts[id(module)]
            if path_count == 1:
                self.modules[name] = module
            for key, parameter in module._parameters.items():
                if parameter is not None:
                    self.named[_child_name(name, key)] = parameter
            if path_count > _MAX_PATHS_PER_MODULE:
                continue
            ancestor_ids |= {id(module)}
            for key, child in reversed(module._modules.items()):  # so that the first is popped first
                # A reference back to an ancestor closes a cycle, and does not count as a name.
                if child is not None and id(child) not in ancestor_ids:
                    self.parents.setdefault(id(child), module)
                    stack.append(_Visit(_child_name(name, key), child, ancestor_ids))


def _child_name(parent_name: str, key: object) -> str:
    """Join a name and a key with a dot. The root's name is empty, and takes no dot."""
    return f"{parent_name}.{key}" if parent_name else str(key)


def _is_at_or_under(name: str, names: Container[str]) -> bool:
    """Tell whether a name, or that of one of its ancestors, is among `names`."""
    while name and name not in names:
        last_separator = max(name.rfind("."), name.rfind("#"), 0)
        name = name[:last_separator]
    return name in names


def _container_items(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield the modules and parameters in nested dicts, lists and tuples, each with its name.

    A value that is no such container is yielded itself.
    """
    if not isinstance(value, dict | list | tuple):
        yield name, value
    elif depth < _MAX_CONTAINER_DEPTH:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            if isinstance(item, nn.Module | nn.Parameter | dict | list | tuple):
                yield from _container_items(item, _child_name(name, key), depth + 1)
