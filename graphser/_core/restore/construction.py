"""What `construct` hands to the later steps of a load. For stock classes, all of it is empty."""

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


class Findings:
    """What the user is to be warned of."""

    def __init__(self) -> None:
        self.added: list[MemberOf] = []  # by changed code
        self.discarded: list[MemberOf] = []  # made by code that seems unchanged
        self.lacking: list[MemberOf] = []  # set by changed code that could not be run
        self.lacking_in_objects: list[str] = []  # the same of other objects, as `Class.name`
        self.left_over: list[MemberOf] = []  # saved, and no longer set by the code
        self.renumbered: list[str] = []  # containers whose new layers were left out
        self.fallbacks: dict[str, str] = {}  # by path: why the saved value was not used
        self.failures: dict[str, str] = {}  # by node: what its constructor raised

        self.without_effect: list[str] = []  # a sentence for each such override
        self.undecided: list[MemberOf] = []  # random, and perhaps changed by an override
        self.start_otherwise: list[MemberOf] = []  # parameters that stay as trained
        self.edits_undone: list[str] = []  # by path
        self.initialised: list[str] = []  # tensors that an override left without values


class Construction:
    """The result of running constructors."""

    def __init__(self, source: Source) -> None:
        self.source = source  # of the tensors; it does not read again what constructors' arguments read
        # The nodes that a constructor made, each with the names of its members if its class has changed.
        self.constructed: dict[str, set[str]] = {}
        self.patches: dict[str, ConstructorPatch] = {}
        self.findings = Findings()

        # A patch may refer to modules and tensors that constructors made, so these very objects get the
        # saved state. Any other node gets a blank instance.
        self.instances: dict[str, Any] = {}
        self.tensors: dict[int, Tensor] = {}  # by their number in the graph

        self.borrowed: dict[int, Any] = {}  # by id: globals, and the caller's own modules
        self.hook_handles: list[RemovableHandle] = []  # those that patches hold
        self.calls: dict[str, Call | None] = {}  # of children, as an override made them
        # Objects that an override has put together from new and saved items, so that rules must finish them.
        self.merged_holders: list[Any] = []

    def replaced(self, name: str) -> dict[str, Member]:
        """Return the members of a node that an override replaces."""
        return self.patches[name].replaced if name in self.patches else {}

    def kept_values(self) -> list[Any]:
        return [value for patch in self.patches.values() for value in patch.kept().values()]
