"""What the script would have built so far, so that it can be compared with what was saved.

Only the classes of a live model and those in the default table are imported and tried out.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from graphser._core import (
    NON_PERSISTENT,
    RECORDING,
    Budget,
    Decoder,
    OverBudget,
    Placement,
    Resolver,
    Sandbox,
    TensorStore,
    TensorWrites,
    blank_state,
    meta_shapes,
)
from graphser.errors import FormatError, GraphserError, Unresolved
from graphser.graph import Graph, Name, TensorRef, Term
from graphser.graph.entries import entry_of
from graphser.graph.graph import owned
from graphser.rules import INCIDENTAL, Call, rules_for
from graphser.views.code.likeness import is_alike


class Unknown(nn.Module):
    """Stands for a module whose class is not imported."""


def identity(term: Term) -> tuple[type, Term]:
    """Tensors and values are numbered apart, and as integers they would be equal."""
    return type(term), term


def hidden_buffers(graph: Graph, name: str) -> tuple[Term, ...]:
    return entry_of(graph, graph.nodes[name].attributes.get(NON_PERSISTENT))[1:]


def is_finished_by_load(cls: type | None) -> bool:
    """Tell whether a library's rule rebuilds part of an instance at load."""
    if cls is None:
        return False
    rules = {*rules_for(cls).on_load, *rules_for(cls).on_fill} - {*rules_for(nn.Module).on_fill}
    return any(rule not in INCIDENTAL for rule in rules)


class Simulation:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.modules: dict[str, Any] = {}
        self.tensors: dict[tuple[type, Term], Tensor] = {}  # parameters and buffers, by `identity`
        self.claimed: set[int] = set()  # the modules and tensors that stand for something saved
        self.used_stand_ins = False
        self.writes = TensorWrites()
        self._alive: list[Any] = []
        self._names = Resolver(live=graph.live)
        budget = Budget(sum(block.nbytes for block in graph.blocks), len(graph.nodes) + len(graph.blocks))
        self._sandbox = Sandbox(budget, self.writes, meta_shapes(graph))
        # Constructors may change their arguments, so they get a copy of their own.
        self.arguments, self.saved = self._decoder(), self._decoder()
        self._state_dict = {
            identity(owned(graph, term))
            for name, node in graph.nodes.items()
            for key, term in (*node.parameters.items(), *node.buffers.items())
            if node.held and "#" not in name and key not in hidden_buffers(graph, name)
        }

    def _decoder(self) -> Decoder:
        store = TensorStore(self.graph, Placement(), self._ones)
        return Decoder(self.graph, self._names, store, self._module)

    def _ones(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self.used_stand_ins = True
        self._sandbox.budget.charge(torch.Size(shape).numel() * dtype.itemsize)
        return torch.ones(shape, dtype=dtype)

    def _module(self, name: str) -> Any:
        if name not in self.modules:
            raise Unresolved(name)
        return self.modules[name]

    def find(self, name: Name) -> Any:
        """Return what a name stands for, or None if that would take trust."""
        try:
            return self._names.resolve(name)
        except GraphserError:
            return None

    def in_state_dict(self, term: Term) -> bool:
        return identity(term) in self._state_dict

    def zero(self, ref: TensorRef) -> None:
        """The script has zeros in place of this tensor's values."""
        self.arguments.tensors.get(ref).detach().zero_()

    def bind(self, name: str, module: Any) -> None:
        self.modules[name] = self._claim(module)

    def bind_tensor(self, term: Term, tensor: Tensor) -> None:
        table = self.saved.tensors.made if type(term) is TensorRef else self.saved.memo
        table[term] = self.tensors[identity(term)] = self._claim(tensor)

    def _claim(self, obj: Any) -> Any:
        self.claimed.add(id(obj))
        self._alive.append(obj)
        return obj

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call something that makes tensors, with private randomness and within the file's budget."""
        with self._sandbox:
            return function(*args, **kwargs)

    def construct(self, name: str, cls: type, keywords: dict[str, Term]) -> bool:
        node = self.graph.nodes[name]
        try:
            args, kwargs = self.arguments.decode(node.args), self.arguments.decode(keywords)
            module: Any = object.__new__(cls)
            self._sandbox.construct(
                module, Call(args, kwargs), seed=name, budgeted=not self.graph.live, result_is_kept=True
            )
        except (FormatError, OverBudget, RecursionError):
            raise
        except Exception:  # as at load, it gives way to assembly
            return False
        self.bind(name, module)
        return True

    def blank(self, name: str, cls: type | None) -> None:
        module: Any = object.__new__(cls or Unknown)
        object.__setattr__(module, "__dict__", blank_state())
        self.bind(name, module)

    def assign(self, name: str, key: str, term: Term) -> None:
        with contextlib.suppress(GraphserError):  # then a constructor that reads it fails, and gives way
            vars(self.modules[name])[key] = self.saved.decode(term)

    def state(self, name: str) -> dict[str, Any]:
        """Return a draft's attributes as they would be stored."""
        module = self.modules[name]
        state = {key: value for key, value in vars(module).items() if key != RECORDING}
        for rule in rules_for(module.__class__).on_save:
            rule(module, state)
        return state

    def matches(self, term: Term, value: Any) -> bool:
        try:
            return is_alike(value, self.saved.decode(term), self.claimed, self.writes.apply)
        except FormatError:
            raise
        except GraphserError:
            return False
