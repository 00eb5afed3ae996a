"""What `construct` hands to the later steps of a load. For stock classes, all of it is empty."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from graphser._core.registry import Call
from graphser._core.state import Member
from graphser.graph import Source

if TYPE_CHECKING:
    from graphser._core.restore.patches import ConstructorPatch


class MemberOf(NamedTuple):
    node: str
    member: str


@dataclass(eq=False, repr=False)
class Findings:
    """What the user is to be warned of."""

    added: list[MemberOf] = field(default_factory=list)  # by changed code
    discarded: list[MemberOf] = field(default_factory=list)  # made by code that seems unchanged
    lacking: list[MemberOf] = field(default_factory=list)  # set by changed code that could not be run
    lacking_in_objects: list[str] = field(default_factory=list)  # the same of other objects, as `Class.name`
    left_over: list[MemberOf] = field(default_factory=list)  # saved, and no longer set by the code
    renumbered: list[str] = field(default_factory=list)  # containers whose new layers were left out
    fallbacks: dict[str, str] = field(default_factory=dict)  # by path: why the saved value was not used
    failures: dict[str, str] = field(default_factory=dict)  # by node: what its constructor raised

    without_effect: list[str] = field(default_factory=list)  # a sentence for each such override
    undecided: list[MemberOf] = field(default_factory=list)  # random, and perhaps changed by an override
    start_otherwise: list[MemberOf] = field(default_factory=list)  # parameters that stay as trained
    edits_undone: list[str] = field(default_factory=list)  # by path
    initialised: list[str] = field(default_factory=list)  # tensors that an override left without values


@dataclass(eq=False, repr=False)
class Construction:
    """The result of running constructors."""

    source: Source  # of the tensors; it does not read again what a constructor's arguments have read
    # The nodes that a constructor made, each with the names of its members if its class has changed.
    constructed: dict[str, set[str]] = field(default_factory=dict)
    patches: dict[str, "ConstructorPatch"] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)

    # A patch may refer to modules and tensors that constructors made, so these very objects get the
    # saved state. Any other node gets a blank instance.
    instances: dict[str, Any] = field(default_factory=dict)
    tensors: dict[int, Tensor] = field(default_factory=dict)  # by their number in the graph

    borrowed: dict[int, Any] = field(default_factory=dict)  # by id: globals, and the caller's own modules
    hook_handles: list[RemovableHandle] = field(default_factory=list)  # those that patches hold
    calls: dict[str, Call | None] = field(default_factory=dict)  # of children, as an override made them

    def replaced(self, name: str) -> dict[str, Member]:
        """Return the members of a node that an override replaces."""
        return self.patches[name].replaced if name in self.patches else {}

    def kept_values(self) -> list[Any]:
        return [value for patch in self.patches.values() for value in patch.kept().values()]
