"""The class `Network`: adds nodes to its wiring, and answers questions about it. `running.py` runs it."""

import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import nn

from graphser.errors import GraphserError, suggest
from graphser.network import ops, running
from graphser.network.cutting import cut_wiring
from graphser.network.scope import share_members
from graphser.network.split import Split
from graphser.network.steps import (
    Step,
    Value,
    Wiring,
    called_modules,
    items_in,
    nodes_in,
    substitute,
    unused_name,
)
from graphser.rules import Call, infers

Nodes = Value | str | Sequence["Nodes"] | Mapping[Any, "Nodes"]
"""A node's value or its name, or a tuple, list or dict of those."""

_Member = TypeVar("_Member")


class _UnlessTaken:
    """Wraps a method or property, so that a layer or tensor of the same name comes first.

    A traced model may well have a layer named `output`, which must stay at `net.output`.
    """

    def __init__(self, member: Any) -> None:
        self.member = member

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, net: nn.Module | None, owner: type | None = None) -> Any:
        if net is not None:
            for table in (net._modules, net._parameters, net._buffers):
                if self.name in table:
                    return table[self.name]
        return self.member.__get__(net, owner)


def _unless_taken(member: _Member) -> _Member:
    """Wrap a member in `_UnlessTaken`, and let type checkers go on seeing its signature."""
    return cast(_Member, _UnlessTaken(member))


