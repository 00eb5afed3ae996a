"""Find the modules and parameters that a pattern of `freeze=`, `unlock=` or `batchnorm=` refers to.

A pattern is the name of a module or parameter, a glob in which `*` crosses dots, or a class. It *matches*
the names that it spells out, or the instances of the class, and *covers* those and everything under them.

Names are looked up in sorted lists, so that a pattern for one layer costs little in a model of thousands.
"""

import bisect
import fnmatch
import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from graphser._core import cached_property, join_path
from graphser.errors import RestoreError, suggest

Member = nn.Module | nn.Parameter
"""What a pattern can refer to."""

# Where sharing doubles at every level, the number of paths to a module grows exponentially.
_MAX_PATHS_PER_MODULE = 16
_MAX_CONTAINER_DEPTH = 4
_WILDCARD = re.compile(r"[*?\[]")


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
        self.root = root
        self.prefix = prefix
        self.named: dict[str, Any] = {}
        self.modules: dict[str, nn.Module] = {}
        self.parents: dict[int, nn.Module] = {}
        self._path_counts: Counter[int] = Counter()
        # GPyTorch keeps a `lengthscale` in the parameter `raw_lengthscale`. By such a natural name, the real.
        self._real_names: dict[str, str] = {}
        for name, value in [*_container_items(root, prefix), *tops.items()]:
            if isinstance(value, nn.Parameter):
                self.named[name] = value
            elif isinstance(value, nn.Module) and self.named.get(name) is not value:
                self._add_tree(name, value)

    def matches(self, pattern: object, option: str) -> dict[str, Member]:
        """Return the modules and parameters that a pattern matches, by name.

        Raises:
            RestoreError: The pattern is no name or class, or matches nothing. The message names `option`.
        """
        if isinstance(pattern, type):
            names = self._instances_of(pattern, option)
        elif isinstance(pattern, str):
            names = self._spelled_by(pattern, option)
        else:
            raise RestoreError(
                f"{option} takes names such as 'fc' or 'layer1.*', or classes such as nn.Linear, "
                f"not {pattern!r}."
            )
        return {name: self.named[name] for name in names}

    def covered(self, pattern: object, option: str) -> dict[int, Member]:
        """Return what a pattern matches and every module and parameter under that, by id."""
        names: dict[str, None] = {}  # an ordered set
        for name in self.matches(pattern, option):
            if name == "":
                return self.everything()
            if name not in names:  # or else it lies under an earlier match
                below = [*self._starting_with(f"{name}."), *self._starting_with(f"{name}#")]
                names.update(dict.fromkeys([name, *below]))
        return {id(self.named[name]): self.named[name] for name in names}

    def everything(self) -> dict[int, Member]:
        """Return all modules and parameters, by id."""
        return {id(member): member for member in self.named.values()}

    def _instances_of(self, cls: type, option: str) -> list[str]:
        names = [name for name, member in self.named.items() if isinstance(member, cls)]
        if not names:
            present = [type(module).__name__ for module in self.modules.values()]
            raise RestoreError(f"{option}: no module is a {cls.__name__}. {suggest(cls.__name__, present)}")
        return names

    def _spelled_by(self, pattern: str, option: str) -> list[str]:
        """Return the names that a name or glob stands for, by the first reading of it that gives any.

        An exact name is tried before a glob, since a name may hold a glob's special characters.
        """
        spellings = [pattern]
        if self.prefix:
            spellings.append(f"{self.prefix}.{pattern}")
        for spelling in spellings:
            if spelling in self.named:
                return [spelling]
            if names := self._glob(spelling) or self._natural_names_under(spelling):
                return names
        known = [*self.named, *self._real_names]
        raise RestoreError(f"{option}: {pattern!r} matches no module or parameter. {suggest(pattern, known)}")

    def _glob(self, glob: str) -> list[str]:
        """Return the names of all that a glob matches, by its real or its natural name."""
        literal_start = _WILDCARD.split(glob)[0]
        regex = re.compile(fnmatch.translate(glob))
        natural = _texts_starting_with(literal_start, self._sorted_natural_names)
        names = list(filter(regex.match, self._starting_with(literal_start)))
        return names + [self._real_names[name] for name in natural if regex.match(name)]

    def _natural_names_under(self, pattern: str) -> list[str]:
        """Read `likelihood.noise` as every `noise` under `likelihood`, which keeps its own in a child."""
        module, dot, key = pattern.rpartition(".")
        below = _texts_starting_with(module + dot, self._sorted_natural_names)
        return [self._real_names[name] for name in below if name.endswith(f".{key}")]

    def _starting_with(self, start: str) -> list[str]:
        return _texts_starting_with(start, self._sorted_names)

    @cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self.named)

    @cached_property
    def _sorted_natural_names(self) -> list[str]:
        return sorted(self._real_names)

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
                if parameter is None:
                    continue
                self.named[join_path(name, key)] = parameter
                if key.startswith("raw_") and _is_gpytorch_module(module):
                    self._real_names[join_path(name, key.removeprefix("raw_"))] = join_path(name, key)
            if path_count > _MAX_PATHS_PER_MODULE:
                continue
            ancestor_ids |= {id(module)}
            for key, child in reversed(module._modules.items()):  # so that the first is popped first
                # A reference back to an ancestor closes a cycle, and does not count as a name.
                if child is not None and id(child) not in ancestor_ids:
                    self.parents.setdefault(id(child), module)
                    stack.append(_Visit(join_path(name, key), child, ancestor_ids))


def lies_in(name: str, outer: str) -> bool:
    """Tell whether a name is that of the module `outer`, or of something under it."""
    return not outer or name == outer or name.startswith((f"{outer}.", f"{outer}#"))


def _is_gpytorch_module(module: nn.Module) -> bool:
    gpytorch = sys.modules.get("gpytorch")  # until it is imported, no module is one of its
    return gpytorch is not None and isinstance(module, gpytorch.Module)


def _texts_starting_with(start: str, ordered: list[str]) -> list[str]:
    """Return those of the sorted texts that start with this, without looking at the others."""
    first = bisect.bisect_left(ordered, start)
    end = bisect.bisect_right(ordered, start, lo=first, key=lambda text: text[: len(start)])
    return ordered[first:end]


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
                yield from _container_items(item, join_path(name, key), depth + 1)
