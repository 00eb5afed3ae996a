"""What is kept of a constructor's work on one node. `reconcile/patch.py` applies it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from graphser._core.state import Member, members, state_with_slots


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


def patch_of(patches: dict[str, ConstructorPatch], name: str, module: Any) -> ConstructorPatch:
    """Return a node's patch, and start one from its constructed module if it has none."""
    if name not in patches:
        patches[name] = ConstructorPatch(order=list(members(state_with_slots(module))))
    return patches[name]
