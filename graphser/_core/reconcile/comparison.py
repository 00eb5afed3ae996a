"""Compares what runs of the same constructors have made, member by member."""

import enum
import random

import numpy as np

from graphser._core.capture.describing import TENSOR_SETTINGS, Description
from graphser._core.reconcile.builder import Builder, Resources, Variant
from graphser._core.state import members_restored


class Difference(enum.Enum):
    NONE = enum.auto()
    SETTINGS = enum.auto()  # only a tensor's dtype or `requires_grad`
    PERHAPS = enum.auto()  # only parts that also differ by chance
    CERTAIN = enum.auto()


class Comparison:
    """Two runs with different arguments, and a third that is the second under another seed."""

    def __init__(self, new: Builder, old: Builder, other_seed: Builder) -> None:
        self.new = new
        self.old = old
        self._describers = [run.describer() for run in (new, old, other_seed)]
        self._runs = new, old, other_seed

    def covers(self, name: str) -> bool:
        """Tell whether all three runs have made a node."""
        return all(name in run.modules and name not in run.failures for run in self._runs)

    def difference(self, name: str, member: str) -> Difference:
        new, old, other_seed = self._describers
        described = old.member(name, member)
        differing = _differing_parts(described, new.member(name, member))
        if not differing:
            return Difference.NONE
        certain = differing - _differing_parts(described, other_seed.member(name, member))
        if not certain:
            return Difference.PERHAPS
        return Difference.SETTINGS if certain <= TENSOR_SETTINGS else Difference.CERTAIN


def _differing_parts(first: Description, second: Description) -> set[object]:
    return {path for path in first.keys() | second.keys() if first.get(path) != second.get(path)}


def extra_run(resources: Resources, variant: Variant, calls: list[str]) -> Builder:
    """Run constructors only to compare their work. It leaves no mark on the caller's own modules."""
    run = Builder(resources, variant)
    with members_restored(resources.given_modules):
        for name in calls:
            run.build(name)
    return run


class SharedGenerators:
    """The global generators of Python and NumPy, so that two runs can draw the same numbers from them."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False)

    def rewind(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
