"""What was seen of a module's construction. It is kept on the module, so it lives and is copied with it."""

import copy
import itertools
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from graphser._core.capture.argument_snapshot import ArgumentSnapshot
from graphser._core.registry import Call, rules_for
from graphser._core.state import RECORDING, descendants, members
from graphser._core.trust.table import TRUSTED_NAMES

_serials = itertools.count()
_A_MODULE = 128 << 10  # the bytes that weigh as much as making one module


@dataclass(slots=True, eq=False, repr=False)
class Recording:
    """`call` is None for a module that some other module's recorded constructor made or copied."""

    cls: type
    call: Call | None = None
    made: dict[str, int | None] = field(default_factory=dict)  # each member, with a child's serial number
    serial: int = field(default_factory=_serials.__next__)
    nbytes: int = 0  # its `constructed_bytes`, at the time
    earlier: ArgumentSnapshot | None = None  # the call's arguments, if they hold objects that may be edited

    def as_called(self) -> Call | None:
        return self.call if self.earlier is None else Call(*self.earlier.recall())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Recording":
        twin = Recording(self.cls, None, dict(self.made), self.serial, self.nbytes)
        before = len(memo)
        try:
            twin.call = copy.deepcopy(self.as_called(), memo)
        except Exception:  # an argument that the module did not keep must not stop it from being copied
            for key in list(memo)[before:]:
                if key != id(memo):
                    del memo[key]
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pickle of the model needs neither graphser nor picklable arguments

    def deleted(self, state: dict[str, Any]) -> tuple[str, ...]:
        """Name what constructors made and is now gone, or is another module."""
        present = members(state)
        children = state.get("_modules", {})
        return tuple(
            sorted(
                name
                for name, serial in self.made.items()
                if name not in present or (name in children and serial != _serial(children[name]))
            )
        )


def recording_of(module: Any) -> Recording | None:
    return vars(module).get(RECORDING)


def note_members(modules: list[Any]) -> None:
    """Note what these modules hold now, as made by constructors."""
    for module in modules:
        if recording_of(module) is None:
            vars(module)[RECORDING] = Recording(type(module))
    for module in modules:
        state = vars(module)
        children = state.get("_modules", {})
        state[RECORDING].made.update({name: _serial(children.get(name)) for name in members(state)})


def constructed_bytes(module: Any) -> int:
    """Weigh a module's own tensors, and its layers too if a load would refuse a call that makes too many."""
    cls = type(module)
    if f"{cls.__module__}.{cls.__qualname__}" not in TRUSTED_NAMES or rules_for(cls).container:
        return _own_bytes(vars(module))
    return sum(_own_bytes(vars(each)) + _A_MODULE for each in descendants(module))


def _own_bytes(state: dict[str, Any]) -> int:
    tensors = [*state.get("_parameters", {}).values(), *state.get("_buffers", {}).values()]
    return sum(t.numel() * t.itemsize for t in tensors if isinstance(t, Tensor) and not is_lazy(t))


def _serial(module: Any) -> int | None:
    recording = None if module is None else recording_of(module)
    return recording.serial if recording else None
