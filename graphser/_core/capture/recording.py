"""What was seen of a module's construction. It is kept on the module, so it lives and is copied with it."""

import copy
import itertools
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from graphser._core.capture.argument_snapshot import ArgumentSnapshot
from graphser._core.registry import Call, rules_for
from graphser._core.state import RECORDING, State, descendants, members, own_tensors
from graphser._core.trust.table import is_stock_class
from graphser._core.values.codecs import encodes
from graphser._core.values.encoder import Encoder
from graphser.graph import Fingerprint

REPLACED = -1  # in place of a serial number: whatever lies there now, no constructor made it

_serials = itertools.count()
_BYTES_OF_A_MODULE = 128 << 10  # making one module costs about as much as allocating these
_WORTH_FORGETTING = 32 << 20  # bytes


@dataclass(slots=True, eq=False, repr=False)
class Recording:
    cls: type
    call: Call | None = None  # None if only a recorded constructor above it was seen
    defaults: dict[str, Any] = field(default_factory=dict)  # those that applied to the call
    snapshot: ArgumentSnapshot | None = None  # of the call, if it holds objects that may be edited
    # The members that constructors made, each child with its serial number. That tells a child
    # from another that was put in its place, without keeping it alive.
    constructed_members: dict[str, int | None] = field(default_factory=dict)
    serial: int = field(default_factory=_serials.__next__)
    nbytes: int = 0  # its `constructed_bytes`, at the time
    fingerprint: Fingerprint | None = None  # of the code that it fits, if that is not the installed code

    def as_called(self) -> Call | None:
        return self.call if self.snapshot is None else Call(*self.snapshot.recall())

    def deleted(self, state: State) -> tuple[str, ...]:
        """Name what constructors made and is now gone, or is another module."""
        present = members(state)
        children = state.get("_modules", {})
        gone = [name for name in self.constructed_members if name not in present]
        replaced = [
            name
            for name, serial in self.constructed_members.items()
            if name in children and serial != _serial(children[name])
        ]
        return tuple(sorted(gone + replaced))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Recording":
        twin = replace(self, call=None, snapshot=None, constructed_members=dict(self.constructed_members))
        before = len(memo)
        try:
            twin.call = copy.deepcopy(self.as_called(), memo)
        except Exception:  # an argument that the module did not keep must not stop it from being copied
            for half_copied in list(memo)[before:]:
                if half_copied != id(memo):
                    del memo[half_copied]
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pickle of the model needs neither graphser nor picklable arguments


@encodes(Recording, direct=True)
def encode_recording(encoder: Encoder, recording: Recording) -> None:
    """Store None, as a pickle does, where a module's own `__getstate__` has passed its recording on."""


def recording_of(module: Any) -> Recording | None:
    return vars(module).get(RECORDING)


def set_call(module: Any, cls: type, call: Call | None) -> Recording:
    """Record that a module, with all that it holds now, came of this call."""
    note_members(list(descendants(module)))
    recording = vars(module)[RECORDING]
    recording.cls = cls
    recording.call = call
    recording.defaults = {}
    recording.snapshot = None
    recording.nbytes = constructed_bytes(module)
    return recording


def recorded_call(module: Any) -> Call | None:
    """Return the recorded call, unless the module has since changed its class or shed most of its size.

    A load would refuse a call that makes far more than the file holds.
    """
    recording = recording_of(module)
    if recording is None or recording.cls is not rules_for(type(module)).stored_class:
        return None
    if recording.nbytes > _WORTH_FORGETTING and recording.nbytes > 2 * constructed_bytes(module):
        return None
    return recording.as_called()


def note_members(modules: list[Any]) -> None:
    """Note what these modules hold now, as made by constructors."""
    for module in modules:
        if recording_of(module) is None:
            vars(module)[RECORDING] = Recording(type(module))
    for module in modules:
        state = vars(module)
        children = state.get("_modules", {})
        state[RECORDING].constructed_members.update(
            {name: _serial(children.get(name)) for name in members(state)}
        )


def constructed_bytes(module: Any) -> int:
    """Weigh a module's own tensors, and its layers too if a load counts those against its budget."""
    cls = type(module)
    if not is_stock_class(cls) or rules_for(cls).container:
        return _own_bytes(module)
    return sum(_own_bytes(each) + _BYTES_OF_A_MODULE for each in descendants(module))


def _own_bytes(module: Any) -> int:
    tensors = [each for each in own_tensors(module) if isinstance(each, Tensor) and not is_lazy(each)]
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


def _serial(module: Any) -> int | None:
    recording = None if module is None else recording_of(module)
    return recording.serial if recording else None
