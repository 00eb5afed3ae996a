"""What is stored for one node."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from graphser.graph.terms import Name, Term

Origin = Literal["recorded", "inferred", "assembled"]
ORIGINS: tuple[Origin, ...] = ("recorded", "inferred", "assembled")


class Fingerprint(NamedTuple):
    """The code that constructed a class's instances, in enough detail to tell that it has changed."""

    digest: str
    assigned: tuple[str, ...]  # the names that it may set on an instance


@dataclass(slots=True)
class NodeDescriptor:
    """One module: the call that constructs it, and the state that is laid over the result.

    `cls` is the dotted name of its class. In `args` and `kwargs` another module is a `NodePointer`
    and another node's parameter a `ParamPointer`. `origin` says where the call came from: it was
    "recorded" as it happened, or "inferred" from the instance; an "assembled" node has none.
    The other fields are internal.
    """

    cls: Name
    args: tuple[Term, ...] = ()
    kwargs: dict[str, Term] = field(default_factory=dict)
    origin: Origin = "assembled"
    attributes: dict[str, Term] = field(default_factory=dict, repr=False)
    parameters: dict[str, Term] = field(default_factory=dict, repr=False)
    buffers: dict[str, Term] = field(default_factory=dict, repr=False)
    children: dict[str, Term] = field(default_factory=dict, repr=False)
    # What a recorded constructor made and the user then deleted or replaced.
    deleted: tuple[str, ...] = field(default=(), repr=False)
    skipped: tuple[str, ...] = field(default=(), repr=False)
    # Attributes that lay in the instance's dict although its class had a property of that name.
    shadowed: tuple[str, ...] = field(default=(), repr=False)
    # False for a module that was only an argument of some constructor, such as a template layer.
    held: bool = field(default=True, repr=False)
    # The defaults that applied to a recorded call. A load may do without any, so `terms` leaves them out.
    defaults: dict[str, Term] = field(default_factory=dict, repr=False)

    def terms(self) -> Term:
        """Return everything that this node refers to, as one term."""
        members = self.children, self.parameters, self.buffers, self.attributes
        return self.cls, self.args, self.kwargs, *members


class SplitDescriptor(NodeDescriptor):
    """A node of a `Network` that has several outputs."""

    __slots__ = ()


def descriptor_class(cls: str) -> type[NodeDescriptor]:
    return SplitDescriptor if cls == "graphser.network.split.Split" else NodeDescriptor
