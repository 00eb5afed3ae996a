"""What is stored for one node."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from graphser.graph.terms import Name, Term

Origin = Literal["recorded", "inferred", "assembled"]
ORIGINS: tuple[Origin, ...] = ("recorded", "inferred", "assembled")
# How a node's members relate to its instance.
#
# - "attributes": they are its attributes, and are set as they are. All nodes of format 1 are of this kind.
# - "members": the same, but they go through `__setstate__` if the class has one of its own.
# - "own_members": they are what the class's own `__getstate__` or `__reduce__` gave, and go the same way.
# - "opaque": those gave some other state, which lies in the node's reduction. Its parameters and buffers
#   are all those under it, by their paths.
StateKind = Literal["attributes", "members", "own_members", "opaque"]
STATE_KINDS: tuple[StateKind, ...] = ("attributes", "members", "own_members", "opaque")
IN_EVAL_MODE = "in_eval_mode"  # the one attribute of an opaque node: the paths of such layers


class Fingerprint(NamedTuple):
    """The code that constructed a class's instances, in enough detail to tell that it has changed."""

    digest: str
    possible: tuple[str, ...]  # the names that it may set on an instance
    certain: tuple[str, ...]  # those that it sets whatever its arguments are


@dataclass(slots=True)
class NodeDescriptor:
    """One module: the call that constructs it, and the state that is laid over the result.

    In `args` and `kwargs`, another module appears as a `NodePointer`, and another node's parameter as a
    `ParamPointer`. The fields that are not listed here are internal.

    Attributes:
        cls: The dotted name of the module's class.
        args: The positional arguments of the call.
        kwargs: The keyword arguments of the call.
        origin: Where the call came from. It was "recorded" as it happened, or "inferred" from the
            instance. An "assembled" node has no call, and is restored from its state alone.

    Example:
        >>> node = graphser.inspect("model.gser").nodes["fc"]
        >>> node.cls, node.args, node.origin
        ('torch.nn.modules.linear.Linear', (512, 10), 'inferred')
    """

    cls: Name
    args: tuple[Term, ...] = ()
    kwargs: dict[str, Term] = field(default_factory=dict)
    origin: Origin = "assembled"
    attributes: dict[str, Term] = field(default_factory=dict, repr=False)
    parameters: dict[str, Term] = field(default_factory=dict, repr=False)
    buffers: dict[str, Term] = field(default_factory=dict, repr=False)
    children: dict[str, Term] = field(default_factory=dict, repr=False)
    # What a recorded constructor made, and the user or `__getstate__` then deleted or replaced.
    deleted: tuple[str, ...] = field(default=(), repr=False)
    # What `skip=` left out.
    skipped: tuple[str, ...] = field(default=(), repr=False)
    # Attributes that lay in the instance's dict although its class had a property of that name.
    shadowed: tuple[str, ...] = field(default=(), repr=False)
    # False for a module that was only an argument of some constructor, such as a template layer.
    held: bool = field(default=True, repr=False)
    state_kind: StateKind = field(default="attributes", repr=False)
    # The object entry that makes the instance, if its class asks for more than a blank one.
    reduction: Term = field(default=None, repr=False)
    # Those of `_parameters`, `_buffers` and `_modules` that something else holds too, and so are values.
    shared_tables: dict[str, Term] = field(default_factory=dict, repr=False)
    # The defaults that applied to a recorded call. A load may do without any, so `terms` leaves them out.
    defaults: dict[str, Term] = field(default_factory=dict, repr=False)

    def terms(self) -> Term:
        """Return everything that this node refers to, as one term."""
        return self.cls, self.args, self.kwargs, *self.state_terms()

    def state_terms(self) -> tuple[Term, ...]:
        """Return what the model holds through this node: all that it refers to, but for its call."""
        return (
            self.children,
            self.parameters,
            self.buffers,
            self.attributes,
            self.reduction,
            self.shared_tables,
        )


class SplitDescriptor(NodeDescriptor):
    """A node of a `Network` that has several outputs. It has the fields of any `NodeDescriptor`.

    Attributes:
        cls: Always "graphser.network.split.Split".
        args: The function that splits a value, the tuple of its further arguments, and the dict of its
            keyword arguments.
        kwargs: Under "source", a `NodePointer` to the module whose output is split, if there is one.
        origin: As for `NodeDescriptor`.

    Example:
        >>> net = graphser.Network()
        >>> left, right = net.split("halves", net.input("x"), 2, dim=1)
        >>> graphser.save(net, "net.gser")
        >>> graphser.inspect("net.gser").nodes["halves"].args
        ('torch.tensor_split', (2,), {'dim': 1})
    """

    __slots__ = ()


def descriptor_class(cls: str) -> type[NodeDescriptor]:
    """Return the class of descriptor for a node whose module has this dotted class name."""
    return SplitDescriptor if cls == "graphser.network.split.Split" else NodeDescriptor
