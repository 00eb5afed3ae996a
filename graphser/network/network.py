"""The Network: a module that is wired, with no class to write."""

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from graphser.errors import GraphserError, suggest
from graphser.network import ops, running
from graphser.network.cutting import cut_steps
from graphser.network.scope import mirror
from graphser.network.split import Split
from graphser.network.steps import Step, Value, items_in, nodes_in, substitute, unused_name
from graphser.rules import Call, infers


class _UnlessTaken:
    """A method or property that gives way to a layer or tensor of its name, such as a traced `output`."""

    def __init__(self, member: Any) -> None:
        self.member = member

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, net: nn.Module | None, owner: type | None = None) -> Any:
        for held in () if net is None else (net._modules, net._parameters, net._buffers):
            if self.name in held:
                return held[self.name]
        return self.member.__get__(net, owner)


def _unless_taken(member: Any) -> Any:
    return _UnlessTaken(member)


class Network(nn.Module):
    """A module wired from named inputs, modules, functions and splits.

    >>> net = Network()
    >>> x = net.input("x")
    >>> h = net.add("conv", nn.Conv2d(3, 8, 3), x)
    >>> a, b = net.split("halves", h, 2, dim=1)
    >>> net.output(net.add("sum", torch.add, a, b))
    """

    def __init__(self) -> None:
        super().__init__()
        self._steps: dict[str, Step] = {}
        self._result: Any = None

    @_unless_taken
    def input(self, name: str) -> Value:
        """Add an argument of `forward`, which is then passed by position or by this name."""
        self._check_name(name)
        self._steps[name] = Step("input")
        return Value(name)

    @_unless_taken
    def add(self, name: str, operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Value:
        """Add the node `operation(*args, **kwargs)`, where the operation is a module or a function.

        Other nodes' values may lie at any depth of tuple, list or dict. A tensor among the arguments
        becomes a parameter or buffer of the Network. A module that is added twice shares its weights.
        """
        self._check_name(name, is_attribute=isinstance(operation, nn.Module))
        self._check_nodes((args, kwargs))
        if not callable(operation) or isinstance(operation, type):
            raise GraphserError(
                f"The node {name!r} needs a module instance or a function, not {operation!r}."
            )
        if items_in((args, kwargs), nn.Module):
            raise GraphserError(f"The node {name!r} has a module as an argument. Pass what `add` returned.")
        args, kwargs = substitute((args, kwargs), lambda tensor: self._hold(name, tensor), torch.Tensor)
        if isinstance(operation, nn.Module):
            self.add_module(name, operation)
            self._steps[name] = Step("module", name, args, kwargs)
        else:
            function = ops.get_item if operation is operator.getitem else operation  # Ours needs no trust.
            self._steps[name] = Step("function", function, args, kwargs)
        return Value(name)

    @_unless_taken
    def split(self, name: str, value: Value, parts: int | Sequence[int], dim: int = 0) -> tuple[Value, ...]:
        """Add a node that divides a value along `dim`, into a number of parts or parts of given sizes."""
        if isinstance(parts, Sequence):
            count, split = len(parts), Split(torch.split_with_sizes, (list(parts),), {"dim": dim})
        else:
            count = int(parts) if isinstance(parts, numbers.Integral) else 0
            split = Split(torch.tensor_split, (count,), {"dim": dim})
        if count < 1:
            raise GraphserError(
                f"The split {name!r} needs at least one part, as a whole number or sizes, not {parts!r}."
            )
        Network.add(self, name, split, value)
        return tuple(Value(name, index) for index in range(count))

    @_unless_taken
    def output(self, *values: Any) -> None:
        """Say what `forward` returns: one value, several as a tuple, or a list or dict of them."""
        self._result = self._select(values)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._result is None:
            raise GraphserError("The Network has no output. Name one with `net.output(value)`.")
        return running.run(self, self._steps, self._result, running.bind(self._steps, args, kwargs))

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
    def value(self, node: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Compute the value of a node, or of a list or dict of nodes, for these inputs of the Network."""
        steps, result = cut_steps(self, self._steps, self._select((node,)))
        return running.run(self, steps, result, running.bind(self._steps, args, kwargs))

    @_unless_taken
    def cut(self, *nodes: Any) -> "Network":
        """Return a Network that ends at these nodes. It shares the layers it needs, and has no others."""
        part = Network()
        part._steps, part._result = cut_steps(self, self._steps, self._select(nodes))
        called = {step.target for step in part._steps.values() if step.kind == "module"}
        paths = called | {s.target for s in part._steps.values() if s.kind in ("tensor", "training")}
        kept = {path.rsplit(".", up)[0] for path in paths for up in range(path.count(".") + 1)}
        mirror(self, part, kept.__contains__, lambda path, _: path in called)
        return part

    def _check_name(self, name: str, is_attribute: bool = False) -> None:
        if not isinstance(name, str) or not name or "." in name:
            raise GraphserError(f"A node's name is a string with no dot in it, not {name!r}.")
        if name in self._steps or (is_attribute and hasattr(self, name)):
            raise GraphserError(f"The Network already has a node or attribute {name!r}. Choose another name.")

    def _check_nodes(self, nest: Any) -> None:
        for node in nodes_in(nest):
            if node not in self._steps:
                raise GraphserError(f"The Network has no node {node!r}. {suggest(node, self._steps)}")

    def _select(self, nodes: tuple[Any, ...]) -> Any:
        """Turn values and names of nodes into a result."""
        result = substitute(nodes[0] if len(nodes) == 1 else nodes, Value, str)
        if not nodes_in(result):
            raise GraphserError(
                "Give at least one node: its name, or what `input`, `add` or `split` returned."
            )
        self._check_nodes(result)
        return result

    def _hold(self, user: str, tensor: torch.Tensor) -> Value:
        """Register a tensor that is an argument of a node, so that it trains, moves and is saved."""
        name = unused_name(f"{user}_tensor", {*self._steps, *dir(self)})
        if isinstance(tensor, nn.Parameter):
            self.register_parameter(name, tensor)
        else:
            self.register_buffer(name, tensor)
        self._steps[name] = Step("tensor", name)
        return Value(name)


@infers(Network)
def _network_call(net: Network) -> Call:
    return Call((), {})