class Network(nn.Module):
    """Computes what is wired from named inputs, modules, functions and splits, with no class to write.

    It is an `nn.Module` whose data flow is stored as data. Made of torch's layers and functions, it loads
    with no `trust` and none of your source.

    A layer that is named like one of these methods, such as `output`, hides it. Then call the method on
    the class: `graphser.Network.output(net, value)`.

    Example:
        >>> net = graphser.Network()
        >>> x = net.input("x")
        >>> h = net.add("conv", nn.Conv2d(3, 8, 3), x)
        >>> a, b = net.split("halves", h, 2, dim=1)
        >>> net.output(net.add("sum", torch.add, a, b))
    """

    def __init__(self) -> None:
        super().__init__()
        # The fields of `Wiring`. Files store them under these names.
        self._steps: dict[str, Step] = {}
        self._result: Any = None

    @_unless_taken
    def input(self, name: str) -> Value:
        """Add an input: an argument of `forward`, which is then passed by position or by this name.

        Args:
            name: The name of the new node, with no dot in it.

        Returns:
            The input's value, to pass to `add`, `split` or `output`.

        Raises:
            GraphserError: The name is invalid or taken.

        Example:
            >>> x = net.input("x")
        """
        self._check_name(name)
        self._steps[name] = Step("input")
        return Value(name)

    @_unless_taken
    def add(self, name: str, operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Value:
        """Add a node that computes `operation(*args, **kwargs)`.

        Args:
            name: The name of the new node, with no dot in it. A module becomes the child of this name.
            operation: A module or a function. A module that is added twice shares its weights.
            *args: Its arguments. Other nodes' values may lie at any depth of tuple, list or dict. A tensor
                becomes a parameter or buffer of the Network.
            **kwargs: Its keyword arguments, treated alike.

        Returns:
            The node's value, to pass to `add`, `split` or `output`.

        Raises:
            GraphserError: The name is invalid or taken, `operation` is a class or cannot be called, or an
                argument is a module or the value of an unknown node.

        Example:
            >>> h = net.add("fc", nn.Linear(4, 4), x)
            >>> joined = net.add("join", torch.cat, [x, h], dim=1)
        """
        self._check_name(name, is_attribute=isinstance(operation, nn.Module))
        self._check_nodes((args, kwargs))
        if not callable(operation) or isinstance(operation, type):
            raise GraphserError(
                f"The node {name!r} needs a module instance or a function, not {operation!r}."
            )
        if items_in((args, kwargs), nn.Module):
            raise GraphserError(f"The node {name!r} has a module as an argument. Pass what `add` returned.")
        args, kwargs = substitute((args, kwargs), lambda tensor: self._add_tensor(name, tensor), torch.Tensor)
        if isinstance(operation, nn.Module):
            self.add_module(name, operation)
            self._steps[name] = Step("module", name, args, kwargs)
        else:
            function = ops.get_item if operation is operator.getitem else operation  # ours needs no trust
            self._steps[name] = Step("function", function, args, kwargs)
        return Value(name)

    @_unless_taken
    def split(self, name: str, value: Value, parts: int | Sequence[int], dim: int = 0) -> tuple[Value, ...]:
        """Add a node that divides a value into several parts.

        Args:
            name: The name of the new node, with no dot in it.
            value: The value to divide.
            parts: The number of parts, which are as equal as can be, or the size of each.
            dim: The dimension along which to divide.

        Returns:
            One value for each part.

        Raises:
            GraphserError: The name is invalid or taken, `value` is of an unknown node, or `parts` does not
                give at least one part.

        Example:
            >>> mean, log_variance = net.split("halves", h, 2, dim=1)
        """
        if isinstance(parts, Sequence):
            count = len(parts)
            split = Split(torch.split_with_sizes, (list(parts),), {"dim": dim})
        else:
            count = int(parts) if isinstance(parts, numbers.Integral) else 0
            split = Split(torch.tensor_split, (count,), {"dim": dim})
        if count < 1:
            raise GraphserError(
                f"The split {name!r} needs at least one part, as a whole number or sizes, not {parts!r}."
            )
        Network.add(self, name, split, value)  # `self.add` may be a layer
        return tuple(Value(name, index) for index in range(count))

    @_unless_taken
    def output(self, *values: Nodes) -> None:
        """Set what `forward` returns, in place of any earlier output.

        Args:
            *values: Values of nodes, or their names. One is returned as it is, and several as a tuple. A
                list or dict of them gives a list or dict.

        Raises:
            GraphserError: No node is given, or an unknown one.

        Example:
            >>> net.output({"scores": scores, "features": "pool"})
        """
        self._result = self._as_result(values)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the nodes in order. As with any module, call the Network itself, so that its hooks run too.

        Args:
            *args: Inputs, in the order in which they were added.
            **kwargs: Inputs, by name.

        Returns:
            The values that `output` named, nested as they were there.

        Raises:
            GraphserError: The Network has no output, or the arguments do not match its inputs. An error in
                a node passes through, with a note that names the node.

        Example:
            >>> scores = net(x=images)
        """
        if self._result is None:
            raise GraphserError("The Network has no output. Name one with `net.output(value)`.")
        arguments = running.bind_arguments(self._steps, args, kwargs)
        return running.run(self, self._steps, self._result, arguments)

    @_unless_taken  # type: ignore[prop-decorator]
    @property
    def nodes(self) -> list[str]:
        """The names of all nodes, in the order in which they run."""
        return list(self._steps)

    @_unless_taken  # type: ignore[prop-decorator]
    @property
    def sources(self) -> list[str]:
        """The names of the nodes where data enters: the inputs."""
        return [name for name, step in self._steps.items() if step.kind == "input"]

    @_unless_taken  # type: ignore[prop-decorator]
    @property
    def sinks(self) -> list[str]:
        """The names of the nodes whose value no other node uses."""
        used = {node for step in self._steps.values() for node in step.reads()}
        return [name for name, step in self._steps.items() if name not in used and step.kind != "fixed"]

    @_unless_taken
    def value(self, node: Nodes, /, *args: Any, **kwargs: Any) -> Any:
        """Compute the value of any node, running only what it depends on.

        Args:
            node: A node's name or value, or a list or dict of them.
            *args: Inputs of the Network, in the order in which they were added.
            **kwargs: Inputs of the Network, by name.

        Returns:
            The value that the node had when it ran, even if a later node overwrites that in place. For a
            list or dict of nodes, a list or dict of their values.

        Raises:
            GraphserError: A node is unknown, or the arguments do not match the inputs.

        Example:
            >>> features = net.value("conv", images)
        """
        wiring = cut_wiring(self, Wiring(self._steps, self._as_result((node,))))
        arguments = running.bind_arguments(self._steps, args, kwargs)
        return running.run(self, wiring.steps, wiring.result, arguments)

    @_unless_taken
    def cut(self, *nodes: Nodes) -> "Network":
        """Make a Network that ends at these nodes. This one stays as it is.

        Args:
            *nodes: The outputs of the new Network, given as for `output`.

        Returns:
            A Network that shares the layers it needs with this one, and has no others. It takes only the
            inputs that it needs.

        Raises:
            GraphserError: No node is given, or an unknown one.

        Example:
            >>> backbone = net.cut("layer3")
        """
        wiring = cut_wiring(self, Wiring(self._steps, self._as_result(nodes)))
        called = called_modules(wiring.steps)
        needed = _paths_needed(wiring.steps)
        part = Network()
        part._steps = wiring.steps
        part._result = wiring.result
        share_members(self, part, is_whole=lambda path: path in called, is_wanted=lambda path: path in needed)
        return part

    def _check_name(self, name: str, is_attribute: bool = False) -> None:
        """Refuse a name for a new node that is invalid or taken. A layer's becomes an attribute too."""
        if not isinstance(name, str) or not name or "." in name:
            raise GraphserError(f"A node's name is a string with no dot in it, not {name!r}.")
        if name in self._steps or (is_attribute and hasattr(self, name)):
            raise GraphserError(f"The Network already has a node or attribute {name!r}. Choose another name.")

    def _check_nodes(self, nest: Any) -> None:
        """Refuse a nest that refers to a node which this Network lacks."""
        for node in nodes_in(nest):
            if node not in self._steps:
                raise GraphserError(f"The Network has no node {node!r}. {suggest(node, self._steps)}")

    def _as_result(self, nodes: tuple[Any, ...]) -> Any:
        """Turn the arguments of `output`, `value` or `cut` into the nest of values to return."""
        nest = nodes[0] if len(nodes) == 1 else nodes
        result = substitute(nest, replace=Value, kind=str)
        if not nodes_in(result):
            raise GraphserError(
                "Give at least one node: its name, or what `input`, `add` or `split` returned."
            )
        self._check_nodes(result)
        return result

    def _add_tensor(self, for_node: str, tensor: torch.Tensor) -> Value:
        """Register a tensor that is an argument of a node, so that it trains, moves and is saved."""
        name = unused_name(f"{for_node}_tensor", {*self._steps, *dir(self)})
        if isinstance(tensor, nn.Parameter):
            self.register_parameter(name, tensor)
        else:
            self.register_buffer(name, tensor)
        self._steps[name] = Step("tensor", name)
        return Value(name)


def _paths_needed(steps: dict[str, Step]) -> set[str]:
    """Return the paths of the modules and tensors that the steps use, and of all modules above those."""
    needed = set()
    for step in steps.values():
        if step.kind in ("module", "tensor", "training"):
            path = step.target
            while path:
                needed.add(path)
                path = path.rpartition(".")[0]
    return needed


@infers(Network)
def _network_call(net: Network) -> Call:
    return Call((), {})
