"""What `construct` hands to the later steps of a load. For stock classes, all of it is empty."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from graphser._core.registry import Call
from graphser._core.state import Member, members, state_with_slots
from graphser.graph import Source


class TensorSettings(NamedTuple):
    """New settings for a tensor that keeps its saved values. None leaves one as it was saved."""

    dtype: torch.dtype | None
    requires_grad: bool | None


@dataclass
class Agreement:
    """Where the saved and the new call agree, within a dict, list or object that they make differently."""

    old_keys: set[Any]  # all that the saved call puts there
    same: set[Any] = field(default_factory=set)
    within: dict[Any, "Agreement"] = field(default_factory=dict)  # for the items that are holders in turn
    has_random_arrays: bool = False  # some array among `same` is random, and may differ for that reason alone


@dataclass
class ConstructorPatch:
    """How one node is to differ from its saved state. Members go by the names of `state.members`."""

    order: list[str]  # all that the constructor made, so that new members get their place

    # Members that the file lacks, because the code is new or `skip=` left them out.
    added: dict[str, Member] = field(default_factory=dict)
    added_items: dict[str, dict[Any, Any]] = field(default_factory=dict)  # by saved dict: those about them
    # Attributes whose saved value names code that is gone, with what the constructor now puts there.
    # For a table of hooks, that is a list with a successor for each hook that is gone.
    fallbacks: dict[str, Any] = field(default_factory=dict)

    # The effects of `override=`.
    replaced: dict[str, Member] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    moved: list[str] = field(default_factory=list)  # children and hooks that now come in another order
    settings: dict[str, TensorSettings] = field(default_factory=dict)
    training: bool | None = None
    agreements: dict[str, Agreement] = field(default_factory=dict)  # for some of the replaced members

    def kept(self) -> dict[str, Any]:
        """Return what the patch keeps of the constructor's work, by member."""
        new_members = self.added | self.replaced
        return {name: member.value for name, member in new_members.items()} | self.fallbacks

    def follows_override(self) -> bool:
        return bool(self.replaced or self.removed or self.moved or self.settings) or self.training is not None


class MemberOf(NamedTuple):
    node: str
    member: str


@dataclass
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


@dataclass
class Construction:
    source: Source  # of the tensors; it does not read again what a constructor's arguments have read
    # The nodes that a constructor made, each with the names of its members if its class has changed.
    constructed: dict[str, set[str]] = field(default_factory=dict)
    patches: dict[str, ConstructorPatch] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)

    # A patch may refer to modules and tensors that constructors made, so these very objects get the
    # saved state. Any other node gets a blank instance.
    instances: dict[str, Any] = field(default_factory=dict)
    tensors: dict[int, Tensor] = field(default_factory=dict)  # by their number in the graph

    borrowed: dict[int, Any] = field(default_factory=dict)  # by id: globals, and the caller's own modules
    hook_handles: list[RemovableHandle] = field(default_factory=list)  # those that patches hold
    calls: dict[str, Call | None] = field(default_factory=dict)  # of children, as an override made them

    def patch_of(self, name: str, module: Any) -> ConstructorPatch:
        """Return a node's patch, and start one from its constructed module if it has none."""
        if name not in self.patches:
            self.patches[name] = ConstructorPatch(order=list(members(state_with_slots(module))))
        return self.patches[name]

    def replaced(self, name: str) -> dict[str, Member]:
        """Return the members of a node that an override replaces."""
        return self.patches[name].replaced if name in self.patches else {}

    def kept_values(self) -> list[Any]:
        return [value for patch in self.patches.values() for value in patch.kept().values()]
