"""Runs the constructors that `override=` bears on in several ways, and compares their work by member."""

import enum
import functools
import random
from typing import Any, NamedTuple, Self

import numpy as np

from graphser._core.capture.describing import TENSOR_SETTINGS, Description
from graphser._core.reconcile.constructor_run import ConstructorRun, Variant
from graphser._core.state import members, state_with_slots


class Difference(enum.Enum):
    NONE = enum.auto()
    SETTINGS = enum.auto()  # only a tensor's dtype or `requires_grad`
    PERHAPS = enum.auto()  # only parts that also differ by chance
    CERTAIN = enum.auto()


class _StandInProbes(NamedTuple):
    """The saved and the new calls run with other stand-ins, which shows the members that depend on those."""

    old: ConstructorRun
    new: ConstructorRun


class Comparison:
    def __init__(
        self,
        new: ConstructorRun,
        old: ConstructorRun,
        other_seed: ConstructorRun,
        without: dict[str, ConstructorRun],
        probes: _StandInProbes | None,
    ) -> None:
        self.new = new  # the run with the new arguments
        self.old = old  # with the saved ones
        self.other_seed = other_seed  # with the saved ones, under another seed
        self._without = without  # if some node has several new arguments: a run without each
        self._probes = probes
        self._describer = functools.cache(lambda run: run.describer())

    @classmethod
    def of(cls, new: ConstructorRun, calls: list[str]) -> Self:
        """Construct these nodes in `new`, after the runs to compare it with."""
        shared = new.shared
        # The runs draw the same numbers from Python's and NumPy's generators, as they do from torch's.
        rewind = functools.partial(_set_generators, random.getstate(), np.random.get_state(legacy=False))
        old = ConstructorRun.extra_run(shared, Variant(ignores_overrides=True), calls)
        other_seed = ConstructorRun.extra_run(shared, Variant(ignores_overrides=True, other_seed=True), calls)

        overrides = [new.plan.override_arguments(name) for name in new.plan.overrides]
        without = {}
        for argument in sorted({key for changes in overrides if len(changes) > 1 for key in changes}):
            rewind()
            without[argument] = ConstructorRun.extra_run(shared, Variant(without=argument), calls)

        probes = None
        if old.used_stand_ins:
            probing = Variant(other_stand_ins=True, positive_stand_ins=True)
            rewind()
            old_probe = ConstructorRun.extra_run(shared, probing._replace(ignores_overrides=True), calls)
            rewind()
            probes = _StandInProbes(old_probe, ConstructorRun.extra_run(shared, probing, calls))

        rewind()
        for name in calls:
            new.build(name)
        return cls(new, old, other_seed, without, probes)

    def covers(self, name: str) -> bool:
        """Tell whether both the new and the saved calls have made a node."""
        return all(_has_made(run, name) for run in (self.new, self.old, self.other_seed))

    def difference(self, name: str, member: str, other: ConstructorRun | None = None) -> Difference:
        """Compare a member as the new calls made it with the saved calls', or with another run's."""
        runs = self.new, other or self.old, self.old, self.other_seed
        difference = _judge(*(self._describer(run).member(name, member) for run in runs))
        if difference is Difference.NONE and self._agrees_by_accident(name, member):
            return Difference.CERTAIN
        return difference

    def _agrees_by_accident(self, name: str, member: str) -> bool:
        """Tell whether the saved calls computed a member from a stand-in, and the new ones did not.

        Then the two may agree although the saved value is another: constant targets are standardised to
        zeros, just as a stand-in of ones is.
        """
        if self._probes is None or not all(_has_made(run, name) for run in self._probes):
            return False
        old, old_probe, other_seed, new, new_probe = (
            self._describer(run).member(name, member)
            for run in (self.old, self._probes.old, self.other_seed, self.new, self._probes.new)
        )
        old_depends = _judge(old_probe, old, old, other_seed) is Difference.CERTAIN
        return old_depends and _judge(new_probe, new, old, other_seed) is not Difference.CERTAIN

    def difference_of_values(self, new: Any, old: Any, other_seed: Any) -> Difference:
        """Compare three values, one from each run."""
        old_description = self._describer(self.old).value(old)
        return _judge(
            self._describer(self.new).value(new),
            old_description,
            old_description,
            self._describer(self.other_seed).value(other_seed),
        )

    def depends_on(self, name: str, argument: str, nodes: list[str]) -> bool:
        """Tell whether any of some nodes comes out otherwise without one argument of the node `name`."""
        other = self._without[argument] if len(self.new.plan.override_arguments(name)) > 1 else self.old
        if name in other.failures or argument in other.required.get(name, ()):
            return True
        return any(self._node_differs(node, other) for node in nodes if _has_made(other, node))

    def _node_differs(self, name: str, other: ConstructorRun) -> bool:
        ours, theirs = (state_with_slots(run.modules[name]) for run in (self.new, other))
        if list(members(ours)) != list(members(theirs)) or ours.get("training") != theirs.get("training"):
            return True
        return any(self.difference(name, member, other) is not Difference.NONE for member in members(ours))


def _judge(new: Description, other: Description, old: Description, other_seed: Description) -> Difference:
    """Compare `new` with `other`. The parts in which the last two differ are matters of chance."""
    differing = _differing_parts(new, other)
    if not differing:
        return Difference.NONE
    certain = differing - _differing_parts(old, other_seed)
    if not certain:
        return Difference.PERHAPS
    return Difference.SETTINGS if certain <= TENSOR_SETTINGS else Difference.CERTAIN


def _differing_parts(first: Description, second: Description) -> set[object]:
    return {path for path in first.keys() | second.keys() if first.get(path) != second.get(path)}


def _has_made(run: ConstructorRun, name: str) -> bool:
    return name in run.modules and name not in run.failures


def _set_generators(python_state: Any, numpy_state: Any) -> None:
    random.setstate(python_state)
    np.random.set_state(numpy_state)
